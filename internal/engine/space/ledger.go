package space

import (
	"slices"

	"stoke.dev/stoke/cache"
)

// A ledger keeps the running totals. Each change costs only as much as the blobs it names.
// It does no I/O and has no lock. R is its owner's name for a revision.
type ledger[R comparable] struct {
	blobs     map[cache.ID]*blob[R]
	revisions map[R]*holding[R]
	orphans   map[cache.ID]bool
	all       Totals
	tenants   map[string]*Totals

	// looseChanged is told when a revision has gained its first loose bytes, or may have lost its last.
	looseChanged func(R)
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
	users        []*holding[R]
}

// A holding is a revision's blobs, and their totals.
type holding[R comparable] struct {
	key         R
	tenant      string
	blobs       []*blob[R]
	disk, loose int64
	hadLoose    bool // When looseChanged was last told.
}

func newLedger[R comparable](blobs int, looseChanged func(R)) *ledger[R] {
	return &ledger[R]{
		blobs: make(map[cache.ID]*blob[R], blobs), revisions: map[R]*holding[R]{}, orphans: map[cache.ID]bool{},
		tenants: map[string]*Totals{}, looseChanged: looseChanged,
	}
}

// change is the one place where a blob changes, and every total with it.
func (l *ledger[R]) change(id cache.ID, change func(*blob[R])) {
	b := l.blobs[id]
	if b == nil {
		b = &blob[R]{id: id}
		l.blobs[id] = b
	}
	l.count(b, -1)
	change(b)
	l.count(b, +1)

	for _, user := range b.users {
		if user.hadLoose != (user.loose > 0) {
			user.hadLoose = user.loose > 0
			l.looseChanged(user.key)
		}
	}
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
func (l *ledger[R]) count(b *blob[R], sign int64) {
	totals := b.totals()
	if totals == (Totals{}) {
		return
	}
	l.all.add(totals, sign)
	var counted []string
	for _, user := range b.users {
		user.disk += sign * b.disk
		if b.reservations == 0 {
			user.loose += sign * b.disk
		}
		if !slices.Contains(counted, user.tenant) {
			counted = append(counted, user.tenant)
			l.tenant(user.tenant).add(totals, sign)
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

func (l *ledger[R]) tenant(name string) *Totals {
	if l.tenants[name] == nil {
		l.tenants[name] = &Totals{}
	}
	return l.tenants[name]
}

// resize records the disk that a blob takes now.
func (l *ledger[R]) resize(id cache.ID, disk int64) {
	l.change(id, func(b *blob[R]) { b.disk = disk })
}

// add records a revision, or gives a known one to another tenant. ids may repeat.
func (l *ledger[R]) add(key R, tenant string, ids []cache.ID) {
	l.remove(key)
	l.tenant(tenant)
	h := &holding[R]{key: key, tenant: tenant, blobs: make([]*blob[R], 0, len(ids))}
	l.revisions[key] = h
	for _, id := range ids {
		l.change(id, func(b *blob[R]) {
			if !slices.Contains(b.users, h) {
				b.users = append(b.users, h)
				h.blobs = append(h.blobs, b)
			}
		})
	}
}

// remove forgets a revision.
func (l *ledger[R]) remove(key R) {
	h := l.revisions[key]
	if h == nil {
		return
	}
	delete(l.revisions, key)
	for _, b := range h.blobs {
		l.change(b.id, func(b *blob[R]) {
			b.users = slices.DeleteFunc(b.users, func(other *holding[R]) bool { return other == h })
		})
	}
	l.looseChanged(key)
}

// reserve keeps room for blobs, each with the disk that it takes when whole, until release.
func (l *ledger[R]) reserve(whole footprints) {
	for id, size := range whole {
		l.change(id, func(b *blob[R]) {
			b.whole = size
			b.reservations++
		})
	}
}

func (l *ledger[R]) release(whole footprints) {
	for id := range whole {
		l.change(id, func(b *blob[R]) { b.reservations-- })
	}
}

// footprints gives the disk that each of some blobs takes when it is whole.
type footprints map[cache.ID]int64

// diskOf gives what a blob takes, known or not.
func (l *ledger[R]) diskOf(id cache.ID) int64 {
	if b := l.blobs[id]; b != nil {
		return b.disk
	}
	return 0
}

func (l *ledger[R]) isKept(id cache.ID) bool {
	b := l.blobs[id]
	return b != nil && b.reservations > 0
}

// usersOf gives the revisions that have a blob.
func (l *ledger[R]) usersOf(id cache.ID) (users []R) {
	if b := l.blobs[id]; b != nil {
		for _, user := range b.users {
			users = append(users, user.key)
		}
	}
	return users
}

// disk gives what a revision's blobs take.
func (l *ledger[R]) disk(key R) int64 {
	if h := l.revisions[key]; h != nil {
		return h.disk
	}
	return 0
}

func (l *ledger[R]) hasLoose(key R) bool {
	h := l.revisions[key]
	return h != nil && h.loose > 0
}

// A looseBlob takes disk and is not kept.
type looseBlob[R comparable] struct {
	id      cache.ID
	disk    int64
	sharers []R // The other revisions that have it.
}

func (l *ledger[R]) looseBlobs(key R) (blobs []looseBlob[R]) {
	h := l.revisions[key]
	if h == nil {
		return nil
	}
	for _, b := range h.blobs {
		if b.disk == 0 || b.reservations > 0 {
			continue
		}
		found := looseBlob[R]{id: b.id, disk: b.disk}
		for _, user := range b.users {
			if user != h {
				found.sharers = append(found.sharers, user.key)
			}
		}
		blobs = append(blobs, found)
	}
	return blobs
}

// looseOrphans gives the loose blobs that no revision has.
func (l *ledger[R]) looseOrphans() (blobs []looseBlob[R]) {
	for id := range l.orphans {
		if b := l.blobs[id]; b.reservations == 0 {
			blobs = append(blobs, looseBlob[R]{id: id, disk: b.disk})
		}
	}
	return blobs
}
