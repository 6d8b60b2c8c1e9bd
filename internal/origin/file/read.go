package file

import (
	"context"
	"fmt"
	"io"
	"os"
	"strings"
	"sync"
	"syscall"

	"stoke.dev/stoke/internal/origin"
)

// A buffer is what a thread reads into. The caller's own will not do: a read that was left
// behind would fill it later.
type buffer [256 << 10]byte

var buffers = sync.Pool{New: func() any { return new(buffer) }}

// Read implements origin.Source.
func (s *Source) Read(ctx context.Context, obj origin.Object, off, n int64) (io.ReadCloser, error) {
	open := func() (*os.File, error) { return s.open(obj) }
	f, err := call(ctx, s.readers, open, func(f *os.File) { f.Close() })
	if err != nil {
		return nil, err
	}
	return origin.Exactly(&body{ctx: ctx, threads: s.readers, f: f, version: obj.Version, off: off}, n), nil
}

// open may hang.
func (s *Source) open(obj origin.Object) (*os.File, error) {
	root, err := s.root()
	if err != nil {
		return nil, err
	}
	defer root.Close()
	f, err := root.OpenFile(obj.Key, os.O_RDONLY|syscall.O_NONBLOCK, 0) // It may have become a pipe.
	if err != nil {
		return nil, explain(err, origin.ErrChanged)
	}
	if err := checkVersion(f, obj.Version); err != nil {
		f.Close()
		return nil, err
	}
	return f, nil
}

// checkVersion may hang.
func checkVersion(f *os.File, want string) error {
	info, err := f.Stat()
	if err != nil {
		return err
	}
	now := version(info)
	if now == want {
		return nil
	}
	sizeAndModTime := now[:strings.LastIndex(now, "-")+1]
	if strings.HasPrefix(want, sizeAndModTime) {
		return fmt.Errorf("only its change time has moved, as after a chmod, a new hard link or `cp -p`: %w", origin.ErrChanged)
	}
	return origin.ErrChanged
}

type body struct {
	ctx     context.Context
	threads threads
	f       *os.File
	version string
	off     int64
}

// A chunk is the first n bytes of a buffer.
type chunk struct {
	buf *buffer
	n   int
}

func (b *body) Read(p []byte) (int, error) {
	off, size := b.off, len(p)
	read := func() (chunk, error) { return b.readAt(off, size) }
	got, err := call(b.ctx, b.threads, read, func(c chunk) { buffers.Put(c.buf) })
	if got.buf == nil {
		return 0, err
	}
	defer buffers.Put(got.buf)
	b.off += int64(got.n)
	return copy(p, got.buf[:got.n]), err
}

// readAt may hang. It checks the version after it reads, since a file can be overwritten
// in place. A writer moves the times before it moves the bytes.
func (b *body) readAt(off int64, size int) (chunk, error) {
	buf := buffers.Get().(*buffer)
	n, err := b.f.ReadAt(buf[:min(size, len(buf))], off)
	if err := checkVersion(b.f, b.version); err != nil {
		return chunk{buf: buf}, err
	}
	return chunk{buf, n}, err
}

// Close does not wait, since a close can hang too. A file that was only read has no error to report.
func (b *body) Close() error {
	go func() {
		_ = b.threads.start(context.Background(), func() { b.f.Close() }) // That context never ends.
	}()
	return nil
}
