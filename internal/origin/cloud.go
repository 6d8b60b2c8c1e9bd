package origin

// What the back ends of object stores have in common.

import (
	"crypto/tls"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strings"
	"time"
)

const maxPause = 5 * time.Minute

// Prefix gives what the keys under a folder begin with: nothing, or its path and a slash.
func Prefix(dir string) string {
	dir = strings.Trim(dir, "/")
	if dir == "" {
		return ""
	}
	return dir + "/"
}

// CheckEndpoint refuses all but a plain URL. It does not quote it, since it may hold a secret.
func CheckEndpoint(endpoint string) error {
	u, err := url.Parse(endpoint)
	if err != nil || !IsPlainURL(u) || strings.ContainsAny(endpoint, "?#") {
		return errors.New("the endpoint is not a plain http or https URL; write it like https://host:9000, with no user, password or token")
	}
	return nil
}

// NewHTTPClient gives a tuned client that follows no redirect, so that keys go only to the endpoint.
func NewHTTPClient(patience time.Duration) *http.Client {
	transport := http.DefaultTransport.(*http.Transport).Clone()
	TuneTransport(transport, patience)
	return &http.Client{Transport: transport, CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }}
}

// Unanswered explains a request that got no usable reply.
func Unanswered(err error) *Error {
	if untrusted, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
		return &Error{Final: true, Cause: fmt.Sprintf("%v; check the source's endpoint, or name its authority in SSL_CERT_FILE", untrusted)}
	}
	const advice = "no usable answer from the server (%.300v); check the source's endpoint and the network"
	return &Error{Cause: fmt.Sprintf(advice, WithoutURL(err))}
}

// Refused explains a status that means the same at every store. answer is the reply, fit to be quoted.
func Refused(status int, header http.Header, answer string) *Error {
	delay := min(Delay(header.Get("Retry-After"), time.Now()), maxPause)
	switch {
	case status == http.StatusTooManyRequests:
		cause := fmt.Sprintf("the server is throttling requests (%s); it should pass, or else lower --max-connections", answer)
		return &Error{Cause: cause, Busy: true, After: delay}
	case status == http.StatusServiceUnavailable:
		return &Error{Cause: fmt.Sprintf("the server is unavailable (%s); check its health", answer), Busy: true, Outage: true, After: delay}
	case status >= 500 || status == http.StatusRequestTimeout:
		return &Error{Cause: fmt.Sprintf("the server failed (%s); check its health", answer)}
	}
	return &Error{Cause: fmt.Sprintf("the server refuses the request (%s); check the source's URL and endpoint", answer), Final: true}
}

// CheckRange proves that a reply's body is bytes [off, off+n) of an object of obj's size.
func CheckRange(where string, reply *http.Response, obj Object, off, n int64) error {
	sent := reply.Header.Get("Content-Range")
	if sent == "" && reply.StatusCode == http.StatusOK {
		return checkWhole(where, reply, obj, n)
	}
	var first, last, size int64
	_, err := fmt.Sscanf(sent, "bytes %d-%d/%d", &first, &last, &size)
	cut := reply.ContentLength >= 0 && reply.ContentLength != last-first+1
	switch {
	case err != nil || first != off || cut:
		const advice = "%s: asked for %d bytes at %d and got %.80q; check the server and any proxy before it"
		return &Error{Cause: fmt.Sprintf(advice, where, n, off, sent)}
	case size != obj.Size:
		return ErrChanged
	}
	return nil
}

func checkWhole(where string, reply *http.Response, obj Object, n int64) error {
	switch {
	case reply.ContentLength >= 0 && reply.ContentLength != obj.Size:
		return &Error{Final: true, Cause: where + ": the reply does not say which bytes it holds; check that no proxy strips Content-Range"}
	case n != obj.Size:
		return NoRanges(where, obj)
	}
	return nil
}
