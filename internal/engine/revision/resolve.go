package revision

// How a path under the mount, or a name that a user gave, becomes a revision.

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"path"
	"slices"
	"strings"

	"stoke.dev/stoke/internal/engine/catalog"
	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/engine/refusal"
	"stoke.dev/stoke/internal/origin"
)

// A Resolver has no state of its own.
type Resolver struct {
	Catalog  *catalog.Catalog
	Registry *Registry
	// FamilyChanged is called, with no lock held, when a name has gained a revision or has a new current one.
	FamilyChanged func(name string)
	// These may be nil. A source's history is costly to search, so no read does that unless the revision is chosen.
	FromPeers, FromHistory Recaller
}

// A Place is a path as a part of a revision. The zero Place is nowhere.
type Place struct {
	Revision *Revision
	Rel      string // The path relative to the revision's folder.
	Exact    bool   // The path named the revision.
	Chosen   bool   // `stoke use` did.
}

// Resolve gives the place of p. A path that names a revision gives that one, or fs.ErrNotExist.
func (v Resolver) Resolve(ctx context.Context, p string, purpose catalog.Purpose) (Place, error) {
	if place, ok := v.Exact(ctx, p); ok {
		return place, nil
	}
	if place, isChosen, err := v.Chosen(ctx, p); isChosen {
		return place, err
	}
	// A manifest may be overtaken between the catalog and the registry, so the catalog is asked
	// again. If it says the same, its listing is one that was saved, and all that there is.
	for insist := false; ; insist = true {
		m, rel, err := v.Catalog.Model(ctx, p, purpose)
		if err == nil && purpose == catalog.ToRead && v.knowsOnlyInner(m.Name, p) {
			m, rel, err = v.Catalog.Model(ctx, p, catalog.ToReadAsNamed)
		}
		if err != nil {
			return Place{}, err
		}
		if r := v.confirm(m, insist); r != nil {
			return Place{Revision: r, Rel: rel}, nil
		}
	}
}

// knowsOnlyInner reports whether the model at root is unknown here, while a folder of it
// that holds p is known as a model. Its user has named it so, and its pins follow its reads.
func (v Resolver) knowsOnlyInner(root, p string) bool {
	if v.Registry.Current(root) != nil {
		return false
	}
	for dir := model.Parent(p); len(dir) > len(root); dir = model.Parent(dir) {
		if v.Registry.Current(dir) != nil {
			return true
		}
	}
	return false
}

func (v Resolver) confirm(m *catalog.Manifest, insist bool) *Revision {
	r, changed := v.Registry.Confirm(Sighting{m, v.Catalog.Listed(m), insist})
	if changed {
		v.FamilyChanged(r.Name)
	}
	return r
}

// Exact gives the place of p if that is in a MODEL@REVISION which is known here, current at
// the source, or held by a peer. On a Hub, the commit names a revision too.
func (v Resolver) Exact(ctx context.Context, p string) (Place, bool) {
	key, rel, ok := cutAtRevision(p)
	if !ok {
		return Place{}, false
	}
	name, revision := model.CutRevision(key)
	r := v.Registry.named(key)
	// A commit that was asked of the Hub by its id is a model of that whole name.
	isOwnModel := v.Registry.Current(key) != nil
	if r == nil && !isOwnModel {
		r = v.atSource(ctx, name, revision)
	}
	if r == nil && !isOwnModel {
		r = v.recall(ctx, v.FromPeers, name, revision)
	}
	if r == nil {
		return Place{}, false
	}
	if r.IsOneFile() {
		rel = path.Join(r.Files[0].Path, rel)
	}
	return Place{Revision: r, Rel: rel, Exact: true}, true
}

// cutAtRevision splits p after its first MODEL@REVISION.
func cutAtRevision(p string) (key, rel string, ok bool) {
	if !strings.Contains(p, "@") {
		return "", "", false
	}
	parts := strings.Split(p, "/")
	at := slices.IndexFunc(parts, func(part string) bool {
		_, revision := model.CutRevision(part)
		return revision != ""
	})
	return path.Join(parts[:at+1]...), path.Join(parts[at+1:]...), at >= 0
}

// named gives the revision of a MODEL@REVISION or a MODEL@COMMIT, or nil.
func (g *Registry) named(key string) *Revision {
	if r := g.Get(key); r != nil {
		return r
	}
	name, commit := model.CutRevision(key)
	if commit == "" {
		return nil
	}
	return g.AtCommit(name, commit)
}

