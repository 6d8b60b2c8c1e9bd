package revision

import (
	"log/slog"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/google/btree"

	"stoke.dev/stoke/cache"
	"stoke.dev/stoke/internal/engine/catalog"
	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/origin"
	"stoke.dev/stoke/internal/util/kvfile"
)

// A Locator gives the source of a path under the mount, or nil, and its key there.
type Locator interface {
	Locate(path string) (origin.Source, string)
}

// Options configure a Registry.
type Options struct {
	File    string // Where revisions are recorded.
	Sources Locator
	Changed func() // Is told of each change that is saved. It must not block, or call back.
	Log     *slog.Logger
}

// A Registry is safe for concurrent use.
type Registry struct {
	sources Locator
	changed func()
	saved   *kvfile.Lazy

	mu       sync.RWMutex // Guards the fields below, and comes before a revision's lock.
	byKey    map[string]*Revision
	families map[string]*Family
	names    *btree.BTreeG[string] // The keys of families, in order.
	chosen   map[string]string     // By name: the revision that it means, whatever the source has.
}

// A Family is the revisions of one name.
type Family struct {
	Current   *Revision   // The one last seen at the source, or nil.
	Revisions []*Revision // Replaced, never changed in place.
}

// Open reads the record of revisions.
func Open(opts Options) (*Registry, error) {
	saved, records, err := kvfile.OpenLazy(opts.File, opts.Log)
	if err != nil {
		return nil, err
	}
	g := &Registry{
		sources: opts.Sources, changed: opts.Changed, saved: saved,
		byKey: make(map[string]*Revision, len(records)/2), families: make(map[string]*Family, len(records)/2),
		names: btree.NewOrderedG[string](32), chosen: map[string]string{},
	}
	g.restore(records)
	return g, nil
}

// Flush makes every change so far survive a crash.
func (g *Registry) Flush() error { return g.saved.Flush() }

// Close saves the record.
func (g *Registry) Close() error { return g.saved.Close() }

// newRevision names the blobs of a manifest. For a large tree that takes long, so no lock is held.
func (g *Registry) newRevision(m *catalog.Manifest) *Revision {
	r := &Revision{Manifest: m, registry: g, key: keyOf(m), made: time.Now(), ids: make([]cache.ID, len(m.Files))}
	for i, f := range m.Files {
		_, key := Locate(g.sources, m, f.Path)
		r.ids[i] = BlobID(m.Source, key, f.Version, f.Size, f.Digest)
	}
	return r
}

// Get gives the revision with this MODEL@REVISION, or nil.
func (g *Registry) Get(key string) *Revision {
	g.mu.RLock()
	defer g.mu.RUnlock()
	return g.byKey[key]
}

// Family gives a name's revisions, if it has any.
func (g *Registry) Family(name string) Family {
	g.mu.RLock()
	defer g.mu.RUnlock()
	if found := g.families[name]; found != nil {
		return *found
	}
	return Family{}
}

// Current gives the revision that the source last showed for a name, or nil.
func (g *Registry) Current(name string) *Revision { return g.Family(name).Current }

// AtCommit gives a model's revision by its Hub's commit, or nil. A gated repo's commit has
// a second revision, from before its hashes were shown, so the one seen last is taken.
func (g *Registry) AtCommit(name, commit string) (found *Revision) {
	for _, r := range g.Family(name).Revisions {
		if r.Commit() != commit {
			continue
		}
		if found == nil || r.History().Confirmed.After(found.History().Confirmed) {
			found = r
		}
	}
	return found
}

// Under gives the revisions of the model dir and of all models inside it, by name. With "" it gives all.
func (g *Registry) Under(dir string) (list []*Revision) {
	g.mu.RLock()
	defer g.mu.RUnlock()
	prefix := ""
	if dir != "" {
		prefix = dir + "/"
	}
	if own := g.families[dir]; own != nil && dir != "" {
		list = append(list, own.Revisions...)
	}
	g.names.AscendGreaterOrEqual(prefix, func(name string) bool {
		inside := strings.HasPrefix(name, prefix)
		if inside {
			list = append(list, g.families[name].Revisions...)
		}
		return inside
	})
	return list
}

// Around gives the revisions of the models that p lies inside.
func (g *Registry) Around(p string) (list []*Revision) {
	for dir := model.Parent(p); dir != ""; dir = model.Parent(dir) {
		list = append(list, g.Family(dir).Revisions...)
	}
	return list
}

// Manifests gives each name's current manifest.
func (g *Registry) Manifests() []*catalog.Manifest {
	g.mu.RLock()
	defer g.mu.RUnlock()
	list := make([]*catalog.Manifest, 0, len(g.families))
	for _, family := range g.families {
		if family.Current != nil && family.Current.StartCache == nil {
			list = append(list, family.Current.Manifest)
		}
	}
	return list
}

// A Sighting is a manifest, and when its source showed it.
type Sighting struct {
	*catalog.Manifest
	Listed time.Time // Zero if that is not known.
	Insist bool      // Take it even if a later listing has shown another revision.
}

