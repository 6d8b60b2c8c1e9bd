package store

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"stoke.dev/stoke/cache"
	"stoke.dev/stoke/internal/evict"
	"stoke.dev/stoke/internal/model"
	"stoke.dev/stoke/internal/tenant"
	"stoke.dev/stoke/internal/units"
	"stoke.dev/stoke/prefetch"
)

const (
	tidyEvery = 2 * time.Second
	maxWindow = 1 << 30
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

// kept gives the files that are pinned or have been promised room, with the disk
// that each takes when whole. With a filter, only those of the entries that pass. s.mu is held.
func (s *Store) kept(filter func(*entry) bool) map[cache.ID]int64 {
	kept := map[cache.ID]int64{}
	for _, e := range s.entries {
		if filter == nil || filter(e) {
			maps.Copy(kept, e.promised)
		}
	}
	for _, p := range s.pins {
		if e := s.pinnedEntry(p); e != nil && !p.Loose && (filter == nil || filter(e)) {
			maps.Copy(kept, s.footprints(e, e.selection(p.Choice).Files))
		}
	}
	return kept
}

func (s *Store) footprints(e *entry, files []model.File) map[cache.ID]int64 {
	sizes := make(map[cache.ID]int64, len(files))
	for _, f := range files {
		sizes[e.ids[f.Path]] = s.cache.Footprint(f.Size)
	}
	return sizes
}

// Room is what a new model could take: the capacity less what is pinned or promised.
func (s *Store) Room() int64 {
	room := s.cache.Usage().Capacity
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, size := range s.kept(nil) {
		room -= size
	}
	return max(0, room)
}

// fits refuses files unless they can be whole beside all that is pinned, promised
// or mapped. It evicts nothing, so a refusal costs nobody their cache. s.room is held.
func (s *Store) fits(e *entry, files []model.File, pinning bool) error {
	wanted := s.footprints(e, files)
	if err := s.fitsShare(e, wanted, pinning); err != nil {
		return err
	}
	s.mu.Lock()
	all := s.kept(nil)
	s.mu.Unlock()
	maps.Copy(all, wanted)
	var missing int64
	for id, size := range all {
		missing += size - s.cache.Info(id).DiskBytes
	}
	usage := s.cache.Usage()
	if missing <= usage.Free {
		return nil
	}

	var need, taken int64
	for id, size := range all {
		if _, mine := wanted[id]; mine {
			need += size
		} else {
			taken += size
		}
	}
	v := s.survey(claimant{Tenant: s.tenants().Owner(e.Name)})
	taken += v.spared
	for _, id := range v.active {
		if info := s.cache.Info(id); (info.Sealed || info.Sealable) && wanted[id] == 0 {
			taken += info.DiskBytes
		}
	}
	if need <= usage.Capacity-taken {
		return nil
	}
	text := fmt.Sprintf("%s needs %s, and the cache has room for %s: its limit is %s", e.Name, units.Size(need), units.Size(max(0, usage.Capacity-taken)), units.Size(usage.Limit))
	if taken > 0 {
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
	maps.Copy(e.promised, s.footprints(e, files))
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
	if err := s.keepToQuota(owner, s.cache.Footprint(min(int64(hi)*size, o.size)-int64(lo)*size), o.id, class); err != nil {
		return nil, err
	}
	for freed := true; ; {
		w, err := o.blob.Fill(lo, hi, !freed && class == prefetch.Blocked)
		full, isFull := errors.AsType[*cache.FullError](err)
		if !isFull || !freed {
			return w, err
		}
		freed = s.makeRoom(full.Short, o.id, class != prefetch.Ahead, claimant{Tenant: owner})
	}
}

// makeRoom tries to free need bytes for a blob, by the least harmful means, and
// reports whether it freed any. Only if urgent does it take read-ahead that has
// not been read yet. s.room is held.
func (s *Store) makeRoom(need int64, blob cache.ID, urgent bool, c claimant) bool {
	v, window := s.survey(c), s.windowBytes(c.Tenant)
	batch := max(need, window/4) // A survey for each range would cost more than the fetch.

	// A model that cannot fit is a scan. Past its window it pushes out only itself.
	if slices.Contains(v.window, blob) {
		var taken int64
		for _, id := range v.window {
			taken += s.cache.Info(id).DiskBytes
		}
		if taken >= window && s.cache.Trim(v.window, batch, false) > 0 ||
			taken >= 2*window && s.cache.Trim(v.window, batch, true) > 0 { // Read-ahead that nobody came for.
			return true
		}
	}
	victims, _ := evict.Victims(v.idle, need, time.Now())
	var freed int64
	for _, victim := range victims {
		n := s.remove(v.blobsOf[victim.Name], victim.Bytes)
		if freed += n; n > 0 && victim.Name != strays {
			s.log.Info("evicted a model to make room", "model", victim.Name, "freed", units.Size(n))
			s.count(func(a *Activity) { a.Evictions, a.EvictedBytes = a.Evictions+1, a.EvictedBytes+n })
		}
	}
	return freed > 0 ||
		s.cache.Trim(v.window, batch, false) > 0 ||
		s.remove(v.active, need) > 0 ||
		s.cache.Trim(v.active, batch, false) > 0 ||
		urgent && s.cache.Trim(v.active, need, true) > 0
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

// tidy brings the cache back within its limit, which may have been lowered, or
// within a disk that others have filled. It forgets models that hold nothing.
func (s *Store) tidy() {
	s.room.Lock()
	defer s.room.Unlock()
	for _, t := range s.tenants().Tenants {
		_ = s.keepToQuota(t, 0, "", prefetch.Ahead) // The rest is pinned or in use.
	}
	for {
		// An overdraft is its reader's own, and no reason to take from a tenant's share.
		short := -s.cache.Usage().Free
		if short <= 0 || !s.makeRoom(short, "", false, claimant{Tenant: tenant.Default}) && (short <= cache.Overdraft || !s.makeRoom(short, "", false, claimant{})) {
			break
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, e := range s.forgettable() {
		s.forget(e)
		for _, id := range e.ids {
			if s.cache.Info(id).DiskBytes == 0 {
				_ = s.cache.Remove(id) // If it is open, it goes later as a stray.
			}
		}
	}
}

// keptRevisions is how many of a model's revisions are remembered although the current
// one has all of their bytes, as it does after a file was added.
const keptRevisions = 16

// forgettable gives the entries that nothing needs. s.mu is held.
func (s *Store) forgettable() (gone []*entry) {
	superseded := map[string][]*entry{}
	for _, e := range s.entries {
		switch {
		case e.busy() || e.load.Running(time.Now()) || time.Since(e.made) <= time.Minute || len(s.pinsOf(e)) > 0:
		case e.isUnusedCollection():
			gone = append(gone, e)
		case s.holdsBytes(e):
		case e.Outdated && s.current[e.Name] != nil && s.holdsBytes(s.current[e.Name]):
			superseded[e.Name] = append(superseded[e.Name], e)
		default:
			gone = append(gone, e)
		}
	}
	for _, revisions := range superseded {
		slices.SortFunc(revisions, func(a, b *entry) int { return cmp.Or(b.LastUsed.Compare(a.LastUsed), b.made.Compare(a.made)) })
		gone = append(gone, revisions[min(len(revisions), keptRevisions):]...)
	}
	return gone
}

// holdsBytes reports whether e has anything cached that its successor lacks.
func (s *Store) holdsBytes(e *entry) bool {
	for path, id := range e.ids {
		if now := s.current[e.Name]; (now == nil || now == e || now.ids[path] != id) && s.cache.Info(id).DiskBytes > 0 {
			return true
		}
	}
	return false
}
