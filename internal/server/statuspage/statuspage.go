// Package statuspage is the page at the root of a daemon and of a hint service. It holds
// no data: its script asks the server's own routes, with a token if they need one.
package statuspage

import (
	"crypto/sha256"
	_ "embed" // For the page's parts.
	"encoding/base64"
	"io"
	"net/http"
	"strings"

	"stoke.dev/stoke/internal/util/httpjson"
)

// The views of the page.
const (
	Node  = "node"
	Hints = "hints"
)

var (
	//go:embed page.html
	page string
	//go:embed page.css
	style string
	//go:embed page.js
	script string
)

// Register adds the page. Its policy lets it run only its own script, and reach only its server.
func Register(mux *http.ServeMux, view string) {
	hash := func(text string) string {
		sum := sha256.Sum256([]byte(text))
		return "'sha256-" + base64.StdEncoding.EncodeToString(sum[:]) + "'"
	}
	policy := "default-src 'none'; connect-src 'self'; img-src data:; form-action 'none'; frame-ancestors 'none'; " +
		"style-src " + hash(style) + "; script-src " + hash(script)
	body := strings.NewReplacer("{{view}}", view, "{{style}}", style, "{{script}}", script).Replace(page)
	mux.HandleFunc("GET /{$}", func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "text/html; charset=utf-8")
		w.Header().Set("Content-Security-Policy", policy)
		httpjson.LimitWrite(w)
		_, _ = io.WriteString(w, body) // The caller has gone.
	})
}
