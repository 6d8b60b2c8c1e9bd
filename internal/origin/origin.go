// Package origin says what Stoke needs from a place where weights come from.
// Its subpackages each speak to one kind of place.
package origin

import (
	"context"
	"errors"
	"io"
	"iter"
)

// A Source is a read-only store of versioned objects, safe for concurrent use.
// It makes one attempt per call; retries and hedging belong to the caller. Each call, and
// each read of a body, ends soon after its context does, whatever the server is doing.
// Keys are slash-separated and relative to the source, whose root is "".
// Every Source passes origintest.Run.
type Source interface {
	// ID names the place for good, and holds no secret. Cached bytes are filed
	// under it, so two different places must never share one.
	ID() string

	// List yields the direct children of dir, in any order, and reads no object
	// bytes. One name may come both as a file and as a folder, and names need not
	// be valid in a path. A folder that does not exist gives fs.ErrNotExist, and
	// only when the source itself said so. After an error nothing more is
	// yielded, and the listing is incomplete.
	List(ctx context.Context, dir string) iter.Seq2[Entry, error]

	// Read streams bytes [off, off+n) of exactly obj.Version, or fails with
	// ErrChanged. The range is not empty and lies inside the object. A body that
	// ends early gives io.ErrUnexpectedEOF; the bytes before that are good.
	// Where the server ignores Range, all but a read of the whole object fails with NoRanges.
	Read(ctx context.Context, obj Object, off, n int64) (io.ReadCloser, error)

	// Checksum gives the source's checksum of all of obj, or nil if it has none.
	Checksum(ctx context.Context, obj Object) (*Checksum, error)
}

// A TreeLister is a Source that can list all that lies under a folder in one paged
// call. Any other Source has its trees listed a folder at a time.
type TreeLister interface {
	Source
	// ListTree is List for every depth: each Name is a path under dir. A folder
	// may be left out when its files imply it.
	ListTree(ctx context.Context, dir string) iter.Seq2[Entry, error]
}

// A Hub is a Source of repos. Each changes as a whole, so its folders come with
// all that is Inside them. The folders above the repos list as empty.
type Hub interface {
	Source
	// Repo gives the start of key that names a repo, or "" if key ends above them.
	Repo(key string) string

	// Describe gives the Digest that one of its versions was listed with, and the commit that
	// has it. It makes no request. Records on disk hold only the version.
	Describe(version string) (digest Checksum, commit string)
}

// An Entry is one child of a folder.
type Entry struct {
	Name    string `json:"n"`
	Dir     bool   `json:"d,omitempty"`
	Size    int64  `json:"s,omitempty"`
	Version string `json:"v,omitempty"`    // Opaque; differs whenever the bytes do.
	ModTime int64  `json:"t,omitempty"`    // Unix seconds.
	Gated   bool   `json:"g,omitempty"`    // A Hub hides its hash for now, so Version will change when access is given.
	Loop    bool   `json:"loop,omitempty"` // A link to its own folder, or to one above. It is no part of a tree.

	// Digest is a Hub's checksum of the file, where its listing has one. Equal digests mean equal bytes.
	Digest Checksum `json:"-"`

	Inside []Entry `json:"in,omitempty"` // Of a Hub's folder, whose Version changes with it.
}

// An Object is one version of one key.
type Object struct {
	Key     string
	Version string
	Size    int64
}

// Exactly returns a body that gives the first n bytes of r, or
// io.ErrUnexpectedEOF if r has fewer.
func Exactly(r io.ReadCloser, n int64) io.ReadCloser { return &exact{r, n} }

type exact struct {
	io.ReadCloser
	left int64
}

func (e *exact) Read(p []byte) (int, error) {
	if e.left == 0 {
		return 0, io.EOF
	}
	n, err := e.ReadCloser.Read(p[:min(int64(len(p)), e.left)])
	e.left -= int64(n)
	if errors.Is(err, io.EOF) && e.left > 0 {
		err = io.ErrUnexpectedEOF
	}
	return n, err
}
