package catalog

// Memory is bounded by forgetting the listings that were used longest ago.

import (
	"slices"
	"time"

	"stoke.dev/stoke/internal/engine/model"
)

const (
	// maxWeight is in entries. Beyond it, listings that no cached model needs are forgotten.
	maxWeight = 300_000
	// forgetAtOnce bounds the time for which a shrink keeps lookups waiting.
	forgetAtOnce = 500
)

// Protect names the models whose listings must never be forgotten, so that they
// open while their source is down.
func (c *Catalog) Protect(needed func() []*Manifest) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.needed = needed
}

// shrinkIfHeavyLocked starts a shrink in the background. A shrink looks at every folder, so
// the next one waits until the catalog has grown by a third, even if this one frees nothing.
func (c *Catalog) shrinkIfHeavyLocked() {
	if c.weight <= c.shrinkAt || c.shrinking {
		return
	}
	if c.needed == nil || c.ctx.Err() != nil {
		return
	}
	c.shrinking = true
	needed := c.needed
	c.running.Go(func() {
		c.shrink(needed())
		c.mu.Lock()
		defer c.mu.Unlock()
		c.shrinking = false
		c.shrinkAt = max(maxWeight, c.weight*4/3)
	})
}

func (c *Catalog) shrink(needed []*Manifest) {
	began := time.Now()
	keep := map[string]bool{"": true}
	for _, m := range needed {
		for _, dir := range m.Folders {
			for ; !keep[dir]; dir = model.Parent(dir) {
				keep[dir] = true
			}
		}
	}
	for batch := range slices.Chunk(c.oldestFirst(), forgetAtOnce) {
		c.mu.Lock()
		for _, use := range batch {
			f := use.folder
			inUse := f.isRefreshing() || began.Sub(f.used) <= staleWait
			if c.weight > maxWeight*3/4 && !keep[f.dir] && !inUse {
				c.forgetLocked(f)
			}
		}
		c.mu.Unlock()
	}
}

type lastUse struct {
	folder *folder
	at     time.Time
}

func (c *Catalog) oldestFirst() []lastUse {
	var uses []lastUse
	c.mu.Lock()
	for _, src := range c.roots.Load().byName {
		src.top.walkLocked(func(f *folder) { uses = append(uses, lastUse{f, f.used}) })
	}
	c.mu.Unlock()
	slices.SortFunc(uses, func(a, b lastUse) int { return a.at.Compare(b.at) })
	return uses
}
