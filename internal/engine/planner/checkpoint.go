package planner

// Fetching the rest of a checkpoint, once one of its files is being loaded.

import (
	"context"
	"path"
	"slices"
	"time"

	"stoke.dev/stoke/internal/engine/catalog"
	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/engine/revision"
	"stoke.dev/stoke/internal/engine/space"
	"stoke.dev/stoke/internal/origin"
	"stoke.dev/stoke/internal/util/backoff"
	"stoke.dev/stoke/prefetch"
)

// replanAfter follows a failed prefetch, so that reads cannot start a storm of them.
const replanAfter = time.Second

// headStart is about what one block takes to arrive. A loader that has only just opened its first
// shard gets that long for its header, before the rest of the checkpoint shares the wire with it.
const headStart = 12 * time.Millisecond

// evidence is why a file is thought to be loading.
type evidence struct {
	whole      bool   // Its checkpoint is, not just the file.
	index      string // Only if it is a shard of this index.
	byReads    bool   // Its reads show it, and not only its open.
	selectOnly bool   // Take note of the checkpoint, and fetch nothing.
}

// start fetches the rest of what f belongs to, once in the life of its revision's plan.
func (p *Planner) start(f revision.File, why evidence) {
	if why.selectOnly {
		f.Revision.NoteRead(f.Path)
		return
	}
	ctx, use := p.Space.Begin(p.Background.Context(), f.Revision, space.Fetching)
	joined := p.joinPlan(use.Revision)
	end := func() {
		p.leavePlan(joined)
		use.End()
	}
	started := joined.mark(f.Path) && p.Background.Go(func() {
		defer end()
		p.fetchRest(ctx, use, joined, f.File, why)
	})
	if !started {
		end()
	}
}

func (p *Planner) fetchRest(ctx context.Context, use *space.Use, joined *plan, f model.File, why evidence) {
	r := use.Revision
	files := p.restOf(ctx, joined, f, why)
	if files == nil {
		return
	}
	if why.whole && r.IsOneFile() && p.Prefetch {
		p.startSiblings(ctx, r.Name)
	}
	if p.areSealable(r, files) {
		use.Keep(files)
		return
	}
	if err := p.Promise(use, files, space.UntilIdle); err != nil {
		if p.setWindowed(r, true) {
			p.Log.Warn("reading through a sliding window, so the next start will be cold too", "cause", err)
		}
		return
	}
	if !p.Prefetch {
		return
	}
	if p.Cache.Info(r.ID(f)).CachedBytes == 0 {
		backoff.Sleep(ctx, headStart)
	}
	err := p.Fetch(ctx, r, files, prefetch.Rest)
	if err == nil || ctx.Err() != nil {
		return
	}
	p.Log.Warn("prefetch stopped; reads still fetch what they need", "model", r.Name, "cause", err)
	if !origin.IsPermanent(err) {
		time.AfterFunc(replanAfter, joined.reset)
	}
}

func (p *Planner) areSealable(r *revision.Revision, files []model.File) bool {
	return !slices.ContainsFunc(files, func(f model.File) bool { return !p.Cache.Info(r.ID(f)).Sealable })
}

// restOf gives the files to fetch with f, itself first, or nil for none.
func (p *Planner) restOf(ctx context.Context, joined *plan, f model.File, why evidence) []model.File {
	files := []model.File{f}
	if !why.whole || !model.IsWeights(f) {
		return files
	}
	r := joined.revision
	p.readIndexesOf(ctx, r, f, why.index)
	checkpoint, isCheckpoint := r.Tree().Containing(f.Path)
	if why.index != "" && !checkpoint.Has(why.index) {
		joined.unmark(f.Path)
		return nil
	}
	if !isCheckpoint {
		return files
	}
	r.NoteRead(f.Path)
	return append(files, joined.markAll(r.Select(model.Choice{File: f.Path, Load: true}).Files)...)
}

// markAll gives those of the files that had not been planned. It marks them in one step, so
// that two shards which are opened together do not each take a part, and find room for it.
func (p *plan) markAll(files []model.File) (added []model.File) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, f := range files {
		if p.markLocked(f.Path) {
			added = append(added, f)
		}
	}
	return added
}

// readIndexesOf reads only the indexes that are f's by name, or that the loader has read:
// the other formats' are not ours to fetch.
func (p *Planner) readIndexesOf(ctx context.Context, r *revision.Revision, f model.File, opened string) {
	for index := range r.All() {
		if !model.IsIndex(index.Path) {
			continue
		}
		wasRead := index.Path == opened || p.Cache.Info(index.ID).CachedBytes > 0
		if wasRead || model.SameSet(index.Path, f.Path) {
			_ = p.readFact(ctx, index) // The names say what belongs together, and the fetch that follows reports the failure.
		}
	}
}

// startSiblings serves a source whose root is itself a checkpoint's folder. Each
// file there is a model of its own, yet its shards load together.
func (p *Planner) startSiblings(ctx context.Context, shard string) {
	dir := model.Parent(shard)
	listing, err := p.Resolver.Catalog.List(ctx, dir)
	if err != nil {
		return
	}
	for _, entry := range listing.Entries {
		name := path.Join(dir, entry.Name)
		isShard := !entry.Dir && model.IsWeights(model.File{Path: name, Size: entry.Size})
		if !isShard || name == shard || !model.SameSet(name, shard) {
			continue
		}
		if place, err := p.Resolver.Resolve(ctx, name, catalog.ToRead); err == nil {
			r := place.Revision
			p.ColdStarts.Loading(r)
			p.start(r.File(r.Files[0]), evidence{})
		}
	}
}

// Promise gets room for files to be whole, and then ends their revision's sliding window.
func (p *Planner) Promise(use *space.Use, files []model.File, term space.Term) error {
	if err := use.Promise(files, term); err != nil {
		return err
	}
	// Room for a tokenizer says nothing of whether the weights have any.
	if slices.ContainsFunc(files, func(f model.File) bool { return model.IsWeights(f) || f.Size > headerSlack }) {
		p.setWindowed(use.Revision, false)
	}
	return nil
}

func (p *Planner) setWindowed(r *revision.Revision, on bool) (changed bool) {
	changed = r.SetWindowed(on)
	if changed {
		p.Objects.FollowWindow(r)
	}
	return changed
}
