package space

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"stoke.dev/stoke/cache"
	"stoke.dev/stoke/internal/engine/enginetest"
	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/engine/refusal"
	"stoke.dev/stoke/internal/engine/revision"
)

// mapElsewhere leaves a file as a passthrough mapping does: sealed, and open only outside the cache.
func (r *rig) mapElsewhere(f revision.File) {
	blob, err := r.Cache.Blob(f.ID, f.Size)
	r.Check(err)
	defer blob.Close()
	if !blob.Seal() {
		r.T.Fatal("the file cannot be sealed")
	}
	other, err := os.Open(filepath.Join(r.Dir, "blobs", string(f.ID)+".blob"))
	r.Check(err)
	r.T.Cleanup(func() { other.Close() })
}

func TestTwoPinsAtOnceCannotBothHaveTheSameRoom(t *testing.T) {
	test(t, tenMiB, func(t *testing.T, r *rig) {
		first := r.cached("a/first", 5)
		second := r.cached("a/second", 4)
		large := r.upload("a/large", 9)
		var firstErr error
		r.m.Loading = func(rev *revision.Revision) bool {
			if rev == second { // The survey has counted the first as freeable.
				r.m.mu.Unlock() // As it is between two of the survey's steps.
				defer r.m.mu.Lock()
				firstErr = r.pin(first)
			}
			return false
		}
		largeErr := r.pin(large)
		if firstErr == nil && largeErr == nil {
			t.Errorf("%d bytes are pinned in a cache of %d", r.m.ledger.all.Reserved, r.Cache.Usage().Capacity)
		}
	})
}

func TestAnEvictionDoesNotLookAtEverySupersededRevision(t *testing.T) {
	looksAmong := func(models int) (looks int64) {
		test(t, int64(models+2)*mib, func(_ *testing.T, r *rig) {
			for i := range models {
				name := fmt.Sprintf("a/m%03d", i)
				r.cached(name, 1)
				r.Check(r.pull(r.Upload(name, enginetest.Sizes{"README.md": 10})))
			}
			r.looks.Store(0)
			r.cached("a/new", 4)
			looks = r.looks.Load()
		})
		return looks
	}
	few, many := looksAmong(10), looksAmong(100)
	if many > 2*few {
		t.Errorf("one pull looked at %d revisions among 10 models, and at %d among 100", few, many)
	}
}

func TestAnOpenSharedFileDoesNotKeepAnOutdatedRevisionsWeights(t *testing.T) {
	test(t, tenMiB, func(t *testing.T, r *rig) {
		r.Check(r.pull(r.Upload("a/m", enginetest.Sizes{"model.safetensors": 7 * mib, "tokenizer.json": 100})))
		next := r.upload("a/m", 7)
		use := r.m.OpenFile(next)
		defer use.End()
		tokenizer := r.File(next, "tokenizer.json")
		blob, err := r.Cache.Blob(tokenizer.ID, tokenizer.Size)
		r.Check(err)
		defer blob.Close()
		if err := r.pull(next); err != nil {
			t.Errorf("nobody uses the old weights, yet: %v", err)
		}
	})
}

func TestQuietWorkDoesNotGetAPullRefused(t *testing.T) {
	test(t, tenMiB, func(t *testing.T, r *rig) {
		old := r.cached("a/old", 7)
		ctx, use := r.m.Begin(t.Context(), old, Quiet)
		f := r.File(old, "model.safetensors")
		blob, err := r.Cache.Blob(f.ID, f.Size)
		r.Check(err)
		go func() { // As the check of its checksum does.
			<-ctx.Done()
			blob.Close()
			use.End()
		}()
		if err := r.pull(r.upload("a/new", 7)); err != nil {
			t.Errorf("only the daemon's own check has the old model open, yet: %v", err)
		}
	})
}

func TestAPullThatCannotFitItsQuotaBesideAMappedModelEvictsNothing(t *testing.T) {
	test(t, 100*mib, func(t *testing.T, r *rig) {
		r.setQuota(10 * mib)
		r.mapElsewhere(r.File(r.cached("a/mapped", 6), "model.safetensors"))
		r.cached("a/idle", 3)
		if err := r.pull(r.upload("a/new", 6)); !refusal.Is(err, refusal.NoSpace) {
			t.Errorf("the pull gave %v", err)
		}
		r.expectCached("a/idle a/mapped")
	})
}

func TestAnEvictionEndsThePromiseOfItsFiles(t *testing.T) {
	test(t, tenMiB, func(t *testing.T, r *rig) {
		quants := r.Upload("a/quants", enginetest.Sizes{"q4.gguf": mib, "q8.gguf": 8 * mib})
		large := r.File(quants, "q8.gguf")
		defer r.m.OpenFile(quants).End()
		_, load := r.m.Begin(t.Context(), quants, Fetching)
		r.Check(load.Promise([]model.File{large.File}, UntilIdle))
		load.End()
		other := r.upload("a/other", 5)
		if err := r.pull(other); !refusal.Is(err, refusal.NoSpace) {
			t.Errorf("beside the load's promise, the pull gave %v", err)
		}
		claim := r.m.Claim([]cache.ID{large.ID})
		claim.Remove()
		claim.Release()
		r.Check(r.pull(other))
	})
}

func TestAnAbandonedPullGivesItsRoomBackWhileItsModelIsOpen(t *testing.T) {
	test(t, tenMiB, func(t *testing.T, r *rig) {
		quants := r.Upload("a/quants", enginetest.Sizes{"q4.gguf": mib, "q8.gguf": 8 * mib})
		reader := r.m.OpenFile(quants)
		defer reader.End()
		_, pull := r.m.Begin(t.Context(), quants, Fetching)
		r.Check(pull.Promise([]model.File{r.File(quants, "q8.gguf").File}, UntilEnd))
		pull.End()
		if err := r.pull(r.upload("a/other", 5)); err != nil {
			t.Errorf("the cache is empty, yet: %v", err)
		}
	})
}
