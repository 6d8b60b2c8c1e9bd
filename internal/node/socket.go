package node

import (
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"time"
)

// maxSocketPath is the kernel's limit on the path of a Unix socket.
const maxSocketPath = 107

// claimSocket clears the socket of a daemon that was killed, and refuses a live one.
func claimSocket(path string) error {
	if len(path) > maxSocketPath {
		return fmt.Errorf("the socket path %s is over the kernel's limit of %d bytes; choose a shorter one", path, maxSocketPath)
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return fmt.Errorf("cannot make the socket's folder: %w; choose another --socket", err)
	}
	info, err := os.Lstat(path)
	if err != nil {
		return nil
	}
	if info.Mode()&fs.ModeSocket == 0 {
		return fmt.Errorf("%s exists and is not a socket; choose another --socket", path)
	}
	if conn, err := net.DialTimeout("unix", path, time.Second); err == nil {
		conn.Close()
		return fmt.Errorf("another daemon answers at %s; stop it, or choose another --socket", path)
	}
	return os.Remove(path)
}

// listenSocket lets in the daemon's user and group.
func listenSocket(path string) (net.Listener, error) {
	listener, err := net.Listen("unix", path)
	if err != nil {
		return nil, fmt.Errorf("%w; choose another --socket", err)
	}
	if err := os.Chmod(path, 0o660); err != nil {
		listener.Close()
		return nil, err
	}
	return listener, nil
}
