package revision_test

import (
	"errors"
	"io/fs"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"stoke.dev/stoke/internal/engine/catalog"
	"stoke.dev/stoke/internal/engine/enginetest"
	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/engine/refusal"
	"stoke.dev/stoke/internal/engine/revision"
)

var (
	plain   = enginetest.Sizes{"config.json": 10, "model.safetensors": 100}
	weights = enginetest.Sizes{"model.safetensors": 100}
	quants  = enginetest.Sizes{"m-Q4_0.gguf": 100, "m-Q8_0.gguf": 200}
)

func test(t *testing.T, body func(*testing.T, *enginetest.Rig)) {
	synctest.Test(t, func(t *testing.T) { body(t, enginetest.New(t, 1<<30)) })
}

func names(revisions []*revision.Revision) (list []string) {
	for _, r := range revisions {
		list = append(list, r.Name)
	}
	return list
}

func TestAnOverwriteInheritsTheHistoryAndSharesUnchangedFiles(t *testing.T) {
	test(t, func(t *testing.T, rig *enginetest.Rig) {
		old := rig.Upload("a/m", plain)
		old.CountStart()
		next := rig.Upload("a/m", weights)

		if rig.Registry.Current("a/m") != next || !old.History().Outdated || next.History().Outdated {
			t.Errorf("the new revision is not the current one: %+v, %+v", old.History(), next.History())
		}
		if next.History().Starts != 1 {
			t.Errorf("the new revision has %d starts; want the old one's 1", next.History().Starts)
		}
		if rig.File(old, "config.json").ID != rig.File(next, "config.json").ID {
			t.Error("an unchanged file has two blobs")
		}
		if rig.File(old, "model.safetensors").ID == rig.File(next, "model.safetensors").ID {
			t.Error("two versions share a blob")
		}
	})
}

func TestTheRecordSurvivesARestartWithoutWhatWasForgotten(t *testing.T) {
	test(t, func(t *testing.T, rig *enginetest.Rig) {
		old, next, gone := rig.Upload("a/m", plain), rig.Upload("a/m", weights), rig.Upload("a/gone", plain)
		next.NoteNamed(model.Choice{All: true})
		rig.Registry.Forget(gone)
		gone.CountStart() // A user who still has it must not bring its record back.
		rig.Restart()

		current := rig.Registry.Current("a/m")
		if current == nil || current.Key() != next.Key() || !current.Selected().All || !slices.Equal(current.IDs(), next.IDs()) {
			t.Errorf("the current revision came back as %+v", current)
		}
		if restored := rig.Registry.Get(old.Key()); restored == nil || !restored.History().Outdated {
			t.Errorf("the outdated revision came back as %+v", restored)
		}
		if rig.Registry.Get(gone.Key()) != nil {
			t.Error("a forgotten revision came back")
		}
	})
}

func TestAdoptingNeverDisplacesANewerRevision(t *testing.T) {
	test(t, func(t *testing.T, rig *enginetest.Rig) {
		old := rig.Upload("a/m", plain)
		rig.Registry.Forget(old)
		if rig.Registry.Adopt(old) != old || rig.Registry.Current("a/m") != old {
			t.Fatal("a name with no revision did not take its old one back")
		}

		rig.Registry.Forget(old)
		next := rig.Upload("a/m", weights)
		rig.Registry.Adopt(old)
		if rig.Registry.Current("a/m") != next || !old.History().Outdated {
			t.Error("an adopted revision displaced the current one")
		}

		rig.Registry.Forget(next)
		twin := rig.Upload("a/m", nil)
		if rig.Registry.Adopt(next) != twin {
			t.Error("one key has two revisions")
		}
	})
}

func TestAPartialManifestDoesNotReplaceAKnownRevision(t *testing.T) {
	test(t, func(t *testing.T, rig *enginetest.Rig) {
		whole := rig.Upload("a/m", plain)
		part := &catalog.Manifest{Name: "a/m", Dir: "a/m", Source: whole.Source, Files: whole.Files[1:], Partial: true}
		part.Revision = model.Revision(part.Files)
		fragment, changed := rig.Registry.Confirm(revision.Sighting{Manifest: part, Listed: time.Now()})
		if h := fragment.History(); !changed || !h.Fragment || !h.Confirmed.IsZero() || rig.Registry.Current("a/m") != whole {
			t.Errorf("the fragment is %+v", h)
		}
	})
}

func TestUnderAndAroundGoByWholePathElements(t *testing.T) {
	test(t, func(t *testing.T, rig *enginetest.Rig) {
		for _, name := range []string{"a/m", "a/m-2", "a/m.1", "a/m/adapters/x", "a/m0", "b/m"} {
			rig.Upload(name, plain)
		}
		if got := names(rig.Registry.Under("a/m")); !slices.Equal(got, []string{"a/m", "a/m/adapters/x"}) {
			t.Errorf("under a/m: %v", got)
		}
		if got := names(rig.Registry.Around("a/m/adapters/x")); !slices.Equal(got, []string{"a/m"}) {
			t.Errorf("around the adapter: %v", got)
		}
		if got := len(rig.Registry.Under("")); got != 6 {
			t.Errorf("%d in all; want 6", got)
		}
	})
}

