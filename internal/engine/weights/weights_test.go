package weights

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"io"
	"slices"
	"strings"
	"testing"

	"stoke.dev/stoke/internal/sim/synth"
)

func safetensors(header string, data int) []byte {
	return slices.Concat(binary.LittleEndian.AppendUint64(nil, uint64(len(header))), []byte(header), make([]byte, data))
}

func parse(format Format, file []byte) (*Header, error) {
	return Parse(format, bytes.NewReader(file), int64(len(file)))
}

func TestSafetensors(t *testing.T) {
	const header = `{"m":{"dtype":"F32","shape":[2,2],"data_offsets":[3,19]},"__metadata__":{"a":"b"},
		"u":{"dtype":"U8","shape":[3],"data_offsets":[0,3]},"none":{"dtype":"F16","shape":[0],"data_offsets":[3,3]},
		"scalar":{"dtype":"F8_E8M0","shape":[],"data_offsets":[19,20]},"new":{"dtype":"F5","shape":[8],"data_offsets":[20,25]}}`
	for _, edge := range []int{64 << 10, 1 << 20} { // The first read, and a cache block.
		for length := edge - 17; length <= edge+9; length++ {
			h, err := parse(Safetensors, safetensors(header+strings.Repeat(" ", length-len(header)), 25))
			if err != nil {
				t.Fatal(err)
			}
			var got []string
			for _, tensor := range h.Tensors {
				got = append(got, fmt.Sprint(tensor.Name, " ", tensor.DType, tensor.Shape, tensor.Offset-int64(8+length), tensor.Size))
			}
			if want := "u U8[3] 0 3,none F16[0] 3 0,m F32[2 2] 3 16,scalar F8_E8M0[] 19 1,new F5[8] 20 5"; strings.Join(got, ",") != want {
				t.Fatalf("got %q", got)
			}
		}
	}
}

func TestBadSafetensors(t *testing.T) {
	u8 := func(name string, n, from, to int) string {
		return fmt.Sprintf(`%q:{"dtype":"U8","shape":[%d],"data_offsets":[%d,%d]}`, name, n, from, to)
	}
	many := make([]string, MaxTensors+1)
	for i := range many {
		many[i] = u8(fmt.Sprint(i), 0, 0, 0)
	}
	for want, file := range map[string][]byte{
		"too few":          []byte("1234"),
		"Git LFS":          []byte("version https://git-lfs.github.com/spec/v1\noid sha256:0"),
		"claims a header":  []byte("\xff\xff\xff\xff\xff\xff\xff\xff{}"),
		"cut short":        safetensors("{"+u8("a", 9, 0, 9)+"}", 5),
		"overlaps":         safetensors("{"+u8("a", 4, 0, 4)+","+u8("b", 4, 2, 6)+"}", 6),
		"gap":              safetensors("{"+u8("a", 4, 1, 5)+"}", 5),
		"follow the last":  safetensors("{}", 1),
		"twice":            safetensors("{"+u8("a", 0, 0, 0)+","+u8("a", 0, 0, 0)+"}", 0),
		"does not take":    safetensors(`{"a":{"dtype":"F32","shape":[4294967296,4294967296],"data_offsets":[0,0]}}`, 0),
		"none negative":    safetensors("{"+u8("a", -1, 0, 0)+"}", 0),
		"nested deeper":    safetensors(`{"__metadata__":`+strings.Repeat("[", 100), 0),
		"value is longer":  safetensors(`{"__metadata__":{"a":"`+strings.Repeat("x", 3*maxValueBytes)+`"}}`, 0),
		"name is longer":   safetensors("{"+u8(strings.Repeat("n", 2000), 0, 0, 0)+"}", 0),
		"limit of 200000":  safetensors("{"+strings.Join(many, ",")+"}", 0),
		"text follows":     safetensors("{}{}", 0),
		"expected a JSON ": safetensors("[]", 0),
	} {
		if _, err := parse(Safetensors, file); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v; want %q", err, want)
		}
	}
}

// gguf writes numbers at their own width, and strings with their length.
func gguf(order binary.ByteOrder, fields ...any) []byte {
	out := []byte("GGUF")
	for _, field := range fields {
		if s, ok := field.(string); ok {
			out, _ = binary.Append(out, order, uint64(len(s)))
			field = []byte(s)
		}
		out, _ = binary.Append(out, order, field)
	}
	return out
}

