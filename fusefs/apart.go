package fusefs

// A thread whose request the mount has read cannot be killed until that is answered, or /dev/fuse is
// closed. A process closes its descriptors only when its last thread has gone. So a process that is killed
// while it opens a file of its own mount would hang for ever, and the mount's readers with it. Such an
// open is therefore made by a thread that has descriptors of its own, without /dev/fuse among them.

import (
	"errors"
	"os"
	"runtime"
	"slices"
	"strconv"

	"golang.org/x/sys/unix"
)

// An opener opens a file for reading. It calls begin with the ID of the thread that does so, and then what begin gave.
type opener func(path string, begin func(thread uint32) (done func())) (*os.File, error)

// newOpener gives an opener whose threads lack the descriptors of /dev/fuse that this process has now.
func newOpener() opener {
	var devices []int
	entries, listErr := os.ReadDir("/proc/self/fd")
	for _, entry := range entries {
		if fd, _ := strconv.Atoi(entry.Name()); isFuseDevice(fd) {
			devices = append(devices, fd)
		}
	}
	return func(path string, begin func(uint32) func()) (*os.File, error) {
		if listErr != nil {
			return nil, listErr
		}
		pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
		if err != nil {
			return nil, err
		}
		defer unix.Close(pair[0])
		defer unix.Close(pair[1])
		devices := slices.DeleteFunc(slices.Clone(devices), func(fd int) bool { return !isFuseDevice(fd) })
		err = onLastUseOfThread(func() error {
			defer begin(uint32(unix.Gettid()))()
			return openAndSend(path, devices, pair[1])
		})
		if err != nil {
			return nil, err
		}
		return receiveFile(pair[0], path)
	}
}

// isFuseDevice asks the descriptor's filesystem nothing, since that may be this very mount.
func isFuseDevice(fd int) bool {
	target, _ := os.Readlink("/proc/self/fd/" + strconv.Itoa(fd))
	return target == "/dev/fuse"
}

// onLastUseOfThread runs f on a thread that ends with it.
func onLastUseOfThread(f func() error) error {
	result := make(chan error)
	go func() {
		runtime.LockOSThread()
		if unix.Gettid() != unix.Getpid() {
			result <- f()
			return
		}
		// The main thread cannot end. While it is held here, the next goroutine gets another.
		defer runtime.UnlockOSThread()
		result <- onLastUseOfThread(f)
	}()
	return <-result
}

// openAndSend gives the calling thread its own copy of the descriptors, and passes a new one back over a socket.
func openAndSend(path string, devices []int, socket int) error {
	if err := unix.Unshare(unix.CLONE_FILES); err != nil {
		return os.NewSyscallError("unshare", err)
	}
	for _, device := range devices {
		unix.Close(device)
	}
	fd, err := unix.Open(path, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	return unix.Sendmsg(socket, []byte{0}, unix.UnixRights(fd), nil, 0)
}

var errNoDescriptor = errors.New("a descriptor was lost; raise the limit on open files")

func receiveFile(socket int, name string) (*os.File, error) {
	control := make([]byte, unix.CmsgSpace(4))
	_, n, _, _, err := unix.Recvmsg(socket, make([]byte, 1), control, unix.MSG_CMSG_CLOEXEC|unix.MSG_DONTWAIT)
	if err != nil {
		return nil, err
	}
	messages, _ := unix.ParseSocketControlMessage(control[:n])
	for _, message := range messages {
		if fds, _ := unix.ParseUnixRights(&message); len(fds) == 1 {
			return os.NewFile(uintptr(fds[0]), name), nil
		}
	}
	return nil, errNoDescriptor
}
