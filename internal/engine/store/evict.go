package store

// What `stoke evict` removes, and when it refuses.

import (
	"context"
	"errors"
	"maps"
	"path"
	"slices"
	"strings"
	"time"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/cache"
	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/engine/refusal"
	"stoke.dev/stoke/internal/engine/revision"
	"stoke.dev/stoke/internal/engine/space"
)

const (
	// closeLag is how long Evict waits for a model to fall idle. The kernel reports
	// a close only after it has returned to the reader.
	closeLag  = time.Second
	closePoll = 5 * time.Millisecond
)

var errEvicted = errors.New("the model was evicted")

// An eviction is what a user has asked to be removed.
type eviction struct {
	path     string             // Every revision of all that lies under this path,
	model    string             // or only of this model's checkpoint
	file     string             // that has this file;
	revision *revision.Revision // and if this is set, only this revision.

	onlyStartCaches bool
}

// A removal is the files that an eviction means at one moment.
type removal struct {
	eviction
	touched map[*revision.Revision][]model.File
	doomed  map[cache.ID]bool
}

// Evict removes a model from the cache: every revision and checkpoint, and all that is
// nested in it, unless the name picks one. Its start caches go too. It refuses what is pinned, open or mapped,
// and ends prefetches and pulls. It returns the disk bytes freed.
func (s *Store) Evict(ctx context.Context, name string) (Model, int64, error) {
	return s.evict(ctx, name, false)
}

func (s *Store) evict(ctx context.Context, name string, onlyStartCaches bool) (Model, int64, error) {
	place, err := s.resolver.Known(ctx, name)
	if err != nil && !refusal.Is(err, refusal.Invalid) && !s.knowsModelsUnder(name) {
		return Model{}, 0, err
	}
	what := evictionOf(name, place)
	what.onlyStartCaches = onlyStartCaches
	var freed int64
	err = whenIdle(func() error {
		more, err := s.tryEvict(what)
		freed += more
		return err
	})
	if place.Revision == nil {
		return Model{Name: name}, freed, err
	}
	return s.describeSelected(place.Revision), freed, err
}

func evictionOf(name string, place revision.Place) eviction {
	r := place.Revision
	if r == nil {
		return eviction{path: name}
	}
	what := eviction{path: path.Join(r.Name, place.Rel)}
	if _, isFile := r.Find(place.Rel); isFile {
		what.model = r.Name
		what.file = place.Rel
	}
	if place.Exact {
		what.revision = r
	}
	return what
}

func (s *Store) knowsModelsUnder(dir string) bool {
	return slices.ContainsFunc(s.revisions.Under(dir), func(r *revision.Revision) bool { return !r.History().Outdated })
}

// filesOf gives those of a revision's files that are to go.
func (what eviction) filesOf(r *revision.Revision) []model.File {
	switch {
	case r.StartCache != nil && what.takesStartCache(r.StartCache):
		return r.Files
	case r.StartCache != nil || what.onlyStartCaches:
		return nil
	case what.revision != nil && r.Key() != what.revision.Key():
		return nil
	case what.file != "" && r.Name != what.model:
		return nil
	case what.file != "":
		checkpoint, _ := r.Tree().Containing(what.file)
		files := slices.Concat(checkpoint.Weights, checkpoint.Indexes)
		if f, ok := r.Find(what.file); ok {
			files = append(files, f.File)
		}
		return files
	case model.Inside(r.Name, what.path):
		return r.Files
	}
	return model.Under(r.Files, what.path[len(r.Name)+1:])
}

func (what eviction) takesStartCache(c *api.StartCache) bool {
	isThatRevision := what.revision == nil || c.Model == what.revision.Name && c.Revision == what.revision.Revision
	return isThatRevision && model.Inside(c.Model, what.path)
}

// An inUseError is a refusal that may pass in a moment.
type inUseError struct{ error }

func (e inUseError) Unwrap() error { return e.error }

func errInUse(name string) error {
	return inUseError{refusal.New(refusal.Conflict, "%s is in use: a process has its files open or mapped; stop that process first", name)}
}

// whenIdle repeats try for as long as a model may only seem to be in use.
func whenIdle(try func() error) error {
	deadline := time.Now().Add(closeLag)
	for {
		err := try()
		if _, inUse := errors.AsType[inUseError](err); !inUse || time.Now().After(deadline) {
			return err
		}
		time.Sleep(closePoll)
	}
}

// tryEvict makes every check before it stops any work, so that a refusal harms nothing.
func (s *Store) tryEvict(what eviction) (freed int64, err error) {
	plan := s.planRemoval(what)
	ids := slices.Collect(maps.Keys(plan.doomed))
	claim := s.space.Claim(ids)
	defer claim.Release()
	if claim.IsBeingPinned() {
		return 0, inUseError{refusal.New(refusal.Conflict, "%s is being pinned; unpin it when that has ended", what.path)}
	}
	if err := s.checkPins(plan); err != nil {
		return 0, err
	}
	if s.isBeingRead(plan) {
		return 0, errInUse(what.path)
	}
	if s.stopWork(plan, claim) || slices.ContainsFunc(ids, s.cache.InUse) {
		return 0, errInUse(what.path)
	}
	s.noteEvictions(plan)
	freed = claim.Remove()
	if slices.ContainsFunc(ids, func(id cache.ID) bool { return s.cache.Info(id).DiskBytes > 0 }) {
		return freed, errInUse(what.path) // It was opened again, as by the check of its checksum.
	}
	return freed, nil
}

