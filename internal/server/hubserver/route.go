package hubserver

import (
	"net/http"
	"net/url"
	"slices"
	"strings"
)

// The verbs are the words after a repo's id in a path.
//
// "discussions" must not become one. When transformers finds no safetensors and can
// list a repo's discussions, it sends its token to a public service to have them made.
const (
	verbInfo      = "revision"
	verbTree      = "tree"
	verbPathsInfo = "paths-info"
	verbCommits   = "commits"
	verbRefs      = "refs"
	verbAuthCheck = "auth-check"
	verbResolve   = "resolve"
	verbWhoami    = "whoami-v2" // It has no repo.
)

// A call is one request, taken apart.
type call struct {
	verb           string
	repo, revision string
	path           string
}

func (c call) takes(method string) bool {
	if c.verb == verbPathsInfo {
		return method == http.MethodPost
	}
	return method == http.MethodGet || method == http.MethodHead
}

// parse goes by the escaped path, since a slash in a revision comes as %2F.
func parse(escaped string) (call, bool) {
	parts := strings.Split(strings.Trim(escaped, "/"), "/")
	for i, part := range parts {
		plain, err := url.PathUnescape(part)
		if err != nil {
			return call{}, false
		}
		parts[i] = plain
	}
	if slices.Equal(parts, []string{"api", verbWhoami}) {
		return call{verb: verbWhoami}, true
	}
	if len(parts) < 3 || !slices.Equal(parts[:2], []string{"api", "models"}) {
		return parseAfterID(parts, parseDownload)
	}
	parts = parts[2:]
	c, ok := parseAfterID(parts, parseQuery)
	if !ok && validID(parts) {
		return call{verb: verbInfo, repo: strings.Join(parts, "/"), revision: "main"}, true
	}
	return c, ok
}

// parseAfterID tries an id with an organisation, and then one without.
func parseAfterID(parts []string, parseRest func(verb string, rest []string) (call, bool)) (call, bool) {
	for _, n := range []int{2, 1} {
		if len(parts) <= n || !validID(parts[:n]) {
			continue
		}
		c, ok := parseRest(parts[n], parts[n+1:])
		if ok {
			c.repo = strings.Join(parts[:n], "/")
			return c, true
		}
	}
	return call{}, false
}

func parseDownload(verb string, rest []string) (call, bool) {
	if verb != verbResolve {
		return call{}, false
	}
	return parseRevision(verb, rest)
}

func parseQuery(verb string, rest []string) (call, bool) {
	onMain := call{verb: verb, revision: "main", path: strings.Join(rest, "/")}
	switch verb {
	case verbRefs:
		return onMain, len(rest) == 0
	case verbAuthCheck:
		return onMain, len(rest) == 0 || onMain.path == "write"
	case verbInfo, verbTree, verbPathsInfo, verbCommits:
		return parseRevision(verb, rest)
	}
	return call{}, false
}

func parseRevision(verb string, rest []string) (call, bool) {
	if len(rest) == 0 {
		return call{}, false
	}
	return call{verb: verb, revision: rest[0], path: strings.Join(rest[1:], "/")}, true
}
