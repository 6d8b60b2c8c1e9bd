package revision

// A start cache is kept as a revision of one file, its bundle. So it is counted, evicted, scrubbed and sent
// to peers as a model is. Its name is MODEL//ID, which lies under its model's, and which no clean path can spell.

import (
	"context"
	"io"
	"iter"
	"path"
	"time"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/engine/catalog"
	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/engine/tenant"
	"stoke.dev/stoke/internal/origin"
)

const bundleFile = "start-cache.tar"

// StartCacheName gives the name that all savings of one start cache share.
func StartCacheName(model, id string) string { return model + "//" + id }

// StartCacheManifest gives the manifest of one saving.
func StartCacheManifest(c api.StartCache) *catalog.Manifest {
	name := StartCacheName(c.Model, c.ID)
	files := []model.File{{Path: bundleFile, Size: c.Bytes, Version: c.SHA256}}
	return &catalog.Manifest{Name: name, Dir: name, Revision: model.Revision(files), Source: noSource{}.ID(), Files: files, StartCache: &c}
}

// StartCaches gives every saving of a model's own start caches.
func (g *Registry) StartCaches(model string) []*Revision { return g.Under(model + "/") }

// Bundle is a start cache's file.
func (r *Revision) Bundle() File { return File{r.Files[0], r, r.ids[0]} }

// Owner gives the tenant who pays for a revision. For a start cache that is the one who saved it.
func (r *Revision) Owner(tenants *tenant.Table) *tenant.Tenant {
	if r.StartCache != nil {
		return tenants.Named(r.StartCache.Tenant)
	}
	return tenants.Owner(r.Name)
}

// An EngineTime is how long the model's engine last took to be ready here, without the time that it waited for weights.
type EngineTime struct {
	Cold time.Duration `json:"cold,omitempty"` // Without a start cache,
	Warm time.Duration `json:"warm,omitempty"` // and with one.
}

// NoteEngineTime records a measured start.
func (r *Revision) NoteEngineTime(took time.Duration, warm bool) {
	r.update(func(h *History) {
		if warm {
			h.Engine.Warm = took
		} else {
			h.Engine.Cold = took
		}
	})
}

// Locate gives the source of one of a manifest's files, or nil, and its key there.
func Locate(sources Locator, m *catalog.Manifest, file string) (origin.Source, string) {
	if m.StartCache != nil {
		return noSource{}, m.Name
	}
	return sources.Locate(path.Join(m.Dir, file))
}

// noSource is the source of start caches. It has nothing but their checksums, which are their versions.
type noSource struct{}

var errNoSource = &origin.Error{Final: true, Cause: "a part of the start cache is lost, and no other node gave it"}

func (noSource) ID() string { return "start-caches" }

func (noSource) List(context.Context, string) iter.Seq2[origin.Entry, error] {
	return func(yield func(origin.Entry, error) bool) { yield(origin.Entry{}, errNoSource) }
}

func (noSource) Read(context.Context, origin.Object, int64, int64) (io.ReadCloser, error) {
	return nil, errNoSource
}

func (noSource) Checksum(_ context.Context, obj origin.Object) (*origin.Checksum, error) {
	return &origin.Checksum{Algorithm: origin.SHA256, Hex: obj.Version}, nil
}
