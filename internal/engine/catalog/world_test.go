package catalog

import (
	"context"
	"io/fs"
	"iter"
	"log/slog"
	"maps"
	"path"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"stoke.dev/stoke/internal/origin"
)

const testTTL = time.Minute

// A bucket is a source in memory that lists a folder at a time, as a share does.
type bucket struct {
	origin.Source

	mu      sync.Mutex
	folders map[string]map[string]origin.Entry
	listed  []string
	fault   func(context.Context) error
}

func newBucket(keys ...string) *bucket {
	b := &bucket{folders: map[string]map[string]origin.Entry{}}
	b.put("1", keys...)
	return b
}

func (*bucket) ID() string { return "bucket" }

func (b *bucket) put(version string, keys ...string) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, key := range keys {
		e := origin.Entry{Size: 1, Version: version, ModTime: time.Now().Unix()}
		for key != "" {
			dir, name := path.Split(key)
			key = strings.TrimSuffix(dir, "/")
			if b.folders[key] == nil {
				b.folders[key] = map[string]origin.Entry{}
			}
			e.Name = name
			b.folders[key][name] = e
			e = origin.Entry{Dir: true}
		}
	}
}

// change runs f while no listing looks at the bucket.
func (b *bucket) change(f func()) {
	b.mu.Lock()
	defer b.mu.Unlock()
	f()
}

func (b *bucket) fail(fault func(context.Context) error) { b.change(func() { b.fault = fault }) }

func silence(ctx context.Context) error { return waitFor(ctx, 24*time.Hour) }

// asked gives, and forgets, the folders that have been listed.
func (b *bucket) asked() []string {
	b.mu.Lock()
	defer b.mu.Unlock()
	listed := b.listed
	b.listed = nil
	slices.Sort(listed)
	return listed
}

func (b *bucket) List(ctx context.Context, dir string) iter.Seq2[origin.Entry, error] {
	return func(yield func(origin.Entry, error) bool) {
		b.mu.Lock()
		b.listed = append(b.listed, dir)
		entries, fault := slices.Collect(maps.Values(b.folders[dir])), b.fault
		b.mu.Unlock()
		err := waitFor(ctx, time.Millisecond)
		if fault != nil {
			err = fault(ctx)
		}
		if err == nil && len(entries) == 0 {
			err = fs.ErrNotExist
		}
		if err != nil {
			yield(origin.Entry{}, err)
			return
		}
		for _, e := range entries {
			if !yield(e, nil) {
				return
			}
		}
	}
}

// A hub has a repo for each folder that is two deep.
type hub struct{ *bucket }

func (hub) Repo(key string) string {
	names := strings.Split(key, "/")
	if len(names) < 2 {
		return ""
	}
	return names[0] + "/" + names[1]
}

// Describe takes a version for a digest.
func (hub) Describe(version string) (origin.Checksum, string) {
	return origin.Checksum{Algorithm: origin.SHA256, Hex: version}, "commit"
}

func (h hub) List(ctx context.Context, dir string) iter.Seq2[origin.Entry, error] {
	if h.Repo(dir) == "" {
		return func(func(origin.Entry, error) bool) {}
	}
	return h.bucket.List(ctx, dir)
}

// A world is a catalog under test.
type world struct {
	*Catalog
	t testing.TB
}

func openWorld(t testing.TB, roots ...Root) *world {
	t.Helper()
	w := &world{t: t}
	w.open(Options{Roots: roots, TTL: testTTL, Patience: 30 * time.Second, File: t.TempDir() + "/db", Log: slog.New(slog.DiscardHandler)})
	t.Cleanup(func() { w.Close() })
	return w
}

func (w *world) check(err error) {
	w.t.Helper()
	if err != nil {
		w.t.Fatal(err)
	}
}

func (w *world) open(opts Options) {
	var err error
	w.Catalog, err = Open(opts)
	w.check(err)
}

func (w *world) restart() {
	w.check(w.Close())
	w.open(w.opts)
}

func (w *world) model(p string, purpose Purpose) *Manifest {
	w.t.Helper()
	m, _, err := w.Model(w.t.Context(), p, purpose)
	w.check(err)
	return m
}

func (w *world) names(dir string) string {
	w.t.Helper()
	l, err := w.List(w.t.Context(), dir)
	w.check(err)
	var names []string
	for _, e := range l.Entries {
		names = append(names, e.Name)
	}
	return strings.Join(names, " ")
}

func (w *world) version(p string) string {
	w.t.Helper()
	e, err := w.Lookup(w.t.Context(), p)
	w.check(err)
	return e.Version
}
