package weights

// A safetensors file:
//
//	| N: u64, little-endian | N bytes of JSON | tensor data, with no gaps |
//
// The JSON maps each name to {dtype, shape, data_offsets}, and "__metadata__"
// to free text. Offsets count from the start of the data.

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"slices"
)

var dtypeBits = map[string]int64{
	"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6,
	"BOOL": 8, "U8": 8, "I8": 8, "F8_E5M2": 8, "F8_E4M3": 8, "F8_E8M0": 8, "F8_E4M3FNUZ": 8, "F8_E5M2FNUZ": 8,
	"I16": 16, "U16": 16, "F16": 16, "BF16": 16,
	"I32": 32, "U32": 32, "F32": 32,
	"C64": 64, "F64": 64, "I64": 64, "U64": 64,
}

// maxNamesBytes bounds all of a header's names together.
const maxNamesBytes = 24 << 20

// A nameSet has the tensor names of one file so far, to refuse repeats and too many.
type nameSet struct {
	seen  map[string]bool
	bytes int
}

func (r *nameSet) add(name string) error {
	if r.seen == nil {
		r.seen = map[string]bool{}
	}
	if r.seen[name] {
		return fmt.Errorf("tensor %q appears twice", name)
	}
	r.seen[name] = true
	r.bytes += len(name)
	if len(r.seen) > MaxTensors || r.bytes > maxNamesBytes {
		return fmt.Errorf("it is over the limit of %d tensors or %d bytes of names", MaxTensors, maxNamesBytes)
	}
	return nil
}

func parseSafetensors(in io.Reader, size int64) (*Header, error) {
	if size < 8 {
		return nil, fmt.Errorf("it has %d bytes, too few for a safetensors header", size)
	}
	var length uint64
	if err := binary.Read(in, binary.LittleEndian, &length); err != nil {
		return nil, err
	}
	if length > MaxHeaderBytes || int64(length) > size-8 {
		return nil, fmt.Errorf("it claims a header of %d bytes, in a file of %d and with a limit of %d; it is not safetensors, or is damaged",
			length, size, MaxHeaderBytes)
	}
	h := &Header{Format: Safetensors, DataStart: 8 + int64(length)}
	s := newJSONStream(io.LimitReader(in, int64(length)))
	var names nameSet
	err := s.object(func(name string) error {
		if name == "__metadata__" {
			return s.skip()
		}
		if err := names.add(name); err != nil {
			return err
		}
		t, err := readTensor(s)
		if err != nil {
			return fmt.Errorf("tensor %q: %w", name, err)
		}
		t.Name, t.Offset = name, t.Offset+h.DataStart
		h.Tensors = append(h.Tensors, t)
		return nil
	})
	if err != nil {
		return nil, fmt.Errorf("bad safetensors header: %w", err)
	}
	if _, err := s.Token(); !errors.Is(err, io.EOF) {
		return nil, fmt.Errorf("bad safetensors header: %w", cmp.Or(err, errors.New("text follows the JSON")))
	}
	if err := checkCover(h, size); err != nil {
		return nil, err
	}
	return h, nil
}

func readTensor(s *jsonStream) (Tensor, error) {
	var t Tensor
	var span []int64
	err := s.object(func(key string) (err error) {
		switch key {
		case "dtype":
			err = s.Decode(&t.DType)
		case "shape":
			t.Shape, err = s.integers()
		case "data_offsets":
			span, err = s.integers()
		default:
			err = s.skip()
		}
		return err
	})
	if err != nil {
		return t, err
	}
	hasDType := t.DType != "" && len(t.DType) <= 32
	hasSpan := len(span) == 2 && span[0] <= span[1] && span[1] < 1<<62
	if !hasDType || t.Shape == nil || !hasSpan {
		return t, errors.New("it needs a dtype, a shape and two rising data_offsets")
	}
	t.Offset, t.Size = span[0], span[1]-span[0]
	if width, known := dtypeBits[t.DType]; known {
		if n, ok := product(width, t.Shape); !ok || n%8 != 0 || n/8 != t.Size {
			return t, fmt.Errorf("%s of shape %v does not take %d bytes", t.DType, t.Shape, t.Size)
		}
	}
	return t, nil
}

// checkCover sorts the tensors, and checks that they cover the data exactly.
func checkCover(h *Header, size int64) error {
	slices.SortStableFunc(h.Tensors, func(a, b Tensor) int {
		return cmp.Or(cmp.Compare(a.Offset, b.Offset), cmp.Compare(a.Size, b.Size))
	})
	at := h.DataStart
	for _, t := range h.Tensors {
		switch {
		case t.Offset < at:
			return fmt.Errorf("tensor %q overlaps the one before it", t.Name)
		case t.Offset > at:
			return fmt.Errorf("there is a gap before tensor %q", t.Name)
		}
		at += t.Size
		if at > size {
			return errCut(t, size)
		}
	}
	if at != size {
		return fmt.Errorf("%d bytes follow the last tensor", size-at)
	}
	return nil
}
