package store

// Start caches. Each saving is a revision of its own, and becomes the current one only when it is whole
// and checked. So a reader gets one whole bundle or none.

import (
	"context"
	"io"
	"slices"
	"sync"
	"time"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/engine/object"
	"stoke.dev/stoke/internal/engine/refusal"
	"stoke.dev/stoke/internal/engine/revision"
	"stoke.dev/stoke/internal/engine/space"
)

// maxStartCaches is how many one user or namespace keeps of one model. Each may be tiny, so no quota bounds them.
const maxStartCaches = 16

// A StartCacheFinder asks for a start cache that other nodes have, and gives a reader of those nodes.
type StartCacheFinder func(ctx context.Context, model, id string) (api.FoundStartCache, PeerReader)

// intakes are the start caches that are being saved or fetched, by name. Each name has one at a time.
type intakes struct {
	mu     sync.Mutex
	byName map[string]*intake
}

type intake struct {
	peers PeerReader // Nil for a save.
	done  chan struct{}
}

// begin gives the end of a name's intake, which has to be called; or else the intake that is under way.
func (all *intakes) begin(name string, peers PeerReader) (end func(), other *intake) {
	all.mu.Lock()
	defer all.mu.Unlock()
	if other := all.byName[name]; other != nil {
		return nil, other
	}
	if all.byName == nil {
		all.byName = map[string]*intake{}
	}
	own := &intake{peers, make(chan struct{})}
	all.byName[name] = own
	return func() {
		all.mu.Lock()
		defer all.mu.Unlock()
		delete(all.byName, name)
		close(own.done)
	}, nil
}

func (all *intakes) peersOf(name string) PeerReader {
	all.mu.Lock()
	defer all.mu.Unlock()
	if found := all.byName[name]; found != nil {
		return found.peers
	}
	return nil
}

// takeIn gets room for a saving, has fill put its bytes in the cache and check them, and makes it the current one.
func (s *Store) takeIn(ctx context.Context, c api.StartCache, fill func(context.Context, *object.Handle) error) error {
	manifest := revision.StartCacheManifest(c)
	r, _ := s.revisions.AddFragment(manifest)
	if s.isUsable(r) {
		return nil
	}
	defer s.dropSpareStartCaches(c)
	ctx, use := s.space.Begin(ctx, r, space.Fetching)
	defer use.End()
	r = use.Revision
	if err := use.Promise(r.Files, space.UntilEnd); err != nil {
		return err
	}
	h, err := s.objects.Open(r.Bundle())
	if err != nil {
		return err
	}
	defer h.Close()
	s.checker.Pardon(h.File)
	if h.Info().CachedBytes > 0 { // What an earlier try left was never checked.
		h.Blob().Discard()
	}
	if err := fill(ctx, h); err != nil {
		s.objects.Abort(h.File.ID)
		return err
	}
	r.Touch()
	s.revisions.Confirm(revision.Sighting{Manifest: manifest, Listed: time.Now(), Insist: true})
	s.familyChanged(r.Name)
	return nil
}

func (s *Store) isUsable(r *revision.Revision) bool {
	if r == nil || r.History().Outdated {
		return false
	}
	info := s.cache.Info(r.Bundle().ID)
	return info.Complete && info.Vetted
}

// dropSpareStartCaches removes the savings that were replaced or never finished, and an owner's oldest start caches.
// One that is being restored is left to eviction.
func (s *Store) dropSpareStartCaches(c api.StartCache) {
	var owned []*revision.Revision
	for _, r := range s.revisions.StartCaches(c.Model) {
		other := r.StartCache
		switch {
		case other.Tenant != c.Tenant || other.Namespace != c.Namespace || other.User != c.User:
		case s.isUsable(r):
			owned = append(owned, r)
		default:
			s.dropStartCache(r)
		}
	}
	slices.SortFunc(owned, lastUsedFirst)
	for _, r := range owned[min(len(owned), maxStartCaches):] {
		s.dropStartCache(r)
	}
}

// dropStartCache leaves one that is being taken in again. If its file is open, it tries for a moment longer in the background.
func (s *Store) dropStartCache(r *revision.Revision) {
	remove := func() error {
		claim := s.space.Claim(r.IDs())
		defer claim.Release()
		if s.space.Activity(r).Fetching {
			return nil
		}
		claim.Remove()
		if s.cache.InUse(r.Bundle().ID) {
			return errInUse(r.Name)
		}
		return nil
	}
	if remove() != nil {
		s.background.Go(func() { _ = whenIdle(remove) })
	}
}

// EvictStartCaches removes only the start caches of what a name means, so it works on a pinned model too.
func (s *Store) EvictStartCaches(ctx context.Context, name string) (Model, int64, error) {
	return s.evict(ctx, name, true)
}

// SharesStartCaches reports whether they travel between nodes.
func (s *Store) SharesStartCaches() bool { return s.opts.StartCachePeers != nil }

// StartCaches gives those that can be restored, and each model's measured starts. The last used come first.
func (s *Store) StartCaches() (caches []api.StartCache, starts []api.EngineStart) {
	concerned := slices.DeleteFunc(s.revisions.Under(""), func(r *revision.Revision) bool {
		if r.StartCache != nil {
			return !s.isUsable(r)
		}
		history := r.History()
		return history.Outdated || history.Engine == revision.EngineTime{}
	})
	slices.SortStableFunc(concerned, lastUsedFirst)
	for _, r := range concerned {
		if r.StartCache != nil {
			caches = append(caches, *r.StartCache)
			continue
		}
		engine := r.History().Engine
		starts = append(starts, api.EngineStart{Model: r.Name, ColdSeconds: engine.Cold.Seconds(), WarmSeconds: engine.Warm.Seconds()})
	}
	return caches, starts
}

func lastUsedFirst(a, b *revision.Revision) int {
	return b.History().LastUsed.Compare(a.History().LastUsed)
}

// SaveStartCache stores a bundle. check reads all that is written, and says whether it is the one that c describes.
func (s *Store) SaveStartCache(ctx context.Context, c api.StartCache, body io.Reader, check func(io.Reader) error) error {
	end, other := s.intakes.begin(revision.StartCacheName(c.Model, c.ID), nil)
	if other != nil {
		return refusal.New(refusal.Conflict, "another replica is saving this start cache, and one is enough")
	}
	defer end()
	err := s.takeIn(ctx, c, func(ctx context.Context, h *object.Handle) error {
		out := &bundleWriter{ctx: ctx, space: s.space, handle: h}
		defer out.close()
		if err := check(io.TeeReader(io.LimitReader(body, c.Bytes), out)); err != nil {
			return out.blame(err)
		}
		h.Blob().MarkVetted()
		return nil
	})
	if err != nil {
		return err
	}
	return s.flush()
}
