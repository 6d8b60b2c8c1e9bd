package revision

// Each revision is two records in models.db, since its history changes far more often:
//
//	"manifest " MODEL@REVISION  →  a catalog.Manifest, as JSON
//	"history " MODEL@REVISION   →  a History, as JSON

import (
	"encoding/json"
	"runtime"
	"slices"
	"strings"
	"sync"

	"stoke.dev/stoke/internal/engine/catalog"
)

const (
	manifestKey = "manifest "
	historyKey  = "history "
)

func (g *Registry) saveHistory(key string, h History) {
	g.saved.Set(historyKey+key, h)
	g.changed()
}

// restore enters the recorded revisions. The registry is not shared yet.
func (g *Registry) restore(records map[string][]byte) {
	for _, r := range g.decodeAll(records) {
		if r == nil {
			continue
		}
		g.indexLocked(r)
		family := g.families[r.Name]
		isLatest := family.Current == nil || family.Current.history.LastUsed.Before(r.history.LastUsed)
		if isLatest && !r.history.Outdated {
			family.Current = r
		}
	}
	for _, r := range g.byKey {
		r.history.Outdated = g.families[r.Name].Current != r
	}
}

// decodeAll uses every core, since the first read waits for it.
func (g *Registry) decodeAll(records map[string][]byte) []*Revision {
	var manifests [][]byte
	for key, record := range records {
		if strings.HasPrefix(key, manifestKey) {
			manifests = append(manifests, record)
		}
	}
	revisions := make([]*Revision, len(manifests))
	workers := runtime.GOMAXPROCS(0)
	var decoding sync.WaitGroup
	for first := range workers {
		decoding.Go(func() {
			for i := first; i < len(manifests); i += workers {
				revisions[i] = g.decode(manifests[i], records)
			}
		})
	}
	decoding.Wait()
	return revisions
}

// decode gives nil for a model whose source is no longer configured. Its bytes stay
// until the space is needed, and count again if the source returns.
func (g *Registry) decode(manifest []byte, records map[string][]byte) *Revision {
	m := &catalog.Manifest{}
	if json.Unmarshal(manifest, m) != nil {
		return nil
	}
	src, _ := Locate(g.sources, m, "")
	if src == nil || src.ID() != m.Source {
		return nil
	}
	m.Restore(src)
	m.Files = slices.Clone(m.Files) // The decoder leaves up to as much room again.
	r := g.newRevision(m)
	_ = json.Unmarshal(records[historyKey+r.key], &r.history) // Without one it is merely cold.
	return r
}
