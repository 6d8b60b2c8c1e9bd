package e2e

// A disk whose syncs stall, made with seccomp: the kernel asks this process before each sync of the daemon's.

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/sim/synth"
	"stoke.dev/stoke/internal/util/child"
)

// A syncGate lets a daemon's syncs through, unless it is stalled.
type syncGate struct {
	listener int
	stalling sync.RWMutex
	waiting  atomic.Int64
}

// seccompNotice and seccompAnswer are the kernel's seccomp_notif and seccomp_notif_resp.
type seccompNotice struct {
	id uint64
	_  [72]byte
}

type seccompAnswer struct {
	id    uint64
	_     [12]byte
	flags uint32
}

// filterSyncs has the syncs of this thread, and of the processes that it starts, wait for an answer.
func filterSyncs() (listener int, err error) {
	const load, jumpIfEqual, answer = unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, unix.BPF_JMP | unix.BPF_JEQ, unix.BPF_RET
	filter := []unix.SockFilter{
		{Code: load}, // The call's number.
		{Code: jumpIfEqual, K: unix.SYS_FSYNC, Jt: 2},
		{Code: jumpIfEqual, K: unix.SYS_FDATASYNC, Jt: 1},
		{Code: answer, K: unix.SECCOMP_RET_ALLOW},
		{Code: answer, K: unix.SECCOMP_RET_USER_NOTIF},
	}
	program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	fd, _, errno := unix.Syscall(
		unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, unix.SECCOMP_FILTER_FLAG_NEW_LISTENER, uintptr(unsafe.Pointer(&program)))
	if errno != 0 {
		return 0, errno
	}
	return int(fd), nil
}

// startBehindSyncGate is start. It needs root.
func (n *node) startBehindSyncGate(flags ...string) *syncGate {
	n.t.Helper()
	gate, spawned := &syncGate{}, make(chan error)
	go func() {
		runtime.LockOSThread() // For good, so that the filter ends with this goroutine.
		var err error
		gate.listener, err = filterSyncs()
		if err != nil {
			spawned <- err
			return
		}
		defer unix.Close(gate.listener)
		process, err := child.Start(n.command(context.Background(), slices.Concat([]string{"serve"}, n.flags, flags)...))
		n.process = process
		spawned <- err
		if err == nil {
			gate.serve(process.Done())
		}
	}()
	check(n.t, <-spawned)
	check(n.t, n.process.Ready(n.t.Context(), func() bool {
		_, err := n.Status(n.t.Context())
		return err == nil
	}))
	return gate
}

func (g *syncGate) serve(ended <-chan struct{}) {
	var answers sync.WaitGroup
	defer answers.Wait()
	for {
		select {
		case <-ended:
			return
		default:
		}
		if ready, _ := unix.Poll([]unix.PollFd{{Fd: int32(g.listener), Events: unix.POLLIN}}, 100); ready <= 0 {
			continue
		}
		var notice seccompNotice
		if g.ioctl(unix.SECCOMP_IOCTL_NOTIF_RECV, unsafe.Pointer(&notice)) {
			answers.Go(func() { g.letThrough(notice.id) })
		}
	}
}

// ioctl fails when a signal has ended the daemon's call, which it then makes again.
func (g *syncGate) ioctl(request uintptr, argument unsafe.Pointer) (ok bool) {
	_, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(g.listener), request, uintptr(argument))
	return errno == 0
}

func (g *syncGate) letThrough(id uint64) {
	g.waiting.Add(1)
	defer g.waiting.Add(-1)
	g.stalling.RLock()
	defer g.stalling.RUnlock()
	g.ioctl(unix.SECCOMP_IOCTL_NOTIF_SEND, unsafe.Pointer(&seccompAnswer{id: id, flags: unix.SECCOMP_USER_NOTIF_FLAG_CONTINUE}))
}

// stall holds every sync until resume is called, or the test ends.
func (g *syncGate) stall(t testing.TB) (resume func()) {
	g.stalling.Lock()
	resume = sync.OnceFunc(g.stalling.Unlock)
	t.Cleanup(resume)
	return resume
}

// pinWhileStalled starts a pin and returns once it waits for the disk. The result lets the disk go on, and waits for the pin.
func (n *node) pinWhileStalled(gate *syncGate, model string) (finish func()) {
	n.t.Helper()
	n.quiet()
	resume := gate.stall(n.t)
	pinned := make(chan error, 1)
	go func() {
		_, err := n.Pin(context.Background(), api.ModelRequest{Model: model})
		pinned <- err
	}()
	eventually(n.t, "the pin waits for the disk", func() bool {
		return gate.waiting.Load() > 0 && n.hasOpen("pins.json")
	})
	return func() {
		n.t.Helper()
		if len(pinned) > 0 {
			n.t.Errorf("the pin ended before its sync, with %v", <-pinned)
			return
		}
		resume()
		check(n.t, <-pinned)
	}
}

func (n *node) hasOpen(name string) bool {
	links, _ := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", n.process.PID()))
	return slices.ContainsFunc(links, func(link string) bool {
		target, _ := os.Readlink(link)
		return strings.Contains(target, name)
	})
}

func TestAPinThatWaitsForTheDiskStopsNoRead(t *testing.T) {
	t.Parallel()
	needRoot(t)
	origin, small, large := newOrigin(t), synth.Noise(MiB, 1), synth.Noise(24*MiB, 2)
	origin.Put("team/pinned/w", small)
	origin.Put("team/old/w", large)
	origin.Put("team/cold/w", large)
	n := newNode(t, origin.URL, "--read-timeout", "5s", "--tenants", writeFile(t, "team: {prefixes: [team], cache-quota: 32MiB}"))
	gate := n.startBehindSyncGate()
	n.run("pull", "team/old")
	n.run("pull", "team/pinned")

	finish := n.pinWhileStalled(gate, "team/pinned")
	n.mustRead("team/cold/w", large) // It has to evict, too.
	n.mustRead("team/pinned/w", small)
	finish()
}
