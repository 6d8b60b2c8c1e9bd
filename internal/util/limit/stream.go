package limit

import (
	"encoding/json"
	"fmt"
	"io"
)

// MaxValue is the most text that a Stream holds at once. No Kubernetes object is larger.
const MaxValue = 3 << 20

// A Stream reads a JSON text of any length one value at a time, so that only what the
// caller keeps takes memory.
type Stream struct {
	in     *json.Decoder
	source *window
}

// A window reads no further than end.
type window struct {
	io.Reader
	offset, end int64
}

func (w *window) Read(p []byte) (int, error) {
	if w.offset >= w.end {
		return 0, TooLarge("one object in the request", "%d MiB", MaxValue>>20)
	}
	n, err := w.Reader.Read(p[:min(int64(len(p)), w.end-w.offset)])
	w.offset += int64(n)
	return n, err
}

// NewStream returns a stream that is before the text's first value.
func NewStream(text io.Reader) *Stream {
	source := &window{Reader: text}
	return &Stream{in: json.NewDecoder(source), source: source}
}

// slide allows MaxValue more bytes from where the decoder has got to.
func (s *Stream) slide() { s.source.end = s.in.InputOffset() + MaxValue }

// Decode reads the next value into v.
func (s *Stream) Decode(v any) error {
	s.slide()
	return s.in.Decode(v)
}

type ignored struct{}

func (*ignored) UnmarshalJSON([]byte) error { return nil }

// Skip passes over the next value.
func (s *Stream) Skip() error { return s.Decode(new(ignored)) }

// Object reads an object, or null. field must read or skip the value of each key.
func (s *Stream) Object(field func(key string) error) error {
	return s.within('{', func() error {
		token, err := s.in.Token()
		if err != nil {
			return err
		}
		key, _ := token.(string)
		return field(key)
	})
}

// List reads a list, or null. item must read or skip one value.
func (s *Stream) List(item func() error) error { return s.within('[', item) }

func (s *Stream) within(bracket json.Delim, next func() error) error {
	s.slide()
	token, err := s.in.Token()
	if err != nil || token == nil {
		return err
	}
	if token != bracket {
		return fmt.Errorf("expected %v at byte %d", bracket, s.in.InputOffset())
	}
	for s.slide(); s.in.More(); s.slide() {
		if err := next(); err != nil {
			return err
		}
	}
	_, err = s.in.Token() // The closing bracket, or why More found no more.
	return err
}
