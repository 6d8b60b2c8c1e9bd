package gpuload

import (
	"context"
	"fmt"
	"os"
	"sync/atomic"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"
)

// A load's staging memory is at most two chunks a lane, whatever the model's size.
const (
	chunkBytes = 4 << 20
	lanes      = 8
)

// An arena is one allocation that other processes can map. It lives until it is
// freed here and they have all let go.
type arena interface {
	// share gives the descriptor that clients map, and the size to map.
	share() (*os.File, int64)
	// lane runs work with its own means of writing. Lanes run side by side.
	lane(work func(put) error) error
	// seal ends writing, for everyone where that can be enforced.
	seal() error
	readAt(p []byte, off int64) error
	free()
}

// A put calls read to fill a buffer of n bytes, at most chunkBytes, and stores that at off.
type put func(off, n int64, read func([]byte) error) error

// A chunk is a span of an arena, and how to read its bytes. scratch is the lane's.
type chunk struct {
	off, n int64
	read   func(ctx context.Context, p []byte, scratch *[]byte) error
	await  func(context.Context) error // Returns once its last byte has come, with no buffer. Nil if it never waits.
	stored func()                      // Is told once the chunk is in the arena. May be nil.
}

// fill writes the chunks in about their order, and seals the arena.
func fill(ctx context.Context, a arena, chunks []chunk) error {
	group, ctx := errgroup.WithContext(ctx)
	var next atomic.Int64
	for range min(lanes, len(chunks)) {
		group.Go(func() error {
			var scratch []byte
			return a.lane(func(write put) (err error) {
				for i := next.Add(1) - 1; i < int64(len(chunks)) && err == nil; i = next.Add(1) - 1 {
					err = context.Cause(ctx)
					if err == nil {
						err = write(chunks[i].off, chunks[i].n, func(p []byte) error { return chunks[i].read(ctx, p, &scratch) })
					}
					if err == nil && chunks[i].stored != nil {
						chunks[i].stored()
					}
				}
				return err
			})
		})
	}
	if err := group.Wait(); err != nil {
		return err
	}
	return a.seal()
}

// copyOf gives the chunks that copy the first size bytes of another arena.
func copyOf(from arena, size int64) (chunks []chunk) {
	for off := int64(0); off < size; off += chunkBytes {
		chunks = append(chunks, chunk{off: off, n: min(chunkBytes, size-off), read: func(_ context.Context, p []byte, _ *[]byte) error {
			return from.readAt(p, off)
		}})
	}
	return chunks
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

// lane writes through a buffer. Reading straight into a mapping would save that
// copy, but its page faults cost more.
func (a *hostArena) lane(work func(put) error) error {
	buf := make([]byte, chunkBytes)
	return work(func(off, n int64, read func([]byte) error) error {
		if err := read(buf[:n]); err != nil {
			return err
		}
		_, err := a.file.WriteAt(buf[:n], off)
		return err
	})
}
