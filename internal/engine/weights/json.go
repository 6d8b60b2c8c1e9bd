package weights

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
)

var errLongValue = fmt.Errorf("a value is longer than the limit of %d bytes", maxValueBytes)

// A jsonStream decodes a document piece by piece, so that a header of 100 MB
// never sits in memory.
type jsonStream struct {
	*json.Decoder
	src  io.Reader
	read int64
}

func newJSONStream(r io.Reader) *jsonStream {
	s := &jsonStream{src: r}
	s.Decoder = json.NewDecoder(s)
	s.UseNumber()
	return s
}

// Read feeds the decoder, and stops it from buffering one endless value.
func (s *jsonStream) Read(p []byte) (int, error) {
	if s.read-s.InputOffset() > maxValueBytes {
		return 0, errLongValue
	}
	n, err := s.src.Read(p)
	s.read += int64(n)
	return n, err
}

// object calls member with each key of the next value, which must be an object.
// member consumes that key's value.
func (s *jsonStream) object(member func(key string) error) error {
	if t, err := s.Token(); err != nil {
		return err
	} else if t != json.Delim('{') {
		return errors.New("expected a JSON object")
	}
	for s.More() {
		t, err := s.Token()
		if err != nil {
			return err
		}
		key, _ := t.(string)
		if len(key) > MaxNameBytes {
			return fmt.Errorf("a name is longer than the limit of %d bytes", MaxNameBytes)
		}
		if err := member(key); err != nil {
			return err
		}
	}
	_, err := s.Token()
	return err
}

// maxDepth limits the nesting of JSON values that are passed over.
const maxDepth = 16

// skip consumes the next value.
func (s *jsonStream) skip() error {
	for depth := 0; ; {
		t, err := s.Token()
		switch {
		case err != nil:
			return err
		case t == json.Delim('{') || t == json.Delim('['):
			depth++
			if depth > maxDepth {
				return fmt.Errorf("values are nested deeper than the limit of %d", maxDepth)
			}
		case t == json.Delim('}') || t == json.Delim(']'):
			depth--
		}
		if depth == 0 {
			return nil
		}
	}
}

// integers consumes an array of at most MaxDims whole numbers.
func (s *jsonStream) integers() ([]int64, error) {
	if t, err := s.Token(); err != nil || t != json.Delim('[') {
		return nil, cmp.Or(err, errors.New("expected an array"))
	}
	list := []int64{}
	for s.More() {
		var n int64
		if err := s.Decode(&n); err != nil {
			return nil, err
		}
		list = append(list, n)
		if n < 0 || len(list) > MaxDims {
			return nil, fmt.Errorf("expected at most %d numbers, none negative", MaxDims)
		}
	}
	_, err := s.Token()
	return list, err
}
