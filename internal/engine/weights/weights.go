// Package weights reads the headers of safetensors and GGUF files, and shard
// indexes. It trusts no length that it reads: memory grows only with bytes that
// are really there, and within the limits below.
package weights

import (
	"bufio"
	"fmt"
	"io"
	"math/bits"
	"path"
	"strings"
)

// Limits on a header. A file beyond them is still served; it only loses
// model-aware prefetch.
const (
	MaxHeaderBytes = 100_000_000 // The safetensors format's own limit; GGUF gets the same.
	MaxTensors     = 200_000
	MaxDims        = 16
	MaxNameBytes   = 1024
	maxValueBytes  = 8 << 20 // One JSON string, such as an entry of __metadata__.
	maxGGUFKeys    = 65536
)

// A Format is a kind of weights file that this package can read.
type Format string

// The formats.
const (
	Safetensors Format = "safetensors"
	GGUF        Format = "gguf"
)

// FormatOf gives the format that a file's name promises, or "".
func FormatOf(name string) Format {
	switch f := Format(strings.ToLower(strings.TrimPrefix(path.Ext(name), "."))); f {
	case Safetensors, GGUF:
		return f
	}
	return ""
}

// A Header describes one weights file.
type Header struct {
	Format    Format
	DataStart int64    // Where the header ends and tensor data begins.
	Tensors   []Tensor // By offset. They lie inside the file and do not overlap.
	Parts     int      // GGUF: how many files the model is split over; 0 if not stated.
}

// A Tensor is one array in a file.
type Tensor struct {
	Name   string
	DType  string  // As the format names it. It may be newer than this package.
	Shape  []int64 // Outermost first.
	Offset int64   // From the start of the file.
	Size   int64   // In bytes. For an unknown GGUF type, up to the next tensor.
}

// Parse reads the header of a file of the given size from r, which is at its
// first byte. It reads at most 64 KiB beyond the header.
func Parse(format Format, r io.Reader, size int64) (*Header, error) {
	in := bufio.NewReaderSize(io.LimitReader(r, size), 64<<10)
	if start, _ := in.Peek(24); strings.HasPrefix(string(start), "version https://git-lfs") {
		return nil, fmt.Errorf("it is a Git LFS pointer, not weights; run `git lfs pull` and upload the real file")
	}
	if format == GGUF {
		return parseGGUF(in, size)
	}
	return parseSafetensors(in, size)
}

// product multiplies the factors, and reports whether the result fits.
func product(start int64, factors []int64) (int64, bool) {
	n := uint64(start)
	for _, f := range factors {
		hi, lo := bits.Mul64(n, uint64(f))
		if f < 0 || hi != 0 || lo >= 1<<62 {
			return 0, false
		}
		n = lo
	}
	return int64(n), true
}

func errCut(t Tensor, size int64) error {
	return fmt.Errorf("tensor %q ends at byte %d but the file has %d; it is cut short, so upload it again", t.Name, t.Offset+t.Size, size)
}

// Known reports whether either format's dtype of that name is known here.
func Known(dtype string) bool {
	for _, kind := range ggmlTypes {
		if kind.name == dtype {
			return true
		}
	}
	return dtypeBits[dtype] > 0
}

// Bytes gives the size of a tensor whose elements are each a whole number of bytes.
// ok is false for any other dtype, or an impossible shape.
func Bytes(dtype string, shape []int64) (n int64, ok bool) {
	if width := dtypeBits[dtype]; width > 0 && width%8 == 0 {
		return product(width/8, shape)
	}
	return 0, false
}
