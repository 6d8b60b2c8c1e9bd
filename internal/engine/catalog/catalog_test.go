package catalog

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"runtime"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/origin"
)

func TestAListingIsTrustedForTheTTL(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newBucket("m/w")
		w := openWorld(t, Root{Source: b})
		w.version("m/w")
		b.put("2", "m/w")
		before := w.version("m/w")
		time.Sleep(testTTL)
		if after := w.version("m/w"); before != "1" || after != "2" {
			t.Errorf("version %s, and after the TTL %s", before, after)
		}
	})
}

func TestExpireReachesWhatIsBelowAndNothingBeside(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		keys := []string{"org/w", "org/m/w", "org/m/part/w", "org/m2/w"}
		b := newBucket(keys...)
		w := openWorld(t, Root{Name: "b", Source: b})
		versions := func() (all string) {
			for _, key := range keys {
				all += w.version("b/" + key)
			}
			return all
		}
		versions()
		time.Sleep(time.Second)
		b.put("2", keys...)
		w.Expire("b/org/m", false)
		w.Expire("no/such/source", false)
		if got := versions(); got != "2221" {
			t.Errorf("%v are at versions %s", keys, got)
		}
	})
}

func TestAnOutageIsNoDeletionAcrossARestart(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b, other := newBucket("m/config.json", "m/part/w"), &lister{answer: func(context.Context) error { return nil }}
		w := openWorld(t, Root{"b", b}, Root{"other", other})
		revision := w.model("b/m", ToTake).Revision
		b.fail(silence)
		w.restart()
		began := time.Now()
		w.check(w.Check(t.Context()))
		if w.names("other") != "w" || time.Since(began) > 0 {
			t.Errorf("another source was listed after %v", time.Since(began))
		}
		if got := w.model("b/m/part/w", ToRead).Revision; got != revision || time.Since(began) > staleWait {
			t.Errorf("after %v the revision is %s, and was %s", time.Since(began), got, revision)
		}
		if _, err := w.List(t.Context(), "b/unlisted"); err == nil || errors.Is(err, fs.ErrNotExist) {
			t.Errorf("a folder that was never listed gives %v", err)
		}
	})
}

func TestAFolderThatHasGoneIsForgottenForGood(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newBucket("m/w")
		w := openWorld(t, Root{Source: b})
		w.names("m")
		b.change(func() { clear(b.folders) })
		time.Sleep(testTTL)
		if _, err := w.List(t.Context(), "m"); !errors.Is(err, fs.ErrNotExist) {
			t.Errorf("got %v", err)
		}
		b.fail(silence)
		w.restart()
		if _, err := w.List(t.Context(), "m"); err == nil {
			t.Error("it is back after a restart")
		}
	})
}

func TestHalfOfAnOverwriteMustSettle(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const first, second = "m/model-1-of-2.safetensors", "m/model-2-of-2.safetensors"
		b := newBucket(first, second)
		w := openWorld(t, Root{Source: b})
		old := w.model("m", ToTake)
		time.Sleep(testTTL)
		b.put("2", first)
		if w.model("m", ToTake) != old || !w.Unsettled(old) {
			t.Error("half of an upload was taken")
		}
		time.Sleep(2 * testTTL)
		if got := w.version(first); got != "2" {
			t.Errorf("once it has settled, the version is %s", got)
		}
	})
}

func withAdapters(n int) *bucket {
	b := newBucket("m/config.json", "m/model.safetensors", "m/tokenizer/vocab")
	for i := range n {
		b.put("1", fmt.Sprintf("m/adapters/%d/adapter_config.json", i))
	}
	return b
}

func versionIn(m *Manifest, p string) string {
	f, _ := model.Find(m.Files, p)
	return f.Version
}

func TestAReadRefreshesNoNestedModel(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := withAdapters(1000)
		w := openWorld(t, Root{Source: b})
		w.model("m/config.json", ToRead)
		w.restart()
		b.put("2", "m/tokenizer/vocab", "m/adapters/new/adapter_config.json", "m/adapters/7/adapter_config.json")
		b.asked()

		m := w.model("m/config.json", ToRead)
		if got := b.asked(); strings.Join(got, " ") != "m m/adapters m/adapters/new m/tokenizer" {
			t.Errorf("it listed %d folders: %s", len(got), got[:min(len(got), 8)])
		}
		if m.Partial || len(m.Files) != 1004 || versionIn(m, "tokenizer/vocab") != "2" {
			t.Errorf("it has %d files, and version %s of its own", len(m.Files), versionIn(m, "tokenizer/vocab"))
		}
		time.Sleep(testTTL)
		if w.model("m/config.json", ToRead) != m || len(b.asked()) != 3 {
			t.Error("an unchanged model cost more than its own three folders")
		}

		const adapter = "adapters/7/adapter_config.json"
		for _, purpose := range []Purpose{ToDescribe, ToTake} {
			version := fmt.Sprint("for purpose ", purpose)
			b.put(version, "m/"+adapter)
			time.Sleep(testTTL)
			if got := versionIn(w.model("m", purpose), adapter); got != version {
				t.Errorf("the adapter is at version %q; want %q", got, version)
			}
		}
	})
}

