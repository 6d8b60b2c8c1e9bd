package e2e

import (
	"errors"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"

	"golang.org/x/sync/errgroup"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/sim/s3stub"
	"stoke.dev/stoke/internal/sim/synth"
)

// flaky answers one request in five with a fault that a retry gets past.
func flaky(seed uint64) s3stub.Fault {
	var mu sync.Mutex
	rng := rand.New(rand.NewPCG(seed, 1))
	return func(w http.ResponseWriter, r *http.Request, next http.Handler) bool {
		mu.Lock()
		fault, bytes := rng.IntN(35), rng.IntN(MiB)
		mu.Unlock()
		if r.Header.Get("Range") == "" && fault > 0 { // A listing is tried only three times.
			return false
		}
		switch fault {
		case 0:
			s3stub.Refuse(w, 503, "SlowDown")
		case 1:
			s3stub.Refuse(w, 500, "InternalError")
		case 2:
			s3stub.Refuse(w, 400, "ExpiredToken")
		case 3:
			panic(http.ErrAbortHandler) // A reset.
		case 4:
			next.ServeHTTP(&cutWriter{w, bytes, func() {}}, r)
		case 5:
			next.ServeHTTP(&cutWriter{w, bytes, func() { <-r.Context().Done() }}, r)
		case 6:
			r.Header.Del("Range")
			return false
		default:
			return false
		}
		return true
	}
}

// A world is a node, and what a plain map says that it should show.
type world struct {
	*node
	rng      *rand.Rand
	origin   *s3stub.Server
	versions map[string][]synth.Content // By model, oldest first. Each has another size.
	open     []handle
	history  []string
}

type handle struct {
	*os.File
	model string
	want  synth.Content
}

func (w *world) put(model string) {
	c := synth.Noise(w.rng.Int64N(9*MiB)/1024*1024+int64(1+len(w.versions[model])), w.rng.Uint64())
	w.versions[model] = append(w.versions[model], c)
	w.origin.Put(model+"/w", c)
}

func (w *world) outdated(h handle) bool {
	return w.versions[h.model][len(w.versions[h.model])-1].Seed != h.want.Seed
}

// openModel allows the one failure of a load that a kill and an overwrite have both come into.
func (w *world) openModel(model string) *os.File {
	f, err := os.Open(w.path(model + "/w"))
	if err == nil {
		w.t.Cleanup(func() { f.Close() })
		return f
	}
	explained := errors.Is(err, syscall.EIO) && slices.Contains(w.history, "overwrite "+model) &&
		slices.ContainsFunc(w.history, func(op string) bool { return strings.HasPrefix(op, "kill ") })
	if !explained {
		w.t.Fatalf("%v, after %q", err, w.history)
	}
	return w.node.open(model + "/w")
}

func (w *world) step() {
	model := fmt.Sprint("m", w.rng.IntN(len(w.versions)))
	ops := strings.Fields("open open open open open close close close close close close " +
		"overwrite overwrite evict evict pull verify kill upgrade")
	op := ops[w.rng.IntN(len(ops))]
	w.history = append(w.history, op+" "+model)
	var err error
	switch op {
	case "open":
		h := handle{File: w.openModel(model), model: model}
		info, _ := h.Stat()
		h.want = w.versions[model][slices.IndexFunc(w.versions[model], func(c synth.Content) bool { return c.Size == info.Size() })]
		w.open = append(w.open, h)
	case "close":
		if len(w.open) > 0 {
			w.open[0].Close()
			w.open = w.open[1:]
		}
	case "overwrite":
		w.put(model)
	case "evict":
		if !slices.ContainsFunc(w.open, func(h handle) bool { return h.model == model }) {
			_, err = w.Evict(w.t.Context(), model)
		}
	case "pull":
		_, err = w.Pull(w.t.Context(), api.ModelRequest{Model: model}, nil)
		if err == nil {
			w.mustRead(model+"/w", w.versions[model][len(w.versions[model])-1])
		}
	case "verify":
		var v api.Verified
		v, err = w.Verify(w.t.Context(), "")
		if slices.ContainsFunc(v.Models, func(m api.Verdict) bool { return m.DamagedBytes > 0 }) {
			err = fmt.Errorf("verify found %+v", v)
		}
	case "kill":
		w.kill()
		w.start()
	case "upgrade":
		w.stop()
		w.start()
	}
	if refusal, ok := errors.AsType[*api.Error](err); err != nil && (!ok || refusal.Status != http.StatusInsufficientStorage) {
		w.t.Fatalf("%v, after %q", err, w.history)
	}
}

