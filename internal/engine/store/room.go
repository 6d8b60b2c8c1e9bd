package store

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"stoke.dev/stoke/cache"
	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/engine/tenant"
	"stoke.dev/stoke/internal/util/units"
	"stoke.dev/stoke/prefetch"
)

const (
	maxWindow = 1 << 30
	// maxBatch bounds the room that is made at once for a load, whose first bytes wait for it.
	maxBatch       = 256 << 20
	removalsAtOnce = 16
)

// windowBytes is how much the models that do not fit may take from those that do.
func (s *Store) windowBytes(owner *tenant.Tenant) int64 {
	return min(cmp.Or(s.quota(owner), s.cache.Limit())/4, maxWindow)
}

// windowReaders counts the files that share the window. s.mu is held.
func (s *Store) windowReaders() int {
	n := 0
	for _, o := range s.objects {
		if o.reading != nil && o.reading.furthest > o.reading.dataStart+headerSlack {
			n++
		}
	}
	return max(n, 1)
}

// Room is what a new model could take: the capacity less what is pinned or promised.
func (s *Store) Room() int64 { return max(0, s.cache.Usage().Capacity-s.ledger.All().Reserved) }

// fits refuses files unless they can be whole beside all that is pinned, promised
// or mapped. It evicts nothing, so a refusal costs nobody their cache. s.room is held.
func (s *Store) fits(e *entry, files []model.File, pinning bool) error {
	v := s.survey(claimant{Tenant: s.tenants().Owner(e.Name)})
	wanted := s.footprints(e, files)
	if err := s.fitsShare(e, wanted, pinning); err != nil {
		return err
	}
	totals := s.ledger.All()
	missing := totals.Reserved - totals.KeptDisk
	var need int64
	for id, size := range wanted {
		need += size
		if b := s.ledger.Blob(id); !b.Kept {
			missing += size - b.Disk
		}
	}
	usage := s.cache.Usage()
	short := missing - usage.Free
	if short > 0 {
		short -= v.freeable(short, wanted)
	}
	if short <= 0 {
		return nil
	}

	room := max(0, need-short)
	text := fmt.Sprintf("%s needs %s, and the cache has room for %s: its limit is %s", e.Name, units.Size(need), units.Size(room), units.Size(usage.Limit))
	if taken := usage.Capacity - (need - short); taken > 0 {
		text += fmt.Sprintf(", of which %s is pinned, in use or other tenants'; unpin a model or", units.Size(taken))
	} else {
		text += ";"
	}
	if usage.DiskFull {
		return &Refusal{NoSpace, text + " free some of its disk, which has less room than that"}
	}
	return &Refusal{NoSpace, text + " raise --cache-size"}
}

// promise keeps room for files while e is busy. The space itself is freed as
// their bytes arrive.
func (s *Store) promise(e *entry, l *task, files []model.File) error {
	s.room.Lock()
	defer s.room.Unlock()
	if err := s.fits(e, files, false); err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.reserveFor(e, files)
	s.Notify()
	// Room for a tokenizer says nothing of whether the weights have any.
	if l.files = files; slices.ContainsFunc(files, func(f model.File) bool { return model.IsWeights(f) || f.Size > headerSlack }) {
		s.setWindowed(e, false)
	}
	return nil
}

// reserve is fill, but does not fail a pull or a prefetch because the scrub, or other
// work on the disk alone, has the model open that should make room.
func (s *Store) reserve(o *object, lo, hi int, class prefetch.Class) (*cache.Writer, error) {
	const fewest, most = 3, 100
	for try := 0; ; try++ {
		w, err := s.fill(o, lo, hi, class)
		if err == nil {
			w.Background = class == prefetch.Mirror
			return w, nil
		}
		_, full := errors.AsType[*cache.FullError](err)
		if !full || class < prefetch.Rest || try == most || !s.stopQuietWork() && try >= fewest || !sleep(s.ctx, 10*time.Millisecond) {
			return nil, err
		}
	}
}

// stopQuietWork reports whether there was any. It begins again at its next turn.
func (s *Store) stopQuietWork() (found bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, e := range s.entries {
		for l := range e.tasks {
			if l.warms {
				l.cancel(errEvicted)
				found = true
			}
		}
	}
	return found
}

