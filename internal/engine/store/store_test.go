package store

import (
	"context"
	"crypto/sha256"
	"errors"
	"flag"
	"fmt"
	"io"
	"io/fs"
	"iter"
	"log/slog"
	"math/rand/v2"
	"path"
	"slices"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"

	"stoke.dev/stoke/cache"
	"stoke.dev/stoke/internal/engine/catalog"
	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/engine/refusal"
	"stoke.dev/stoke/internal/engine/tenant"
	"stoke.dev/stoke/internal/origin"
	"stoke.dev/stoke/internal/sim/synth"
	"stoke.dev/stoke/prefetch"
)

var seeds = flag.Uint64("seeds", 8, "how many random histories to run")

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// A flakySource is an origin in memory whose reads often fail or break off.
type flakySource struct {
	mu      sync.Mutex
	rng     *rand.Rand
	objects map[string]synth.Content
	sums    map[string]string // By version.
}

func (s *flakySource) ID() string { return "flaky" }

func (s *flakySource) List(_ context.Context, dir string) iter.Seq2[origin.Entry, error] {
	s.mu.Lock()
	defer s.mu.Unlock()
	var entries []origin.Entry
	for key, c := range s.objects {
		if dir == "" {
			entries = append(entries, origin.Entry{Name: path.Dir(key), Dir: true})
		} else if path.Dir(key) == dir {
			entries = append(entries, origin.Entry{Name: path.Base(key), Size: c.Size, Version: fmt.Sprint(c.Seed)})
		}
	}
	return func(yield func(origin.Entry, error) bool) {
		if entries == nil {
			yield(origin.Entry{}, fs.ErrNotExist)
		}
		for _, e := range entries {
			if !yield(e, nil) {
				return
			}
		}
	}
}

func (s *flakySource) Read(_ context.Context, obj origin.Object, off, n int64) (io.ReadCloser, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	c, sent := s.objects[obj.Key], n
	switch fault := s.rng.IntN(12); {
	case fmt.Sprint(c.Seed) != obj.Version:
		return nil, origin.ErrChanged
	case fault == 0:
		return nil, errors.New("500")
	case fault == 1:
		sent = s.rng.Int64N(n)
	}
	return origin.Exactly(io.NopCloser(io.NewSectionReader(c, off, sent)), n), nil
}

func (s *flakySource) Checksum(_ context.Context, obj origin.Object) (*origin.Checksum, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return &origin.Checksum{Algorithm: origin.SHA256, Hex: s.sums[obj.Version]}, nil
}

var noTenants = sync.OnceValue(func() *tenant.Table { return &tenant.Table{} })

type nobody struct{}

func (nobody) Fetched(string, int64, bool) {}
func (nobody) Started(string)              {}
func (nobody) ColdStarted(time.Duration)   {}

type handle struct {
	*File
	key  string
	want synth.Content
}

// A scale sizes a world. A file has up to fileBlocks, and the cache has room for four of the twelve.
type scale struct {
	block int64
	steps int
}

const fileBlocks = 40

var (
	tiny  = scale{testBlock, 200} // Most reads are on the edge of a block.
	large = scale{256 << 10, 80}  // Reads go past a header, and start the rest of the checkpoint.
)

type world struct {
	*Store
	scale
	t        *testing.T
	rng      *rand.Rand
	dir      string
	source   *flakySource
	versions map[string]synth.Content
	open     []handle
	pinned   map[string]bool

	inUseOfLate map[string]bool // The revisions that may have been in use during a pull.

	stop func()
}

const testBlock = 4096

func (w *world) check(err error) {
	w.t.Helper()
	if err != nil {
		w.t.Fatal(err)
	}
}

func (w *world) start() {
	log := slog.New(slog.DiscardHandler)
	limit := func(int64) int64 { return 400<<10 + 2*fileBlocks*w.block } // The indexes and their headroom take the first part.
	c, err := cache.Open(w.dir, cache.Options{BlockSize: w.block, Limit: limit, Log: log})
	w.check(err)
	names, err := catalog.Open(catalog.Options{
		Roots: []catalog.Root{{Source: w.source}}, TTL: time.Hour, Patience: time.Minute, File: w.dir + "/catalog.db", Log: log,
	})
	w.check(err)
	queue := prefetch.New(prefetch.Options{})
	w.Store, err = Open(Options{Dir: w.dir, Cache: c, Catalog: names, Queue: queue, Prefetch: true, Log: log,
		Tenants: noTenants, Observer: nobody{}, Scrub: Scrub{Every: 50 * time.Millisecond, Speed: 1e9}})
	w.check(err)
	w.stop = func() {
		for _, h := range w.open {
			h.Close()
		}
		w.open = nil
		w.check(w.Close())
		queue.Close()
		if w.objects.Len() > 0 {
			w.t.Errorf("%d objects are left open", w.objects.Len())
		}
		w.check(errors.Join(names.Close(), c.Close()))
	}
}

func (w *world) put(key string) {
	values := 1 + w.rng.Int64N(fileBlocks*w.block/2-100)
	c := synth.Safetensors([]synth.Tensor{{Name: key, Shape: []int64{values}}}, w.rng.Uint64())
	hash := sha256.New()
	_, _ = io.Copy(hash, c.Reader())
	w.versions[fmt.Sprint(c.Seed)] = c
	w.source.mu.Lock()
	defer w.source.mu.Unlock()
	w.source.objects[key] = c
	w.source.sums[fmt.Sprint(c.Seed)] = fmt.Sprintf("%x", hash.Sum(nil))
}

