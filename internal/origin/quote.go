package origin

import (
	"errors"
	"net/url"
	"strings"
	"unicode"
)

const (
	longestPlainWord = 31 // A longer one may be a key, a token or a signature.
	longestQuote     = 500
)

// Quote makes a server's own words fit for an error: one line, without the secrets
// given, and without any word that looks like another. Resource names are kept.
func Quote(text string, secrets ...string) string {
	for _, secret := range secrets {
		if len(secret) > 3 {
			text = strings.NewReplacer(secret, "…", url.QueryEscape(secret), "…").Replace(text)
		}
	}
	words := strings.FieldsFunc(text, func(r rune) bool { return unicode.IsSpace(r) || !unicode.IsPrint(r) })
	for i, word := range words {
		isName := strings.HasPrefix(strings.TrimLeft(word, `"'(`), "arn:")
		looksSecret := len(word) > longestPlainWord || strings.ContainsAny(word, "?=&")
		if looksSecret && !isName {
			words[i] = "…"
		}
	}
	line := []rune(strings.Join(words, " "))
	return string(line[:min(len(line), longestQuote)])
}

// Server gives the scheme and host of u. The rest of a URL may be signed.
func Server(u *url.URL) string { return u.Scheme + "://" + u.Host }

// WithoutURL gives the cause of a failed request without its URL, which may be signed.
func WithoutURL(err error) error {
	if sent, ok := errors.AsType[*url.Error](err); ok {
		return sent.Err
	}
	return err
}
