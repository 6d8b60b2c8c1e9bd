package evict

import (
	"strings"
	"testing"
	"time"
)

func TestVictims(t *testing.T) {
	now := time.Unix(1e9, 0)
	models := []Candidate{
		{Name: "loading", Bytes: 10, Starts: 1, LastUsed: now, Loading: true},
		{Name: "hot", Bytes: 10, Starts: 9, LastUsed: now.Add(-time.Hour)},
		{Name: "scanned", Bytes: 10, Starts: 1, LastUsed: now.Add(-time.Minute)},
		{Name: "forgotten", Bytes: 10, Starts: 9, LastUsed: now.Add(-48 * time.Hour)},
		{Name: "outdated", Bytes: 10, Starts: 9, LastUsed: now, Outdated: true},
	}
	for _, c := range []struct {
		need   int64
		want   string
		enough bool
	}{
		{0, "", true},
		{11, "outdated forgotten", true},
		{40, "outdated forgotten scanned hot", true},
		{51, "outdated forgotten scanned hot loading", false},
	} {
		victims, enough := Victims(models, c.need, now)
		var names []string
		for _, v := range victims {
			names = append(names, v.Name)
		}
		if got := strings.Join(names, " "); got != c.want || enough != c.enough {
			t.Errorf("need %d: got %q, %v; want %q, %v", c.need, got, enough, c.want, c.enough)
		}
	}
}

func TestPriorityComesAfterBeingOutdated(t *testing.T) {
	now := time.Now()
	got, _ := Victims([]Candidate{
		{Name: "high", Bytes: 1, Priority: 5}, {Name: "low", Bytes: 1, Starts: 9, LastUsed: now},
		{Name: "outdated", Bytes: 1, Priority: 9, Outdated: true},
	}, 3, now)
	if got[0].Name != "outdated" || got[1].Name != "low" {
		t.Errorf("got %+v", got)
	}
}
