package hubserver

import (
	"errors"
	"mime"
	"net/http"
	"strings"
	"time"

	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/util/httpjson"
)

// The limits of a request for paths.
const (
	maxPaths     = 1000
	maxPathsBody = 1 << 20
	formLimit    = 30 * time.Second
)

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
	if len(asked.Paths) > maxPaths {
		return httpjson.Errorf(http.StatusRequestEntityTooLarge, "a request may name %d paths; send several, or list the tree", maxPaths)
	}
	var entries []entry
	for _, p := range asked.Paths {
		p = strings.Trim(p, "/")
		f, isFile := model.Find(m.Files, p)
		inside := model.Under(m.Files, p)
		if isFile {
			entries = append(entries, entry{File: f})
		} else if p != "" && len(inside) > 0 {
			entries = append(entries, folder(p, inside[0]))
		}
	}
	described, err := m.describe(r.Context(), entries, asked.Expand)
	if err != nil {
		return err
	}
	return reply(w, described)
}

// readPaths reads a form, which the Python client sends, or JSON.
func readPaths(w http.ResponseWriter, r *http.Request) (asked pathsRequest, err error) {
	mediaType, _, _ := mime.ParseMediaType(r.Header.Get("Content-Type")) // A bad one is no form.
	if mediaType != "application/x-www-form-urlencoded" {
		err = httpjson.Decode(w, r, &asked, maxPathsBody, false)
		return asked, err
	}
	control := http.NewResponseController(w)
	_ = control.SetReadDeadline(time.Now().Add(formLimit)) // If it has closed, the read says so.
	defer func() { _ = control.SetReadDeadline(time.Time{}) }()
	r.Body = http.MaxBytesReader(w, r.Body, maxPathsBody)
	err = r.ParseForm()
	_, tooLarge := errors.AsType[*http.MaxBytesError](err)
	if tooLarge {
		return asked, httpjson.Errorf(http.StatusRequestEntityTooLarge, "the request is over the limit of %d bytes; send several", maxPathsBody)
	}
	if err != nil {
		return asked, httpjson.Errorf(http.StatusBadRequest, "bad form: %v; send up to %d paths, like paths=a&paths=b%%2Fc", err, maxPaths)
	}
	return pathsRequest{r.PostForm["paths"], isTrue(r.PostForm, "expand")}, nil
}
