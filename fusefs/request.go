package fusefs

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
)

var errKilled = errors.New("the reader was killed")

// A request is the context of one call from the kernel. It ends early only when
// the caller is dying. The kernel interrupts for any signal, a profiler's timer
// included, and EINTR on a page fault would be SIGBUS.
//
// Most requests never wait, so it sets nothing up until something does.
type request struct {
	parent    context.Context
	interrupt <-chan struct{}
	pid       uint32
	isDying   func(pid uint32) bool

	once   sync.Once
	inner  context.Context
	cancel context.CancelCauseFunc
}

func (k *kernel) request(interrupt <-chan struct{}, in *fuse.InHeader) *request {
	return &request{parent: k.ctx, interrupt: interrupt, pid: in.Pid, isDying: k.isDying}
}

func (r *request) Deadline() (time.Time, bool) { return time.Time{}, false }
func (r *request) Done() <-chan struct{}       { return r.started().Done() }
func (r *request) Err() error                  { return r.started().Err() }
func (r *request) Value(key any) any           { return r.started().Value(key) }

func (r *request) started() context.Context {
	r.once.Do(func() {
		r.inner, r.cancel = context.WithCancelCause(r.parent)
		go r.watch()
	})
	return r.inner
}

func (r *request) end() {
	r.once.Do(func() { r.inner = endedContext })
	if r.cancel != nil {
		r.cancel(nil)
	}
}

// endedContext is that of every request which ended before anything waited.
var endedContext = func() context.Context {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	return ctx
}()

// watch keeps looking after an interrupt, since a fatal signal that follows a
// harmless one brings no second interrupt.
func (r *request) watch() {
	select {
	case <-r.interrupt:
	case <-r.inner.Done():
		return
	}
	for !r.isDying(r.pid) {
		select {
		case <-time.After(50 * time.Millisecond):
		case <-r.inner.Done():
			return
		}
	}
	r.cancel(errKilled)
}

// isDying reports whether a thread has SIGKILL pending, which is what the kernel
// turns every fatal signal into. The pid is 0 outside the mount's pid namespace.
func isDying(pid uint32) bool {
	status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	return hasKillPending(string(status))
}

func hasKillPending(status string) bool {
	for line := range strings.Lines(status) {
		name, mask, _ := strings.Cut(line, ":")
		if name != "SigPnd" && name != "ShdPnd" {
			continue
		}
		pending, _ := strconv.ParseUint(strings.TrimSpace(mask), 16, 64)
		if pending&(1<<(syscall.SIGKILL-1)) != 0 {
			return true
		}
	}
	return false
}

// openerOf gives the process of a calling thread.
func openerOf(caller fuse.Caller) Opener {
	by := Opener{User: caller.Uid}
	status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", caller.Pid))
	_, rest, _ := strings.Cut(string(status), "\nTgid:\t")
	number, _, _ := strings.Cut(rest, "\n")
	by.PID, _ = strconv.Atoi(number)
	name, _ := os.ReadFile(fmt.Sprintf("/proc/%d/comm", by.PID)) // A thread may have a name of its own.
	by.Name = strings.TrimSuffix(string(name), "\n")
	return by
}

// errno is the one place where an error becomes the kernel's answer. A reader
// sees only a number, so the cause of an EIO is logged here.
func (k *kernel) errno(op, path string, err error) fuse.Status {
	switch {
	case err == nil:
		return fuse.OK
	case errors.Is(err, errKilled):
		return fuse.EINTR
	case errors.Is(err, ErrStale):
		return fuse.Status(syscall.ESTALE)
	case (op == "lookup" || op == "list") && errors.Is(err, fs.ErrNotExist):
		return fuse.ENOENT
	}
	if k.mayLog(path) && k.ctx.Err() == nil {
		k.log.Error("answered EIO", "op", op, "path", "/"+path, "cause", err)
	}
	return fuse.EIO
}

// mayLog allows a path one line a second, since one failed read is many READs.
func (k *kernel) mayLog(path string) bool {
	const mostPaths = 1024
	k.mu.Lock()
	defer k.mu.Unlock()
	if time.Since(k.logged[path]) < time.Second {
		return false
	}
	if len(k.logged) >= mostPaths {
		clear(k.logged)
	}
	k.logged[path] = time.Now()
	return true
}
