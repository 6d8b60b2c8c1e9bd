// Package fusefs shows a Backend as a read-only FUSE mount. It only translates:
// it knows nothing of sources, models or eviction.
//
// A complete file is opened with kernel passthrough, and the daemon leaves its
// data path. Any other file is read through the kernel's page cache, and each
// miss is answered once the bytes are there. So is a complete file for as long as
// those pages are its only copy in memory.
//
// A node is one version of a file. Its name is checked at each lookup, and leads
// to a new node once the file has changed. Open files keep the old one.
package fusefs

import (
	"context"
	"errors"
	"os"
	"time"
)

// ErrStale is Open's answer when the path no longer names that version. The
// kernel then looks the path up again.
var ErrStale = errors.New("the file has changed since it was looked up")

// A Backend supplies names and bytes. Its paths are clean and relative, and "" at
// the top. Every call is safe to repeat, and must end by itself in bounded time,
// since not every waiting reader can be killed.
type Backend interface {
	// Lookup gives fs.ErrNotExist only when that is certain.
	Lookup(ctx context.Context, path string) (Attr, error)
	// List needs to fill in only Name and Dir.
	List(ctx context.Context, dir string) ([]Attr, error)
	Open(ctx context.Context, req OpenRequest) (File, error)
	// Space gives the totals that df shows.
	Space() (total, free int64)
}

// An Attr describes a folder, or one version of a file.
type Attr struct {
	Name    string
	Dir     bool
	Size    int64
	ModTime time.Time
	Version string
	Whole   bool // A sealed open is expected to succeed.
	Epoch   int  // When it changes, the kernel's copy of the bytes is not used again.
	// SameAs makes a file a hard link to that version of another path. The two are one node, with
	// one copy in memory, and Open gets the other path. A keeper of the first release ignores it.
	SameAs string
}

// An OpenRequest names one version of a file.
type OpenRequest struct {
	Path, Version string
	Sealed        bool // All of Local must be there, and stay so for ever; else ErrStale.
	Warm          bool // The sealed file may soon be read through the page cache.
	Direct        bool // The reader asked for O_DIRECT.
	// Own says that it is no reader's, but a view's (see Mount.OpenView). Its Await should
	// fail at once for bytes that are not there.
	Own bool
	By  Opener
}

// An Opener is the process that opens a file. It has only its User if it is outside the mount's pid namespace.
type Opener struct {
	User uint32
	PID  int
	Name string
}

// A File is one open of one version.
type File interface {
	// Local holds the bytes at their own offsets, and holes where they are missing.
	Local() *os.File
	// Await returns once bytes [off, off+n) can be read from Local, or from where the Hold says.
	Await(ctx context.Context, off, n int64) (Hold, error)
	Close()
}

// A Hold keeps awaited bytes in place until it is released.
type Hold interface {
	// Intact is asked after the bytes were read, with the read's error. If it says
	// no, they cannot be trusted, and awaiting them again may help.
	Intact(readErr error) bool
	Release()
}

// A Located is a Hold that says where its bytes are.
type Located interface {
	Hold
	// Pieces add up to the awaited bytes, in order.
	Pieces() []Piece
}

// A Piece is some of a hold's bytes.
type Piece struct {
	Size  int
	Bytes []byte // Nil if they are to be read from Local.
}

// A Copy is a Hold that carries its bytes, so Local is not read.
type Copy []byte

// Intact implements Hold.
func (Copy) Intact(error) bool { return true }

// Release implements Hold.
func (Copy) Release() {}
