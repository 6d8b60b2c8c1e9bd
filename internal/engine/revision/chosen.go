package revision

// Revisions that the source no longer shows: those that `stoke use` has chosen, and those that others remember.

import (
	"context"
	"path"
	"slices"
	"strings"

	"stoke.dev/stoke/internal/engine/catalog"
	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/engine/refusal"
)

// Choose makes a name mean a revision, which need not be known yet; or with "" what its source has.
func (g *Registry) Choose(name, revision string) {
	g.mu.Lock()
	defer g.mu.Unlock()
	delete(g.chosen, name)
	if revision != "" {
		g.chosen[name] = revision
	}
	g.enforceChoiceLocked(name)
}

// enforceChoiceLocked reports whether it has changed the current revision.
func (g *Registry) enforceChoiceLocked(name string) (changed bool) {
	r := g.byKey[name+"@"+g.chosen[name]]
	if r == nil || g.families[name].Current == r {
		return false
	}
	g.setCurrentLocked(r)
	return true
}

func (g *Registry) enforceChoice(name string) (changed bool) {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.enforceChoiceLocked(name)
}

// choiceAround gives the innermost model that p lies in, of those that have a chosen revision.
func (g *Registry) choiceAround(p string) (name, revision string) {
	g.mu.RLock()
	defer g.mu.RUnlock()
	for name := p; name != "" && len(g.chosen) > 0; name = model.Parent(name) {
		if revision := g.chosen[name]; revision != "" {
			return name, revision
		}
	}
	return "", ""
}

// IsChosen reports whether `stoke use` has made its name mean this revision.
func (r *Revision) IsChosen() bool {
	name, revision := r.registry.choiceAround(r.Name)
	return name == r.Name && revision == r.Revision
}

// IsPassedOver reports whether `stoke use` has made its name mean another revision.
func (r *Revision) IsPassedOver() bool {
	name, revision := r.registry.choiceAround(r.Name)
	return name == r.Name && revision != r.Revision
}

// ChosenInside gives the models inside a folder that have a chosen revision. The source may have lost them.
func (g *Registry) ChosenInside(dir string) (names []string) {
	g.mu.RLock()
	defer g.mu.RUnlock()
	for name := range g.chosen {
		if name != dir && model.Inside(name, dir) {
			names = append(names, name)
		}
	}
	return names
}

// Chosen gives the place of p if it lies in a model that has a chosen revision. If that cannot be found,
// the name means nothing: any other revision would be the wrong one.
func (v Resolver) Chosen(ctx context.Context, p string) (place Place, isChosen bool, err error) {
	name, revision := v.Registry.choiceAround(p)
	if name == "" {
		return Place{}, false, nil
	}
	r := v.Registry.Get(name + "@" + revision)
	if r == nil {
		r = v.FindPast(ctx, name, revision)
	}
	if r == nil {
		const text = "`stoke use` has chosen %s@%s, and no peer or source has that now; choose another, or run `stoke use %[1]s --latest`"
		return Place{}, true, refusal.New(refusal.Unsettled, text, name, revision)
	}
	if v.Registry.Current(name) != r && v.Registry.enforceChoice(name) {
		v.FamilyChanged(name)
	}
	return Place{Revision: r, Rel: strings.TrimPrefix(p[len(r.Dir):], "/"), Chosen: true}, true, nil
}

// A Recaller gives the manifest of a revision that is not known here, by its digits or their start; or nil.
type Recaller func(ctx context.Context, name, digits string) *catalog.Manifest

// FindPast gives a revision that is not known here, from its source now, its peers, or its source's history; or nil.
func (v Resolver) FindPast(ctx context.Context, name, revision string) *Revision {
	if place, ok := v.Exact(ctx, name+"@"+revision); ok {
		return place.Revision
	}
	return v.recall(ctx, v.FromHistory, name, revision)
}

func (v Resolver) recall(ctx context.Context, from Recaller, name, digits string) *Revision {
	src, _ := v.Catalog.Locate(name)
	if from == nil || src == nil {
		return nil
	}
	m := from(ctx, name, digits)
	if m == nil || !isManifestOf(m, name, digits) {
		return nil
	}
	m.Source = src.ID() // Another node may reach the same place by another address.
	m.Restore(src)
	r, added := v.Registry.addOutdated(m, false)
	if added {
		v.FamilyChanged(name)
	}
	return r
}

// isManifestOf proves a manifest by its revision, which is a digest of its files.
func isManifestOf(m *catalog.Manifest, name, digits string) bool {
	isOneFile := len(m.Files) == 1 && path.Join(m.Dir, m.Files[0].Path) == name
	isNamed := m.Name == name && (m.Dir == name || isOneFile) && m.StartCache == nil
	return isNamed && strings.HasPrefix(m.Revision, digits) && model.Revision(m.Files) == m.Revision
}

// Expand gives a name with its revision in full. It leaves any other as it is, such as that of a folder which has an "@".
func (v Resolver) Expand(ctx context.Context, given string) (string, error) {
	name, digits, rest, isShort := model.CutShortRevision(given)
	if !isShort {
		v.recallUnknown(ctx, given)
		return given, nil
	}
	matches := v.Registry.beginningWith(name, digits)
	if len(matches) == 0 {
		if _, err := v.Catalog.Lookup(ctx, name+"@"+digits); err == nil {
			return given, nil
		}
		v.Catalog.Expire(name, false)
		if m, _, err := v.Catalog.Model(ctx, name, catalog.ToDescribe); err == nil && m.Name == name && !m.Partial {
			v.confirm(m, false)
		}
		matches = v.Registry.beginningWith(name, digits)
	}
	for _, from := range []Recaller{v.FromPeers, v.FromHistory} {
		if len(matches) == 0 && v.recall(ctx, from, name, digits) != nil {
			matches = v.Registry.beginningWith(name, digits)
		}
	}
	switch len(matches) {
	case 0:
		return given, nil
	case 1:
		return name + "@" + matches[0] + rest, nil
	}
	return "", refusal.New(refusal.Ambiguous, "%s@%s could be %s; give more digits", name, digits, strings.Join(matches, " or "))
}

// recallUnknown looks in the source's history for a revision that is written in full. That is too costly for the mount's lookups.
func (v Resolver) recallUnknown(ctx context.Context, given string) {
	key, _, hasRevision := cutAtRevision(given)
	if hasRevision && v.Registry.named(key) == nil && v.Registry.Current(key) == nil {
		name, revision := model.CutRevision(key)
		v.FindPast(ctx, name, revision)
	}
}

// beginningWith gives those of a model's revisions whose digits, or whose commit's, begin so.
func (g *Registry) beginningWith(name, digits string) (found []string) {
	for _, r := range g.Family(name).Revisions {
		switch {
		case strings.HasPrefix(r.Revision, digits):
			found = append(found, r.Revision)
		case strings.HasPrefix(r.Commit(), digits):
			found = append(found, r.Commit())
		}
	}
	slices.Sort(found)
	return slices.Compact(found)
}
