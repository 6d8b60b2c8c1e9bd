package fusefs

import (
	"context"
	"errors"
	"strings"
	"testing"

	"github.com/hanwen/go-fuse/v2/fuse"
)

// The first is read into go-fuse's buffer, and the second into the mount's own.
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

func TestAHoldsPiecesAreReadFromWhereTheyAre(t *testing.T) {
	withRig(t, func(r *rig) {
		file := r.open()
		r.check(r.local.Truncate(0))
		_, err := r.local.WriteAt(content[40:60], 40)
		r.check(err)
		r.daemon.pieces = func(off, n int64) []Piece {
			return append(append(inMemory(off, 40-off), Piece{Size: 20}), inMemory(60, off+n-60)...)
		}
		for _, n := range readSizes {
			r.mustBe(fuse.OK, r.read(file, 5, n))
		}
	})
}

func TestPiecesThatDoNotAddUpGiveAnErrorAndNoShortReply(t *testing.T) {
	for _, pieces := range [][]Piece{nil, inMemory(0, 99), inMemory(0, 101), {{Size: 100, Bytes: content[:99]}}, {{Size: -1}, {Size: 101}}} {
		withRig(t, func(r *rig) {
			r.daemon.pieces = func(int64, int64) []Piece { return pieces }
			r.mustBe(fuse.EIO, r.read(r.open(), 0, 100))
		})
	}
}