// fill reserves blocks for a fetch, and makes room for them if need be.
func (s *Store) fill(o *object, lo, hi int, class prefetch.Class) (*cache.Writer, error) {
	owner := s.tenants().Owner(o.use().e.Name)
	if s.quota(owner) == 0 {
		if w, err := o.blob.Fill(lo, hi, false); err == nil {
			return w, nil
		}
	}
	s.room.Lock()
	defer s.room.Unlock()
	size := o.blob.BlockSize()
	if err := s.keepToQuota(owner, s.cache.Footprint(min(int64(hi)*size, o.size)-int64(lo)*size), o, class); err != nil {
		return nil, err
	}
	for freed := true; ; {
		w, err := o.blob.Fill(lo, hi, !freed && class == prefetch.Blocked)
		full, isFull := errors.AsType[*cache.FullError](err)
		if !isFull || !freed {
			return w, err
		}
		freed = s.makeRoom(full.Short, o, class != prefetch.Ahead, claimant{Tenant: owner})
	}
}

// makeRoom tries to free need bytes for an object, which may be nil, by the least harmful
// means. It reports whether it freed any. Only if urgent does it take read-ahead that has
// not been read yet. s.room is held.
func (s *Store) makeRoom(need int64, o *object, urgent bool, c claimant) bool {
	v := s.survey(c)
	window, windowBytes := v.window(), s.windowBytes(c.Tenant)
	batch := max(need, windowBytes/4)
	if o != nil && v.isWindowed(o) && s.slideWindow(window, windowBytes, batch) {
		return true
	}
	if s.evictIdle(v, max(need, s.shortOfPromise(o, c))) || s.cache.Trim(window, batch, false) > 0 {
		return true
	}

	// All that is left belongs to models in use. Their other files go first, then what has been read.
	active := v.active()
	if s.remove(active, need) > 0 || s.cache.Trim(active, batch, false) > 0 {
		return true
	}
	return urgent && s.cache.Trim(active, need, true) > 0
}

// slideWindow has the models that cannot fit push out only themselves, once they have
// their window. Such a model is a scan.
func (s *Store) slideWindow(window []cache.ID, windowBytes, batch int64) bool {
	var taken int64
	for _, id := range window {
		taken += s.cache.Info(id).DiskBytes
	}
	if taken >= windowBytes && s.cache.Trim(window, batch, false) > 0 {
		return true
	}
	return taken >= 2*windowBytes && s.cache.Trim(window, batch, true) > 0 // Read-ahead that nobody came for.
}

// shortOfPromise gives the room that o's load will need too, so that it is made in batches.
func (s *Store) shortOfPromise(o *object, c claimant) int64 {
	if o == nil {
		return 0
	}
	s.mu.Lock()
	promised := maps.Clone(o.use().e.promised)
	s.mu.Unlock()
	var missing int64
	for id, size := range promised {
		missing += size - s.ledger.Blob(id).Disk
	}
	free := s.cache.Usage().Free
	if c.ownOnly {
		free = s.quota(c.Tenant) - s.ledger.Tenants()[c.Name].Disk
	}
	return min(missing-free, maxBatch)
}

// evictIdle removes whole idle models that make up enough bytes, and reports whether it
// freed any. It removes them side by side, since each file costs a wait for the disk.
func (s *Store) evictIdle(v *survey, enough int64) bool {
	var removals errgroup.Group
	removals.SetLimit(removalsAtOnce)
	var freedAny atomic.Bool
	for victim := range v.victims() {
		removals.Go(func() error {
			if s.evictVictim(victim) > 0 {
				freedAny.Store(true)
			}
			return nil
		})
		for _, b := range victim.blobs {
			enough -= b.Disk
		}
		if enough > 0 {
			continue
		}
		_ = removals.Wait() // None of them fails.
		if freedAny.Load() {
			break
		}
	}
	_ = removals.Wait()
	return freedAny.Load()
}

func (s *Store) evictVictim(victim victim) (freed int64) {
	freed = s.remove(idsOf(victim.blobs), math.MaxInt64)
	if freed > 0 && victim.e != nil {
		s.log.Info("evicted a model to make room", "model", entryKey(victim.e.Manifest), "freed", units.Size(freed))
		s.count(func(a *Activity) { a.Evictions, a.EvictedBytes = a.Evictions+1, a.EvictedBytes+freed })
	}
	return freed
}

// remove deletes blobs that are not in use until it has freed enough.
func (s *Store) remove(ids []cache.ID, enough int64) (freed int64) {
	for _, id := range ids {
		size := s.cache.Info(id).DiskBytes
		if freed >= enough && size > 0 {
			continue
		}
		if err := s.cache.Remove(id); err == nil {
			freed += size
			s.Notify()
		} else if !errors.Is(err, cache.ErrInUse) {
			s.log.Error("cannot delete a cache file; check the disk under --cache-dir", "cause", err)
		}
	}
	return freed
}
