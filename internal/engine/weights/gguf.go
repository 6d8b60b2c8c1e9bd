package weights

// A GGUF file, versions 2 and 3:
//
//	| "GGUF" | version: u32 | tensors: u64 | keys: u64 |
//	| each key:    name, type: u32, value |
//	| each tensor: name, dims: u32, sizes: u64 (innermost first), type: u32, offset: u64 |
//	| padding to general.alignment | tensor data |
//
// A string is a u64 length and its bytes. The header has no length field.

import (
	"bufio"
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math/bits"
	"slices"
)

// ggmlTypes gives each tensor type's elements and bytes a block.
var ggmlTypes = map[uint64]struct {
	name            string
	elements, bytes int64
}{
	0: {"F32", 1, 4}, 1: {"F16", 1, 2}, 2: {"Q4_0", 32, 18}, 3: {"Q4_1", 32, 20}, 6: {"Q5_0", 32, 22}, 7: {"Q5_1", 32, 24},
	8: {"Q8_0", 32, 34}, 10: {"Q2_K", 256, 84}, 11: {"Q3_K", 256, 110}, 12: {"Q4_K", 256, 144}, 13: {"Q5_K", 256, 176},
	14: {"Q6_K", 256, 210}, 15: {"Q8_K", 256, 292}, 16: {"IQ2_XXS", 256, 66}, 17: {"IQ2_XS", 256, 74},
	18: {"IQ3_XXS", 256, 98}, 19: {"IQ1_S", 256, 50}, 20: {"IQ4_NL", 32, 18}, 21: {"IQ3_S", 256, 110},
	22: {"IQ2_S", 256, 82}, 23: {"IQ4_XS", 256, 136}, 24: {"I8", 1, 1}, 25: {"I16", 1, 2}, 26: {"I32", 1, 4},
	27: {"I64", 1, 8}, 28: {"F64", 1, 8}, 29: {"IQ1_M", 256, 56}, 30: {"BF16", 1, 2}, 34: {"TQ1_0", 256, 54},
	35: {"TQ2_0", 256, 66}, 39: {"MXFP4", 32, 17},
}

const (
	ggufString = 8
	ggufArray  = 9
	sizeUnsaid = -1 // A tensor's size, until the next tensor bounds it.
)

// ggufWidths gives the bytes of each fixed-size value type.
var ggufWidths = map[uint64]uint64{0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}

// A ggufReader remembers its first error, and gives zeros after it.
type ggufReader struct {
	in        *bufio.Reader
	bigEndian bool
	at, limit int64
	err       error
}

func (r *ggufReader) fail(format string, args ...any) {
	r.err = cmp.Or(r.err, fmt.Errorf(format, args...))
}

// advance accounts for count items of the given width, if they can be there.
func (r *ggufReader) advance(count, width uint64) bool {
	if r.err == nil && count > uint64(r.limit-r.at)/width {
		r.fail("it runs past the end of the file, or past the limit of %d bytes", MaxHeaderBytes)
	}
	if r.err == nil {
		r.at += int64(count * width)
	}
	return r.err == nil
}

func (r *ggufReader) uint(width uint64) uint64 {
	var b [8]byte
	if !r.advance(1, width) {
		return 0
	}
	for i := range width {
		b[i], r.err = r.in.ReadByte()
		if r.err != nil {
			return 0
		}
	}
	if r.bigEndian {
		slices.Reverse(b[:width])
	}
	return binary.LittleEndian.Uint64(b[:])
}

func (r *ggufReader) name() string {
	n := r.uint(8)
	if n > MaxNameBytes {
		r.fail("a name is longer than the limit of %d bytes", MaxNameBytes)
	}
	if !r.advance(n, 1) {
		return ""
	}
	b := make([]byte, n)
	_, r.err = io.ReadFull(r.in, b)
	return string(b)
}

// skip passes over count values of one type.
func (r *ggufReader) skip(kind, count uint64) {
	switch width, fixed := ggufWidths[kind]; {
	case fixed:
		if r.advance(count, width) {
			_, r.err = r.in.Discard(int(count * width))
		}
	case kind == ggufString:
		for ; count > 0 && r.err == nil; count-- {
			r.skip(0, r.uint(8))
		}
	case kind == ggufArray:
		r.fail("arrays may not be nested")
	default:
		r.fail("unknown value type %d", kind)
	}
}

