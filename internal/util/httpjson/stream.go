package httpjson

// Answers whose lists may be long are written a row at a time.

import (
	"bufio"
	"bytes"
	"encoding/json"
	"io"
	"iter"
)

// A Stream is a JSON value that is never whole in memory. Reply writes one as it would any other value.
type Stream func(out *bufio.Writer) error

// Encode writes the value and a newline.
func (s Stream) Encode(w io.Writer) error {
	out := bufio.NewWriter(w)
	if err := s(out); err != nil {
		return err
	}
	_ = out.WriteByte('\n') // A bufio.Writer keeps its first error for Flush.
	return out.Flush()
}

// List is a list of the rows. It stops taking them at the first write that fails.
func List[Row any](rows iter.Seq[Row]) Stream {
	return func(out *bufio.Writer) error {
		var text bytes.Buffer
		encoder := json.NewEncoder(&text)
		current := new(Row) // To pass each row itself would allocate a copy.
		first := true
		_ = out.WriteByte('[')
		for row := range rows {
			text.Reset()
			if !first {
				text.WriteByte(',')
			}
			first = false
			*current = row
			if err := encoder.Encode(current); err != nil {
				return err
			}
			if _, err := out.Write(bytes.TrimSuffix(text.Bytes(), []byte("\n"))); err != nil {
				return err
			}
		}
		return out.WriteByte(']')
	}
}

// A Field is a member of an Object. Its Name needs no escapes.
type Field struct {
	Name  string
	Value Stream
}

// Object is an object with the fields of the struct head, and then these.
func Object(head any, fields ...Field) Stream {
	return func(out *bufio.Writer) error {
		text, err := json.Marshal(head)
		if err != nil {
			return err
		}
		_, _ = out.Write(bytes.TrimSuffix(text, []byte("}")))
		for i, field := range fields {
			if i > 0 || string(text) != "{}" {
				_ = out.WriteByte(',')
			}
			_, _ = out.WriteString(`"` + field.Name + `":`)
			if err := field.Value(out); err != nil {
				return err
			}
		}
		return out.WriteByte('}')
	}
}
