package fusefs

import (
	"context"
	"errors"
	"slices"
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
			want := OpenRequest{Path: "w", Version: "1", Sealed: c.sealed, Warm: c.warm}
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
		_, status := r.tryOpen(syscall.O_RDONLY)
		r.mustBe(fuse.Status(syscall.ESTALE), status)
		if r.daemon.files != 0 {
			t.Error("the refused file is still open")
		}
		r.mustBe(fuse.OK, r.read(r.open(), 0, 100))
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
		lazy := r.open()
		r.readPages(lazy, 0, 1)
		r.daemon.attrs["w"] = wholeFile
		r.release(lazy)
		r.release(r.open())
		if calls != 4 {
			t.Errorf("there were %d calls; want a push, a notification, a registration and its end", calls)
		}
	})
}

func TestALazyNodeIsDroppedOnceItsFileIsWholeAndClosed(t *testing.T) {
	withRig(t, func(r *rig) {
		r.release(r.open())
		first, second := r.open(), r.open()
		r.daemon.attrs["w"] = wholeFile
		r.release(first)
		if len(r.fuse.dropped) > 0 {
			t.Fatal("it was dropped while its file was partial or open")
		}
		r.release(second)
		if !slices.Equal(r.fuse.dropped, []string{"w"}) {
			t.Errorf("the kernel was told to drop %q", r.fuse.dropped)
		}
	})
}

// These sizes are copied and spliced.
var readSizes = []int64{100, maxRead}

func TestAReadEndsWithTheFile(t *testing.T) {
	withRig(t, func(r *rig) {
		file := r.open()
		for _, n := range readSizes {
			for _, off := range []int64{0, 12345, fileSize - n/2, fileSize, fileSize + 1} {
				r.mustBe(fuse.OK, r.read(file, off, n))
			}
		}
	})
}

func TestAHoldLastsUntilTheKernelHasTheBytes(t *testing.T) {
	withRig(t, func(r *rig) {
		file := r.open()
		for _, n := range readSizes {
			result, status := r.Read(nil, &fuse.ReadIn{Fh: file.Fh, Size: uint32(n)}, make([]byte, n))
			r.mustBe(fuse.OK, status)
			if r.daemon.holds != 1 {
				t.Errorf("a reply of %d bytes has %d holds", n, r.daemon.holds)
			}
			result.Done()
		}
	})
}

func TestAShortCacheFileGivesAnErrorAndNoShortReply(t *testing.T) {
	withRig(t, func(r *rig) {
		file := r.open()
		for _, n := range readSizes {
			r.check(r.local.Truncate(n - 1))
			r.mustBe(fuse.EIO, r.read(file, 0, n))
		}
	})
}

func TestBytesThatAreNotIntactAreAwaitedAgain(t *testing.T) {
	for _, n := range readSizes {
		withRig(t, func(r *rig) {
			file := r.open()
			r.check(r.local.Truncate(0))
			r.check(r.local.Truncate(fileSize))
			awaits := 0
			r.daemon.await = func(context.Context, int64, int64) (err error) {
				awaits++
				if r.daemon.holds > 0 {
					t.Error("it waits with a hold")
				}
				if awaits == 3 {
					_, err = r.local.WriteAt(content, 0)
				}
				return err
			}
			r.daemon.intact = func(error) bool { return awaits == 3 }
			r.mustBe(fuse.OK, r.read(file, 0, n))
			r.mustBe(fuse.EIO, r.read(file, 0, n))
			if !strings.Contains(r.logs.String(), "keeps being damaged") {
				t.Errorf("the log has %q", r.logs.String())
			}
		})
	}
}

func TestACopyIsServedWithoutTheCacheFile(t *testing.T) {
	withRig(t, func(r *rig) {
		file := r.open()
		r.daemon.copies = true
		r.check(r.local.Truncate(0))
		r.mustBe(fuse.OK, r.read(file, 5, maxRead))
		r.readPages(file, 0)
		r.daemon.await = func(context.Context, int64, int64) error { return errors.New("the source is down") }
		r.mustBe(fuse.EIO, r.read(file, 5, maxRead))
	})
}
