// Package evict decides which models to drop. It does no I/O and reads no clock.
package evict

import (
	"cmp"
	"container/heap"
	"iter"
	"math"
	"time"
)

// provenFor is how long a model that was started more than once outranks those
// that were not. Without an end, last year's favourites would never leave.
const provenFor = 24 * time.Hour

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
	case c.Starts >= 2 && now.Sub(c.LastUsed) < provenFor:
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

// Coldest yields the indexes of the models in the order of their eviction. It sorts only
// as many as are taken.
func Coldest(models []Candidate, now time.Time) iter.Seq[int] {
	return func(yield func(int) bool) {
		q := &queue{models: models, order: make([]int, len(models)), ranks: make([]int, len(models))}
		for i, c := range models {
			q.order[i], q.ranks[i] = i, c.rank(now)
		}
		heap.Init(q)
		for q.Len() > 0 && yield(heap.Pop(q).(int)) {
			continue
		}
	}
}

// A queue is a heap of indexes.
type queue struct {
	models       []Candidate
	order, ranks []int
}

func (q *queue) Len() int      { return len(q.order) }
func (q *queue) Swap(i, j int) { q.order[i], q.order[j] = q.order[j], q.order[i] }
func (q *queue) Push(i any)    { q.order = append(q.order, i.(int)) }

func (q *queue) Pop() any {
	last := q.order[len(q.order)-1]
	q.order = q.order[:len(q.order)-1]
	return last
}

func (q *queue) Less(i, j int) bool {
	i, j = q.order[i], q.order[j]
	a, b := &q.models[i], &q.models[j]
	return cmp.Or(
		cmp.Compare(a.standing(), b.standing()), cmp.Compare(q.ranks[i], q.ranks[j]), a.LastUsed.Compare(b.LastUsed), cmp.Compare(a.Name, b.Name)) < 0
}

// Victims picks the whole models to evict to free need bytes, coldest first.
// If all of them together free less, it returns them all and false.
func Victims(models []Candidate, need int64, now time.Time) (victims []Candidate, enough bool) {
	for i := range Coldest(models, now) {
		if need <= 0 {
			break
		}
		victims = append(victims, models[i])
		need -= models[i].Bytes
	}
	return victims, need <= 0
}
