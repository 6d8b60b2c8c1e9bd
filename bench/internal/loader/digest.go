package loader

import (
	"encoding/binary"
	"io"
)

// Sum is the checksum of p, which lies at off in shard number shard. The sums of
// any set of pieces that cover a model once add up to the same number, so one
// reference checks every pattern. It runs at the speed of memory, and catches a
// hole, a flipped bit, a misplaced page or another version's bytes.
func Sum(shard int, off int64, p []byte) (sum uint64) {
	const page = 4096
	for len(p) > 0 {
		n := min(len(p), int(page-off%page))
		weight := (uint64(shard)<<40 + uint64(off/page) + 1) * 0x9e3779b97f4a7c15
		sum += (weight ^ weight>>29 | 1) * words(off, p[:n])
		p, off = p[n:], off+int64(n)
	}
	return sum
}

// words adds up p as the file's aligned 64-bit words.
func words(off int64, p []byte) (sum uint64) {
	for ; len(p) > 0 && off%8 != 0; p, off = p[1:], off+1 {
		sum += uint64(p[0]) << (8 * (off % 8))
	}
	var other uint64
	for le := binary.LittleEndian; len(p) >= 64; p = p[64:] {
		sum += le.Uint64(p) + le.Uint64(p[8:]) + le.Uint64(p[16:]) + le.Uint64(p[24:])
		other += le.Uint64(p[32:]) + le.Uint64(p[40:]) + le.Uint64(p[48:]) + le.Uint64(p[56:])
	}
	for i, b := range p {
		sum += uint64(b) << (8 * (i % 8))
	}
	return sum + other
}

// SumAll is the Sum of all of r.
func SumAll(shard int, r io.Reader) (sum uint64, err error) {
	buf := make([]byte, 1<<20)
	for off := int64(0); ; {
		n, err := r.Read(buf)
		sum, off = sum+Sum(shard, off, buf[:n]), off+int64(n)
		if err == io.EOF {
			return sum, nil
		} else if err != nil {
			return 0, err
		}
	}
}
