package catalog

// A checkpoint is overwritten one shard at a time. A listing taken meanwhile is half
// of each upload, so the old one stands until the new one has stopped changing.

import (
	"cmp"
	"slices"
	"time"

	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/origin"
)

// The wait is a TTL, within these bounds.
const minSettle, maxSettle = 4 * time.Second, 2 * time.Minute

// torn reports whether some shards of a set have been replaced and others have not.
func torn(old, next *Listing) bool {
	replaced, kept := map[string]bool{}, map[string]bool{}
	for _, e := range next.Entries {
		was, ok := old.Find(e.Name)
		if !ok || e.Dir || !model.IsWeights(model.File{Path: e.Name, Size: e.Size}) {
			continue
		}
		set := model.SetName(e.Name)
		if was.Version == e.Version {
			kept[set] = true
		} else {
			replaced[set] = true
		}
		if replaced[set] && kept[set] {
			return true
		}
	}
	return false
}

// mustSettleLocked reports whether next must wait, and if so makes the folder due when it
// may have settled.
func (c *Catalog) mustSettleLocked(f *folder, next *Listing) bool {
	last, now := f.pending, time.Now()
	f.pending = nil
	old := f.listingLocked()
	if old == nil || f.forced.After(f.listed) {
		return false
	}
	if next.equal(old) || !torn(old, next) {
		return false
	}
	if !next.equal(last) {
		newest := slices.MaxFunc(next.Entries, func(a, b origin.Entry) int { return cmp.Compare(a.ModTime, b.ModTime) })
		f.changed = time.Unix(min(newest.ModTime, now.Unix())+1, 0)
	}
	settled := f.changed.Add(min(max(c.opts.TTL, minSettle), maxSettle))
	if now.After(settled) {
		return false
	}
	f.pending = next
	f.err = nil
	f.setDueLocked(now.Add(min(c.opts.TTL, settled.Sub(now))))
	return true
}

// Unsettled reports whether m, which Model has just returned, is being overwritten.
func (c *Catalog) Unsettled(m *Manifest) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.ContainsFunc(m.Folders, func(dir string) bool {
		f := c.findLocked(dir)
		return f != nil && f.pending != nil
	})
}
