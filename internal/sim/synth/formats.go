package synth

import (
	"encoding/binary"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
)

// A Tensor is a BF16 array.
type Tensor struct {
	Name  string
	Shape []int64
}

func (t Tensor) size() int64 {
	n := int64(2)
	for _, d := range t.Shape {
		n *= d
	}
	return n
}

// Safetensors lays tensors out as the reference writer does: by name as text.
func Safetensors(tensors []Tensor, seed uint64) Content {
	var header strings.Builder
	header.WriteString(`{"__metadata__":{"format":"pt"}`)
	var at int64
	for _, t := range slices.SortedFunc(slices.Values(tensors), func(a, b Tensor) int { return strings.Compare(a.Name, b.Name) }) {
		shape, _ := json.Marshal(append([]int64{}, t.Shape...))
		fmt.Fprintf(&header, `,%q:{"dtype":"BF16","shape":%s,"data_offsets":[%d,%d]}`, t.Name, shape, at, at+t.size())
		at += t.size()
	}
	header.WriteString("}")
	header.WriteString(strings.Repeat(" ", -header.Len()&7))
	head := append(binary.LittleEndian.AppendUint64(nil, uint64(header.Len())), header.String()...)
	return Content{Head: head, Size: int64(len(head)) + at, Seed: seed}
}

// GGUF lays tensors out in the order given, after a vocabulary of that many
// tokens, as part number part (from 0) of parts.
func GGUF(tensors []Tensor, tokens, part, parts int, seed uint64) Content {
	const alignment, u16, text, array, bf16 = 32, 2, 8, 9, 30
	le := binary.LittleEndian
	head := le.AppendUint64(le.AppendUint64(le.AppendUint32([]byte("GGUF"), 3), uint64(len(tensors))), 4)
	str := func(s string) { head = append(le.AppendUint64(head, uint64(len(s))), s...) }
	key := func(name string, kind uint32) { str(name); head = le.AppendUint32(head, kind) }
	key("general.architecture", text)
	str("llama")
	key("split.no", u16)
	head = le.AppendUint16(head, uint16(part))
	key("split.count", u16)
	head = le.AppendUint16(head, uint16(parts))
	key("tokenizer.ggml.tokens", array)
	head = le.AppendUint64(le.AppendUint32(head, text), uint64(tokens))
	for i := range tokens {
		str(fmt.Sprint("token", i))
	}
	var at int64
	for _, t := range tensors {
		str(t.Name)
		head = le.AppendUint32(head, uint32(len(t.Shape)))
		for _, d := range slices.Backward(t.Shape) {
			head = le.AppendUint64(head, uint64(d))
		}
		head = le.AppendUint64(le.AppendUint32(head, bf16), uint64(at))
		at += t.size() + -t.size()&(alignment-1)
	}
	head = append(head, make([]byte, -len(head)&(alignment-1))...)
	return Content{Head: head, Size: int64(len(head)) + at, Seed: seed}
}
