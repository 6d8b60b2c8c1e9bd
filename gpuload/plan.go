package gpuload

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"regexp"
	"slices"

	"stoke.dev/stoke/internal/engine/weights"
)

// alignment suits every dtype, and the widest loads of a GPU.
const alignment = 256

// A Tensor is one array in an arena.
type Tensor struct {
	Name, DType   string
	Shape         []int64
	Offset, Bytes int64

	// Component is the folder of the tensor's file, such as "unet"; empty at the top of
	// the model. If any two components share a name, every Name starts with its
	// Component and a slash, except at the top. Otherwise each Name is its file's.
	Component string
}

// A table is an arena's tensors.
type table struct {
	tensors []Tensor
	names   map[string]bool
	size    int64
}

func (t *table) add(tensor Tensor) (Tensor, error) {
	if t.names == nil {
		t.names = map[string]bool{}
	}
	if t.names[tensor.Name] {
		return tensor, fmt.Errorf("tensor %q appears twice", tensor.Name)
	}
	tensor.Offset = (t.size + alignment - 1) / alignment * alignment
	t.names[tensor.Name], t.tensors, t.size = true, append(t.tensors, tensor), tensor.Offset+tensor.Bytes
	return tensor, nil
}

// Slicing asks for one tensor-parallel rank's part. The zero value is the whole model.
type Slicing struct {
	Rank, Ranks int
	Rules       []Rule // The first that matches a tensor's name applies. Nil means those of Llama.
}

// A Rule cuts tensors evenly along one dimension. One that lacks it is kept whole.
type Rule struct {
	Match string // A regular expression.
	Dim   int
}

var llamaRules = []Rule{{`\b(q|k|v|gate|up)_proj\b|\bembed_tokens\b|\blm_head\b`, 0}, {`\b(o|down)_proj\b`, 1}}

func (s Slicing) variant() string {
	switch {
	case s.Ranks < 2:
		return ""
	case s.Rules == nil:
		return fmt.Sprintf("%s%d-of-%d", rankPrefix, s.Rank, s.Ranks)
	}
	sum := sha256.Sum256(fmt.Appendf(nil, "%#v", s.Rules))
	return fmt.Sprintf("%s%d-of-%d-%x", rankPrefix, s.Rank, s.Ranks, sum[:8])
}

const rankPrefix = "rank-"

// compile gives the dimension to cut a tensor along, or -1.
func (s Slicing) compile() (func(weights.Tensor) int, error) {
	if s.Rank < 0 || s.Rank >= max(s.Ranks, 1) {
		return nil, &Error{Invalid, fmt.Sprintf("rank %d is not one of %d ranks; count from 0", s.Rank, s.Ranks)}
	}
	rules := s.Rules
	if rules == nil {
		rules = llamaRules
	}
	patterns := make([]*regexp.Regexp, len(rules))
	for i, rule := range rules {
		var err error
		patterns[i], err = regexp.Compile(rule.Match)
		if err != nil || rule.Dim < 0 {
			return nil, &Error{Invalid, fmt.Sprintf("the rule %q needs a valid regular expression, and a dimension from 0", rule.Match)}
		}
	}
	return func(t weights.Tensor) int {
		i := slices.IndexFunc(patterns, func(p *regexp.Regexp) bool { return p.MatchString(t.Name) })
		if s.Ranks < 2 || i < 0 || rules[i].Dim >= len(t.Shape) {
			return -1
		}
		return rules[i].Dim
	}, nil
}

// sequential reads a File from its start, and remembers a failure to get bytes.
type sequential struct {
	ctx context.Context
	File
	off int64
	err error
}

func (r *sequential) Read(p []byte) (int, error) {
	p = p[:min(int64(len(p)), r.Size()-r.off)]
	if len(p) == 0 {
		return 0, io.EOF
	}
	r.err = r.ReadAt(r.ctx, p, r.off)
	if r.err != nil {
		return 0, r.err
	}
	r.off += int64(len(p))
	return len(p), nil
}

// plan lays out one rank of a checkpoint, and gives the parts that it takes of each file, in the file's order.
func plan(headers []header, slicing Slicing) (*table, [][]part, error) {
	dimOf, err := slicing.compile()
	if err != nil {
		return nil, nil, err
	}
	t := &table{}
	parts := make([][]part, len(headers))
	for i, h := range headers {
		for _, source := range h.tensors {
			tensor, p, err := cut(source, dimOf(source), slicing)
			if err != nil {
				return nil, nil, cannotLoad(h.file, err)
			}
			tensor.Component = h.component
			tensor, err = t.add(tensor)
			if err != nil {
				return nil, nil, cannotLoad(h.file, err)
			}
			p.to = tensor.Offset
			if p.bytes > 0 {
				parts[i] = append(parts[i], p)
			}
		}
	}
	return t, parts, nil
}

// readHeaders gives each file's tensors, under the names that they have in an arena.
func readHeaders(ctx context.Context, names []string, files []File) ([]header, error) {
	var headers []header
	for i, f := range files {
		h, err := readHeader(ctx, names[i], f)
		if err != nil {
			return nil, err
		}
		headers = append(headers, h)
	}
	if componentsShareAName(headers) {
		prefixComponents(headers)
	}
	return headers, nil
}

func readHeader(ctx context.Context, name string, f File) (header, error) {
	format := weights.FormatOf(name)
	if format == "" {
		return header{}, cannotLoad(name, errors.New("only safetensors and GGUF can be loaded; convert it"))
	}
	in := &sequential{ctx: ctx, File: f}
	parsed, err := weights.Parse(format, in, f.Size())
	if in.err != nil {
		return header{}, in.err
	}
	if err != nil {
		return header{}, cannotLoad(name, err)
	}
	return header{file: name, component: componentOf(name), tensors: parsed.Tensors}, nil
}

func cannotLoad(file string, err error) error {
	return &Error{Invalid, fmt.Sprintf("cannot load %s: %v", file, err)}
}

// cut gives one rank's slice of a tensor, which has no place in an arena yet.
func cut(t weights.Tensor, dim int, s Slicing) (Tensor, part, error) {
	if !weights.Known(t.DType) {
		return Tensor{}, part{}, fmt.Errorf("tensor %q has the unknown dtype %q; upgrade Stoke, or read it through the mount", t.Name, t.DType)
	}
	slice := Tensor{Name: t.Name, DType: t.DType, Shape: t.Shape, Bytes: t.Size}
	if dim < 0 || t.Size == 0 {
		return slice, part{bytes: t.Size, from: t.Offset, run: t.Size, stride: t.Size}, nil
	}
	ranks := int64(s.Ranks)
	_, plain := weights.Bytes(t.DType, nil)
	if !plain || t.Shape[dim]%ranks != 0 {
		return Tensor{}, part{}, fmt.Errorf("tensor %q, %s of shape %v, does not split evenly over %d ranks; pass other rules",
			t.Name, t.DType, t.Shape, ranks)
	}
	slice.Shape = slices.Clone(t.Shape)
	slice.Shape[dim] /= ranks
	slice.Bytes /= ranks
	stride, _ := weights.Bytes(t.DType, t.Shape[dim:])
	run := stride / ranks
	return slice, part{bytes: slice.Bytes, from: t.Offset + int64(s.Rank)*run, run: run, stride: stride}, nil
}
