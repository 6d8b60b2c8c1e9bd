// Package enginetest gives the engine's unit tests what lies under them: a real cache, catalog
// and registry in a temporary folder, over sources in memory. All of it can run under synctest.
package enginetest

import (
	"log/slog"
	"math/rand/v2"
	"path/filepath"
	"testing"
	"time"

	"stoke.dev/stoke/cache"
	"stoke.dev/stoke/internal/engine/catalog"
	"stoke.dev/stoke/internal/engine/revision"
	"stoke.dev/stoke/internal/util/background"
	"stoke.dev/stoke/prefetch"
)

// BlockSize is the cache's.
const BlockSize = 64 << 10

// A Rig has two sources, which show as the folders a and b.
type Rig struct {
	T          *testing.T
	Dir        string
	A, B       *Source
	Log        *slog.Logger
	Cache      *cache.Cache
	Events     <-chan struct{} // The cache's Watch.
	Catalog    *catalog.Catalog
	Queue      *prefetch.Queue
	Registry   *revision.Registry
	Background *background.Group

	// FamilyChanged is the resolver's. It may be replaced.
	FamilyChanged func(name string)

	cacheBytes int64
	rng        *rand.ChaCha8
}

// New returns a rig that is closed with the test. About half a MiB of the cache goes to its indexes.
func New(t *testing.T, cacheBytes int64) *Rig {
	r := &Rig{
		T: t, Dir: t.TempDir(), A: &Source{Name: "a"}, B: &Source{Name: "b"}, Log: slog.New(slog.DiscardHandler),
		FamilyChanged: func(string) {}, cacheBytes: cacheBytes, rng: rand.NewChaCha8([32]byte{}),
	}
	r.open()
	t.Cleanup(r.close)
	return r
}

// Check fails the test on an error.
func (r *Rig) Check(err error) {
	r.T.Helper()
	if err != nil {
		r.T.Fatal(err)
	}
}

func (r *Rig) open() {
	var err error
	r.Cache, err = cache.Open(r.Dir, cache.Options{BlockSize: BlockSize, Limit: func(int64) int64 { return r.cacheBytes }, Log: r.Log})
	r.Check(err)
	r.Events = r.Cache.Watch()
	r.Catalog, err = catalog.Open(catalog.Options{
		Roots: []catalog.Root{{Name: "a", Source: r.A}, {Name: "b", Source: r.B}},
		TTL:   time.Hour, Patience: time.Minute, File: filepath.Join(r.Dir, "catalog.db"), Log: r.Log,
	})
	r.Check(err)
	r.Registry, err = revision.Open(revision.Options{
		File: filepath.Join(r.Dir, "models.db"), Sources: r.Catalog, Changed: func() {}, Log: r.Log,
	})
	r.Check(err)
	r.Queue = prefetch.New(prefetch.Options{})
	r.Background = background.New()
}

func (r *Rig) close() {
	r.Background.Close()
	r.Queue.Close()
	r.Check(r.Registry.Close())
	r.Check(r.Catalog.Close())
	r.Check(r.Cache.Close())
}

// Restart closes everything, and opens it again from the disk.
func (r *Rig) Restart() {
	r.close()
	r.open()
}

// Resolver gives one over the rig's catalog and registry.
func (r *Rig) Resolver() revision.Resolver {
	return revision.Resolver{Catalog: r.Catalog, Registry: r.Registry, FamilyChanged: r.FamilyChanged}
}

// Noise gives bytes that no other call does.
func (r *Rig) Noise(size int) []byte {
	data := make([]byte, size)
	_, _ = r.rng.Read(data) // It never fails.
	return data
}

// Sizes gives the size of each of a model's files, by path.
type Sizes map[string]int

// Upload adds or overwrites files of a model such as "a/llama", and gives its new revision.
func (r *Rig) Upload(name string, files Sizes) *revision.Revision {
	r.T.Helper()
	src, key := r.Catalog.Locate(name)
	for path, size := range files {
		src.(*Source).Put(key+"/"+path, r.Noise(size))
	}
	time.Sleep(time.Millisecond) // On a clock that stands still, a listing under way would pass for a later one.
	r.Catalog.Expire(name, true)
	place, err := r.Resolver().Find(r.T.Context(), name, catalog.ToTakeFolder)
	r.Check(err)
	return place.Revision
}

// File gives one of a revision's files.
func (r *Rig) File(of *revision.Revision, path string) revision.File {
	r.T.Helper()
	f, ok := of.Find(path)
	if !ok {
		r.T.Fatalf("%s has no %s", of.Name, path)
	}
	return f
}
