// Package bundle is the format of a start cache: a folder, as one PAX tar file.
//
// The entries are folders, plain files and links, with their modes and modification times. They come
// depth first, each folder before what it holds, and siblings in the order of their names. So a
// reader can tell with little memory that every entry lies in a real folder of the bundle, and
// that none comes twice. A link is relative, and stays inside the bundle.
package bundle

import (
	"archive/tar"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"path"
	"strings"

	"stoke.dev/stoke/internal/util/units"
)

// The limits of one bundle.
const (
	MaxBytes   = 2 << 30 // Of the tar file.
	MaxEntries = 100_000

	maxPathBytes = 2048
	maxNameBytes = 255
	maxDepth     = 64
)

// A LimitError says that a folder or a bundle is too large.
type LimitError struct{ limit string }

func (e *LimitError) Error() string { return "the start cache is over the limit of " + e.limit }

// The limits' errors.
var (
	ErrTooLarge = &LimitError{units.Size(MaxBytes)}
	ErrTooMany  = &LimitError{fmt.Sprint(MaxEntries, " files and folders")}
)

// An Entry is a folder, a file or a link.
type Entry struct {
	Path    string
	Mode    fs.FileMode // Its type and permissions.
	Size    int64       // Of a file.
	ModTime int64       // In Unix nanoseconds.
	Link    string
}

func (e Entry) depth() int { return strings.Count(e.Path, "/") }

// check judges an entry by itself.
func (e Entry) check() error {
	isInside := path.Clean(e.Path) == e.Path && !path.IsAbs(e.Path) && e.Path != "." && climbOf(e.Path) == 0
	if !isInside || strings.Contains(e.Path+e.Link, "\x00") {
		return fmt.Errorf("the path %.80q is not a plain one inside the start cache", e.Path)
	}
	if max(len(e.Path), len(e.Link)) > maxPathBytes || len(path.Base(e.Path)) > maxNameBytes || e.depth() >= maxDepth {
		return fmt.Errorf("the path %.80q is past the limit of %d bytes, %d in a name, and %d levels",
			e.Path, maxPathBytes, maxNameBytes, maxDepth)
	}
	if e.Mode.Type() == fs.ModeSymlink && !e.linkStaysInside() {
		return fmt.Errorf("the link %.80q leads out of the start cache", e.Path)
	}
	return nil
}

// linkStaysInside allows ".." only at the start of a link. There it climbs real folders. After
// another name it could climb out of wherever a second link had led.
func (e Entry) linkStaysInside() bool {
	return path.Clean(e.Link) == e.Link && !path.IsAbs(e.Link) && climbOf(e.Link) <= e.depth()
}

// climbOf counts the ".." that a clean path begins with.
func climbOf(clean string) (levels int) {
	for name := range strings.SplitSeq(clean, "/") {
		if name != ".." {
			break
		}
		levels++
	}
	return levels
}

// A reader gives a bundle's entries, each only once it has been found right.
type reader struct {
	*tar.Reader
	folders []openFolder // The bundle's root, and those below it that lead to the last entry.
	entries int
	bytes   int64
}

type openFolder struct{ path, lastChild string }

func newReader(in io.Reader) *reader {
	return &reader{Reader: tar.NewReader(in), folders: []openFolder{{path: "."}}}
}

var modeOf = map[byte]fs.FileMode{tar.TypeReg: 0, tar.TypeDir: fs.ModeDir, tar.TypeSymlink: fs.ModeSymlink}

// next gives io.EOF after the last entry.
func (r *reader) next() (Entry, error) {
	header, err := r.Next()
	if err != nil {
		return Entry{}, err
	}
	kind, isKnown := modeOf[header.Typeflag]
	if !isKnown {
		return Entry{}, fmt.Errorf("%.80q is not a folder, a plain file or a symbolic link", header.Name)
	}
	e := Entry{Path: header.Name, Mode: kind | fs.FileMode(header.Mode).Perm(), ModTime: header.ModTime.UnixNano()}
	switch kind {
	case fs.ModeDir:
		e.Path = strings.TrimSuffix(e.Path, "/")
	case fs.ModeSymlink:
		e.Link = header.Linkname
	default:
		e.Size = header.Size
	}
	if err := e.check(); err != nil {
		return Entry{}, err
	}
	if err := r.count(e); err != nil {
		return Entry{}, err
	}
	return e, r.place(e)
}

// count goes by the stated sizes, since a sparse file has more than the tar file does.
func (r *reader) count(e Entry) error {
	r.entries++
	if r.entries > MaxEntries {
		return ErrTooMany
	}
	if e.Size > MaxBytes-r.bytes {
		return ErrTooLarge
	}
	r.bytes += e.Size
	return nil
}

func (r *reader) place(e Entry) error {
	depth := e.depth()
	if depth >= len(r.folders) || r.folders[depth].path != path.Dir(e.Path) {
		return fmt.Errorf("%.80q does not follow its folder", e.Path)
	}
	r.folders = r.folders[:depth+1]
	parent := &r.folders[depth]
	name := path.Base(e.Path)
	if name <= parent.lastChild {
		return fmt.Errorf("%.80q comes twice, or out of order", e.Path)
	}
	parent.lastChild = name
	if e.Mode.IsDir() {
		r.folders = append(r.folders, openFolder{path: e.Path})
	}
	return nil
}

// Check reads a bundle to its end, and says what is wrong with it.
func Check(in io.Reader) error {
	for entries := newReader(in); ; {
		_, err := entries.next()
		if errors.Is(err, io.EOF) {
			_, err = io.Copy(io.Discard, in)
			return err
		}
		if err != nil {
			return err
		}
	}
}
