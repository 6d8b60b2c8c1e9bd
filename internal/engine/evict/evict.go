// Package evict decides which models to drop. It does no I/O and reads no clock.
package evict

import (
	"cmp"
	"math"
	"slices"
	"time"
)

// provenFor is how long a model that was started more than once outranks those
// that were not. Without an end, last year's favourites would never leave.
const provenFor = 24 * time.Hour

const provenAfter = 2 // Starts.

// A Candidate is a model that may be evicted: not pinned, open or mapped.
type Candidate struct {
	Name     string
	Bytes    int64 // What evicting it frees.
	Priority int   // Its tenant's. Lower goes first.
	Starts   int
	LastUsed time.Time
	Outdated bool // A newer revision has replaced it.
	Loading  bool // A loader is between two of its files.
}

// rank is lowest for what goes first. A scan starts each model once, so it
// cannot push out the models that are started again and again.
func (c Candidate) rank(now time.Time) int {
	switch {
	case c.Loading:
		return 3
	case c.Outdated:
		return 0
	case c.Starts >= provenAfter && now.Sub(c.LastUsed) < provenFor:
		return 2
	}
	return 1
}

// standing is the priority, which is of no help to what is outdated.
func (c Candidate) standing() int {
	if c.Outdated && !c.Loading {
		return math.MinInt
	}
	return c.Priority
}

// compare is negative if a goes before b.
func compare(a, b Candidate, now time.Time) int {
	return cmp.Or(cmp.Compare(a.standing(), b.standing()), cmp.Compare(a.rank(now), b.rank(now)), compareAge(a, b))
}

func compareAge(a, b Candidate) int {
	return cmp.Or(a.LastUsed.Compare(b.LastUsed), cmp.Compare(a.Name, b.Name))
}

// Victims picks the whole models to evict to free need bytes, coldest first.
// If all of them together free less, it returns them all and false.
func Victims(models []Candidate, need int64, now time.Time) (victims []Candidate, enough bool) {
	for _, model := range slices.SortedFunc(slices.Values(models), func(a, b Candidate) int { return compare(a, b, now) }) {
		if need <= 0 {
			break
		}
		victims = append(victims, model)
		need -= model.Bytes
	}
	return victims, need <= 0
}
