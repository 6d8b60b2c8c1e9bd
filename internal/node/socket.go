package node

import (
	"context"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"syscall"
	"time"
)

// maxSocketPath is the kernel's limit on the path of a Unix socket.
const maxSocketPath = 107

// claimSocket clears the socket of a daemon that was killed, and refuses a live one.
func claimSocket(path, flag string) error {
	if len(path) > maxSocketPath {
		return fmt.Errorf("the socket path %s is over the kernel's limit of %d bytes; choose a shorter one", path, maxSocketPath)
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return fmt.Errorf("cannot make the socket's folder: %w; choose another %s", err, flag)
	}
	info, err := os.Lstat(path)
	if err != nil {
		return nil
	}
	if info.Mode()&fs.ModeSocket == 0 {
		return fmt.Errorf("%s exists and is not a socket; choose another %s", path, flag)
	}
	if conn, err := net.DialTimeout("unix", path, time.Second); err == nil {
		conn.Close()
		return fmt.Errorf("another daemon or keeper answers at %s; stop it, or choose another %s", path, flag)
	}
	return os.Remove(path)
}

// listenSocket makes the socket with its mode, which Linux takes from the descriptor.
func listenSocket(path, flag string, mode fs.FileMode) (*net.UnixListener, error) {
	config := net.ListenConfig{Control: func(_, _ string, raw syscall.RawConn) error {
		return raw.Control(func(fd uintptr) { _ = syscall.Fchmod(int(fd), uint32(mode)) }) // Chmod follows.
	}}
	listener, err := config.Listen(context.Background(), "unix", path)
	if err != nil {
		return nil, fmt.Errorf("%w; choose another %s", err, flag)
	}
	if err := os.Chmod(path, mode); err != nil {
		listener.Close()
		return nil, err
	}
	return listener.(*net.UnixListener), nil
}