func TestAReadRefreshesEveryPartOfAPipeline(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newBucket("m/model_index.json", "m/unet/config.json")
		w := openWorld(t, Root{Source: b})
		w.model("m/model_index.json", ToRead)
		b.put("2", "m/unet/config.json")
		time.Sleep(testTTL)
		if got := versionIn(w.model("m/model_index.json", ToRead), "unet/config.json"); got != "2" {
			t.Errorf("a part is at version %s", got)
		}
	})
}

// Allocations stand in for work, since no test may time anything.
func TestAWarmCallCostsTheSameAmongManyListings(t *testing.T) {
	costs := func(n int) (open, lookup float64) {
		synctest.Test(t, func(t *testing.T) {
			repos := newBucket()
			w := openWorld(t, Root{"b", withAdapters(n)}, Root{"hub", hub{repos}})
			for i := range n {
				repos.put("1", fmt.Sprintf("org/%d/w", i))
				w.names(fmt.Sprint("hub/org/", i))
			}
			open = testing.AllocsPerRun(10, func() { w.model("b/m/config.json", ToRead) })
			lookup = testing.AllocsPerRun(10, func() { w.version("hub/org") })
		})
		return open, lookup
	}
	fewOpen, fewLookup := costs(2)
	manyOpen, manyLookup := costs(1000)
	if manyOpen > fewOpen+2 || manyLookup > fewLookup+2 {
		t.Errorf("an open allocates %v times, against %v; a lookup %v, against %v", manyOpen, fewOpen, manyLookup, fewLookup)
	}
}

func TestAStartDecodesNoListing(t *testing.T) {
	const models = 200
	restartCost := func(files int) (allocations float64) {
		synctest.Test(t, func(t *testing.T) {
			b := newBucket()
			w := openWorld(t, Root{Source: b})
			for m := range models {
				for f := range files {
					b.put("version", fmt.Sprintf("%d/file%d", m, f))
				}
				w.names(fmt.Sprint(m))
			}
			allocations = testing.AllocsPerRun(1, w.restart)
			b.fail(silence)
			if got := len(strings.Fields(w.names("7"))); got != files {
				t.Errorf("a saved listing has %d files of %d", got, files)
			}
		})
		return allocations
	}
	if few, many := restartCost(1), restartCost(50); many > few+10*models {
		t.Errorf("a start allocates %v times with 50 files a model, and %v with one", many, few)
	}
}

// fill lists folders of a thousand files each.
func (w *world) fill(b *bucket, from, to int) {
	for i := from; i < to; i++ {
		dir := fmt.Sprint(i)
		b.change(func() { b.folders[dir] = b.folders["template"] })
		w.names(dir)
		time.Sleep(time.Second)
	}
}

func withTemplate() *bucket {
	b := newBucket()
	for i := range 1000 {
		b.put("1", fmt.Sprint("template/", i))
	}
	return b
}

func TestOldListingsThatNoModelNeedsAreForgotten(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := withTemplate()
		w := openWorld(t, Root{Source: b})
		w.Protect(func() []*Manifest { return []*Manifest{{Folders: []string{"0"}}} })
		w.fill(b, 0, 310)
		b.fail(func(context.Context) error { return &origin.Error{Cause: "denied", Final: true} })
		for dir, want := range map[string]bool{"0": true, "1": false, "309": true} {
			if _, err := w.List(t.Context(), dir); (err == nil) != want {
				t.Errorf("folder %s gives %v", dir, err)
			}
		}
	})
}

func TestShrinkingInVainIsNotRepeatedAndHoldsNoLock(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b, all := withTemplate(), &Manifest{}
		for i := range 350 {
			all.Folders = append(all.Folders, fmt.Sprint(i))
		}
		w := openWorld(t, Root{Source: b})
		var lockWasFree []bool
		w.Protect(func() []*Manifest {
			lockWasFree = append(lockWasFree, w.lockComesFree())
			return []*Manifest{all}
		})
		w.fill(b, 0, 350)
		w.check(w.Close())
		if !slices.Equal(lockWasFree, []bool{true}) {
			t.Errorf("at each shrink, whether the lock was free: %v", lockWasFree)
		}
	})
}