func (s *Store) noteEvictions(plan removal) {
	for r, files := range plan.touched {
		if slices.ContainsFunc(files, func(f model.File) bool { return plan.doomed[r.ID(f)] && s.cache.Info(r.ID(f)).DiskBytes > 0 }) {
			s.starts.Evicted(r, api.Eviction{Reason: api.EvictedByUser})
		}
	}
}

func (s *Store) planRemoval(what eviction) removal {
	plan := removal{what, map[*revision.Revision][]model.File{}, map[cache.ID]bool{}}
	for _, r := range slices.Concat(s.revisions.Around(what.path), s.revisions.Under(what.path)) {
		for _, f := range what.filesOf(r) {
			plan.touched[r] = append(plan.touched[r], f)
			plan.doomed[r.ID(f)] = true
		}
	}
	for _, other := range s.concerned(plan) {
		if plan.touched[other] != nil || !s.keepsShared(other, plan) {
			continue
		}
		for _, id := range other.IDs() {
			delete(plan.doomed, id)
		}
	}
	return plan
}

// concerned gives the revisions that a removal names, or that share a blob with it, in order.
func (s *Store) concerned(plan removal) []*revision.Revision {
	found := map[*revision.Revision]bool{}
	for r := range plan.touched {
		found[r] = true
	}
	for id := range plan.doomed {
		for _, r := range s.space.Users(id) {
			found[r] = true
		}
	}
	return slices.SortedFunc(maps.Keys(found), func(a, b *revision.Revision) int { return strings.Compare(a.Key(), b.Key()) })
}

// keepsShared reports whether a revision that was not named keeps the blobs that it
// shares with the doomed ones. Another revision of the model does, unless it is only
// remembered. So does another repo of a Hub, if it is pinned or has other bytes cached.
func (s *Store) keepsShared(other *revision.Revision, plan removal) bool {
	isPinned := len(s.space.Activity(other).Pins) > 0
	if plan.revision != nil && other.Name == plan.revision.Name {
		return !other.History().Outdated || isPinned || s.space.HoldsBytes(other)
	}
	if other.Commit() == "" {
		return false
	}
	hasOwnBytes := slices.ContainsFunc(other.IDs(), func(id cache.ID) bool { return !plan.doomed[id] && s.cache.Info(id).CachedBytes > 0 })
	return isPinned || hasOwnBytes
}

// checkPins gives the refusal that a pin causes, or nil. It may be the pin of a folder
// around the model, or of one inside it.
func (s *Store) checkPins(plan removal) error {
	for _, r := range s.concerned(plan) {
		for _, p := range s.space.Activity(r).Pins {
			if plan.breaks(p, r) {
				return errPinned(p)
			}
		}
	}
	return nil
}

// breaks reports whether the removal takes what a pin of r protects.
func (plan removal) breaks(p space.Pin, r *revision.Revision) bool {
	takesAll := len(plan.touched[r]) == len(r.Files) && plan.file == ""
	isShown := p.Volume != "" && plan.touched[r] != nil // A pod may read any of a volume's tree.
	return takesAll || isShown || slices.ContainsFunc(r.Select(p.Choice).Files, func(f model.File) bool { return plan.doomed[r.ID(f)] })
}

func errPinned(p space.Pin) error {
	switch {
	case p.Volume != "":
		return refusal.New(refusal.Conflict, "%s is in use: a pod has it as a volume; delete that pod first", p.Model)
	case p.Listed != "":
		return errListed(p)
	case p.Use:
		return errUsed(p)
	}
	return refusal.New(refusal.Conflict, "%s is pinned; run `stoke unpin %s` first", p.Model, p.Path())
}

// isBeingRead reports whether a reader has one of the files open, or another process has one mapped.
func (s *Store) isBeingRead(plan removal) bool {
	for r, files := range plan.touched {
		if slices.ContainsFunc(files, func(f model.File) bool { return s.objects.IsBeingRead(r.ID(f)) }) {
			return true
		}
	}
	return slices.ContainsFunc(slices.Collect(maps.Keys(plan.doomed)), s.cache.Mapped)
}

// stopWork ends the work that would refill the blobs, and reports whether there was any.
func (s *Store) stopWork(plan removal, claim *space.Claim) (found bool) {
	for r, files := range plan.touched {
		for _, f := range files {
			s.checker.Pardon(r.File(f))
		}
		if claim.StopTasks(r, errEvicted) {
			found = true
		}
		if r.Owns(model.Parent(files[0].Path)) || len(files) == len(r.Files) {
			s.planner.Forget(r)
			s.loads.Evicted(r)
		}
	}
	for id := range plan.doomed {
		s.objects.Abort(id)
	}
	return found
}
