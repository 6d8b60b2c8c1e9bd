package hubserver

import (
	"context"
	"fmt"
	"iter"
	"net/http"
	"net/url"
	"path"
	"strconv"
	"strings"

	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/util/httpjson"
)

// pageSize is how many entries end a page of a tree. A file's folders stay on its page.
const pageSize = 1000

// An entry is a file or a folder.
type entry struct {
	model.File
	isFolder bool
}

func folder(p string, first model.File) entry {
	return entry{model.File{Path: p, ModTime: first.ModTime}, true}
}

// A listing is of the files inside dir. Its cursors are indexes into them.
type listing struct {
	dir       string
	files     []model.File
	recursive bool
}

// page gives the entries from a cursor on, and the next cursor.
func (l listing) page(cursor int) (entries iter.Seq[entry], next int) {
	entries = func(yield func(entry) bool) { l.walk(cursor, yield) }
	return entries, l.walk(cursor, func(entry) bool { return true })
}

// walk yields a page's entries, and gives the next cursor.
func (l listing) walk(cursor int, yield func(entry) bool) (next int) {
	count := 0
	for next = cursor; next < len(l.files) && count < pageSize; {
		entries := l.foldersStartingAt(next)
		if l.recursive || len(entries) == 0 {
			entries = append(entries, entry{File: l.files[next]})
			next++
		} else {
			entries = entries[:1]
			next += len(model.Under(l.files[next:], entries[0].Path))
		}
		for _, e := range entries {
			if !yield(e) {
				return next
			}
		}
		count += len(entries)
	}
	return next
}

// foldersStartingAt gives the folders inside l.dir whose first file is the ith, outermost first.
func (l listing) foldersStartingAt(i int) (folders []entry) {
	f := l.files[i]
	for end := len(l.dir) + 1; end < len(f.Path); end++ {
		if f.Path[end] != '/' {
			continue
		}
		if i == 0 || !strings.HasPrefix(l.files[i-1].Path, f.Path[:end+1]) {
			folders = append(folders, folder(f.Path[:end], f))
		}
	}
	return folders
}

func (m repo) serveTree(w http.ResponseWriter, r *http.Request, dir string) error {
	query := r.URL.Query()
	l := listing{dir, model.Under(m.Files, dir), isTrue(query, "recursive")}
	if len(l.files) == 0 {
		return missing(entryNotFound, "%s has no folder %.200s", m.Name, path.Clean(dir))
	}
	cursor := 0
	if query.Has("cursor") {
		var err error
		cursor, err = strconv.Atoi(query.Get("cursor"))
		if err != nil || cursor < 0 || cursor >= len(l.files) {
			return httpjson.Errorf(http.StatusBadRequest, "the cursor is not one of this tree; follow the Link header of the page before")
		}
	}
	entries, next := l.page(cursor)
	described, err := m.describe(r.Context(), entries, isTrue(query, "expand"))
	if err != nil {
		return err
	}
	if next < len(l.files) {
		w.Header().Set("Link", fmt.Sprintf(`<%s>; rel="next"`, m.pageURL(r, l, next)))
	}
	return reply(w, described)
}

// pageURL names the commit, so that a listing stays one tree when the branch moves.
// The client takes only a whole URL.
func (m repo) pageURL(r *http.Request, l listing, cursor int) *url.URL {
	query := url.Values{
		"recursive": {strconv.FormatBool(l.recursive)},
		"expand":    {strconv.FormatBool(isTrue(r.URL.Query(), "expand"))},
		"cursor":    {strconv.Itoa(cursor)},
	}
	u := &url.URL{Scheme: "http", Host: r.Host, Path: path.Join("/api/models", m.id, verbTree, m.commit(), l.dir), RawQuery: query.Encode()}
	u.RawPath = strings.ReplaceAll(u.EscapedPath(), ";", "%3B") // The client ends a link at a semicolon.
	if r.TLS != nil || r.Header.Get("X-Forwarded-Proto") == "https" {
		u.Scheme = "https"
	}
	return u
}

func isTrue(values url.Values, name string) bool {
	value, _ := strconv.ParseBool(values.Get(name)) // Anything else is false.
	return value
}

// A pathInfo is an entry as the Hub writes it.
type pathInfo struct {
	Type       string      `json:"type"`
	Path       string      `json:"path"`
	Size       int64       `json:"size"`
	OID        string      `json:"oid"`
	LFS        *lfsPointer `json:"lfs,omitempty"`
	LastCommit *commit     `json:"lastCommit,omitempty"`
}

// describe gives a list of pathInfo. It goes through the entries twice.
func (m repo) describe(ctx context.Context, entries iter.Seq[entry], expand bool) (httpjson.Stream, error) {
	idOf, err := m.identify(ctx, func(yield func(model.File) bool) {
		for e := range entries {
			if !e.isFolder && !yield(e.File) {
				return
			}
		}
	})
	if err != nil {
		return nil, err
	}
	return httpjson.List(func(yield func(pathInfo) bool) {
		for e := range entries {
			info := pathInfo{Type: "directory", Path: e.Path, Size: e.Size, OID: m.commit()}
			if !e.isFolder {
				info.Type = "file"
				info.OID, info.LFS = inGit(e.File, idOf(e.File))
			}
			if expand {
				info.LastCommit = new(m.lastCommit(e.ModTime))
			}
			if !yield(info) {
				return
			}
		}
	}), nil
}
