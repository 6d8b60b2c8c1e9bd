package store

// A survey finds what can go to make room. It looks at a revision's files only when its
// turn comes, so its cost follows what is needed, and not what is cached.

import (
	"cmp"
	"iter"
	"slices"
	"time"

	"stoke.dev/stoke/cache"
	"stoke.dev/stoke/internal/engine/evict"
	"stoke.dev/stoke/internal/engine/space"
	"stoke.dev/stoke/internal/engine/tenant"
)

// A survey is for one claimant at one moment. s.room is held throughout.
type survey struct {
	s         *Store
	claimant  claimant
	spared    func(*tenant.Tenant) bool
	standings map[*entry]*standing
}

// A standing is a revision's state when the survey first looked at it.
type standing struct {
	spared, busy, windowed, outdated bool
	lastUsed                         time.Time
}

// A victim is an idle revision, or with no entry the orphans, and the blobs that go with it.
type victim struct {
	e     *entry
	blobs []space.Blob[*entry]
}

func (s *Store) survey(c claimant) *survey {
	s.handleEvents()
	return &survey{s: s, claimant: c, spared: s.spared(c), standings: map[*entry]*standing{}}
}

// standingOf counts a revision as busy too if another process has one of its files mapped.
func (v *survey) standingOf(e *entry) *standing {
	if known := v.standings[e]; known != nil {
		return known
	}
	v.s.mu.Lock()
	now := &standing{spared: v.spared(e.owner), busy: e.busy(), windowed: e.Windowed, outdated: e.Outdated, lastUsed: e.LastUsed}
	v.s.mu.Unlock()
	for _, id := range e.ids {
		if now.busy || now.spared {
			break
		}
		now.busy = v.s.cache.InUse(id)
	}
	v.standings[e] = now
	return now
}

// blobsOf gives the loose blobs that go with a revision. Revisions share unchanged
// files, and such a file goes with the one that stays longest.
func (v *survey) blobsOf(e *entry) []space.Blob[*entry] {
	staysLonger := func(x, y *entry) int {
		a, b := v.standingOf(x), v.standingOf(y)
		return cmp.Or(
			firstIf(a.spared, b.spared), firstIf(a.busy, b.busy), firstIf(b.outdated, a.outdated),
			b.lastUsed.Compare(a.lastUsed), cmp.Compare(entryKey(x.Manifest), entryKey(y.Manifest)))
	}
	return slices.DeleteFunc(v.s.ledger.LooseBlobs(e), func(b space.Blob[*entry]) bool { return slices.MinFunc(b.Users, staysLonger) != e })
}

// firstIf orders what has a quality before what lacks it.
func firstIf(a, b bool) int {
	switch {
	case a == b:
		return 0
	case a:
		return -1
	}
	return 1
}

// victims yields what may be evicted whole, coldest first.
func (v *survey) victims() iter.Seq[victim] {
	return func(yield func(victim) bool) {
		if orphans := v.s.ledger.Orphans(); len(orphans) > 0 && !v.claimant.ownOnly && !yield(victim{blobs: orphans}) {
			return
		}
		now := time.Now()
		loose := v.s.ledger.Loose()
		candidates := make([]evict.Candidate, len(loose))
		v.s.mu.Lock()
		for i, e := range loose {
			candidates[i] = evict.Candidate{
				Name: e.Name, Priority: e.owner.Priority, Starts: e.Starts, LastUsed: e.LastUsed, Outdated: e.Outdated, Loading: e.load.Running(now),
			}
		}
		v.s.mu.Unlock()
		for i := range evict.Coldest(candidates, now) {
			e := loose[i]
			if standing := v.standingOf(e); standing.busy || standing.spared {
				continue
			}
			if blobs := v.blobsOf(e); len(blobs) > 0 && !yield(victim{e, blobs}) {
				return
			}
		}
	}
}

// active gives the loose blobs of the models in use. They go only piece by piece, and last.
// It looks at every revision, so it is for when there is no victim left.
func (v *survey) active() []cache.ID {
	return v.busyBlobs(v.s.ledger.Loose(), func(*standing) bool { return true })
}

// isWindowed reports whether an object is being read through the window.
func (v *survey) isWindowed(o *object) bool {
	return v.standingOf(o.use().e).windowed && !v.s.ledger.Blob(o.id).Kept
}

// window gives the loose blobs of the models that are being read through the window.
func (v *survey) window() []cache.ID {
	var windowed []*entry
	v.s.mu.Lock()
	for _, o := range v.s.objects {
		if e := o.use().e; e.Windowed && !slices.Contains(windowed, e) {
			windowed = append(windowed, e)
		}
	}
	v.s.mu.Unlock()
	return v.busyBlobs(windowed, func(s *standing) bool { return s.windowed })
}

func (v *survey) busyBlobs(revisions []*entry, passes func(*standing) bool) (ids []cache.ID) {
	for _, e := range revisions {
		if standing := v.standingOf(e); standing.busy && !standing.spared && passes(standing) {
			ids = append(ids, idsOf(v.blobsOf(e))...)
		}
	}
	return ids
}

func idsOf(blobs []space.Blob[*entry]) []cache.ID {
	ids := make([]cache.ID, len(blobs))
	for i, b := range blobs {
		ids[i] = b.ID
	}
	return ids
}

// freeable counts the bytes that could be freed, apart from the wanted blobs, until it has
// found enough. It frees nothing.
func (v *survey) freeable(enough int64, wanted map[cache.ID]int64) (found int64) {
	for victim := range v.victims() {
		for _, b := range victim.blobs {
			if _, isWanted := wanted[b.ID]; !isWanted {
				found += b.Disk
			}
		}
		if found >= enough {
			return found
		}
	}
	for _, id := range v.active() {
		info := v.s.cache.Info(id)
		if _, isWanted := wanted[id]; !isWanted && !info.Sealed && !info.Sealable {
			found += info.DiskBytes
		}
	}
	return found
}
