// Package space keeps the running totals that decide whether a model fits, and what
// must go for it. It does no I/O. Each change costs only as much as the blobs it names.
//
// A blob counts for every revision that has it, and once for each of their tenants. A blob
// is *kept* while a pin or a load under way has reserved room for all of it, and *loose*
// otherwise. Only loose bytes can be evicted. An *orphan* is a blob that no revision has.
package space

import (
	"maps"
	"slices"
	"sync"

	"stoke.dev/stoke/cache"
)

// A Ledger is safe for concurrent use, and calls nobody. R is its owner's name for a revision.
type Ledger[R comparable] struct {
	mu           sync.Mutex // Guards everything.
	blobs        map[cache.ID]*blob[R]
	revisions    map[R]*revision[R]
	loose        map[R]bool // The revisions that have loose bytes.
	orphans      map[cache.ID]bool
	reservations map[any]map[cache.ID]int64
	all          Totals
	tenants      map[string]*Totals
}

// Totals are of a node's blobs, or of one tenant's.
type Totals struct {
	Disk     int64 // Taken now.
	Reserved int64 // What the kept blobs take when they are whole,
	KeptDisk int64 // and what they take now.
}

type blob[R comparable] struct {
	id           cache.ID
	disk, whole  int64
	reservations int
	users        []*revision[R]
}

type revision[R comparable] struct {
	key         R
	tenant      string
	blobs       []*blob[R]
	disk, loose int64
}

// NewLedger returns an empty ledger.
func NewLedger[R comparable]() *Ledger[R] {
	return &Ledger[R]{
		blobs: map[cache.ID]*blob[R]{}, revisions: map[R]*revision[R]{}, loose: map[R]bool{}, orphans: map[cache.ID]bool{},
		reservations: map[any]map[cache.ID]int64{}, tenants: map[string]*Totals{},
	}
}

// change is the one place where a blob changes, and every total with it.
func (l *Ledger[R]) change(id cache.ID, change func(*blob[R])) {
	b := l.blobs[id]
	if b == nil {
		b = &blob[R]{id: id}
		l.blobs[id] = b
	}
	l.count(b, -1)
	change(b)
	l.count(b, +1)

	delete(l.orphans, id)
	switch {
	case len(b.users) > 0:
	case b.disk > 0:
		l.orphans[id] = true
	case b.reservations == 0:
		delete(l.blobs, id)
	}
}

// count adds a blob to the totals, or with -1 takes it out.
func (l *Ledger[R]) count(b *blob[R], sign int64) {
	l.all.add(b.totals(), sign)
	for i, user := range b.users {
		user.disk += sign * b.disk
		if b.reservations == 0 {
			user.loose += sign * b.disk
		}
		if user.loose > 0 {
			l.loose[user.key] = true
		} else {
			delete(l.loose, user.key)
		}
		counted := slices.ContainsFunc(b.users[:i], func(other *revision[R]) bool { return other.tenant == user.tenant })
		if !counted {
			l.tenant(user.tenant).add(b.totals(), sign)
		}
	}
}

func (b *blob[R]) totals() Totals {
	if b.reservations == 0 {
		return Totals{Disk: b.disk}
	}
	return Totals{Disk: b.disk, Reserved: b.whole, KeptDisk: b.disk}
}

func (t *Totals) add(other Totals, sign int64) {
	t.Disk += sign * other.Disk
	t.Reserved += sign * other.Reserved
	t.KeptDisk += sign * other.KeptDisk
}

func (l *Ledger[R]) tenant(name string) *Totals {
	if l.tenants[name] == nil {
		l.tenants[name] = &Totals{}
	}
	return l.tenants[name]
}

// Resize records the disk that a blob takes now.
func (l *Ledger[R]) Resize(id cache.ID, disk int64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.change(id, func(b *blob[R]) { b.disk = disk })
}

// Add records a revision, or gives a known one to another tenant. ids may repeat.
func (l *Ledger[R]) Add(key R, tenant string, ids []cache.ID) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.remove(key)
	r := &revision[R]{key: key, tenant: tenant}
	l.revisions[key] = r
	for _, id := range ids {
		l.change(id, func(b *blob[R]) {
			if !slices.Contains(b.users, r) {
				b.users = append(b.users, r)
				r.blobs = append(r.blobs, b)
			}
		})
	}
}

// Remove forgets a revision.
func (l *Ledger[R]) Remove(key R) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.remove(key)
}

func (l *Ledger[R]) remove(key R) {
	r := l.revisions[key]
	if r == nil {
		return
	}
	for _, b := range r.blobs {
		l.change(b.id, func(b *blob[R]) {
			b.users = slices.DeleteFunc(b.users, func(other *revision[R]) bool { return other == r })
		})
	}
	delete(l.revisions, key)
}

// Reserve replaces what a holder keeps room for: blobs, with the disk that each takes
// when whole. With none, it ends the reservation. The ledger keeps the map.
func (l *Ledger[R]) Reserve(holder any, whole map[cache.ID]int64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for id, size := range whole {
		l.change(id, func(b *blob[R]) {
			b.whole = size
			b.reservations++
		})
	}
	for id := range l.reservations[holder] {
		l.change(id, func(b *blob[R]) { b.reservations-- })
	}
	delete(l.reservations, holder)
	if len(whole) > 0 {
		l.reservations[holder] = whole
	}
}

// All gives the node's totals.
func (l *Ledger[R]) All() Totals {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.all
}

// Tenants gives the totals of each tenant that has ever had a revision.
func (l *Ledger[R]) Tenants() map[string]Totals {
	l.mu.Lock()
	defer l.mu.Unlock()
	totals := make(map[string]Totals, len(l.tenants))
	for name, t := range l.tenants {
		totals[name] = *t
	}
	return totals
}

// A Blob is what the ledger knows of one.
type Blob[R comparable] struct {
	ID    cache.ID
	Disk  int64
	Kept  bool
	Users []R
}

// Blob describes a blob, known or not.
func (l *Ledger[R]) Blob(id cache.ID) Blob[R] {
	l.mu.Lock()
	defer l.mu.Unlock()
	if b := l.blobs[id]; b != nil {
		return b.describe()
	}
	return Blob[R]{ID: id}
}

func (b *blob[R]) describe() Blob[R] {
	out := Blob[R]{ID: b.id, Disk: b.disk, Kept: b.reservations > 0, Users: make([]R, len(b.users))}
	for i, user := range b.users {
		out.Users[i] = user.key
	}
	return out
}

// Disk gives what a revision's blobs take.
func (l *Ledger[R]) Disk(key R) int64 {
	l.mu.Lock()
	defer l.mu.Unlock()
	if r := l.revisions[key]; r != nil {
		return r.disk
	}
	return 0
}

// LooseBlobs gives those of a revision's blobs that take disk, and are not kept.
func (l *Ledger[R]) LooseBlobs(key R) (blobs []Blob[R]) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if r := l.revisions[key]; r != nil {
		for _, b := range r.blobs {
			if b.disk > 0 && b.reservations == 0 {
				blobs = append(blobs, b.describe())
			}
		}
	}
	return blobs
}

// Loose gives the revisions that have loose bytes.
func (l *Ledger[R]) Loose() []R {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.AppendSeq(make([]R, 0, len(l.loose)), maps.Keys(l.loose))
}

// Orphans gives the loose blobs that no revision has.
func (l *Ledger[R]) Orphans() (blobs []Blob[R]) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for id := range l.orphans {
		if b := l.blobs[id]; b.reservations == 0 {
			blobs = append(blobs, b.describe())
		}
	}
	return blobs
}
