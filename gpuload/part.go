package gpuload

// Where a rank's bytes lie in a file. This is arithmetic only.

import (
	"cmp"
	"slices"
)

// minGap is the fewest unwanted bytes that are worth a second read to skip.
const minGap = 64 << 10

// An extent is bytes [off, end) of a file.
type extent struct{ off, end int64 }

// A part is what one rank takes of a tensor: a run of bytes from each of its rows.
// The runs lie end to end in the arena. A part is never empty.
type part struct {
	to, bytes         int64 // In the arena.
	from, run, stride int64 // In the file.
}

// fileOffset gives the place in the file of the part's byte i.
func (p part) fileOffset(i int64) int64 { return p.from + i/p.run*p.stride + i%p.run }

// bytesBefore counts the part's bytes that lie before an offset in the file.
func (p part) bytesBefore(off int64) int64 {
	past := max(0, off-p.from)
	return min(p.bytes, past/p.stride*p.run+min(past%p.stride, p.run))
}

// A piece is bytes [first, end) of a part, and fits in a stage.
type piece struct {
	part
	first, end int64
}

// piecesIn gives the bytes of parts that lie in an extent. The parts are in their file's order.
func piecesIn(parts []part, e extent) (pieces []piece) {
	start, _ := slices.BinarySearchFunc(parts, e.off, func(p part, off int64) int {
		return cmp.Compare(p.fileOffset(p.bytes-1), off)
	})
	for _, p := range parts[start:] {
		if p.from >= e.end {
			break
		}
		end := p.bytesBefore(e.end)
		for first := p.bytesBefore(e.off); first < end; first += stageBytes {
			pieces = append(pieces, piece{p, first, min(first+stageBytes, end)})
		}
	}
	return pieces
}

// runEnd gives the end of the run that has byte i, or of the piece if that comes first.
func (p piece) runEnd(i int64) int64 { return min(p.end, (i/p.run+1)*p.run) }

// appendExtents adds what must be read to get the piece.
func (p piece) appendExtents(list []extent) []extent {
	if p.stride-p.run < minGap {
		return append(list, extent{p.fileOffset(p.first), p.fileOffset(p.end-1) + 1})
	}
	for i := p.first; i < p.end; i = p.runEnd(i) {
		off := p.fileOffset(i)
		list = append(list, extent{off, off + p.runEnd(i) - i})
	}
	return list
}

// gather copies the piece to the start of out. in has the file's bytes from offset base on.
func (p piece) gather(out, in []byte, base int64) {
	for i := p.first; i < p.end; i = p.runEnd(i) {
		copy(out[i-p.first:p.runEnd(i)-p.first], in[p.fileOffset(i)-base:])
	}
}

// merge sorts extents, and joins those that overlap or are less than minGap apart.
func merge(list []extent) (merged []extent) {
	slices.SortFunc(list, func(a, b extent) int { return cmp.Compare(a.off, b.off) })
	for _, e := range list {
		last := len(merged) - 1
		if last >= 0 && e.off-merged[last].end < minGap {
			merged[last].end = max(merged[last].end, e.end)
		} else {
			merged = append(merged, e)
		}
	}
	return merged
}
