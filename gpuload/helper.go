//go:build cgo

package gpuload

// NVIDIA's libraries run in helper processes. A process that has started CUDA holds the driver until
// it ends, and one that has failed to load it, or has loaded an older one, cannot try again.

import (
	"errors"
	"fmt"
	"net"
	"net/rpc"
	"os"
	"os/exec"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// helperName is the first argument of a helper, which is otherwise this same program.
const helperName = "stoke-gpu-helper"

// callLimit is how long a call may take before the driver counts as hung.
const callLimit = 30 * time.Second

// A helper's descriptors.
const (
	callsFD = 3
	filesFD = 4
)

func init() {
	if len(os.Args) == 1 && os.Args[0] == helperName {
		serveAsHelper()
		os.Exit(0)
	}
}

// serveAsHelper returns when the parent hangs up, or dies.
func serveAsHelper() {
	_ = os.WriteFile("/proc/self/comm", []byte("stoke-gpu"), 0) // For ps and nvidia-smi, which would show "exe".
	go exitAtHangUp()
	server := rpc.NewServer()
	_ = server.RegisterName("CUDA", &cudaServer{}) // It fails only for a type with no suitable method.
	_ = server.RegisterName("NVML", &nvmlServer{})
	server.ServeConn(os.NewFile(callsFD, "calls"))
}

// exitAtHangUp ends a helper whose parent has gone, also while a call hangs in the driver.
func exitAtHangUp() {
	for {
		_, err := unix.Read(filesFD, make([]byte, 1)) // The parent never writes there.
		if !errors.Is(err, unix.EINTR) {
			os.Exit(0)
		}
	}
}

// sendFile passes a descriptor to the parent, and closes it.
func sendFile(fd int) error {
	defer unix.Close(fd)
	return unix.Sendmsg(filesFD, []byte{0}, unix.UnixRights(fd), nil, 0)
}

// A helper is the parent's end of such a process.
type helper struct {
	calls   *rpc.Client
	process *os.Process
	ended   chan struct{}

	receiving sync.Mutex // Held for a call that passes a descriptor, so that each goes to its own caller.
	files     *net.UnixConn
}

func socketPair() (ours *net.UnixConn, theirs *os.File, err error) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, nil, err
	}
	file := os.NewFile(uintptr(fds[0]), "helper")
	defer file.Close()
	conn, err := net.FileConn(file)
	if err != nil {
		unix.Close(fds[1])
		return nil, nil, err
	}
	return conn.(*net.UnixConn), os.NewFile(uintptr(fds[1]), "parent"), nil
}

func startHelper() (*helper, error) {
	calls, theirCalls, err := socketPair()
	if err != nil {
		return nil, err
	}
	defer theirCalls.Close()
	files, theirFiles, err := socketPair()
	if err != nil {
		calls.Close()
		return nil, err
	}
	defer theirFiles.Close()
	cmd := &exec.Cmd{Path: "/proc/self/exe", Args: []string{helperName}, Stderr: os.Stderr, ExtraFiles: []*os.File{theirCalls, theirFiles}}
	if err := cmd.Start(); err != nil {
		calls.Close()
		files.Close()
		return nil, fmt.Errorf("start the process for the NVIDIA driver: %w", err)
	}
	h := &helper{calls: rpc.NewClient(calls), process: cmd.Process, files: files, ended: make(chan struct{})}
	go func() {
		defer close(h.ended)
		_ = cmd.Wait() // Its callers learn of a crash from their calls.
	}()
	return h, nil
}

func (h *helper) hasEnded() bool {
	select {
	case <-h.ended:
		return true
	default:
		return false
	}
}

// close ends the helper, and does not wait: a process can be stuck in the driver.
func (h *helper) close() {
	h.calls.Close()
	h.files.Close()
	_ = h.process.Kill() // It may have ended.
}

// call is callWithin, for what takes a driver no time.
func (h *helper) call(method string, args, reply any) error {
	return h.callWithin(callLimit, method, args, reply)
}

// callWithin gives the helper's own error, or says that it has died. It ends a helper that takes longer than limit.
func (h *helper) callWithin(limit time.Duration, method string, args, reply any) error {
	late := time.AfterFunc(limit, h.close)
	err := h.calls.Call(method, args, reply)
	if !late.Stop() {
		return fmt.Errorf("the NVIDIA driver did not answer in %v; check nvidia-smi", limit)
	}
	if text, isOwn := errors.AsType[rpc.ServerError](err); isOwn {
		if string(text) == errGPUFull.Text {
			return errGPUFull
		}
		return errors.New(string(text))
	}
	if err != nil {
		return fmt.Errorf("the process that holds the NVIDIA driver has ended (%w); check nvidia-smi, and try again", err)
	}
	return nil
}

// callForFile makes a call whose answer is a descriptor.
func (h *helper) callForFile(method string, args any) (*os.File, error) {
	h.receiving.Lock()
	defer h.receiving.Unlock()
	if err := h.call(method, args, &struct{}{}); err != nil {
		return nil, err
	}
	control := make([]byte, unix.CmsgSpace(4))
	_, length, _, _, err := h.files.ReadMsgUnix(make([]byte, 1), control)
	if err != nil {
		return nil, err
	}
	messages, err := unix.ParseSocketControlMessage(control[:length])
	if err != nil || len(messages) != 1 {
		return nil, errors.New("the daemon has too many open files to take GPU memory; raise its limit")
	}
	fds, err := unix.ParseUnixRights(&messages[0])
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fds[0]), method), nil
}
