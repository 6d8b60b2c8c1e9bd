package hubserver

import (
	"io"
	"mime"
	"net/http"
	"net/url"
	"strings"

	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/server/access"
	"stoke.dev/stoke/internal/util/httpjson"
)

const maxPaths = 1000

var pathsBody = access.Body{Bytes: 1 << 20, Items: maxPaths, Growth: 8}

var errManyPaths = httpjson.Errorf(http.StatusRequestEntityTooLarge,
	"the request is over the limit of %d paths; send several, or list the tree", maxPaths)

type pathsRequest struct {
	Paths  []string `json:"paths"`
	Expand bool     `json:"expand"`
}

// servePathsInfo leaves out the paths that do not exist, as the Hub does.
func (m repo) servePathsInfo(w http.ResponseWriter, r *http.Request) error {
	asked, err := readPaths(w, r)
	if err != nil {
		return err
	}
	entries := func(yield func(entry) bool) {
		for _, p := range asked.Paths {
			e, exists := m.entryAt(strings.Trim(p, "/"))
			if exists && !yield(e) {
				return
			}
		}
	}
	described, err := m.describe(r.Context(), entries, asked.Expand)
	if err != nil {
		return err
	}
	return reply(w, described)
}

func (m repo) entryAt(p string) (entry, bool) {
	if f, isFile := model.Find(m.Files, p); isFile {
		return entry{File: f}, true
	}
	if inside := model.Under(m.Files, p); p != "" && len(inside) > 0 {
		return folder(p, inside[0]), true
	}
	return entry{}, false
}

// readPaths reads a form, which the Python client sends, or JSON.
func readPaths(w http.ResponseWriter, r *http.Request) (asked pathsRequest, err error) {
	mediaType, _, _ := mime.ParseMediaType(r.Header.Get("Content-Type")) // A bad one is no form.
	if mediaType != "application/x-www-form-urlencoded" {
		err = pathsBody.ReadJSON(w, r, &asked, false)
		return asked, err
	}
	err = pathsBody.Read(w, r, func(body io.Reader) error {
		text, err := io.ReadAll(body)
		if err == nil {
			asked, err = parsePathsForm(string(text))
		}
		return err
	})
	return asked, err
}

func parsePathsForm(text string) (pathsRequest, error) {
	const otherFields = 8
	if strings.Count(text, "&") > maxPaths+otherFields {
		return pathsRequest{}, errManyPaths
	}
	form, err := url.ParseQuery(text)
	if err != nil {
		return pathsRequest{}, httpjson.Errorf(http.StatusBadRequest,
			"bad form: %.200v; send up to %d paths, like paths=a&paths=b%%2Fc", err, maxPaths)
	}
	if len(form["paths"]) > maxPaths {
		return pathsRequest{}, errManyPaths
	}
	return pathsRequest{form["paths"], isTrue(form, "expand")}, nil
}
