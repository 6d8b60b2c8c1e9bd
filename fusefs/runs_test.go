package fusefs

import (
	"context"
	"errors"
	"slices"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
)

// readPages makes a READ of each page, as the faults of a mapping with MADV_RANDOM do.
func (r *rig) readPages(file fuse.OpenOut, pages ...int64) {
	r.t.Helper()
	for _, page := range pages {
		r.mustBe(fuse.OK, r.read(file, page*pageSize, pageSize))
	}
}

func (r *rig) mustHavePushed(want ...span) {
	r.t.Helper()
	if !slices.Equal(r.fuse.pushed, want) || r.fuse.wrong > 0 {
		r.t.Errorf("it pushed %v, %d with wrong bytes; want %v", r.fuse.pushed, r.fuse.wrong, want)
	}
}

var (
	pagesPerPush = pushBytes / pageSize
	firstPush    = span{2 * pageSize, pushBytes}
)

func TestPagesInOrderBringTheNextOnes(t *testing.T) {
	for _, copies := range []bool{false, true} {
		withRig(t, func(r *rig) {
			r.daemon.copies = copies
			r.readPages(r.open(), 0, 1, pagesPerPush, 2*pagesPerPush, 3*pagesPerPush)
			// The file's last page is partial, and is left to its READ.
			r.mustHavePushed(firstPush, span{pushBytes + pageSize, 2 * pushBytes}, span{2*pushBytes + pageSize, 3 * pushBytes})
		})
	}
}

func TestEachRunOfPagesIsFollowed(t *testing.T) {
	withRig(t, func(r *rig) {
		r.readPages(r.open(), 0, pagesPerPush, 1, pagesPerPush+1)
		r.mustHavePushed(firstPush, span{pushBytes + 2*pageSize, 2 * pushBytes})
	})
}

func TestOtherSinglePagesBringNothing(t *testing.T) {
	withRig(t, func(r *rig) {
		file := r.open()
		r.readPages(file, 0, 9, 8, 5, 0, 20)
		for page := range uint64(3) {
			in := &fuse.ReadIn{Fh: file.Fh, Offset: (30 + page) * uint64(pageSize), Size: uint32(pageSize), Flags: syscall.O_DIRECT}
			r.mustBe(fuse.OK, r.send(nil, in))
		}
		r.mustHavePushed()
	})
}

func TestAPushKeepsAwayFromTheKernelsReadAhead(t *testing.T) {
	withRig(t, func(r *rig) {
		file := r.open()
		r.mustBe(fuse.OK, r.read(file, 2*pushBytes, maxRead))
		time.Sleep(pushQuiet - time.Millisecond)
		r.readPages(file, 0, 1)
		r.mustHavePushed()
		time.Sleep(time.Millisecond)
		r.readPages(file, 2)
		r.mustHavePushed(span{3 * pageSize, pushBytes})
	})
}

// The other READ arrives while the push waits for its bytes.
func TestAPushStopsShortOfAnotherRead(t *testing.T) {
	others := map[span][]span{
		{10 * pageSize, 11 * pageSize}:        {{2 * pageSize, 10 * pageSize}},
		{2 * pageSize, 3 * pageSize}:          nil,
		{2 * pushBytes, 2*pushBytes + 64<<10}: nil,
	}
	for other, want := range others {
		withRig(t, func(r *rig) {
			file, pushEnded := r.open(), make(chan struct{})
			defer close(pushEnded)
			r.daemon.await = func(_ context.Context, off, n int64) error {
				switch (span{off, off + n}) {
				case firstPush:
					go r.read(file, other.off, other.size())
					synctest.Wait()
				case other:
					<-pushEnded
					return errors.New("the test is over")
				}
				return nil
			}
			r.readPages(file, 0, 1)
			r.mustHavePushed(want...)
		})
	}
}

// Behind a keeper, a wait with a hold would keep the next daemon out.
func TestAPushNeverWaitsWithAHold(t *testing.T) {
	withRig(t, func(r *rig) {
		r.daemon.await = func(_ context.Context, off, _ int64) error {
			if r.daemon.holds > 0 {
				t.Errorf("it waits for offset %d with a hold", off)
			}
			return nil
		}
		r.readPages(r.open(), 0, 1)
		r.mustHavePushed(firstPush)
	})
}

func TestAPushThatFailsFailsNoRead(t *testing.T) {
	faults := map[string]func(r *rig){
		"the source is down": func(r *rig) {
			r.daemon.await = func(_ context.Context, _, n int64) error {
				if n > pageSize {
					return errors.New("the source is down")
				}
				return nil
			}
		},
		"the cache file is short": func(r *rig) { r.check(r.local.Truncate(5 * pageSize)) },
		"the bytes are not intact": func(r *rig) {
			asked := 0
			r.daemon.intact = func(error) bool {
				asked++
				return asked != 2 // The first page's READ asks first.
			}
		},
		"the mount is ending": func(r *rig) {
			close(r.done)
			r.check(r.Unmount())
		},
	}
	for name, fault := range faults {
		t.Run(name, func(t *testing.T) {
			withRig(t, func(r *rig) {
				fault(r)
				r.readPages(r.open(), 0, 1)
				r.mustHavePushed()
			})
		})
	}
}
