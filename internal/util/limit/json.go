package limit

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"unicode/utf8"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/util/httpjson"
)

// TooLarge is the 413 for something that is over a limit.
func TooLarge(what, format string, args ...any) error {
	limit := fmt.Sprintf(format, args...)
	return httpjson.Errorf(http.StatusRequestEntityTooLarge, "%s is over the limit of %s; send less", what, limit)
}

// BadBody makes a 400 of an error from reading a body, unless it is nil or a refusal already.
func BadBody(err error) error {
	if _, refused := errors.AsType[*api.Error](err); refused || err == nil {
		return err
	}
	if tooLarge, ok := errors.AsType[*http.MaxBytesError](err); ok {
		return TooLarge("the request", "%s", sizeText(tooLarge.Limit))
	}
	return httpjson.Errorf(http.StatusBadRequest, "bad request body: %.300v; see the OpenAPI file for its shape", err)
}

func sizeText(bytes int64) string {
	if bytes%(1<<20) == 0 {
		return fmt.Sprintf("%d MiB", bytes>>20)
	}
	return fmt.Sprintf("%d bytes", bytes)
}

// Length gives the most bytes that a request's body may turn out to have. It refuses
// one that says it has more than most.
func Length(r *http.Request, most int64) (int64, error) {
	if r.ContentLength > most {
		return 0, BadBody(&http.MaxBytesError{Limit: most})
	}
	if r.ContentLength < 0 {
		return most, nil
	}
	return r.ContentLength, nil
}

// CountItems counts the items of all the lists in a JSON text, and refuses more than
// most. Three bytes of text can decode to a struct of hundreds, so in a type without
// maps it is the items that tell the cost. It also refuses text that is not UTF-8,
// which would triple. Other faults are left to the decoder.
func CountItems(what string, text []byte, most int) (int, error) {
	if !utf8.Valid(text) {
		return 0, BadBody(errors.New("it is not UTF-8"))
	}
	const maxDepth = 10_000 // As encoding/json has.
	var open []byte         // The brackets that have not been closed.
	var last byte           // The last one outside strings that was not a space.
	items := 0
	for i := 0; i < len(text); i++ {
		c := text[i]
		if c <= ' ' {
			continue
		}
		inList := len(open) > 0 && open[len(open)-1] == '['
		startsValue := (last == '[' || last == ',') && c != ']'
		if inList && startsValue {
			items++
		}
		switch c {
		case '"':
			i = endOfString(text, i)
		case '[', '{':
			open = append(open, c)
		case ']', '}':
			open = open[:max(0, len(open)-1)]
		}
		last = c
		if items > most {
			return 0, TooLarge(what, "%d items in all of its lists", most)
		}
		if len(open) > maxDepth {
			return 0, TooLarge(what, "%d levels", maxDepth)
		}
	}
	return items, nil
}

// endOfString finds the quote that closes the one at start.
func endOfString(text []byte, start int) int {
	i := start + 1
	for ; i < len(text) && text[i] != '"'; i++ {
		if text[i] == '\\' {
			i++
		}
	}
	return i
}

// QuotedLen gives the bytes that a text takes inside an answer's quotes, which is up to
// six times its length.
func QuotedLen(text string) int {
	quoted, _ := json.Marshal(text) // A string always encodes.
	return len(quoted) - len(`""`)
}

// Name refuses a name that would take more than most bytes of an answer.
func Name(what, name string, most int) error {
	if len(name) > most || QuotedLen(name) > most {
		return httpjson.Errorf(http.StatusBadRequest, "%s is over the limit of %d bytes, as JSON; shorten it", what, most)
	}
	return nil
}
