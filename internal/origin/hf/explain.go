package hf

// How a failure becomes a cause and a fix. No message holds a whole URL, which may be signed.

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"time"

	"stoke.dev/stoke/internal/origin"
)

var errNoEntry = errors.New("the commit has no such file")

// explain is for the Hub's own refusals.
func (s *Source) explain(c call, resp *http.Response, token string) error {
	code, status := resp.Header.Get("X-Error-Code"), resp.StatusCode
	message := origin.Quote(resp.Header.Get("X-Error-Message"), token)
	var said string
	if message != "" && message != code {
		said = " (" + message + ")"
	}
	final := func(code, format string, args ...any) error {
		return &origin.Error{Final: true, Code: code, Cause: "hf://" + c.repo + ": " + fmt.Sprintf(format, args...)}
	}
	denied := status == http.StatusUnauthorized || status == http.StatusForbidden
	switch {
	case status == http.StatusTooManyRequests:
		return s.beginPause(c, resp.Header)
	case denied && !s.isHub(resp.Request.URL):
		const advice = "%s points to %s, which gets no token, and there the repo is missing, private or gated; " +
			"check its name, or make that server the --hf-endpoint"
		if code != origin.GatedRepo {
			code = origin.RepoNotFound
		}
		return final(code, advice, s.endpoint, origin.Server(resp.Request.URL))
	case code == origin.GatedRepo:
		const advice = "the repo is gated%s; accept its terms at %s/%s, and give the daemon that account's HF_TOKEN"
		return final(code, advice, said, s.endpoint, c.repo)
	case code == origin.RevisionNotFound:
		return final(code, "the repo has no such branch, tag or commit; check what follows the @")
	case code == "EntryNotFound":
		return errNoEntry
	case strings.Contains(message, "Invalid credentials"):
		return final("", "the Hub does not accept the token; check HF_TOKEN, or the token file")
	case code == origin.RepoNotFound || status == http.StatusUnauthorized || status == http.StatusNotFound:
		return final(origin.RepoNotFound, "the repo is missing or private; check its name, and that the daemon's HF_TOKEN may read it")
	case status == http.StatusForbidden:
		return final("", "the Hub refuses the request%s; check that HF_TOKEN may read this repo", said)
	}
	return failure(resp, fmt.Sprintf("hf://%s: the Hub failed with HTTP %d%s; check its health, and --hf-endpoint", c.repo, status, said))
}

var markup = regexp.MustCompile(`<[^>]*>`)

// refusal gives a file server's reason, without the link's signature, which it may repeat.
func refusal(key string, resp *http.Response) *origin.Error {
	defer resp.Body.Close()
	body, _ := io.ReadAll(io.LimitReader(resp.Body, 4096)) // The status alone will do.
	link := resp.Request.URL
	signed := slices.Concat(slices.Collect(maps.Values(link.Query()))...)
	reason := origin.Quote(markup.ReplaceAllString(string(body), " "), signed...)
	advice := "%s: %s refuses the Hub's link (HTTP %d: %.200q); check this machine's clock and proxy"
	if resp.StatusCode >= 500 {
		advice = "%s: the Hub's file server %s failed (HTTP %d: %.200q); check its health"
	}
	return failure(resp, fmt.Sprintf(advice, key, link.Host, resp.StatusCode, reason))
}

// failure says by the status alone whether to ask again, and when.
func failure(resp *http.Response, cause string) *origin.Error {
	switch status := resp.StatusCode; status {
	case http.StatusServiceUnavailable:
		return &origin.Error{Cause: cause, Busy: true, Outage: true, After: outageOf(resp.Header, time.Now())}
	case http.StatusTooManyRequests:
		return &origin.Error{Cause: cause, Busy: true, After: pauseOf(resp.Header, time.Now())}
	default:
		return &origin.Error{Cause: cause, Final: status < 500 && status != http.StatusRequestTimeout}
	}
}

func (s *Source) notTheHub(repo string, answered *url.URL) error {
	who := s.endpoint.String()
	if !s.isHub(answered) {
		who = origin.Server(answered) + ", where " + who + " points,"
	}
	return &origin.Error{Final: true, Cause: fmt.Sprintf("hf://%s: the answer of %s is not a Hub's; check --hf-endpoint", repo, who)}
}

func unreachable(ctx context.Context, repo string, u *url.URL, err error) error {
	if bad, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
		const advice = "hf://%s: %s: %v; check --hf-endpoint, or name its authority in SSL_CERT_FILE"
		return &origin.Error{Final: true, Cause: fmt.Sprintf(advice, repo, u.Host, bad)}
	}
	const advice = "hf://%s: cannot reach %s (%v); check --hf-endpoint and the network"
	return &origin.Error{Cause: fmt.Sprintf(advice, repo, u.Host, cmp.Or(context.Cause(ctx), origin.WithoutURL(err)))}
}