// Confirm gives the revision of a sighting, and makes it the current one. A partial manifest
// becomes that only if it has weights, and nothing better is known. It gives nil for a sighting
// that a later one has overtaken. changed says that the name's Family is not what it was.
func (g *Registry) Confirm(seen Sighting) (r *Revision, changed bool) {
	r = g.Current(seen.Name)
	if seen.Partial && (r != nil || !slices.ContainsFunc(seen.Files, model.IsWeights)) {
		r, changed = g.AddFragment(seen.Manifest)
	} else if r == nil || r.Revision != seen.Revision {
		r = g.makeCurrent(seen)
		return r, r != nil
	}
	if h := r.History(); seen.Listed.After(h.Confirmed) && !h.Outdated {
		r.update(func(h *History) { h.Confirmed = seen.Listed })
	}
	return r, changed
}

// inherit gives a new revision the history of the one that it replaces.
func (r *Revision) inherit(replaced *Revision) {
	old := replaced.History()
	r.history.Choice = old.Choice
	r.history.Named = old.Named
	r.history.Starts = old.Starts
	r.history.Engine = old.Engine
	r.history.Scrubbed = old.Scrubbed
	r.history.Facts = old.Facts.Carry(replaced.Files, r.Files)
}

func (g *Registry) makeCurrent(seen Sighting) *Revision {
	m := seen.Manifest
	r := g.Get(keyOf(m))
	if r == nil {
		r = g.newRevision(m)
		r.history.Scrubbed = r.made
		if replaced := g.Current(m.Name); replaced != nil {
			r.inherit(replaced)
		}
	}

	g.mu.Lock()
	defer g.mu.Unlock()
	if family := g.families[m.Name]; !seen.Insist && family != nil && family.Current.wasConfirmedAfter(seen.Listed) {
		return nil
	}
	r, _ = g.enterLocked(r)
	r.update(func(h *History) {
		h.Outdated = g.families[r.Name].Current != r
		h.Fragment = false
		if seen.Listed.After(h.Confirmed) {
			h.Confirmed = seen.Listed
		}
	})
	if chosen := g.chosen[r.Name]; chosen == "" || chosen == r.Revision {
		g.setCurrentLocked(r)
	}
	return r
}

func (g *Registry) setCurrentLocked(r *Revision) {
	family := g.families[r.Name]
	if old := family.Current; old != nil && old != r {
		old.update(func(h *History) { h.Outdated = true })
	}
	family.Current = r
	r.update(func(h *History) {
		h.Outdated = false
		h.Fragment = false
	})
}

// wasConfirmedAfter is false for no revision.
func (r *Revision) wasConfirmedAfter(t time.Time) bool {
	return r != nil && r.History().Confirmed.After(t)
}

// AddFragment gives the revision of a manifest that is not to become the current one.
func (g *Registry) AddFragment(m *catalog.Manifest) (r *Revision, added bool) {
	return g.addOutdated(m, true)
}

func (g *Registry) addOutdated(m *catalog.Manifest, isFragment bool) (r *Revision, added bool) {
	if known := g.Get(keyOf(m)); known != nil {
		return known, false
	}
	r = g.newRevision(m)
	r.history = History{Scrubbed: r.made, Outdated: true, Fragment: isFragment}

	g.mu.Lock()
	defer g.mu.Unlock()
	r, added = g.enterLocked(r)
	r.Save()
	return r, added
}

// Adopt undoes the forgetting of a revision that its user had already got hold of. It
// gives the one that now stands for it.
func (g *Registry) Adopt(r *Revision) *Revision {
	g.mu.Lock()
	defer g.mu.Unlock()
	r, added := g.enterLocked(r)
	if !added {
		return r
	}
	family := g.families[r.Name]
	if family.Current == nil && !r.History().Outdated {
		family.Current = r
	}
	r.update(func(h *History) { h.Outdated = family.Current != r })
	return r
}

// enterLocked records r, unless there is a revision with its key, which it then gives.
func (g *Registry) enterLocked(r *Revision) (_ *Revision, added bool) {
	if known := g.byKey[r.key]; known != nil {
		return known, false
	}
	g.indexLocked(r)
	r.setForgotten(false)
	g.saved.Set(manifestKey+r.key, r.Manifest)
	return r, true
}

func (g *Registry) indexLocked(r *Revision) {
	g.byKey[r.key] = r
	family := g.families[r.Name]
	if family == nil {
		family = &Family{}
		g.families[r.Name] = family
		g.names.ReplaceOrInsert(r.Name)
	}
	family.Revisions = append(slices.Clip(family.Revisions), r)
}

// Forget drops a revision and its record.
func (g *Registry) Forget(r *Revision) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.byKey[r.key] != r {
		return
	}
	delete(g.byKey, r.key)
	family := g.families[r.Name]
	family.Revisions = slices.DeleteFunc(slices.Clone(family.Revisions), func(other *Revision) bool { return other == r })
	if family.Current == r {
		family.Current = nil
	}
	if len(family.Revisions) == 0 {
		delete(g.families, r.Name)
		g.names.Delete(r.Name)
	}
	r.setForgotten(true)
	g.saved.Set(manifestKey+r.key, nil)
	g.saved.Set(historyKey+r.key, nil)
	g.changed()
}

func (r *Revision) setForgotten(forgotten bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.forgotten = forgotten
}
