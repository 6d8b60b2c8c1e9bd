package load

import (
	"errors"
	"log/slog"
	"os"
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"

	"stoke.dev/stoke/internal/engine/enginetest"
	"stoke.dev/stoke/internal/engine/revision"
)

const (
	first  = "model-00001-of-00002.safetensors"
	second = "model-00002-of-00002.safetensors"
)

var sharded = enginetest.Sizes{"config.json": 10, first: 100, second: 100}

type trackerRig struct {
	*enginetest.Rig
	*Tracker
	started int
}

func trackerTest(t *testing.T, body func(*testing.T, *trackerRig)) {
	synctest.Test(t, func(t *testing.T) {
		rig := &trackerRig{Rig: enginetest.New(t, 1<<30)}
		rig.startDaemon()
		body(t, rig)
	})
}

func (rig *trackerRig) startDaemon() {
	rig.Tracker = NewTracker(Options{
		Revisions: rig.Registry, JournalDir: filepath.Join(rig.Dir, "loads"), Boot: "1", Log: slog.New(slog.DiscardHandler),
		Started: func(string) { rig.started++ },
	})
}

func (rig *trackerRig) open(r *revision.Revision, path string) {
	rig.Opened(Access{File: rig.File(r, path), ByPlainName: true}, true)
}

// expectHeld checks which revision the plain name means for the load, or with nil that it is not held.
func (rig *trackerRig) expectHeld(when string, want *revision.Revision) {
	rig.T.Helper()
	f, held := rig.HeldFile("a/m/" + second)
	if held != (want != nil) || held && f.Revision.Key() != want.Key() {
		rig.T.Errorf("%s: held is %v, at %+v", when, held, f.Revision)
	}
}

func TestALoadHoldsItsRevisionAcrossAnOverwriteAndARestart(t *testing.T) {
	trackerTest(t, func(t *testing.T, rig *trackerRig) {
		old := rig.Upload("a/m", sharded)
		rig.open(old, first)
		next := rig.Upload("a/m", sharded)
		rig.ShowLatest(next)
		rig.expectHeld("between shards, after a pull", old)

		rig.Restart()
		time.Sleep(time.Minute) // The loader waits for the daemon.
		rig.startDaemon()
		rig.expectHeld("after a restart", old)

		time.Sleep(Gap)
		rig.Expire()
		rig.expectHeld("when the loader has gone", nil)
		if records, _ := os.ReadDir(rig.JournalDir); len(records) > 0 || len(rig.states) > 0 {
			t.Errorf("%d records and %d states are left", len(records), len(rig.states))
		}
	})
}

func TestANamedRevisionHoldsNothing(t *testing.T) {
	trackerTest(t, func(_ *testing.T, rig *trackerRig) {
		rig.Opened(Access{File: rig.File(rig.Upload("a/m", sharded), first)}, true)
		rig.expectHeld("through MODEL@REVISION", nil)
	})
}

func TestARevisionThatItsSourceHasLostIsNotHeldAgain(t *testing.T) {
	trackerTest(t, func(_ *testing.T, rig *trackerRig) {
		r := rig.Upload("a/m", sharded)
		rig.open(r, first)
		time.Sleep(time.Second)
		rig.Failed(r)
		rig.expectHeld("after the failure", nil)
		time.Sleep(2 * Gap)
		rig.Expire()
		rig.open(r, first)
		rig.expectHeld("at the next open", nil)

		rig.Upload("a/m", nil) // The source shows it again.
		rig.open(r, second)
		rig.expectHeld("once it is confirmed", r)
	})
}

func TestALoadWhoseRevisionWasNeverRecordedFailsOnce(t *testing.T) {
	trackerTest(t, func(t *testing.T, rig *trackerRig) {
		old := rig.Upload("a/m", sharded)
		rig.open(old, first)
		rig.Registry.Forget(old)
		rig.startDaemon()
		next := rig.Upload("a/m", sharded)
		if err := rig.CheckLost(next); !errors.Is(err, ErrLost) {
			t.Errorf("the second shard of another revision gave %v", err)
		}
		if err := rig.CheckLost(next); err != nil {
			t.Errorf("the next load gave %v", err)
		}
	})
}

func TestAStartIsCountedOnceAndReportedAtItsWeights(t *testing.T) {
	trackerTest(t, func(t *testing.T, rig *trackerRig) {
		r := rig.Upload("a/m", sharded)
		for start := 1; start <= 2; start++ {
			rig.open(r, "config.json")
			if rig.started != start-1 {
				t.Errorf("start %d was reported at its config", start)
			}
			rig.open(r, first)
			rig.Reopened(Access{File: rig.File(r, first), ByPlainName: true})
			rig.open(r, second)
			if got := r.History().Starts; got != start || rig.started != start {
				t.Errorf("after %d starts, %d are counted and %d reported", start, got, rig.started)
			}
			time.Sleep(2 * Gap)
			rig.Expire()
		}
	})
}

func TestAColdStartLastsUntilItsLastByte(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		rig := enginetest.New(t, 1<<30)
		loaded, peeked := rig.Upload("a/loaded", sharded), rig.Upload("a/peeked", sharded)
		ended := make(chan time.Duration, 2)
		starts := &ColdStarts{
			Background: rig.Background, Log: rig.Log, Ended: func(took time.Duration) { ended <- took },
			Progress: func(r *revision.Revision) Progress { return Progress{Complete: r.Traffic.OriginBytes.Load() == 200} },
		}
		arrive := func(r *revision.Revision, bytes int64) {
			r.Traffic.OriginBytes.Add(bytes)
			r.Traffic.LastByte.Store(time.Now().UnixNano())
		}
		starts.Missed(peeked)
		arrive(peeked, 10)
		starts.Missed(loaded)
		starts.Loading(loaded)
		doneA, doneB := starts.Waiting(loaded), starts.Waiting(loaded)
		time.Sleep(10 * time.Second)
		arrive(loaded, 200)
		doneA()
		doneB()
		time.Sleep(time.Minute)

		if len(ended) != 1 || <-ended != 10*time.Second {
			t.Error("want one cold start, of 10 s")
		}
		if got := starts.Blocked(); got != 10*time.Second {
			t.Errorf("two readers who waited together count for %v; want 10 s", got)
		}
	})
}