// Through the kernel, a keeper, restarts and a faulty origin, an open file gives the bytes of
// the version that it opened, or an error that an overwrite explains.
func TestTheMountAgreesWithAPlainMap(t *testing.T) {
	t.Parallel()
	for seed := range uint64(3 * *effort) {
		t.Run(fmt.Sprint("seed=", seed), func(t *testing.T) {
			t.Parallel()
			w := &world{rng: rand.New(rand.NewPCG(seed, 0)), origin: newOrigin(t), versions: map[string][]synth.Content{}}
			for i := range 10 {
				w.put(fmt.Sprint("m", i))
			}
			w.node = newNode(t, w.origin.URL, "--cache-size", "32MiB", "--read-timeout", "10s", "--scrub-interval", "1s",
				"--passthrough", []string{"auto", "auto", "off"}[seed%3])
			w.keep()
			w.start()
			w.origin.SetFault(flaky(seed))
			for range 80 {
				w.step()
				for _, h := range w.open {
					off := w.rng.Int64N(h.want.Size)
					err := compare(h, h.want, off, min(1+w.rng.Int64N(MiB), h.want.Size-off))
					if err != nil && (!errors.Is(err, syscall.EIO) || !w.outdated(h)) {
						t.Fatalf("%s at %d: %v, after %q", h.model, off, err, w.history)
					}
				}
			}
		})
	}
}

// metric gives one sample, named with its labels.
func metric(t testing.TB, url, name string) (value float64) {
	t.Helper()
	_, _, body := ask(t, "GET "+url+"/metrics")
	_, sample, found := strings.Cut(string(body), "\n"+name+" ")
	if _, err := fmt.Sscan(sample, &value); !found || err != nil {
		t.Fatalf("there is no %s", name)
	}
	return value
}

// heldFiles lists a process's descriptors of cache files and of their hashes.
func heldFiles(pid int) (held []string) {
	links, _ := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", pid))
	for _, link := range links {
		if target, _ := os.Readlink(link); strings.Contains(target, ".blob") || strings.Contains(target, "memfd:stoke-sums") {
			held = append(held, target)
		}
	}
	return held
}

func TestManyReadersLeaveNothingBehind(t *testing.T) {
	t.Parallel()
	const models, size = 64, 3 * MiB
	origin := newOrigin(t)
	for i := range models {
		origin.Put(fmt.Sprintf("m%d/w", i), synth.Noise(size, uint64(i)))
	}
	n := newNode(t, origin.URL, "--cache-size", "48MiB")
	url, keeper := n.listen(), n.keep()
	n.start()
	goroutines, descriptors := metric(t, url, "go_goroutines"), metric(t, url, "process_open_fds")
	var readers errgroup.Group
	for i := range 256 {
		readers.Go(func() (err error) {
			for round := range *effort {
				m := (i + round*7) % models
				err = errors.Join(err, compareFile(n.path(fmt.Sprintf("m%d/w", m)), synth.Noise(size, uint64(m))))
			}
			return err
		})
	}
	check(t, readers.Wait())
	for i := range models {
		_, err := n.Evict(t.Context(), fmt.Sprint("m", i))
		check(t, err)
	}
	origin.Close() // Its idle connections are meant to stay.
	eventually(t, "all is given back", func() bool {
		blobs, _ := fs.Glob(os.DirFS(n.cache), "blobs/*")
		return len(blobs)+len(heldFiles(n.process.PID()))+len(heldFiles(keeper.PID())) == 0 && n.status().Cache.UsedBytes < 2*MiB &&
			metric(t, url, "go_goroutines") <= goroutines && metric(t, url, "process_open_fds") <= descriptors
	})
}
