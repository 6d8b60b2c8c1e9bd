package service

import (
	"context"
	"errors"
	"iter"
	"os"

	"golang.org/x/sys/unix"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/gpuload"
	"stoke.dev/stoke/internal/engine/tenant"
)

// A Lease keeps an arena from eviction, until Release. It is for one goroutine.
type Lease struct {
	arena *gpuload.Lease
}

// Arena describes the arena as it was when the lease began, without its tensors.
func (l *Lease) Arena() api.Arena {
	return api.Arena{Resident: residentRow(l.arena.Resident), MapBytes: l.arena.MapBytes}
}

// Tensors yields the arena's table. All leases share it, so that a large one is never copied.
func (l *Lease) Tensors() iter.Seq[api.Tensor] {
	return rowsOf(l.arena.Tensors, func(t gpuload.Tensor) api.Tensor { return api.Tensor(t) })
}

// File is the arena's descriptor, until Release. It is nil for a declared model.
func (l *Lease) File() *os.File { return l.arena.File }

// Uncommitted reports whether the arena was published, and still waits for Commit.
func (l *Lease) Uncommitted() bool { return l.arena.Loading }

// Commit makes a published arena one that others can attach to.
func (l *Lease) Commit() error {
	err := l.arena.Commit()
	if err == nil {
		l.arena.Loading = false
	}
	return err
}

// Release ends the lease. What was never committed, or only declared, ends with it.
func (l *Lease) Release() { l.arena.Release() }

// DeclareProcess is Declare for as long as the process req.PID lives. A pidfd follows that
// process, and not whichever gets its number next.
func (s *Service) DeclareProcess(ctx context.Context, caller tenant.Caller, req api.ResidentRequest) (api.Resident, error) {
	pidfd, err := unix.PidfdOpen(req.PID, 0)
	if err != nil {
		return api.Resident{}, errorf(NotFound, "the daemon sees no process %d; give its pid in the daemon's namespace", req.PID)
	}
	_ = unix.SetNonblock(pidfd, true) // So that the runtime's poller takes it. It fails only for a bad descriptor.
	process := os.NewFile(uintptr(pidfd), "pidfd")
	lease, err := s.Declare(ctx, caller, req)
	if err != nil {
		process.Close()
		return api.Resident{}, err
	}
	go func() {
		defer process.Close()
		defer lease.Release()
		awaitExit(process)
	}()
	return lease.Arena().Resident, nil
}

// awaitExit waits until a pidfd can be read, and takes no thread or timer meanwhile.
func awaitExit(process *os.File) {
	raw, _ := process.SyscallConn() // It fails only for a nil file.
	_ = raw.Read(func(pidfd uintptr) bool {
		for {
			ended, err := unix.Poll([]unix.PollFd{{Fd: int32(pidfd), Events: unix.POLLIN}}, 0)
			if !errors.Is(err, unix.EINTR) {
				return ended > 0
			}
		}
	})
}
