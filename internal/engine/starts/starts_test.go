package starts

import (
	"fmt"
	"log/slog"
	"math"
	"math/rand/v2"
	"path/filepath"
	"testing"
	"time"

	"stoke.dev/stoke/api"
)

var epoch = time.Unix(1e9, 0)

func at(seconds float64) time.Time { return epoch.Add(time.Duration(seconds * float64(time.Second))) }

func TestAWaitIsBlamedOnWhatMostRangesWaitFor(t *testing.T) {
	for _, c := range []struct {
		glimpse Glimpse
		hadAll  bool
		want    api.Cause
	}{
		{Glimpse{AtSource: 8, AtDisk: 2}, false, api.CauseSource},
		{Glimpse{AtSource: 8, Failed: at(-0.1)}, false, api.CauseSource},
		{Glimpse{AtSource: 2, Throttled: at(-0.5)}, false, api.CauseRetries},
		{Glimpse{AtSource: 2, Throttled: at(-5)}, false, api.CauseSource},
		{Glimpse{Failed: at(-30)}, false, api.CauseRetries},
		{Glimpse{}, false, api.CauseSource},
		{Glimpse{Failed: at(-30)}, true, api.CauseDisk},
		{Glimpse{AtSource: 1, AtPeers: 1, Throttled: at(0)}, false, api.CausePeers},
		{Glimpse{AtSource: 1, AtDisk: 9, Throttled: at(0)}, false, api.CauseDisk},
	} {
		if got := c.glimpse.blame(epoch, c.hadAll); got != c.want {
			t.Errorf("%+v is blamed on %s, not %s", c, got, c.want)
		}
	}
}

func TestATimelineKeepsEverySecondInFewPhases(t *testing.T) {
	for seed := range uint64(200) {
		rng := rand.New(rand.NewPCG(seed, 0))
		var line timeline
		want := map[api.Cause]float64{}
		for range rng.IntN(500) {
			cause, span := causes[rng.IntN(len(causes))], time.Duration(rng.Int64N(1<<rng.IntN(42)))
			line.extend(cause, span)
			want[cause] += span.Seconds()
		}
		var row api.Start
		line.describe(&row)
		drawn := 0.0
		for _, phase := range row.Timeline {
			drawn += phase.Seconds
		}
		for cause, seconds := range want {
			if math.Abs(row.Spent[cause]-seconds) > 1e-6 || seconds > row.Spent[row.Largest]+1e-6 {
				t.Fatalf("seed %d: %s took %v s, and the start is %+v", seed, cause, seconds, row)
			}
		}
		if len(row.Timeline) > maxBins || math.Abs(drawn-row.Seconds) > 1e-6 {
			t.Fatalf("seed %d: %d phases of %v s stand for %v s", seed, len(row.Timeline), drawn, row.Seconds)
		}
	}
}

func TestOnlyThePausesInsideAStartAreTheLoaders(t *testing.T) {
	s := newStart("m", "r", epoch)
	s.open("1", epoch)
	s.reachWeights("c", []string{"1", "2"})
	s.openFiles--
	s.observe(Glimpse{Waiting: true, AtSource: 1}, time.Time{}, at(2)) // A span that begins early counts from the start.
	s.observe(Glimpse{AtSource: 1}, at(2), at(20))
	if s.isOver(at(20)) || !s.isOver(at(63)) {
		t.Error("a loader has a minute for the next shard")
	}
	s.open("2", at(20))
	s.open("2", at(22)) // A poller.
	s.openFiles -= 2
	if row := s.describe(); row.Seconds != 20 || row.Spent[api.CauseSource] != 2 || row.Largest != api.CauseLoader || !s.isOver(at(23)) {
		t.Errorf("the start is %+v", row)
	}
}

func TestLoadersThatOverlapShareAStart(t *testing.T) {
	first, second := &api.Reader{PID: 1}, &api.Reader{PID: 2}
	s := newStart("m", "r", epoch)
	s.open("w", epoch)
	s.reachWeights("w", []string{"w"})
	s.addReader(first)
	if s.isFollowedBy(second, "w", at(1)) || !s.isFollowedBy(second, "w", at(4)) {
		t.Error("a file that stays open must join only the loaders of the next 3 s")
	}
	s.openFiles--
	if !s.isFollowedBy(second, "w", at(1)) || s.isFollowedBy(first, "w", at(1)) {
		t.Error("only another process begins another start")
	}
}

func TestTheRecordIsBoundedAndOutlastsARestart(t *testing.T) {
	path := filepath.Join(t.TempDir(), "starts.db")
	for round := range 2 {
		r, err := openRecord(path, slog.New(slog.DiscardHandler))
		if err != nil {
			t.Fatal(err)
		}
		for i := range 3000 {
			n := round*3000 + i
			r.addStart(api.Start{Model: fmt.Sprint(n)})
			r.addEviction(fmt.Sprint(n), api.Eviction{At: at(float64(n))})
		}
		if err := r.file.Close(); err != nil {
			t.Fatal(err)
		}
	}
	r, err := openRecord(path, slog.New(slog.DiscardHandler))
	if err != nil {
		t.Fatal(err)
	}
	defer r.file.Close()
	if len(r.starts) != MaxStarts || r.starts[0].Model != fmt.Sprint(6000-MaxStarts) || len(r.evictions) > maxEvictions {
		t.Errorf("it has %d starts from %s, and %d evictions", len(r.starts), r.starts[0].Model, len(r.evictions))
	}
	if r.takeEviction("0") != nil || r.takeEviction("5999") == nil || r.takeEviction("5999") != nil {
		t.Error("the latest evictions must stay, until a start takes them")
	}
}
