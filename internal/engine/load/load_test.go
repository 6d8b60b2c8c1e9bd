package load

import (
	"os"
	"reflect"
	"slices"
	"testing"
	"time"
)

var (
	epoch  = time.Unix(1e9, 0)
	shards = []string{"1", "2", "3"}
)

func at(seconds float64) time.Time { return epoch.Add(time.Duration(seconds * float64(time.Second))) }

// shard is an open through the plain name of a shard that a slow loader takes 20 s over.
func shard(name string) Opened {
	return Opened{File: name, Size: 20 * slowLoader, Shards: shards, Weights: true, Fresh: true, MayHold: true}
}

var config = Opened{File: "config.json", Fresh: true, MayHold: true}

type step struct {
	seconds float64
	event   Event
}

// pass opens every shard at one moment.
func pass(seconds float64) []step {
	return []step{{seconds, shard("1")}, {seconds, shard("2")}, {seconds, shard("3")}}
}

func TestHowLongALoadHoldsItsName(t *testing.T) {
	byRevision := shard("1")
	byRevision.MayHold = false
	for name, c := range map[string]struct {
		steps []step
		until float64
	}{
		"while an engine starts":         {[]step{{0, Declared{ID: 1}}, {1, config}, {2, Superseded{}}}, 600},
		"not once it is ready":           {[]step{{0, Declared{ID: 1}}, {1, config}, {2, Undeclared{1}}}, 4},
		"for the last engine":            {[]step{{0, Declared{ID: 1}}, {5, Declared{ID: 2}}, {9, Undeclared{1}}}, 605},
		"no longer when outdated":        {[]step{{0, Declared{ID: 1}}, {5, Declared{2, true}}, {9, Undeclared{1}}}, 600},
		"not for an engine in vain":      {[]step{{0, Declared{ID: 1}}, {1, Failed{}}}, 0},
		"after a config":                 {[]step{{0, config}}, 3},
		"between shards":                 {[]step{{0, shard("1")}, {15, shard("2")}}, 35},
		"after the last shard":           {[]step{{0, shard("1")}, {1, shard("3")}, {2, shard("2")}}, 5},
		"while reads wait":               {[]step{{0, config}, {2, Progressed{true}}, {4, Progressed{true}}}, 7},
		"not for a poller":               {[]step{{0, config}, {1, config}, {2, config}}, 3},
		"not by its revision":            {[]step{{0, config}, {1, byRevision}}, 3},
		"not once a read has failed":     {[]step{{0, shard("1")}, {1, Failed{}}}, 0},
		"not after an eviction":          {[]step{{0, config}, {1, Evicted{}}}, 0},
		"after one, when midway":         {[]step{{0, shard("1")}, {1, Evicted{}}}, 20},
		"not for a poller of a shard":    {[]step{{0, shard("1")}, {10, shard("1")}}, 20},
		"through a second pass":          {slices.Concat(pass(0), []step{{2, shard("1")}}), 22},
		"not through passes without end": {slices.Concat(pass(0), []step{{2, shard("1")}, {20, shard("2")}, {39, shard("3")}}), 39},
		"not against a pull":             {[]step{{0, config}, {1, Superseded{}}}, 0},
		"against a pull, when midway":    {[]step{{0, shard("1")}, {1, Superseded{}}}, 20},
	} {
		var l Load
		for _, s := range c.steps {
			l.Step(s.event, at(s.seconds))
		}
		last := c.steps[len(c.steps)-1].seconds
		if l.Holds(at(max(c.until, last))) || c.until > 0 && !l.Holds(at(c.until-0.01)) {
			t.Errorf("%s: it holds until %v; want %v s", name, l.holdsTo.Sub(epoch), c.until)
		}
	}
}

func TestAStartIsCountedOnce(t *testing.T) {
	paused, reopened := shard("3"), shard("1")
	paused.Fresh = false
	reopened.Again = true
	var l Load
	for _, c := range []struct {
		step
		want []Action
	}{
		{step{0, config}, []Action{CountStart, Save}},
		{step{1, config}, nil},
		{step{2, shard("1")}, []Action{ReportWeights, Save}},
		{step{3, shard("2")}, []Action{Save}},
		{step{100, paused}, []Action{Save}},
		{step{200, reopened}, []Action{Save}},
		{step{300, shard("1")}, []Action{CountStart, ReportWeights, Save}},
	} {
		if got := l.Step(c.event, at(c.seconds)); !slices.Equal(got, c.want) {
			t.Errorf("at %v s it gave %v; want %v", c.seconds, got, c.want)
		}
	}
}

func TestALoadGoesOnAfterAnyOutage(t *testing.T) {
	var before, after Load
	before.Step(config, at(0))
	before.Step(shard("1"), at(0))
	record := before.Record(at(0), func(file string) bool { return slices.Contains(shards, file) })

	after.Step(Resumed{record}, at(1000))
	if after.Step(Superseded{}, at(1001)); !after.Holds(at(1019)) {
		t.Error("it does not have the time that it had left")
	}
	if got := after.Step(shard("2"), at(1019)); slices.Contains(got, CountStart) {
		t.Error("it counts as a new start")
	}
	if after.Step(shard("3"), at(1020)); after.Holds(at(1023)) {
		t.Error("it waits for the shard that was opened before the restart")
	}
}

func TestAJournalOutlivesTheDaemonAndNotTheMachine(t *testing.T) {
	dir, record := t.TempDir(), Record{Revision: "r", Awaited: []string{"2"}, Shards: []string{"1"}, Allowed: time.Minute}
	open := func(boot string) (*Journal, map[string]Record) {
		j, records, err := OpenJournal(dir, boot)
		if err != nil {
			t.Fatal(err)
		}
		return j, records
	}
	j, _ := open("a")
	for _, err := range []error{
		j.Write("org/m", record), j.Write("done", record), j.Remove("done"), j.Remove("never"), os.WriteFile(dir+"/cut", []byte("{"), 0o600),
	} {
		if err != nil {
			t.Fatal(err)
		}
	}
	if _, got := open("a"); !reflect.DeepEqual(got, map[string]Record{"org/m": record}) {
		t.Errorf("after a restart it has %+v", got)
	}
	_, got := open("b")
	if left, _ := os.ReadDir(dir); len(got)+len(left) > 0 {
		t.Errorf("after a boot it has %+v, in %v", got, left)
	}
}