// lockComesFree reports false if the caller holds the catalog's lock.
func (w *world) lockComesFree() bool {
	for range 100_000 {
		if w.mu.TryLock() {
			w.mu.Unlock()
			return true
		}
		runtime.Gosched()
	}
	return false
}

type writerFunc func([]byte) (int, error)

func (f writerFunc) Write(p []byte) (int, error) { return f(p) }

func TestTheLogIsWrittenWithoutTheLock(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newBucket("m/w", "m/\xff")
		w := openWorld(t, Root{Source: b})
		var lockWasFree []bool
		w.opts.Log = slog.New(slog.NewTextHandler(writerFunc(func(line []byte) (int, error) {
			lockWasFree = append(lockWasFree, w.lockComesFree())
			return len(line), nil
		}), nil))
		w.names("m")
		b.fail(func(context.Context) error { return &origin.Error{Cause: "denied", Final: true} })
		time.Sleep(testTTL)
		w.names("m")
		if !slices.Equal(lockWasFree, []bool{true, true}) {
			t.Errorf("at each line, whether the lock was free: %v", lockWasFree)
		}
	})
}

func TestAHubShowsTheReposThatWereSeenAndRemembersRefusals(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newBucket("org/seen/w", "org/unseen/w")
		w := openWorld(t, Root{Source: hub{b}})
		w.names("org/seen")
		for range 3 {
			for _, repo := range []string{"org/missing", "nobody/missing"} {
				if _, err := w.Lookup(t.Context(), repo); !errors.Is(err, fs.ErrNotExist) {
					t.Errorf("%s gives %v", repo, err)
				}
			}
			time.Sleep(2 * coolDown)
		}
		if asked := b.asked(); len(asked) != 3 {
			t.Errorf("the Hub was asked for %s", asked)
		}
		if got := w.names("") + ", " + w.names("org"); got != "org, seen" {
			t.Errorf("it shows %s", got)
		}
	})
}

func TestAListingWithoutHashesIsDoubtedAndReplacesNoneWithThem(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newBucket("org/m/w")
		show := func(version string, gated bool) {
			inside := []origin.Entry{{Name: "w", Version: version, Gated: gated}}
			b.change(func() {
				b.folders["org/m"]["w"] = origin.Entry{Name: "sub", Dir: true, Version: "commit", Inside: inside}
			})
		}
		show("hidden", true)
		w := openWorld(t, Root{Source: hub{b}})
		w.version("org/m/sub/w")
		show("hash", false)
		time.Sleep(gatedTTL)
		granted := w.version("org/m/sub/w")
		show("hidden", true)
		w.restart()
		if lost := w.version("org/m/sub/w"); granted != "hash" || lost != "hash" {
			t.Errorf("with access the version is %q, and after its loss %q", granted, lost)
		}
	})
}

func TestOnlyItsSourceSaysWhatAVersionMeans(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newBucket()
		b.put("sha256:abc@def", "m/w")
		if got := openWorld(t, Root{Source: b}).model("m", ToTake).Commit(); got != "" {
			t.Errorf("a bucket's model has the commit %q", got)
		}
	})
}

func TestDigestsAndCommitsAreRestoredFromRecordsThatLackThem(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newBucket("org/m/w")
		digest, _ := hub{}.Describe("abc")
		inside := []origin.Entry{{Name: "w", Version: "abc", Digest: digest}}
		b.folders["org/m"]["w"] = origin.Entry{Name: "sub", Dir: true, Inside: inside}
		w := openWorld(t, Root{Source: hub{b}})
		record, err := json.Marshal(w.model("org/m", ToTake))
		w.check(err)
		if !strings.Contains(string(record), `"files":[{"p":"sub/w","s":0,"v":"abc"}]`) {
			t.Errorf("the record has changed its form: %s", record)
		}
		b.fail(silence)
		w.restart()

		decoded := &Manifest{}
		w.check(json.Unmarshal(record, decoded))
		decoded.Restore(hub{b})
		for _, m := range []*Manifest{decoded, w.model("org/m", ToTake)} {
			if m.Commit() != "commit" || m.Files[0].Digest != model.Digest(digest) {
				t.Errorf("the commit is %q, and the files %+v", m.Commit(), m.Files)
			}
		}
	})
}
