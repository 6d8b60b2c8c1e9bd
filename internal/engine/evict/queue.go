package evict

import (
	"slices"
	"time"

	"github.com/google/btree"
)

// A Queue keeps candidates in the order of Victims, so that finding the next costs no look
// at the others. K is its owner's name for a candidate. It is not safe for concurrent use.
//
// The order changes with time, as proven models lapse. So the candidates are kept in lines
// whose own order never changes, oldest first, and a Cursor merges the lines.
type Queue[K comparable] struct {
	lines  map[line]*btree.BTreeG[*item[K]]
	queued map[K]*item[K]
}

type line struct {
	tenant           string
	priority         int
	outdated, proven bool
}

type item[K comparable] struct {
	Candidate
	key  K
	line line
}

// NewQueue returns an empty queue.
func NewQueue[K comparable]() *Queue[K] {
	return &Queue[K]{lines: map[line]*btree.BTreeG[*item[K]]{}, queued: map[K]*item[K]{}}
}

// Put adds or moves a tenant's candidate. Its Name must be unique, and it must not be Loading.
func (q *Queue[K]) Put(key K, tenant string, c Candidate) {
	q.Delete(key)
	added := &item[K]{c, key, line{tenant, c.Priority, c.Outdated, c.Starts >= provenAfter}}
	if q.lines[added.line] == nil {
		q.lines[added.line] = btree.NewG(32, func(a, b *item[K]) bool { return compareAge(a.Candidate, b.Candidate) < 0 })
	}
	q.lines[added.line].ReplaceOrInsert(added)
	q.queued[key] = added
}

// Delete takes a candidate out, if it is there.
func (q *Queue[K]) Delete(key K) {
	old := q.queued[key]
	if old == nil {
		return
	}
	delete(q.queued, key)
	q.lines[old.line].Delete(old)
	if q.lines[old.line].Len() == 0 {
		delete(q.lines, old.line)
	}
}

// A Cursor walks a queue, coldest first. The queue may change between its steps.
type Cursor[K comparable] struct {
	Now     time.Time
	Spares  func(tenant string) bool // Whose candidates are passed over.
	Loading func(K) bool             // Sets Candidate.Loading, which is asked only at a candidate's turn.

	passed    map[line]*item[K] // The last that was taken from each line.
	postponed []*item[K]        // Those that were found loading, in order.
}

// Next gives the next candidate, if there is one.
func (c *Cursor[K]) Next(q *Queue[K]) (key K, ok bool) {
	if c.passed == nil {
		c.passed = map[line]*item[K]{}
	}
	for {
		next := c.coldestHead(q)
		if len(c.postponed) > 0 && (next == nil || c.compare(c.postponed[0], next) < 0) {
			key = c.postponed[0].key
			c.postponed = c.postponed[1:]
			return key, true
		}
		if next == nil {
			return key, false
		}
		c.passed[next.line] = next
		if !c.Loading(next.key) {
			return next.key, true
		}
		loading := *next
		loading.Loading = true
		at, _ := slices.BinarySearchFunc(c.postponed, &loading, c.compare)
		c.postponed = slices.Insert(c.postponed, at, &loading)
	}
}

func (c *Cursor[K]) compare(a, b *item[K]) int { return compare(a.Candidate, b.Candidate, c.Now) }

func (c *Cursor[K]) coldestHead(q *Queue[K]) (coldest *item[K]) {
	for name, items := range q.lines {
		if c.Spares(name.tenant) {
			continue
		}
		head := after(items, c.passed[name])
		if head != nil && (coldest == nil || c.compare(head, coldest) < 0) {
			coldest = head
		}
	}
	return coldest
}

// after gives the first of items that follows passed, which may be nil or gone.
func after[K comparable](items *btree.BTreeG[*item[K]], passed *item[K]) (next *item[K]) {
	if passed == nil {
		next, _ = items.Min()
		return next
	}
	items.AscendGreaterOrEqual(passed, func(candidate *item[K]) bool {
		if compareAge(candidate.Candidate, passed.Candidate) > 0 {
			next = candidate
		}
		return next == nil
	})
	return next
}
