package e2e

// One source that is silent or hung must cost the others nothing, and none is asked for more than a read needs.

import (
	"errors"
	"fmt"
	"net/http"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"stoke.dev/stoke/internal/sim/s3stub"
	"stoke.dev/stoke/internal/sim/synth"
)

// blockReaders starts a reader of the first page of each file, and gives a function that waits for them.
func blockReaders(files []*os.File, want synth.Content) (wait func() error) {
	var readers sync.WaitGroup
	errs := make([]error, len(files))
	for i, f := range files {
		readers.Go(func() { errs[i] = compare(f, want, 0, 4096) })
	}
	return func() error {
		readers.Wait()
		return errors.Join(errs...)
	}
}

func (n *node) openNumbered(format string, count int) (files []*os.File) {
	for i := range count {
		files = append(files, n.open(fmt.Sprintf(format, i)))
	}
	return files
}

func TestASilentSourceFailsNoReadOfAnother(t *testing.T) {
	t.Parallel()
	for _, connections := range []int{128, 4, 1} {
		t.Run(fmt.Sprint(connections, " connections"), func(t *testing.T) {
			const readers = 18
			origin, small, large := newOrigin(t), synth.Noise(MiB, 1), synth.Noise(32*MiB, 2)
			for i := range readers {
				origin.Put(fmt.Sprintf("silent/m%d/w", i), small)
			}
			origin.Put("healthy/m/w", large)
			n := serve(t, origin, "--source", "silent=s3://models/silent", "--source", "healthy=s3://models/healthy",
				"--read-timeout", "1m", "--max-connections", fmt.Sprint(connections))
			files := n.openNumbered("silent/m%d/w", readers)
			returns := make(chan struct{})
			origin.SetFault(func(_ http.ResponseWriter, r *http.Request, _ http.Handler) bool {
				if strings.Contains(r.URL.Path, "/silent/") {
					select {
					case <-returns:
					case <-r.Context().Done():
					}
				}
				return false
			})
			wait := blockReaders(files, small)
			eventually(t, "the readers have taken every slot", func() bool { return n.status().Origin.InFlight >= min(readers, connections) })
			n.mustRead("healthy/m/w", large)
			close(returns)
			check(t, wait()) // So the other read did not wait for these to time out.
		})
	}
}

func TestAFaultJustAfterATimeoutReachesASourceThatIsBack(t *testing.T) {
	t.Parallel()
	origin, file := newOrigin(t), synth.Noise(8*MiB, 1)
	origin.Put("m/w", file)
	n := serve(t, origin, "--read-timeout", "4s")
	n.open("m/w")
	first, second := mapFile(t, n.path("m/w")), mapFile(t, n.path("m/w"))
	var back atomic.Bool
	origin.SetFault(func(w http.ResponseWriter, r *http.Request, next http.Handler) bool {
		return !back.Load() && hangAll(w, r, next)
	})
	if got := first.touch(file, 4*MiB, 1); got != "SIGBUS" {
		t.Fatalf("the first reader got %s", got)
	}
	back.Store(true)
	time.Sleep(200 * time.Millisecond) // A fault at the very moment of a timeout shares it.
	second.mustTouch(file, 4*MiB, 1)
}

func TestAHungShareStopsNothingElse(t *testing.T) {
	t.Parallel()
	const readers = 18
	origin, small, large := newOrigin(t), synth.Noise(MiB, 1), synth.Noise(32*MiB, 2)
	for i := range readers {
		origin.Put(fmt.Sprintf("m%d/w", i), small)
	}
	origin.Put("cached/w", small)
	origin.Put("unlisted/w", small)
	origin.Put("healthy/m/w", large)
	share := newShare(t, origin)
	n := serve(t, origin, "--source", "share="+share.URL, "--source", "healthy=s3://models/healthy",
		"--read-timeout", "4s", "--metadata-ttl", "0")
	n.mustRead("share/cached/w", small)
	files := n.openNumbered("share/m%d/w", readers)

	resume := share.hang()
	var ended atomic.Bool
	var readErr, lookupErr error
	go func() {
		wait := blockReaders(files, small)
		_, lookupErr = os.Stat(n.path("share/unlisted/w"))
		readErr = wait()
		ended.Store(true)
	}()
	eventually(t, "the readers have taken every slot", func() bool { return n.status().Origin.InFlight >= readers })
	n.mustRead("healthy/m/w", large)
	eventually(t, "the calls to the share have timed out", ended.Load)
	if !errors.Is(readErr, syscall.EIO) || !errors.Is(lookupErr, syscall.EIO) {
		t.Errorf("the reads gave %v, and the lookup %v; want EIO", readErr, lookupErr)
	}
	n.mustRead("share/cached/w", small)

	resume()
	eventually(t, "the share is read again", func() bool { return compareFile(n.path("share/m0/w"), small) == nil })
	n.quiet()
	eventually(t, "the daemon has closed the share's files", func() bool { return !share.isOpenIn(n) })

	share.hang()
	n.mustRead("share/cached/w", small) // It leaves a refresh stuck.
	for _, f := range files {
		f.Close()
	}
	n.stop()
	n.start()
	n.mustRead("share/cached/w", small)
	n.mustRead("healthy/m/w", large)
}

func TestAnOpenOfABaseModelListsNoAdapterAgain(t *testing.T) {
	t.Parallel()
	origin, files := newOrigin(t), folderOf("config.json model.safetensors")
	origin.PutModel("m", files)
	for i := range 1000 {
		origin.Put(fmt.Sprintf("m/adapters/%d/adapter_config.json", i), text("{}"))
	}
	n := serve(t, origin, "--metadata-ttl", "1h")
	n.mustRead("m/config.json", files["config.json"])
	n.stop()

	var treeListings atomic.Int32
	origin.SetFault(func(_ http.ResponseWriter, r *http.Request, _ http.Handler) bool {
		query := r.URL.Query()
		ofAnAdapter := strings.Count(query.Get("prefix"), "/") > 2
		if query.Has("list-type") && (ofAnAdapter || !query.Has("delimiter")) {
			treeListings.Add(1)
		}
		return false
	})
	n.start() // Every listing is due.
	n.mustRead("m/config.json", files["config.json"])
	if got := treeListings.Load(); got > 0 {
		t.Errorf("%d requests listed the adapters' files", got)
	}
}

func TestOneFailedListingDoesNotGiveAPullTheLastRevision(t *testing.T) {
	t.Parallel()
	origin, next := newOrigin(t), synth.Noise(MiB, 2)
	origin.Put("m/w", synth.Noise(MiB, 1))
	n := serve(t, origin)
	n.run("pull", "m")
	n.quiet()
	origin.Put("m/w", next)
	var failed sync.Map // By query.
	origin.SetFault(func(w http.ResponseWriter, r *http.Request, _ http.Handler) bool {
		_, before := failed.LoadOrStore(r.URL.RawQuery, true)
		if before || !r.URL.Query().Has("list-type") {
			return false
		}
		s3stub.Refuse(w, http.StatusInternalServerError, "InternalError")
		return true
	})
	n.run("pull", "m")
	origin.Close()
	n.mustRead("m/w", next)
}