// atSource gives the revision if that is what the source has now, or else nil.
// It may be one that the first release gave to a part of the tree.
func (v Resolver) atSource(ctx context.Context, name, revision string) *Revision {
	// The first way lists little, and needs no source for folders that have been listed.
	for _, purpose := range []catalog.Purpose{catalog.ToReadAsNamed, catalog.ToTakeFolder} {
		m, _, err := v.Catalog.Model(ctx, name, purpose)
		if err != nil {
			return nil
		}
		if m.Name != name {
			continue
		}
		if m.Revision == revision || m.Commit() == revision {
			return v.confirm(m, true)
		}
		if released := m.AsFormatOne(); released.Revision == revision {
			r, _ := v.Registry.AddFragment(released)
			v.FamilyChanged(name)
			return r
		}
		if !m.Partial {
			break
		}
	}
	return nil
}

// Find resolves a name that a user gave, at the source. What is not there is a refusal.
func (v Resolver) Find(ctx context.Context, name string, purpose catalog.Purpose) (Place, error) {
	place, err := v.Resolve(ctx, name, purpose)
	if key, _, hasRevision := cutAtRevision(name); hasRevision && errors.Is(err, fs.ErrNotExist) {
		if base, revision := model.CutRevision(key); v.recall(ctx, v.FromHistory, base, revision) != nil {
			place, err = v.Resolve(ctx, name, purpose)
		}
	}
	_, explained := errors.AsType[*origin.Error](err)
	r := place.Revision
	switch {
	case errors.Is(err, fs.ErrNotExist) && !explained:
		const naming = "a model is named by its path under the mount, and a revision by 8 to 40 hex digits after an @"
		return Place{}, refusal.New(refusal.NotFound, "the source has no model %q; %s", name, naming)
	case err != nil:
		return Place{}, err
	case len(r.Files) == 0:
		return Place{}, refusal.New(refusal.Invalid, "%s holds no files of its own; name one of the models inside it", name)
	case !r.Has(place.Rel):
		return Place{}, refusal.New(refusal.NotFound, "the model %s has no file %q; list its folder to see what it has", r.Name, place.Rel)
	}
	if r.IsOneFile() {
		place.Rel = ""
	}
	return place, nil
}

// FindWhole is Find with all of the tree. While some of its folders cannot be listed, a
// checkpoint in the others can still be attached or mounted. It can be pulled only if it
// is named in a folder with no marker, whose subfolders are none of its business.
func (v Resolver) FindWhole(ctx context.Context, name string, purpose catalog.Purpose, toPull bool) (Place, error) {
	place, err := v.Find(ctx, name, purpose)
	if !errors.Is(err, catalog.ErrTreeUnlisted) {
		return place, err
	}
	_, _ = v.Find(ctx, name, catalog.ToReadAsNamed) // It records what can be listed, if nothing better is known.
	place, ok := v.Registry.Recorded(name)
	if !ok {
		return Place{}, err
	}
	tree := place.Revision.Tree()
	_, namesCheckpoint := tree.Containing(place.Rel)
	standsAlone := namesCheckpoint && !tree.IsMarked()
	if len(tree.Checkpoints) == 0 || toPull && !standsAlone {
		return Place{}, err
	}
	return place, nil
}

// Known prefers the record, so that what has left the source can still be unpinned, verified and evicted.
func (v Resolver) Known(ctx context.Context, name string) (Place, error) {
	if place, ok := v.Registry.Recorded(name); ok {
		return place, nil
	}
	return v.Find(ctx, name, catalog.ToReadAsNamed)
}

// Recorded gives the place of a name in a model that is known here, whatever the source says now.
func (g *Registry) Recorded(name string) (Place, bool) {
	for root := name; root != ""; root = model.Parent(root) {
		r := cmp.Or(g.Get(root), g.Current(root))
		rel := strings.TrimPrefix(name[len(root):], "/")
		if r != nil && r.Has(rel) {
			return Place{Revision: r, Rel: rel, Exact: root != r.Name}, true
		}
	}
	return Place{}, false
}

// RecordedVersion gives the place of one version of a file, which may be outdated. Of the
// revisions that have it, a current one is preferred.
func (g *Registry) RecordedVersion(p, version string) (found Place, ok bool) {
	for root := p; root != ""; root = model.Parent(root) {
		candidates := g.Family(root).Revisions
		if r := g.named(root); r != nil {
			candidates = append(slices.Clip(candidates), r)
		}
		for _, r := range candidates {
			rel := strings.TrimPrefix(p[len(root):], "/")
			if r.IsOneFile() && rel == "" {
				rel = r.Files[0].Path
			}
			if f, has := r.Find(rel); !has || f.Version != version {
				continue
			}
			if found.Revision == nil || found.Revision.History().Outdated && !r.History().Outdated {
				found = Place{Revision: r, Rel: rel, Exact: root != r.Name}
			}
		}
	}
	return found, found.Revision != nil
}
