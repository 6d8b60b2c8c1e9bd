// Package model holds the rules for what a model, a revision and a checkpoint
// are. Listings go in and names come out; it does no I/O.
//
// Its words:
//
//   - A tree is all the files under a model's folder.
//   - A set is the shards of one saving of some weights, with their index.
//   - A checkpoint is what one load takes: a set, or a set from each component of a pipeline.
//   - A layout is how one kind of loader expects a folder to look. Its markers are the files
//     that show it, and its parts are the subfolders that load with the model.
//   - A format folder, such as onnx or Q4_K_M, holds a copy of the weights of the folder above
//     it. That folder is the copy's home. Any other set's home is its own folder.
//   - A family is a set's name without its format and its variant, such as fp16.
//   - Rivals are sets that hold the same weights in another format, precision or saving.
//   - A folder is aside if no plain load reads it, as with training state and adapters.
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

// A File is one version of one of a model's files.
type File struct {
	Path    string `json:"p"` // Relative to the model's folder.
	Size    int64  `json:"s"`
	Version string `json:"v"`
	ModTime int64  `json:"t,omitempty"`
	Digest  Digest `json:"-"` // Zero unless the source's listing has one.
}

// A Digest is a source's checksum of a whole file.
type Digest struct{ Algorithm, Hex string }

// Parent gives the folder that holds p, which is "" at the top.
func Parent(p string) string {
	dir, _ := path.Split(p)
	return strings.TrimSuffix(dir, "/")
}

// Inside reports whether p is dir, or lies under it. All paths lie under "".
func Inside(p, dir string) bool {
	rest, ok := strings.CutPrefix(p, dir)
	return ok && (dir == "" || rest == "" || rest[0] == '/')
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

// minShortRevision is the fewest digits that may stand for a revision.
const minShortRevision = 8

// CutShortRevision splits a path at its first "name@digits" that has only the start of a revision. rest is empty or begins with a slash.
func CutShortRevision(p string) (name, digits, rest string, ok bool) {
	for end := 0; end < len(p); end++ {
		if end < len(p)-1 && p[end+1] != '/' {
			continue
		}
		at := strings.LastIndexAny(p[:end+1], "@/")
		digits := p[at+1 : end+1]
		isShort := len(digits) >= minShortRevision && len(digits) < 40 && strings.Trim(digits, "0123456789abcdef") == ""
		if at > 0 && p[at] == '@' && isShort {
			return p[:at], digits, p[end+1:], true
		}
	}
	return p, "", "", false
}

// Find looks a path up in files, which are sorted by path.
func Find(files []File, p string) (File, bool) {
	i, ok := slices.BinarySearchFunc(files, p, byPath)
	if !ok {
		return File{}, false
	}
	return files[i], true
}

// Under gives the files that lie under a folder, of files which are sorted by path.
func Under(files []File, dir string) []File {
	if dir == "" {
		return files
	}
	from, _ := slices.BinarySearchFunc(files, dir+"/", byPath)
	to, _ := slices.BinarySearchFunc(files, dir+"0", byPath) // The character after the slash.
	return files[from:to]
}

func byPath(f File, p string) int { return cmp.Compare(f.Path, p) }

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
		x, y = x[nx:], y[ny:]
		if order != 0 || (x == "") != (y == "") {
			return cmp.Or(order, cmp.Compare(len(x), len(y)))
		}
	}
	return cmp.Compare(a, b)
}

func digits(s string) int { return len(s) - len(strings.TrimLeft(s, "0123456789")) }
