package store

import (
	"cmp"
	"context"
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
	"strings"
	"testing"
	"time"

	"stoke.dev/stoke/cache"
	"stoke.dev/stoke/internal/engine/catalog"
	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/engine/refusal"
	"stoke.dev/stoke/internal/origin"
	"stoke.dev/stoke/internal/sim/synth"
	"stoke.dev/stoke/prefetch"
)

var treesPerSeed = flag.Int("trees", 12, "how many random trees to try for each seed")

// A treeSource is an origin in memory that never changes.
type treeSource struct{ files synth.Model }

func (treeSource) ID() string { return "trees" }

func (s treeSource) List(_ context.Context, dir string) iter.Seq2[origin.Entry, error] {
	return func(yield func(origin.Entry, error) bool) {
		seen := map[string]bool{}
		for key, c := range s.files {
			if !model.Inside(key, dir) || key == dir {
				continue
			}
			name, _, isDir := strings.Cut(strings.TrimPrefix(key[len(dir):], "/"), "/")
			e := origin.Entry{Name: name, Dir: true}
			if !isDir {
				e = origin.Entry{Name: name, Size: c.Size, Version: "v"}
			}
			if !seen[name] && !yield(e, nil) {
				return
			}
			seen[name] = true
		}
		if len(seen) == 0 {
			yield(origin.Entry{}, fs.ErrNotExist)
		}
	}
}

func (s treeSource) Read(_ context.Context, obj origin.Object, off, n int64) (io.ReadCloser, error) {
	return io.NopCloser(io.NewSectionReader(s.files[obj.Key], off, n)), nil
}

func (treeSource) Checksum(context.Context, origin.Object) (*origin.Checksum, error) { return nil, nil }

// openTrees gives a store whose source has one tree under each of the names.
func openTrees(t *testing.T, tree synth.Model, names ...string) *Store {
	t.Helper()
	source, dir, log := &treeSource{synth.Model{}}, t.TempDir(), slog.New(slog.DiscardHandler)
	for _, name := range names {
		for file, c := range tree {
			source.files[name+"/"+file] = c
		}
	}
	c, cacheErr := cache.Open(dir, cache.Options{BlockSize: testBlock, Limit: func(int64) int64 { return 1 << 30 }, Log: log})
	listed, catalogErr := catalog.Open(catalog.Options{
		Roots: []catalog.Root{{Source: source}}, TTL: time.Hour, Patience: time.Minute, File: dir + "/catalog.db", Log: log,
	})
	queue := prefetch.New(prefetch.Options{})
	s, err := Open(Options{
		Dir: dir, Cache: c, Catalog: listed, Queue: queue, Prefetch: true, Log: log,
		Tenants: noTenants, Observer: nobody{},
	})
	if err := errors.Join(cacheErr, catalogErr, err); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		err := s.Close()
		queue.Close()
		if err := errors.Join(err, listed.Close(), c.Close()); err != nil {
			t.Error(err)
		}
	})
	return s
}

// eachTree runs a test on random trees. A failure's name has the seed that replays it.
func eachTree(t *testing.T, test func(t *testing.T, rng *rand.Rand, tree synth.Model)) {
	for seed := range *seeds * uint64(*treesPerSeed) {
		t.Run(fmt.Sprint("seed=", seed), func(t *testing.T) {
			t.Parallel()
			rng := rand.New(rand.NewPCG(seed, 2))
			tree := synth.RandomTree(rng)
			defer func() {
				if t.Failed() {
					t.Logf("the tree: %s", tree.Names())
				}
			}()
			test(t, rng, tree)
		})
	}
}

// isJustified says, apart from the rules under test, whether a reason can be true of a file.
func isJustified(f model.Omission, taken []model.File, tree synth.Model) bool {
	has := func(words ...string) bool {
		return slices.ContainsFunc(words, func(word string) bool { return strings.Contains(f.Path, word) })
	}
	switch f.Reason {
	case model.Sidecar:
		return has(".DS_Store", "._")
	case model.Training:
		return has("checkpoint-10/", "optimizer", "trainer_state")
	case model.Adapter:
		for dir := model.Parent(f.Path); dir != ""; dir = model.Parent(dir) {
			if _, ok := tree[dir+"/adapter_model.safetensors"]; ok {
				return true
			}
		}
		return has("adapter_")
	case model.OtherVersion:
		return has("snapshots/", "-of-")
	case model.OtherFormat, model.OtherPrecision: // Then other weights must have been taken.
		return (model.IsWeights(f.File) || model.IsIndex(f.Path)) && slices.ContainsFunc(taken, model.IsWeights)
	}
	return false
}

