package access

import (
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"net/http"

	"stoke.dev/stoke/internal/util/httpjson"
	"stoke.dev/stoke/internal/util/limit"
	"stoke.dev/stoke/internal/util/units"
)

// A Body is the limits of a route's request body.
type Body struct {
	Bytes  int64
	Items  int   // In all of its lists.
	Growth int64 // The most memory that a byte of it takes, while it is read and once it is decoded.
}

// Read reserves the memory for an admitted request's body, and then has decode read it.
// Its errors are refusals.
func (b Body) Read(w http.ResponseWriter, r *http.Request, decode func(io.Reader) error) error {
	length, err := limit.Length(r, b.Bytes)
	if err != nil {
		return err
	}
	if err := ReserveWork(r.Context(), length*b.Growth); err != nil {
		return err
	}
	done := httpjson.LimitRead(w)
	err = decode(http.MaxBytesReader(w, r.Body, b.Bytes))
	if err == nil { // Otherwise net/http waits for the rest of the body, and that wait needs the deadline too.
		done()
	}
	return limit.BadBody(err)
}

// ReadJSON is Read of a JSON text into v, as DecodeJSON does it.
func (b Body) ReadJSON(w http.ResponseWriter, r *http.Request, v any, strict bool) error {
	return b.Read(w, r, func(body io.Reader) error {
		text, err := io.ReadAll(body)
		if err != nil {
			return err
		}
		return b.DecodeJSON("the request", text, v, strict)
	})
}

// DecodeJSON decodes a text into v if it is within the limits. An empty text leaves v as it
// is. With strict, a field that v lacks is an error, since it is probably a typo.
func (b Body) DecodeJSON(what string, text []byte, v any, strict bool) error {
	if int64(len(text)) > b.Bytes {
		return limit.TooLarge(what, "%s", units.Size(b.Bytes))
	}
	if _, err := limit.CountItems(what, text, b.Items); err != nil {
		return err
	}
	text = bytes.TrimSpace(text)
	if len(text) == 0 {
		return nil
	}
	in := json.NewDecoder(bytes.NewReader(text))
	if strict {
		in.DisallowUnknownFields()
	}
	if err := in.Decode(v); err != nil {
		return err
	}
	if in.InputOffset() < int64(len(text)) {
		return errors.New("text follows the JSON")
	}
	return nil
}
