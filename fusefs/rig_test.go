package fusefs

// The tests play the kernel: they call its handlers, and record what those ask of it.

import (
	"bytes"
	"context"
	"io/fs"
	"log/slog"
	"math/rand/v2"
	"os"
	"sync"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
)

const fileSize = 3<<20 + 100

// content is every file's. It has no zeros, so a hole cannot pass for it.
var content = func() []byte {
	data := make([]byte, fileSize)
	for i := range data {
		data[i] = byte(1 + rand.IntN(255))
	}
	return data
}()

// A rig is a Mount with a fake Backend and a fake connection.
type rig struct {
	*kernel
	t      *testing.T
	local  *os.File
	logs   bytes.Buffer
	daemon *fakeBackend
	fuse   *fakeConnection
	opened []fuse.OpenOut // The views.
}

// withRig runs a test in a bubble, on a mount that has passthrough and a lazy file "w".
// At the end, every hold must have been released.
func withRig(t *testing.T, test func(r *rig)) {
	synctest.Test(t, func(t *testing.T) {
		r := &rig{t: t, fuse: &fakeConnection{backings: map[int32]bool{}}}
		path := t.TempDir() + "/blob"
		r.check(os.WriteFile(path, content, 0o600))
		var err error
		r.local, err = os.OpenFile(path, os.O_RDWR, 0)
		r.check(err)
		defer r.local.Close()

		r.daemon = &fakeBackend{local: r.local, attrs: map[string]Attr{"w": {Size: fileSize, Version: "1"}}}
		mount := newMount("", r.daemon, Options{Log: slog.New(slog.NewTextHandler(&r.logs, nil))})
		defer mount.cancel()
		mount.conn = r.fuse
		mount.Configure(Settings{Sample: r.local, FolderTTL: time.Minute})
		mount.openApart = r.openAsKernel
		r.kernel = mount.handlers

		test(r)
		synctest.Wait()
		if r.daemon.holds != 0 {
			t.Errorf("%d holds are left", r.daemon.holds)
		}
	})
}

func (r *rig) check(err error) {
	r.t.Helper()
	if err != nil {
		r.t.Fatal(err)
	}
}

func (r *rig) mustBe(want, got fuse.Status) {
	r.t.Helper()
	if got != want {
		r.t.Fatalf("the kernel got %v; want %v", got, want)
	}
}

func (r *rig) lookup(name string) (out fuse.EntryOut) {
	r.t.Helper()
	r.mustBe(fuse.OK, r.Lookup(nil, &fuse.InHeader{NodeId: fuse.FUSE_ROOT_ID}, name, &out))
	return out
}

// tryOpen looks "w" up, and opens it.
func (r *rig) tryOpen(flags uint32) (out fuse.OpenOut, status fuse.Status) {
	status = r.Open(nil, &fuse.OpenIn{InHeader: fuse.InHeader{NodeId: r.lookup("w").NodeId}, Flags: flags}, &out)
	return out, status
}

func (r *rig) open() fuse.OpenOut {
	r.t.Helper()
	out, status := r.tryOpen(syscall.O_RDONLY)
	r.mustBe(fuse.OK, status)
	return out
}

// openAsKernel stands for the open of a view. The descriptor that it gives is the cache file's.
func (r *rig) openAsKernel(name string, begin func(thread uint32) func()) (*os.File, error) {
	const thread = 77
	defer begin(thread)()
	var entry fuse.EntryOut
	var out fuse.OpenOut
	r.mustBe(fuse.OK, r.Lookup(nil, &fuse.InHeader{NodeId: fuse.FUSE_ROOT_ID, Caller: fuse.Caller{Pid: thread}}, name, &entry))
	r.mustBe(fuse.ENOENT, r.Lookup(nil, &fuse.InHeader{NodeId: fuse.FUSE_ROOT_ID}, name, &fuse.EntryOut{}))
	r.mustBe(fuse.OK, r.Open(nil, &fuse.OpenIn{InHeader: fuse.InHeader{NodeId: entry.NodeId, Caller: fuse.Caller{Pid: thread}}}, &out))
	r.opened = append(r.opened, out)
	return os.Open(r.local.Name())
}

func (r *rig) release(file fuse.OpenOut) {
	r.Release(nil, &fuse.ReleaseIn{Fh: file.Fh})
	synctest.Wait()
}

// read makes one READ, and fails the test if that succeeds with anything but all of the right bytes.
func (r *rig) read(file fuse.OpenOut, off, n int64) fuse.Status {
	return r.send(nil, &fuse.ReadIn{Fh: file.Fh, Offset: uint64(off), Size: uint32(n)})
}

