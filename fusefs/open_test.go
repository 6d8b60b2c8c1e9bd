package fusefs

import (
	"strings"
	"syscall"
	"testing"

	"github.com/hanwen/go-fuse/v2/fuse"
)

var wholeFile = Attr{Size: fileSize, Version: "1", Whole: true}

func TestTheModeOfAnOpen(t *testing.T) {
	const lazy, passthrough = fuse.FOPEN_KEEP_CACHE | fuse.FOPEN_NOFLUSH, fuse.FOPEN_PASSTHROUGH | fuse.FOPEN_NOFLUSH
	cases := map[string]struct {
		attr         Attr
		flags        uint32
		switchedOff  bool
		want         uint32
		sealed, warm bool
	}{
		"partial":         {attr: Attr{Size: fileSize, Version: "1"}, want: lazy},
		"whole":           {attr: wholeFile, want: passthrough, sealed: true, warm: true},
		"whole, O_DIRECT": {attr: wholeFile, flags: syscall.O_DIRECT, want: passthrough, sealed: true},
		"switched off":    {attr: wholeFile, switchedOff: true, want: lazy},
		"empty":           {attr: Attr{Version: "1", Whole: true}, want: lazy},
	}
	for name, c := range cases {
		withRig(t, func(r *rig) {
			if c.switchedOff {
				r.Configure(Settings{})
			}
			r.daemon.attrs["w"] = c.attr
			out, status := r.tryOpen(c.flags)
			r.mustBe(fuse.OK, status)
			if out.OpenFlags != c.want || r.fuse.backings[out.BackingID] != c.sealed {
				t.Errorf("%s: the kernel got %+v", name, out)
			}
			want := OpenRequest{Path: "w", Version: "1", Sealed: c.sealed, Warm: c.warm, Direct: c.flags != 0}
			if got := r.daemon.requests[0]; got != want {
				t.Errorf("%s: the backend got %+v; want %+v", name, got, want)
			}
		})
	}
}

func TestAnOpenForWritingIsRefused(t *testing.T) {
	withRig(t, func(r *rig) {
		_, status := r.tryOpen(syscall.O_RDWR)
		r.mustBe(fuse.EROFS, status)
	})
}

// The kernel fails an open that names another backing file than the node's other opens.
func TestTheOpensOfANodeShareOneBackingFile(t *testing.T) {
	withRig(t, func(r *rig) {
		r.daemon.attrs["w"] = wholeFile
		first, second := r.open(), r.open()
		r.release(first)
		third := r.open()
		if second.BackingID != first.BackingID || third.BackingID != first.BackingID || !r.fuse.backings[first.BackingID] {
			t.Errorf("the opens got %d, %d and %d, of %v", first.BackingID, second.BackingID, third.BackingID, r.fuse.backings)
		}
		r.release(second)
		r.release(third)
		if len(r.fuse.backings) != 0 || r.daemon.files != 0 {
			t.Errorf("%d backing files and %d open files are left", len(r.fuse.backings), r.daemon.files)
		}
	})
}

func TestARefusedBackingFileLeadsToALazyOpen(t *testing.T) {
	withRig(t, func(r *rig) {
		r.daemon.attrs["w"] = wholeFile
		r.fuse.refuse = syscall.EPERM
		r.mustBe(fuse.OK, r.read(r.open(), 0, 100))
		if r.daemon.files != 1 {
			t.Error("the refused file is still open")
		}
		if why := r.Features().NoPassthrough; !strings.Contains(why, "CAP_SYS_ADMIN") {
			t.Errorf("the reason given is %q", why)
		}
	})
}

func TestNoSystemCallIsMadeUnderTheMountsLock(t *testing.T) {
	withRig(t, func(r *rig) {
		calls := 0
		r.fuse.during = func() {
			calls++
			if !r.mu.TryLock() {
				t.Errorf("call %d would stop every other file", calls)
				return
			}
			r.mu.Unlock()
		}
		r.daemon.pieces = inMemory
		lazy := r.open()
		r.readPages(lazy, 0)
		r.daemon.attrs["w"] = wholeFile
		r.release(lazy)
		r.release(r.open())
		if calls != pageSamples+2 {
			t.Errorf("there were %d calls; want the samples, a registration and its end", calls)
		}
	})
}

