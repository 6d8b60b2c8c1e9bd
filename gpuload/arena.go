package gpuload

import (
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// An arena is one allocation that other processes can map. It lives until it is
// freed here and they have all let go.
type arena interface {
	// share gives the descriptor that clients map, and the size to map.
	share() (*os.File, int64)
	// newStage makes a stage for any arena of this device. The stage must be freed before the last of them is.
	newStage() (stage, error)
	freeStage(stage)
	// store writes the first n bytes of a stage at off. Stores from different stages run side by side.
	store(from stage, off, n int64) error
	// seal ends writing, for everyone where that can be enforced.
	seal() error
	readAt(p []byte, off int64) error
	free()
}

// A stage is a buffer of stageBytes from which a device can take bytes.
type stage interface {
	buffer() []byte
}

// A hostArena is a memfd. Once it is sealed the kernel lets nobody change it.
type hostArena struct {
	file *os.File
	size int64
}

func allocHost(size int64) (arena, error) {
	fd, err := unix.MemfdCreate("stoke", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return nil, fmt.Errorf("make shared memory: %w", err)
	}
	a := &hostArena{os.NewFile(uintptr(fd), "memory"), size}
	err = a.file.Truncate(size)
	if err == nil { // The seals keep a publisher from outgrowing its budget.
		_, err = unix.FcntlInt(a.file.Fd(), unix.F_ADD_SEALS, unix.F_SEAL_GROW|unix.F_SEAL_SHRINK)
	}
	if err != nil {
		a.free()
		return nil, fmt.Errorf("size shared memory: %w", err)
	}
	return a, nil
}

func (a *hostArena) share() (*os.File, int64) { return a.file, a.size }
func (a *hostArena) free()                    { a.file.Close() }

func (a *hostArena) readAt(p []byte, off int64) error {
	_, err := a.file.ReadAt(p, off)
	return err
}

func (a *hostArena) seal() error {
	if _, err := unix.FcntlInt(a.file.Fd(), unix.F_ADD_SEALS, unix.F_SEAL_WRITE|unix.F_SEAL_SEAL); err != nil {
		return &Error{Conflict, fmt.Sprintf("cannot seal the memory (%v); unmap it before the commit", err)}
	}
	return nil
}

// A hostStage is plain memory. Writing straight into a mapping would save a copy,
// but its page faults cost more.
type hostStage []byte

func (s hostStage) buffer() []byte { return s }

func (a *hostArena) newStage() (stage, error) { return make(hostStage, stageBytes), nil }
func (a *hostArena) freeStage(stage)          {}

func (a *hostArena) store(from stage, off, n int64) error {
	_, err := a.file.WriteAt(from.buffer()[:n], off)
	return err
}