func parseGGUF(in *bufio.Reader, size int64) (*Header, error) {
	if magic, err := in.Peek(4); err != nil && !errors.Is(err, io.EOF) {
		return nil, err
	} else if string(magic) != "GGUF" {
		return nil, errors.New(`it does not start with "GGUF"`)
	}
	r := &ggufReader{in: in, limit: min(size, MaxHeaderBytes)}
	r.uint(4)
	version := uint32(r.uint(4))
	r.bigEndian = version&0xffff == 0
	if r.bigEndian {
		version = bits.ReverseBytes32(version)
	}
	if version != 2 && version != 3 {
		r.fail("version %d is not supported; convert the model again", version)
	}
	tensors, keys := r.uint(8), r.uint(8)
	if tensors > MaxTensors || keys > maxGGUFKeys {
		r.fail("%d tensors and %d keys are over the limits of %d and %d", tensors, keys, MaxTensors, maxGGUFKeys)
	}

	h := &Header{Format: GGUF}
	alignment := uint64(32)
	for ; keys > 0 && r.err == nil; keys-- {
		switch key, kind := r.name(), r.uint(4); {
		case kind == ggufArray:
			r.skip(r.uint(4), r.uint(8))
		case key == "general.alignment" && kind == 4:
			alignment = r.uint(4)
			if bits.OnesCount64(alignment) != 1 {
				r.fail("the alignment %d is not a power of two", alignment)
			}
		case key == "split.count" && ggufWidths[kind] > 0:
			h.Parts = int(min(max(r.uint(ggufWidths[kind]), 1), maxShards)) // A merged file says 0.
		default:
			r.skip(kind, 1)
		}
	}
	var names nameSet
	for ; tensors > 0 && r.err == nil; tensors-- {
		t := r.tensor()
		r.err = cmp.Or(r.err, names.add(t.Name))
		h.Tensors = append(h.Tensors, t)
	}
	if r.err != nil {
		return nil, fmt.Errorf("bad GGUF header: %w", r.err)
	}
	// A part without tensors may end before its padding.
	h.DataStart = min(size, (r.at+int64(alignment)-1)&^(int64(alignment)-1))
	if err := placeGGUF(h, size); err != nil {
		return nil, err
	}
	return h, nil
}

func (r *ggufReader) tensor() Tensor {
	t := Tensor{Name: r.name(), Size: sizeUnsaid}
	dims := r.uint(4)
	if dims > MaxDims {
		r.fail("tensor %q has %d dimensions, over the limit of %d", t.Name, dims, MaxDims)
		return t
	}
	t.Shape = make([]int64, dims)
	for i := range t.Shape {
		t.Shape[len(t.Shape)-1-i] = int64(r.uint(8))
	}
	id, offset := r.uint(4), r.uint(8)
	elements, ok := product(1, t.Shape)
	if !ok || elements >= 1<<56 || offset >= 1<<60 {
		r.fail("tensor %q has an impossible shape or offset", t.Name)
	}
	t.Offset, t.DType = int64(offset), fmt.Sprint("type ", id)
	if kind, known := ggmlTypes[id]; known {
		if elements%kind.elements != 0 {
			r.fail("tensor %q does not fill whole %s blocks", t.Name, kind.name)
		}
		t.DType, t.Size = kind.name, elements/kind.elements*kind.bytes
	}
	return t
}

// placeGGUF sorts the tensors, makes their offsets absolute and checks them.
func placeGGUF(h *Header, size int64) error {
	slices.SortStableFunc(h.Tensors, func(a, b Tensor) int {
		return cmp.Or(cmp.Compare(a.Offset, b.Offset), cmp.Compare(uint64(a.Size), uint64(b.Size)))
	})
	next := size
	for i := len(h.Tensors) - 1; i >= 0; i-- {
		t := &h.Tensors[i]
		t.Offset += h.DataStart
		if t.Size == sizeUnsaid {
			t.Size = max(0, next-t.Offset)
		}
		if t.Offset+t.Size > size {
			return errCut(*t, size)
		} else if t.Offset+t.Size > next {
			return fmt.Errorf("tensor %q overlaps the one after it", t.Name)
		}
		next = t.Offset
	}
	return nil
}
