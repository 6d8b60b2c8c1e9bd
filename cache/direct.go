package cache

import (
	"fmt"
	"os"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

// A directFile is a blob's file, opened again with O_DIRECT. While it is open, the file looks
// mapped (see openElsewhere). So a blob keeps one between uses only during a load, and until it is sealed.
type directFile struct {
	fd    int
	users atomic.Int32
}

func reopenDirect(f *os.File) (*directFile, error) {
	fd, err := unix.Open(fmt.Sprint("/proc/self/fd/", f.Fd()), unix.O_RDWR|unix.O_DIRECT|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	d := &directFile{fd: fd}
	d.users.Store(1)
	return d, nil
}

// release may be called on nil.
func (d *directFile) release() {
	if d != nil && d.users.Add(-1) == 0 {
		unix.Close(d.fd)
	}
}

// openDirect gives the blob's directFile, which needs one release.
func (b *Blob) openDirect() (*directFile, error) {
	b.fileMu.Lock()
	defer b.fileMu.Unlock()
	return b.openDirectLocked()
}

// openDirectLocked is openDirect. b.fileMu is held, as for closeDirectLocked.
func (b *Blob) openDirectLocked() (_ *directFile, err error) {
	b.mu.Lock()
	keeps := !b.sealed && len(b.followers) > 0
	b.mu.Unlock()
	if !keeps {
		return reopenDirect(b.file)
	}
	if b.direct == nil {
		if b.direct, err = reopenDirect(b.file); err != nil {
			return nil, err
		}
	}
	b.direct.users.Add(1)
	return b.direct, nil
}

func (b *Blob) closeDirectLocked() {
	b.direct.release()
	b.direct = nil
}
