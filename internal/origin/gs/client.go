package gs

// The client, its credentials, and how its errors become a cause and a fix.

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"os"

	"cloud.google.com/go/auth"
	"cloud.google.com/go/auth/credentials"
	"google.golang.org/api/googleapi"
	"google.golang.org/api/option"
	storage "google.golang.org/api/storage/v1"

	"stoke.dev/stoke/internal/origin"
)

const (
	defaultEndpoint = "https://storage.googleapis.com"
	apiPath         = "/storage/v1"
)

// silent keeps the SDK from logging requests, which hold tokens.
var silent = slog.New(slog.DiscardHandler)

// A keysError is why there is no token.
type keysError struct{ error }

func (e keysError) Unwrap() error { return e.error }

func (s *Source) open() (*storage.Service, error) {
	client := *s.http
	client.Transport = asStored{client.Transport}
	if !s.opts.Anonymous {
		keys, err := s.findCredentials()
		if err != nil {
			return nil, keysError{err}
		}
		client.Transport = authorizer{keys, client.Transport}
	}
	endpoint := cmp.Or(s.opts.Endpoint, defaultEndpoint) + apiPath + "/"
	return storage.NewService(context.Background(), option.WithHTTPClient(&client), option.WithEndpoint(endpoint), option.WithLogger(silent))
}

func (s *Source) findCredentials() (*auth.Credentials, error) {
	opts := &credentials.DetectOptions{
		Scopes: []string{storage.DevstorageReadOnlyScope}, Logger: silent,
		Client: &http.Client{Transport: s.http.Transport, Timeout: s.opts.Patience},
	}
	if s.opts.CredentialsFile == "" {
		return credentials.DetectDefault(opts)
	}
	text, err := os.ReadFile(s.opts.CredentialsFile)
	if err != nil {
		return nil, err
	}
	var file struct{ Type credentials.CredType }
	if json.Unmarshal(text, &file) != nil {
		return nil, errors.New("the file is not JSON")
	}
	return credentials.NewCredentialsFromJSON(file.Type, text, opts)
}

// asStored accepts gzip for an object's bytes, which the SDK has no way to do. Otherwise
// one that is stored so would be unpacked, and sent whole.
type asStored struct{ next http.RoundTripper }

func (a asStored) RoundTrip(r *http.Request) (*http.Response, error) {
	if r.Header.Get("Range") != "" {
		r = r.Clone(r.Context())
		r.Header.Set("Accept-Encoding", "gzip")
	}
	return a.next.RoundTrip(r)
}

// An authorizer adds a token to each request. Unlike the SDK's, it marks a failure to get one.
type authorizer struct {
	keys *auth.Credentials
	next http.RoundTripper
}

func (a authorizer) RoundTrip(r *http.Request) (*http.Response, error) {
	token, err := a.keys.Token(r.Context())
	if err != nil {
		return nil, keysError{err}
	}
	r = r.Clone(r.Context())
	r.Header.Set("Authorization", "Bearer "+token.Value)
	if project, _ := a.keys.QuotaProjectID(r.Context()); project != "" { // Most credentials have none.
		r.Header.Set("X-Goog-User-Project", project)
	}
	return a.next.RoundTrip(r)
}

// statusOf is zero if the store gave no refusal.
func statusOf(err error) int {
	if refusal, ok := errors.AsType[*googleapi.Error](err); ok {
		return refusal.Code
	}
	return 0
}

func blamesKeys(err error) bool {
	_, noToken := errors.AsType[keysError](err)
	return noToken || statusOf(err) == http.StatusUnauthorized || statusOf(err) == http.StatusForbidden
}

func (s *Source) explain(ctx context.Context, err error, key string) error {
	if ctx.Err() != nil {
		return fmt.Errorf("%s: %w", s.where(key), context.Cause(ctx))
	}
	var e *origin.Error
	if noToken, ok := errors.AsType[keysError](err); ok {
		e = s.explainKeys(noToken)
	} else if refusal, ok := errors.AsType[*googleapi.Error](err); ok {
		e = s.explainRefusal(refusal)
	} else {
		e = origin.Unanswered(err)
	}
	e.Cause = s.where(key) + ": " + e.Cause
	return e
}

// keysSetting names where this source's credentials come from.
func (s *Source) keysSetting() string {
	if s.opts.CredentialsFile != "" {
		return "the source's credentials-file"
	}
	return "GOOGLE_APPLICATION_CREDENTIALS or the machine's service account"
}

func (s *Source) explainKeys(err keysError) *origin.Error {
	if refusal, ok := errors.AsType[*auth.Error](err); ok && refusal.Response != nil {
		var body struct{ Error string }
		_ = json.Unmarshal(refusal.Body, &body) // The status alone will do.
		answer := origin.Quote(fmt.Sprint("HTTP ", refusal.Response.StatusCode, " ", body.Error))
		cause := fmt.Sprintf("the token service refuses the credentials (%s); check %s", answer, s.keysSetting())
		return &origin.Error{Cause: cause, Final: !refusal.Temporary()}
	}
	const advice = "found no usable Google credentials (%s); check %s, or add ?anonymous to the URL of a public bucket"
	return &origin.Error{Cause: fmt.Sprintf(advice, origin.Quote(origin.WithoutURL(err).Error()), s.keysSetting())}
}

func (s *Source) explainRefusal(r *googleapi.Error) *origin.Error {
	answer := origin.Quote(fmt.Sprint("HTTP ", r.Code, " ", r.Message))
	var cause string
	switch denied := blamesKeys(r); {
	case r.Code == http.StatusNotFound:
		cause = fmt.Sprintf("there is no bucket %q; check its name in --source", s.bucket)
	case denied && s.opts.Anonymous:
		cause = fmt.Sprintf("access denied (%s); drop the source's anonymous, or grant allUsers roles/storage.objectViewer", answer)
	case denied:
		cause = fmt.Sprintf("access denied (%s); check %s, and grant it roles/storage.objectViewer", answer, s.keysSetting())
	default:
		return origin.Refused(r.Code, r.Header, answer)
	}
	return &origin.Error{Final: true, Cause: cause}
}
