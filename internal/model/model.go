// Package model holds the rules for what a model, a revision and a checkpoint
// are. Listings go in and names come out; it does no I/O.
package model

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"path"
	"slices"
	"strings"
)

// The files that mark a model's root.
const (
	PipelineMarker = "model_index.json"
	ConfigMarker   = "config.json"
)

// A File is one version of one of a model's files.
type File struct {
	Path    string `json:"p"` // Relative to the model's folder.
	Size    int64  `json:"s"`
	Version string `json:"v"`
	ModTime int64  `json:"t,omitempty"`
}

// Root gives the folder of the model that the files in dir belong to: the
// outermost ancestor with model_index.json, else the nearest with config.json,
// else dir itself. The source's root, "", is never a model; each file there is
// its own. has reports whether a folder directly holds a file of that name.
func Root(dir string, has func(dir, name string) bool) string {
	var pipeline, configured string
	for d := dir; d != ""; d = Parent(d) {
		if has(d, PipelineMarker) {
			pipeline = d
		}
		if configured == "" && has(d, ConfigMarker) {
			configured = d
		}
	}
	return cmp.Or(pipeline, configured, dir)
}

// Parent gives the folder that holds p, which is "" at the top.
func Parent(p string) string {
	dir, _ := path.Split(p)
	return strings.TrimSuffix(dir, "/")
}

// Revision digests files, which are sorted by path, into 40 hex digits.
func Revision(files []File) string {
	h := sha256.New()
	for _, f := range files {
		fmt.Fprintf(h, "%s\x00%d\x00%s\x00", f.Path, f.Size, f.Version)
	}
	return hex.EncodeToString(h.Sum(nil)[:20])
}

// CutRevision splits "name@revision". Any other "@" is part of the name.
func CutRevision(s string) (name, revision string) {
	at := len(s) - 41
	if at < 1 || s[at] != '@' || strings.Trim(s[at+1:], "0123456789abcdef") != "" {
		return s, ""
	}
	return s[:at], s[at+1:]
}

// Find looks a path up in files, which are sorted by path.
func Find(files []File, p string) (File, bool) {
	i, ok := slices.BinarySearchFunc(files, p, func(f File, p string) int { return cmp.Compare(f.Path, p) })
	if !ok {
		return File{}, false
	}
	return files[i], true
}

// CompareNatural orders names as people do: "layers.2" before "layers.10".
func CompareNatural(a, b string) int {
	for x, y := a, b; x != "" && y != ""; {
		nx, ny := digits(x), digits(y)
		var order int
		if nx > 0 && ny > 0 {
			p, q := strings.TrimLeft(x[:nx], "0"), strings.TrimLeft(y[:ny], "0")
			order = cmp.Or(cmp.Compare(len(p), len(q)), cmp.Compare(p, q))
		} else {
			nx, ny, order = 1, 1, cmp.Compare(x[0], y[0])
		}
		if x, y = x[nx:], y[ny:]; order != 0 || (x == "") != (y == "") {
			return cmp.Or(order, cmp.Compare(len(x), len(y)))
		}
	}
	return cmp.Compare(a, b)
}

func digits(s string) int { return len(s) - len(strings.TrimLeft(s, "0123456789")) }