type (
	u32 = uint32
	u64 = uint64
)

func TestGGUF(t *testing.T) {
	for _, order := range []binary.ByteOrder{binary.LittleEndian, binary.BigEndian} {
		for pad := range 65 { // One of these ends exactly on the alignment.
			head := gguf(order, u32(3), u64(2), u64(3), "general.alignment", u32(4), u32(64), "split.count", u32(2), uint16(3),
				"words", u32(9), u32(8), u64(2), "a", strings.Repeat("b", pad),
				"new", u32(1), u64(7), u32(200), u64(64), "q", u32(2), u64(32), u64(2), u32(2), u64(0))
			start := (len(head) + 63) / 64 * 64
			h, err := parse(GGUF, append(head, make([]byte, start-len(head)+100)...))
			if err != nil {
				t.Fatal(err)
			}
			got, want := fmt.Sprint(h.Parts, h.Tensors), fmt.Sprintf("3 [{q Q4_0 [2 32] %d 36} {new type 200 [7] %d 36}]", start, start+64)
			if got != want {
				t.Fatalf("got %s; want %s", got, want)
			}
		}
	}
	if h, err := parse(GGUF, gguf(binary.LittleEndian, u32(2), u64(0), u64(0))); err != nil || h.DataStart != 24 {
		t.Errorf("a part without tensors gave %+v, %v", h, err)
	}
}

func TestBadGGUF(t *testing.T) {
	for want, fields := range map[string][]any{
		"version 1":      {u32(1), u64(0), u64(0)},
		"over the limit": {u32(3), u64(1 << 60), u64(0)},
		"runs past":      {u32(3), u64(0), u64(1), "k", u32(9), u32(10), u64(1 << 61)},
		"nested":         {u32(3), u64(0), u64(1), "k", u32(9), u32(9), u64(1)},
		"power of two":   {u32(3), u64(0), u64(1), "general.alignment", u32(4), u32(0)},
		"cut short":      {u32(3), u64(1), u64(0), "t", u32(1), u64(99), u32(0), u64(0)},
		"impossible":     {u32(3), u64(1), u64(0), "t", u32(2), u64(1 << 40), u64(1 << 40), u32(0), u64(0)},
	} {
		if _, err := parse(GGUF, gguf(binary.LittleEndian, fields...)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v; want %q", err, want)
		}
	}
}

func TestIndex(t *testing.T) {
	got, err := ParseIndex(
		strings.NewReader("\uFEFF{\"metadata\": {\"n\": [1]},\r\n\"weight_map\": {\"a\": \"y\", \"b\": \"x\", \"c\": \"y\"}}"))
	if err != nil || !slices.Equal(got, []string{"x", "y"}) {
		t.Errorf("got %q, %v", got, err)
	}
	for _, bad := range []string{"", "{}", `{"weight_map": {"a": 1}}`, `{"weight_map": []}`} {
		if got, err := ParseIndex(strings.NewReader(bad)); err == nil {
			t.Errorf("%q gave %q", bad, got)
		}
	}
}

// Whatever parses has its tensors in order, inside the file.
func FuzzParse(f *testing.F) {
	tensors := []synth.Tensor{{Name: "a", Shape: []int64{2, 3}}, {Name: "b", Shape: []int64{32}}}
	for _, c := range []synth.Content{
		synth.Safetensors(tensors, 1), synth.GGUF(tensors, 3, 0, 2, 1), synth.Bytes([]byte(`{"weight_map":{"a":"b"}}`)),
	} {
		file, _ := io.ReadAll(c.Reader())
		f.Add(file)
	}
	f.Fuzz(func(t *testing.T, file []byte) {
		_, _ = ParseIndex(bytes.NewReader(file))
		for _, format := range []Format{Safetensors, GGUF} {
			h, err := parse(format, file)
			if err != nil {
				continue
			}
			at := h.DataStart
			for _, tensor := range h.Tensors {
				if tensor.Offset < at || tensor.Size < 0 || tensor.Offset+tensor.Size > int64(len(file)) {
					t.Fatalf("%+v in a file of %d bytes", tensor, len(file))
				}
				at = tensor.Offset + tensor.Size
			}
		}
	})
}