func keyOf(i int) string { return fmt.Sprintf("m%d/model-%05d-of-00003.safetensors", i/3, 1+i%3) }

// sizeOf gives the disk that the source's revision of a model takes.
func (w *world) sizeOf(name string) (bytes int64) {
	for key, c := range w.source.objects {
		if path.Dir(key) == name {
			bytes += w.cache.Footprint(c.Size)
		}
	}
	return bytes
}

// lacksRoomFor reports whether a model may not fit beside all that is pinned or in use.
func (w *world) lacksRoomFor(name string) bool {
	need := w.sizeOf(name)
	for _, r := range w.revisions.Under("") {
		isPinned := w.pinned[r.Name] && !r.History().Outdated
		for f := range r.All() {
			if isPinned || w.inUseOfLate[r.Key()] {
				need += w.cache.Footprint(f.Size)
			}
		}
	}
	return need > w.cache.Usage().Capacity
}

// noteUses adds the revisions that a reader or the store's own work has now.
func (w *world) noteUses() {
	for _, r := range w.revisions.Under("") {
		activity := w.space.Activity(r)
		hasObject := slices.ContainsFunc(r.IDs(), w.objects.Has)
		if activity.OpenFiles > 0 || activity.Fetching || activity.Quiet || hasObject {
			w.inUseOfLate[r.Key()] = true
		}
	}
}

func (w *world) pull(name string, pinned bool) {
	w.inUseOfLate = map[string]bool{}
	w.noteUses()
	plan, err := w.Plan(w.t.Context(), name, model.Choice{}, pinned)
	var pull *Pull
	if err == nil {
		pull, err = w.Pull(w.t.Context(), plan, pinned)
	}
	w.noteUses()
	if refusal.Is(err, refusal.NoSpace) && w.lacksRoomFor(name) {
		return
	}
	w.check(err)
	w.pinned[name] = w.pinned[name] || pinned
	<-pull.Done()
	w.check(pull.Err())
	if got := plan.TotalBytes; w.sizeOf(name)-got >= 3*testBlock || got > w.sizeOf(name) {
		w.t.Fatalf("the pull of %s took %d bytes, which is not the source's revision", name, got)
	}
}

// evict is for when no file is open.
func (w *world) evict(name string) {
	after, _, err := w.Evict(w.t.Context(), name)
	if w.pinned[name] && refusal.Is(err, refusal.Conflict) {
		return
	}
	w.check(err)
	if w.pinned[name] || after.CachedBytes > 0 {
		w.t.Fatalf("the eviction of %s, whose pin is %v, left %+v", name, w.pinned[name], after)
	}
}

func (w *world) verify() {
	verdicts, err := w.Verify(w.t.Context(), "")
	w.check(err)
	for _, v := range verdicts {
		if v.DamagedBytes > 0 || v.Err != nil {
			w.t.Errorf("verify found %+v", v)
		}
	}
}

func (w *world) step() {
	key := keyOf(w.rng.IntN(12))
	name := path.Dir(key)
	switch op := w.rng.IntN(40); {
	case op < 12:
		f, err := w.Open(w.t.Context(), key, "")
		w.check(err)
		w.open = append(w.open, handle{f, key, w.versions[f.access.Version]})
	case op < 28 && len(w.open) > 0:
		w.open[0].Close()
		w.open = w.open[1:]
	case op < 30:
		w.put(key)
	case op < 33:
		w.pull(name, op == 30)
	case op < 35:
		_, err := w.Unpin(w.t.Context(), name)
		w.check(err)
		delete(w.pinned, name)
	case op < 37 && len(w.open) == 0:
		w.evict(name)
	case op == 37:
		w.verify()
	case op == 38:
		w.stop()
		w.start()
	}
}

// An open file gives the bytes of the version it opened, or an error that an
// overwrite explains, whatever else the store is doing. Each refusal has its cause.
func TestAnOpenFileIsOneVersion(t *testing.T) {
	for seed := range *seeds {
		t.Run(fmt.Sprint("seed=", seed), func(t *testing.T) {
			t.Parallel()
			w := &world{t: t, rng: rand.New(rand.NewPCG(seed, 0)), dir: t.TempDir(), versions: map[string]synth.Content{}, pinned: map[string]bool{}}
			w.source = &flakySource{rng: rand.New(rand.NewPCG(seed, 1)), objects: map[string]synth.Content{}, sums: map[string]string{}}
			w.scale = tiny
			if seed%4 == 3 {
				w.scale = large
			}
			for i := range 12 {
				w.put(keyOf(i))
			}
			w.start()
			defer func() { w.stop() }()
			for range w.steps {
				w.step()
				for _, h := range w.open {
					w.read(h)
				}
			}
		})
	}
}

func (w *world) read(h handle) {
	off := w.rng.Int64N(h.want.Size)
	got := make([]byte, min(1+w.rng.Int64N(8*w.block), h.want.Size-off))
	if w.rng.IntN(10) == 0 && h.Seal() { // As the kernel would, with no hold.
		off, got = 0, make([]byte, h.want.Size)
	} else {
		hold, err := h.Await(w.t.Context(), off, int64(len(got)))
		if errors.Is(err, origin.ErrChanged) && w.source.objects[h.key].Seed != h.want.Seed {
			return
		}
		w.check(err)
		defer hold.Release()
	}
	if _, err := h.Local().ReadAt(got, off); err != nil || !h.want.Matches(got, off) {
		w.t.Fatalf("%s: %d bytes at %d are wrong: %v", h.key, len(got), off, err)
	}
}
