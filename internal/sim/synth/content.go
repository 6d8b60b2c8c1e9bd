// Package synth makes model files of real shapes and any size, whose bytes are
// computed instead of stored. The demo, the benchmark and the tests serve them.
package synth

import (
	"bytes"
	"io"
	"iter"
	"math/rand/v2"
	"sync"
)

// Each 256 KiB of a file is a slice of one pool of noise, at a place that the
// seed and the offset pick. That costs no CPU, which the daemon under test needs,
// and still no compressor with a window under many megabytes can shrink it.
const (
	poolSize  = 32 << 20
	pieceSize = 256 << 10
)

// pool has no zero byte, so that a hole can never pass for data.
var pool = sync.OnceValue(func() []byte {
	noise := make([]byte, poolSize)
	_, _ = rand.NewChaCha8([32]byte{}).Read(noise) // It never fails.
	for rest := noise; ; {
		i := bytes.IndexByte(rest, 0)
		if i < 0 {
			return noise
		}
		rest[i], rest = 0xa5, rest[i+1:]
	}
})

// Content is the bytes of one file: Head, then noise up to Size.
type Content struct {
	Head []byte
	Size int64
	Seed uint64
}

// Bytes returns the Content that is exactly data.
func Bytes(data []byte) Content { return Content{Head: data, Size: int64(len(data))} }

// Noise returns size bytes that differ for each seed.
func Noise(size int64, seed uint64) Content { return Content{Size: size, Seed: seed} }

// Pieces yields bytes [off, off+n), cut to the size, in slices that must not be changed.
func (c Content) Pieces(off, n int64) iter.Seq[[]byte] {
	return func(yield func([]byte) bool) {
		for at, end := off, min(off+n, c.Size); at < end; {
			var piece []byte
			if head := int64(len(c.Head)); at < head {
				piece = c.Head[at:min(head, at+pieceSize)]
			} else {
				start := int64(mix(mix(c.Seed)+uint64(at/pieceSize)) % (poolSize - pieceSize))
				piece = pool()[start+at%pieceSize : start+pieceSize]
			}
			piece = piece[:min(int64(len(piece)), end-at)]
			at += int64(len(piece))
			if !yield(piece) {
				return
			}
		}
	}
}

// mix is the finaliser of SplitMix64.
func mix(x uint64) uint64 {
	x += 0x9e3779b97f4a7c15
	x = (x ^ x>>30) * 0xbf58476d1ce4e5b9
	x = (x ^ x>>27) * 0x94d049bb133111eb
	return x ^ x>>31
}

// ReadAt implements io.ReaderAt.
func (c Content) ReadAt(p []byte, off int64) (n int, err error) {
	for piece := range c.Pieces(off, int64(len(p))) {
		n += copy(p[n:], piece)
	}
	if n < len(p) {
		err = io.EOF
	}
	return n, err
}

// Reader reads the content from its start.
func (c Content) Reader() io.Reader { return io.NewSectionReader(c, 0, c.Size) }

// Matches reports whether p is the content at off.
func (c Content) Matches(p []byte, off int64) bool {
	for piece := range c.Pieces(off, int64(len(p))) {
		if !bytes.Equal(piece, p[:len(piece)]) {
			return false
		}
		p = p[len(piece):]
	}
	return len(p) == 0
}
