package object

import (
	"slices"
	"sync"

	"stoke.dev/stoke/prefetch"
)

const maxFetches = 8192

// A Fetch is one range of one file that was asked of its source.
type Fetch struct {
	Path string
	prefetch.Transfer
}

// A fetchLog keeps the latest fetches, for the benchmark's timeline.
type fetchLog struct {
	mu   sync.Mutex
	ring []Fetch
	next int
}

func (l *fetchLog) add(f Fetch) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.ring) < maxFetches {
		l.ring = append(l.ring, f)
		return
	}
	l.ring[l.next] = f
	l.next = (l.next + 1) % maxFetches
}

// Fetches gives the latest fetches, in the order that they ended.
func (t *Table) Fetches() []Fetch {
	l := &t.fetches
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Concat(l.ring[l.next:], l.ring[:l.next])
}
