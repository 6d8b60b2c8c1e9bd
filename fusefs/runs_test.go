package fusefs

import (
	"errors"
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/hanwen/go-fuse/v2/fuse"
)

// readPages makes a READ of each page, as the faults of a mapping with MADV_RANDOM do.
func (r *rig) readPages(file fuse.OpenOut, pages ...int64) {
	r.t.Helper()
	for _, page := range pages {
		r.mustBe(fuse.OK, r.read(file, page*pageSize, pageSize))
	}
}

func TestPagesInOrderAreReadOnThroughTheReadersOwnFile(t *testing.T) {
	withRig(t, func(r *rig) {
		file := r.open()
		r.readPages(file, 0, 100, 1, 101, readAhead/pageSize)
		if len(r.opened) != 1 || len(r.daemon.requests) != 1 {
			t.Fatalf("%d views were opened, and the backend got %+v", len(r.opened), r.daemon.requests)
		}
		if next := r.handle(file.Fh).runs.next; next[0] != 2*readAhead || next[1] != readAhead {
			t.Errorf("the runs were read on to %v", next)
		}
		r.release(file)
		r.mustBe(fuse.OK, r.read(r.opened[0], 0, maxRead))
		if r.daemon.files != 1 {
			t.Error("the file was closed under the view")
		}
		r.release(r.opened[0])
		if r.daemon.files != 0 {
			t.Error("the file is still open")
		}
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
		if len(r.opened) > 0 {
			t.Error("a view was opened")
		}
	})
}

func TestAViewThatCannotBeOpenedFailsNoReadAndIsTriedOnce(t *testing.T) {
	withRig(t, func(r *rig) {
		tries := 0
		r.openApart = func(string, func(uint32) func()) (*os.File, error) {
			tries++
			return nil, syscall.EPERM
		}
		file := r.open()
		r.readPages(file, 0, 1, 50, 51)
		r.release(file)
		if tries != 1 || r.daemon.files != 0 {
			t.Errorf("%d tries, and %d files are left open", tries, r.daemon.files)
		}
	})
}

func TestAViewIsNoReader(t *testing.T) {
	withRig(t, func(r *rig) {
		view, err := r.OpenView(t.Context(), "w", "1")
		r.check(err)
		defer view.Close()
		if got := r.daemon.requests[0]; got != (OpenRequest{Path: "w", Version: "1", Own: true}) {
			t.Errorf("the backend got %+v", got)
		}
		if reader := r.open(); r.handle(reader.Fh).node != r.handle(r.opened[0].Fh).node {
			t.Error("a reader does not share its pages")
		}
		r.check(r.local.Truncate(0))
		r.mustBe(fuse.EIO, r.read(r.opened[0], 0, maxRead))
		if strings.Contains(r.logs.String(), "EIO") {
			t.Errorf("the log has %q", r.logs.String())
		}
	})
}

func TestAViewIsRefusedForAnotherVersionAndBesidePassthrough(t *testing.T) {
	withRig(t, func(r *rig) {
		if _, err := r.OpenView(t.Context(), "w", "2"); !errors.Is(err, ErrStale) {
			t.Errorf("another version gave %v", err)
		}
		r.daemon.attrs["w"] = wholeFile
		r.open()
		if _, err := r.OpenView(t.Context(), "w", "1"); !errors.Is(err, errOtherMode) || r.daemon.files != 1 {
			t.Errorf("got %v, and %d files are open", err, r.daemon.files)
		}
	})
}