func TestEachFileIsPulledOrReportedAsLeftOut(t *testing.T) {
	eachTree(t, func(t *testing.T, _ *rand.Rand, tree synth.Model) {
		s := openTrees(t, tree, "m")
		plan, err := s.Plan(t.Context(), "m", model.Choice{}, false)
		if refusal.Is(err, refusal.Ambiguous) || refusal.Is(err, refusal.Incomplete) {
			// A refusal must name a file: a choice that is there, or a shard that is not.
			if !strings.Contains(err.Error(), "only holds other models") && !strings.Contains(err.Error(), ".") {
				t.Errorf("the refusal is %q", err)
			}
			return
		}
		var pull *Pull
		if err == nil {
			pull, err = s.Pull(t.Context(), plan, false)
		}
		if err != nil {
			t.Fatal(err)
		}
		<-pull.Done()
		if pull.Err() != nil || !pull.Progress().Complete {
			t.Fatalf("the pull gave %+v, %v", pull.Progress(), pull.Err())
		}

		left := map[string]model.Omission{}
		for _, f := range plan.Omitted {
			left[f.Path] = f
			if !isJustified(f, plan.Files, tree) {
				t.Errorf("%s is left out as %q", f.Path, f.Reason)
			}
		}
		for name, content := range tree {
			access, err := s.locate(t.Context(), "m/"+name, "")
			cached := s.cache.Info(access.ID).CachedBytes == content.Size
			_, reported := left[name]
			// An index or a header may have been read to decide.
			mayBeBoth := model.IsIndex(name) || path.Ext(name) == ".gguf"
			if err != nil || !cached && !reported || cached && reported && !mayBeBoth {
				t.Errorf("%s is cached: %v; reported: %v; %v", name, cached, reported, err)
			}
		}
		if len(plan.Files)+len(plan.Omitted) != len(tree) {
			t.Errorf("%d files are taken and %d left out, of %d", len(plan.Files), len(plan.Omitted), len(tree))
		}
	})
}

// attached says what the bare name would attach, or why it is refused.
func attached(t *testing.T, s *Store, name string) string {
	t.Helper()
	c, err := s.Attachable(t.Context(), name)
	if found, ok := errors.AsType[*refusal.Error](err); ok {
		return fmt.Sprint("refusal ", found.Kind)
	}
	if err != nil {
		t.Fatal(err)
	}
	var files []string
	for _, f := range c.Weights {
		files = append(files, f.Path)
	}
	return cmp.Or(strings.Join(files, " "), "nothing")
}

func TestNoOrderOfReadsChangesWhatABareNameAttaches(t *testing.T) {
	eachTree(t, func(t *testing.T, rng *rand.Rand, tree synth.Model) {
		s := openTrees(t, tree, "unread", "a", "b")
		want := attached(t, s, "unread")
		for _, never := range []string{"adapters/", "mmproj", "optimizer", "checkpoint-10", "._"} {
			if strings.Contains(want, never) {
				t.Errorf("the bare name attaches %s", want)
			}
		}
		for _, name := range []string{"a", "b"} {
			files := tree.Names()
			rng.Shuffle(len(files), func(i, j int) { files[i], files[j] = files[j], files[i] })
			files = files[:1+rng.IntN(len(files))]
			for _, file := range files {
				readWhole(t, s, name+"/"+file)
			}
			if got := attached(t, s, name); got != want {
				t.Errorf("after reading %s it attaches %s; unread, %s", files, got, want)
			}
		}
	})
}

// readWhole reads a file as a loader does, and waits for what that sets off.
func readWhole(t *testing.T, s *Store, p string) {
	t.Helper()
	f, err := s.Open(t.Context(), p, "")
	if err != nil {
		t.Fatal(err)
	}
	defer f.Close()
	if err := f.ReadAt(t.Context(), make([]byte, f.Size()), 0); err != nil {
		t.Fatal(err)
	}
	for s.space.Activity(f.access.Revision).Fetching {
		time.Sleep(time.Millisecond)
	}
}
