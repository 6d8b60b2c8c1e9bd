// Package httpjson is the plumbing that Stoke's servers share: bounded connections and
// requests, answers that are streamed, and errors that are always JSON.
package httpjson

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"time"

	"stoke.dev/stoke/api"
)

// Errorf returns an error that is answered with the given status.
func Errorf(status int, format string, args ...any) error {
	return &api.Error{Status: status, Message: fmt.Sprintf(format, args...)}
}

// transferLimit is how long a body may take to arrive, and an answer to be taken.
const transferLimit = 30 * time.Second

// LimitWrite starts the time that the caller has to take its answer.
func LimitWrite(w http.ResponseWriter) {
	_ = http.NewResponseController(w).SetWriteDeadline(time.Now().Add(transferLimit)) // A test's writer has no deadlines.
}

// LimitRead starts the time that the caller has to send its body. Call done once the body has been read.
func LimitRead(w http.ResponseWriter) (done func()) {
	control := http.NewResponseController(w)
	_ = control.SetReadDeadline(time.Now().Add(transferLimit))
	return func() { _ = control.SetReadDeadline(time.Time{}) }
}

// Reply writes v, or err if it is not nil.
func Reply(w http.ResponseWriter, v any, err error) {
	LimitWrite(w)
	w.Header().Set("Content-Type", "application/json")
	if err != nil {
		refusal, ok := errors.AsType[*api.Error](err)
		if !ok {
			refusal = &api.Error{Status: http.StatusInternalServerError, Message: err.Error()}
		}
		w.WriteHeader(refusal.Status)
		v = refusal
	}
	if stream, ok := v.(Stream); ok {
		_ = stream.Encode(w) // The caller has gone.
		return
	}
	_ = json.NewEncoder(w).Encode(v)
}

// Decode reads a body of at most limit bytes into v. An empty body leaves v as it
// is. With strict, a field that v lacks is an error, since it is probably a typo.
func Decode(w http.ResponseWriter, r *http.Request, v any, limit int64, strict bool) error {
	defer LimitRead(w)()
	in := json.NewDecoder(http.MaxBytesReader(w, r.Body, limit))
	if strict {
		in.DisallowUnknownFields()
	}
	err := in.Decode(v)
	if err == nil {
		_, err = in.Token()
		if err == nil {
			err = errors.New("text follows the JSON")
		}
	}
	if _, tooLarge := errors.AsType[*http.MaxBytesError](err); tooLarge {
		return Errorf(http.StatusRequestEntityTooLarge, "the request is over the limit of %d bytes", limit)
	}
	if !errors.Is(err, io.EOF) {
		return Errorf(http.StatusBadRequest, "bad request body: %v; see the OpenAPI file for its shape", err)
	}
	return nil
}

// Get adapts a function of a request to a handler.
func Get[Out any](f func(*http.Request) (Out, error)) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		out, err := f(r)
		Reply(w, out, err)
	}
}

// MaxRequest is the size limit of a body that a person or a script writes.
const MaxRequest = 64 << 10

// Post adapts a function of a small, strictly read body to a handler.
func Post[In, Out any](f func(*http.Request, In) (Out, error)) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		var in In
		if err := Decode(w, r, &in, MaxRequest, true); err != nil {
			Reply(w, nil, err)
			return
		}
		out, err := f(r, in)
		Reply(w, out, err)
	}
}

// Routes serves mux, and answers in JSON where it has no route.
func Routes(mux *http.ServeMux) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if _, pattern := mux.Handler(r); pattern != "" {
			mux.ServeHTTP(w, r)
			return
		}
		for _, method := range []string{http.MethodGet, http.MethodPost} {
			if _, pattern := mux.Handler(&http.Request{Method: method, URL: r.URL, Host: r.Host}); pattern != "" {
				w.Header().Set("Allow", method)
				Reply(w, nil, Errorf(http.StatusMethodNotAllowed, "%.200s takes %s", r.URL.Path, method))
				return
			}
		}
		Reply(w, nil, Errorf(http.StatusNotFound, "there is no route %.200s; see the OpenAPI file for those that there are", r.URL.Path))
	})
}

// OK answers a health check.
func OK(w http.ResponseWriter, _ *http.Request) { Reply(w, map[string]string{"status": "ok"}, nil) }
