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
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"

	"stoke.dev/stoke/cache"
	"stoke.dev/stoke/internal/engine/catalog"
	"stoke.dev/stoke/internal/engine/integrity"
	"stoke.dev/stoke/internal/engine/model"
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
	var seed uint64
	_, _ = fmt.Sscan(obj.Version, &seed)
	hash := sha256.New()
	_, _ = io.Copy(hash, synth.Noise(obj.Size, seed).Reader())
	return &origin.Checksum{Algorithm: origin.SHA256, Hex: fmt.Sprintf("%x", hash.Sum(nil))}, nil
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

type world struct {
	*Store
	t        *testing.T
	rng      *rand.Rand
	dir      string
	source   *flakySource
	versions map[string]synth.Content
	open     []handle
	stop     func()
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
	// About 400 KiB go to the indexes and their headroom, which leaves room for a third of the files.
	c, err := cache.Open(w.dir, cache.Options{BlockSize: testBlock, Limit: func(int64) int64 { return 600 << 10 }, Log: log})
	w.check(err)
	names, err := catalog.Open(catalog.Options{Roots: []catalog.Root{{Source: w.source}}, TTL: time.Hour, Patience: time.Minute, File: w.dir + "/catalog.db", Log: log})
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
	c := synth.Noise(1+w.rng.Int64N(40*testBlock), w.rng.Uint64())
	w.versions[fmt.Sprint(c.Seed)] = c
	w.source.mu.Lock()
	defer w.source.mu.Unlock()
	w.source.objects[key] = c
}

func keyOf(i int) string { return fmt.Sprintf("m%d/model-%05d-of-00003.bin", i/3, 1+i%3) }

func (w *world) pull(name string, pinned bool) error {
	plan, err := w.Plan(w.t.Context(), name, model.Choice{}, pinned)
	if err != nil {
		return err
	}
	pull, err := w.Pull(w.t.Context(), plan, pinned)
	if err != nil {
		return err
	}
	<-pull.Done()
	return pull.Err()
}

func (w *world) step() {
	ctx, key := w.t.Context(), keyOf(w.rng.IntN(12))
	var err error
	switch op := w.rng.IntN(40); {
	case op < 12:
		f, err := w.Open(ctx, key, "")
		w.check(err)
		w.open = append(w.open, handle{f, key, w.versions[f.access.Version]})
	case op < 28 && len(w.open) > 0:
		w.open[0].Close()
		w.open = w.open[1:]
	case op < 30:
		w.put(key)
	case op < 33:
		err = w.pull(path.Dir(key), op == 30)
	case op < 35:
		_, err = w.Unpin(ctx, path.Dir(key))
	case op < 37 && len(w.open) == 0:
		_, _, err = w.Evict(ctx, path.Dir(key))
	case op == 37:
		var verdicts []integrity.Verdict
		verdicts, err = w.Verify(ctx, "")
		for _, v := range verdicts {
			if v.DamagedBytes > 0 || v.Err != nil {
				w.t.Errorf("verify found %+v", v)
			}
		}
	case op == 38:
		w.stop()
		w.start()
	}
	if _, refused := errors.AsType[*Refusal](err); !refused {
		w.check(err)
	}
}

// An open file gives the bytes of the version it opened, or an error that an
// overwrite explains, whatever else the store is doing.
func TestAnOpenFileIsOneVersion(t *testing.T) {
	for seed := range *seeds {
		t.Run(fmt.Sprint("seed=", seed), func(t *testing.T) {
			t.Parallel()
			w := &world{t: t, rng: rand.New(rand.NewPCG(seed, 0)), dir: t.TempDir(), versions: map[string]synth.Content{}}
			w.source = &flakySource{rng: rand.New(rand.NewPCG(seed, 1)), objects: map[string]synth.Content{}}
			for i := range 12 {
				w.put(keyOf(i))
			}
			w.start()
			defer func() { w.stop() }()
			for range 200 {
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
	got := make([]byte, min(1+w.rng.Int64N(8*testBlock), h.want.Size-off))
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