func TestAPathThatNamesARevisionGivesThatOneOrNone(t *testing.T) {
	test(t, func(t *testing.T, rig *enginetest.Rig) {
		old := rig.Upload("a/m", plain)
		rig.Upload("a/m", weights)
		place, err := rig.Resolver().Resolve(t.Context(), old.ExactPath("config.json"), catalog.ToRead)
		if want := (revision.Place{Revision: old, Rel: "config.json", Exact: true}); err != nil || place != want {
			t.Errorf("got %+v, %v", place, err)
		}

		rig.Registry.Forget(old)
		if _, err := rig.Resolver().Resolve(t.Context(), old.ExactPath("config.json"), catalog.ToRead); !errors.Is(err, fs.ErrNotExist) {
			t.Errorf("a revision that is neither here nor at the source gave %v", err)
		}
		if _, err := rig.Resolver().Find(t.Context(), old.Key(), catalog.ToTake); !refusal.Is(err, refusal.NotFound) {
			t.Errorf("naming it gave %v", err)
		}
	})
}

func TestARecordedVersionIsFoundWithNoSource(t *testing.T) {
	test(t, func(t *testing.T, rig *enginetest.Rig) {
		old, next := rig.Upload("a/m", plain), rig.Upload("a/m", weights)
		oldWeights, config := rig.File(old, "model.safetensors"), rig.File(old, "config.json")
		for _, c := range []struct {
			path, version string
			want          revision.Place
		}{
			{"a/m/model.safetensors", oldWeights.Version, revision.Place{Revision: old, Rel: "model.safetensors"}},
			{"a/m/config.json", config.Version, revision.Place{Revision: next, Rel: "config.json"}},
			{old.ExactPath("config.json"), config.Version, revision.Place{Revision: old, Rel: "config.json", Exact: true}},
			{next.ExactPath("model.safetensors"), oldWeights.Version, revision.Place{}},
		} {
			if got, _ := rig.Registry.RecordedVersion(c.path, c.version); got != c.want {
				t.Errorf("%s: got %+v; want %+v", c.path, got, c.want)
			}
		}
	})
}

func TestOnlyAPullOrAPinSettlesWhatAnAttachGets(t *testing.T) {
	test(t, func(t *testing.T, rig *enginetest.Rig) {
		r := rig.Upload("a/m", quants)
		r.NoteRead("m-Q8_0.gguf")
		if got := r.Settle(model.Choice{}).File; got != "m-Q8_0.gguf" {
			t.Errorf("after a read, a bare pull means %q", got)
		}
		if got := r.Settle(model.Choice{Load: true}).File; got != "" {
			t.Errorf("after a read, a bare attach means %q", got)
		}
		r.NoteNamed(model.Choice{File: "m-Q4_0.gguf"})
		r.NoteRead("m-Q8_0.gguf")
		if got := r.Settle(model.Choice{Load: true}).File; got != "m-Q4_0.gguf" {
			t.Errorf("after a pull, a bare attach means %q", got)
		}
	})
}

func TestASummaryFollowsTheSelectedCheckpoint(t *testing.T) {
	test(t, func(t *testing.T, rig *enginetest.Rig) {
		r := rig.Upload("a/m", quants)
		expect := func(want string) {
			t.Helper()
			r.DropTree()
			if files := slices.Collect(r.Summary().Files()); len(files) != 1 || files[0] != rig.File(r, want) {
				t.Errorf("it has %+v; want %s", files, want)
			}
		}
		r.Summary()
		r.NoteRead("m-Q8_0.gguf")
		expect("m-Q8_0.gguf")
		r.NoteNamed(model.Choice{File: "m-Q4_0.gguf"})
		expect("m-Q4_0.gguf")
	})
}

func TestANewFactChangesTheAnswersThatWereRemembered(t *testing.T) {
	test(t, func(t *testing.T, rig *enginetest.Rig) {
		const index = "model.safetensors.index.json"
		r := rig.Upload("a/m", enginetest.Sizes{"config.json": 10, index: 10, "first.safetensors": 100})
		if missing := r.Select(model.Choice{}).Missing; len(missing) > 0 {
			t.Fatalf("before its index is read, it lacks %v", missing)
		}
		r.Summary()
		r.Learn(func(facts model.Facts) { facts.Indexes[index] = []string{"first.safetensors", "second.safetensors"} })
		if missing := r.Select(model.Choice{}).Missing; !slices.Equal(missing, []string{"second.safetensors"}) {
			t.Errorf("after its index is read, it lacks %v", missing)
		}
		if missing := r.Summary().Missing; missing != "second.safetensors" {
			t.Errorf("its summary lacks %q", missing)
		}
	})
}

// A reader may take a manifest from the catalog just before a pull lists again, and confirm it just after.
func TestAnOlderListingDoesNotReplaceTheCurrentRevision(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := enginetest.New(t, 10<<20)
		old := r.Upload("a/m", enginetest.Sizes{"model.safetensors": 100})
		listed := old.History().Confirmed
		time.Sleep(time.Second)
		latest := r.Upload("a/m", enginetest.Sizes{"model.safetensors": 100})
		r.Registry.Confirm(revision.Sighting{Manifest: old.Manifest, Listed: listed})
		if r.Registry.Current("a/m") != latest {
			t.Error("the name, and every pin that follows it, went back to the older revision")
		}
	})
}
