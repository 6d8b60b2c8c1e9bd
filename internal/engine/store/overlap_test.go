package store

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"stoke.dev/stoke/cache"
	"stoke.dev/stoke/internal/engine/catalog"
	"stoke.dev/stoke/internal/engine/enginetest"
	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/origin"
	"stoke.dev/stoke/prefetch"
)

// A slowSums source never gives a checksum.
type slowSums struct{ *enginetest.Source }

func (slowSums) Checksum(ctx context.Context, _ origin.Object) (*origin.Checksum, error) {
	<-ctx.Done()
	return nil, ctx.Err()
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func openOver(t *testing.T, source origin.Source) *Store {
	s, _ := openIn(t, t.TempDir(), source)
	return s
}

func openIn(t *testing.T, dir string, source origin.Source) (_ *Store, stop func()) {
	log := slog.New(slog.DiscardHandler)
	c, err := cache.Open(dir, cache.Options{BlockSize: testBlock, Limit: func(int64) int64 { return 1 << 30 }, Log: log})
	must(t, err)
	names, err := catalog.Open(catalog.Options{
		Roots: []catalog.Root{{Source: source}}, TTL: time.Hour, Patience: time.Minute, File: dir + "/catalog.db", Log: log,
	})
	must(t, err)
	queue := prefetch.New(prefetch.Options{})
	s, err := Open(Options{Dir: dir, Cache: c, Catalog: names, Queue: queue, Prefetch: true, Log: log, Tenants: noTenants, Observer: nobody{}})
	must(t, err)
	stop = sync.OnceFunc(func() {
		err := s.Close()
		queue.Close()
		must(t, errors.Join(err, names.Close(), c.Close()))
	})
	t.Cleanup(stop)
	return s, stop
}

// startPull pulls the model m.
func startPull(t *testing.T, s *Store) *Pull {
	time.Sleep(time.Millisecond) // So that no listing under way passes for a later one.
	plan, err := s.Plan(t.Context(), "m", model.Choice{}, false)
	must(t, err)
	pull, err := s.Pull(t.Context(), plan, false)
	must(t, err)
	synctest.Wait()
	return pull
}

func TestAPullThatIsEvictedWhileItAsksForAChecksumFails(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		source := &enginetest.Source{}
		source.Put("m/model.bin", make([]byte, 50_000))
		s := openOver(t, slowSums{source})
		pull := startPull(t, s)
		_, _, err := s.Evict(t.Context(), "m")
		must(t, err)
		<-pull.Done()
		if got := pull.Progress(); pull.Err() == nil && !got.Complete {
			t.Errorf("the pull succeeded with %d of %d bytes", got.CachedBytes, got.TotalBytes)
		}
	})
}

func TestARefusedEvictionLeavesAPullThatIsCheckingTheMappedFile(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		source := &enginetest.Source{}
		source.Put("m/model.bin", make([]byte, 50_000))
		s := openOver(t, slowSums{source})
		pull := startPull(t, s)
		f, err := s.Open(t.Context(), "m/model.bin", "")
		must(t, err)
		if !f.Seal() {
			t.Fatal("the file cannot be sealed")
		}
		mapping, err := os.Open(f.Local().Name())
		must(t, err)
		defer mapping.Close()
		f.Close()

		if _, _, err := s.Evict(t.Context(), "m"); err == nil {
			t.Fatal("a mapped model was evicted")
		}
		select {
		case <-pull.Done():
			t.Error("the eviction was refused, and ended the pull all the same")
		default:
		}
	})
}

func TestALoadKeepsItsRevisionWhenAVolumeOpenedItsShardFirst(t *testing.T) {
	const first, second = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"
	for name, volumeFirst := range map[string]bool{"alone": false, "after a volume": true} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				source := &enginetest.Source{}
				upload := func(text string) {
					source.Put("m/"+first, []byte(text+" 1"))
					source.Put("m/"+second, []byte(text+" 2"))
				}
				upload("old")
				s := openOver(t, source)
				read := func(p string) string {
					f, err := s.Open(t.Context(), p, "")
					must(t, err)
					defer f.Close()
					text := make([]byte, f.Size())
					must(t, f.ReadAt(t.Context(), text, 0))
					return string(text)
				}
				pull := startPull(t, s)
				<-pull.Done()
				if volumeFirst {
					read("m@" + pull.Progress().Revision + "/" + first)
				}

				got := read("m/" + first)
				upload("new")
				<-startPull(t, s).Done()
				got += ", " + read("m/"+second)
				if got != "old 1, old 2" {
					t.Errorf("one load read %s", got)
				}
			})
		})
	}
}

func TestASecondReplicaKeepsItsRevisionAfterTheFirstHasOpenedEveryShard(t *testing.T) {
	const first, second = "m/model-00001-of-00002.safetensors", "m/model-00002-of-00002.safetensors"
	synctest.Test(t, func(t *testing.T) {
		source := &enginetest.Source{}
		upload := func(text string) {
			source.Put(first, []byte(text+" 1"))
			source.Put(second, []byte(text+" 2"))
		}
		upload("old")
		s := openOver(t, source)
		open := func(p string) *File {
			f, err := s.Open(t.Context(), p, "")
			must(t, err)
			return f
		}
		<-startPull(t, s).Done()

		slow := open(first)
		defer slow.Close()
		open(first).Close()
		open(second).Close()
		upload("new")
		<-startPull(t, s).Done()
		next := open(second)
		defer next.Close()
		if next.access.Revision != slow.access.Revision {
			t.Error("the slower replica got two revisions, with no pause between its opens")
		}
	})
}

func TestAFileThatHasFailedItsChecksumIsCheckedFirstAfterARestart(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		source, dir := &enginetest.Source{}, t.TempDir()
		source.Put("m/model.bin", make([]byte, 50_000))
		source.Damage("m/model.bin", 100)
		s, stop := openIn(t, dir, source)
		pull := startPull(t, s)
		<-pull.Done()
		if pull.Err() == nil {
			t.Fatal("a damaged file was pulled")
		}
		expectNoWrongByte := func(when string) {
			f, err := s.Open(t.Context(), "m/model.bin", "")
			must(t, err)
			defer f.Close()
			got := make([]byte, 1)
			if err := f.ReadAt(t.Context(), got, 0); err == nil && got[0] != 0 {
				t.Errorf("%s the restart, a reader got bytes that had failed their checksum twice", when)
			}
		}
		expectNoWrongByte("before")
		stop()
		s, _ = openIn(t, dir, source)
		expectNoWrongByte("after")
	})
}