func isPassthrough(file fuse.OpenOut) bool { return file.OpenFlags&fuse.FOPEN_PASSTHROUGH != 0 }

func TestAWholeFileStaysCachedWhileThatIsItsOnlyCopy(t *testing.T) {
	cases := map[string]struct {
		pieces      func(off, n int64) []Piece
		pagesTo     int64
		staysOpen   bool
		flags       uint32
		passthrough bool
	}{
		"its pages are there":          {pieces: inMemory, pagesTo: fileSize},
		"a cached open lives":          {staysOpen: true},
		"most pages have gone":         {pieces: inMemory, pagesTo: fileSize / 3, passthrough: true},
		"the cache file has pages too": {pagesTo: fileSize, passthrough: true},
		"the reader wants no pages":    {pieces: inMemory, pagesTo: fileSize, flags: syscall.O_DIRECT, passthrough: true},
	}
	for name, c := range cases {
		withRig(t, func(r *rig) {
			r.daemon.pieces = c.pieces
			r.fuse.pagesTo = c.pagesTo
			first := r.open()
			r.mustBe(fuse.OK, r.read(first, 0, maxRead))
			if !c.staysOpen {
				r.release(first)
			}
			r.daemon.attrs["w"] = wholeFile
			second, status := r.tryOpen(c.flags)
			r.mustBe(fuse.OK, status)
			if isPassthrough(second) != c.passthrough || len(r.nodes) != 2 {
				t.Errorf("when %s, the open got %+v, and there are %d nodes", name, second, len(r.nodes))
			}
		})
	}
}

func TestAFileThatCannotBeSealedAfterAllIsOpenedCached(t *testing.T) {
	withRig(t, func(r *rig) {
		r.daemon.attrs["w"] = wholeFile
		mapped := r.open()
		r.daemon.unsealable = true
		_, status := r.tryOpen(syscall.O_RDONLY)
		r.mustBe(fuse.Status(syscall.ESTALE), status) // The kernel would refuse a cached open of that node.
		if second := r.open(); isPassthrough(second) || r.handle(second.Fh).node == r.handle(mapped.Fh).node {
			t.Errorf("the second try got %+v", second)
		}
	})
}

func TestAnOpenFollowsOneThatOvertookIt(t *testing.T) {
	withRig(t, func(r *rig) {
		r.daemon.pieces = inMemory
		first := r.open()
		r.mustBe(fuse.OK, r.read(first, 0, maxRead))
		r.release(first)
		r.daemon.attrs["w"] = wholeFile
		r.fuse.during = func() { // While the pages are sampled.
			r.fuse.during = nil
			view, err := r.OpenView(t.Context(), "w", "1")
			r.check(err)
			view.Close()
		}
		if second := r.open(); isPassthrough(second) || r.daemon.files != 2 {
			t.Errorf("it got %+v, and %d files are open", second, r.daemon.files)
		}
	})
}

func TestPagesOfAnEarlierEpochAreDroppedByEachOpenUntilOneHasRead(t *testing.T) {
	withRig(t, func(r *rig) {
		keeps := func(file fuse.OpenOut) bool { return file.OpenFlags&fuse.FOPEN_KEEP_CACHE != 0 }
		r.release(r.open())
		r.daemon.attrs["w"] = Attr{Size: fileSize, Version: "1", Epoch: 1}
		r.release(r.open()) // That open may have failed in the kernel.
		first, second := r.open(), r.open()
		r.mustBe(fuse.OK, r.read(second, 0, 100))
		if third := r.open(); keeps(first) || keeps(second) || !keeps(third) || len(r.nodes) != 2 {
			t.Errorf("the opens got %+v, %+v and %+v, of %d nodes", first, second, third, len(r.nodes))
		}
	})
}