func (r *rig) send(interrupt <-chan struct{}, in *fuse.ReadIn) fuse.Status {
	result, status := r.Read(interrupt, in, make([]byte, in.Size))
	if status != fuse.OK {
		return status
	}
	defer result.Done()
	got, status := result.Bytes(nil)
	want := content[min(in.Offset, fileSize):min(in.Offset+uint64(in.Size), fileSize)]
	if !bytes.Equal(got, want) {
		r.t.Errorf("a READ of %d bytes at %d got %d bytes that are not the file's", in.Size, in.Offset, len(got))
	}
	return status
}

// A test sets a fakeBackend's first fields while no call runs.
type fakeBackend struct {
	local      *os.File
	attrs      map[string]Attr
	listing    []Attr
	fail       error                                         // Of every lookup, listing and open.
	await      func(ctx context.Context, off, n int64) error // Runs before each hold is given.
	intact     func(readErr error) bool
	copies     bool                       // Holds carry their bytes.
	pieces     func(off, n int64) []Piece // If set, holds are Located.
	unsealable bool

	mu       sync.Mutex // Guards the fields below.
	requests []OpenRequest
	files    int // Open.
	holds    int // Not released.
}

func (b *fakeBackend) count(counter *int, change int) {
	b.mu.Lock()
	defer b.mu.Unlock()
	*counter += change
}

func (b *fakeBackend) Lookup(_ context.Context, path string) (Attr, error) {
	attr, ok := b.attrs[path]
	if !ok && b.fail == nil {
		return Attr{}, fs.ErrNotExist
	}
	return attr, b.fail
}

func (b *fakeBackend) List(context.Context, string) ([]Attr, error) { return b.listing, b.fail }

func (b *fakeBackend) Space() (total, free int64) { return 0, 0 }

func (b *fakeBackend) Open(_ context.Context, req OpenRequest) (File, error) {
	if b.fail != nil {
		return nil, b.fail
	}
	if req.Sealed && b.unsealable {
		return nil, ErrStale
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	b.requests = append(b.requests, req)
	b.files++
	return fakeFile{b}, nil
}

type fakeFile struct{ b *fakeBackend }

func (f fakeFile) Local() *os.File { return f.b.local }
func (f fakeFile) Close()          { f.b.count(&f.b.files, -1) }

func (f fakeFile) Await(ctx context.Context, off, n int64) (Hold, error) {
	if f.b.await != nil {
		if err := f.b.await(ctx, off, n); err != nil {
			return nil, err
		}
	}
	if f.b.copies {
		return Copy(content[off : off+n]), nil
	}
	f.b.count(&f.b.holds, 1)
	if f.b.pieces != nil {
		return locatedHold{fakeHold(f), f.b.pieces(off, n)}, nil
	}
	return fakeHold(f), nil
}

type locatedHold struct {
	fakeHold
	pieces []Piece
}

func (h locatedHold) Pieces() []Piece { return h.pieces }

func inMemory(off, n int64) []Piece { return []Piece{{Size: int(n), Bytes: content[off:][:n]}} }

type fakeHold struct{ b *fakeBackend }

func (h fakeHold) Intact(readErr error) bool { return h.b.intact == nil || h.b.intact(readErr) }
func (h fakeHold) Release()                  { h.b.count(&h.b.holds, -1) }

type fakeConnection struct {
	refuse  syscall.Errno // Of every registration.
	pagesTo int64         // The kernel has the pages before this offset.
	during  func()        // Runs in each call that stands for a system call.

	mu       sync.Mutex // Guards the fields below.
	lastID   int32
	backings map[int32]bool
}

func (c *fakeConnection) call(effect func()) {
	if c.during != nil {
		c.during()
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	effect()
}

func (c *fakeConnection) KernelSettings() *fuse.InitIn {
	return &fuse.InitIn{Flags2: uint32(fuse.CAP_PASSTHROUGH >> 32)}
}

func (c *fakeConnection) RegisterBackingFd(*fuse.BackingMap) (id int32, errno syscall.Errno) {
	if c.refuse != 0 {
		return 0, c.refuse
	}
	c.call(func() {
		c.lastID++
		id = c.lastID
		c.backings[id] = true
	})
	return id, 0
}

func (c *fakeConnection) UnregisterBackingFd(id int32) syscall.Errno {
	c.call(func() { delete(c.backings, id) })
	return 0
}

func (c *fakeConnection) InodeRetrieveCache(_ uint64, off int64, dest []byte) (n int, _ fuse.Status) {
	c.call(func() {
		if off < c.pagesTo {
			n = len(dest)
		}
	})
	return n, fuse.OK
}
