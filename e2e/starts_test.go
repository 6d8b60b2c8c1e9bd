package e2e

// `stoke starts`.

import (
	"fmt"
	"math"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/sim/s3stub"
	"stoke.dev/stoke/internal/sim/synth"
)

// loadInShell reads each shard in a process of its own, and thinks for so many seconds before each but the first.
func (n *node) loadInShell(model, think string) {
	const script = `for shard in "$1"/*.safetensors; do sleep "${pause:-0}"; pause=$2; cat "$shard" >/dev/null; done`
	shell(n.t, script, n.path(model), think)
}

func (n *node) starts(args ...string) []api.Start {
	var list api.Starts
	n.runJSON(&list, append([]string{"starts"}, args...)...)
	return list.Starts
}

// expectBlame looks at the latest start.
func (n *node) expectBlame(cause api.Cause, tier api.Tier) api.Start {
	n.t.Helper()
	starts := n.starts("m")
	if len(starts) == 0 {
		n.t.Fatal("no start is recorded")
	}
	s := starts[0]
	var spent, drawn float64
	for _, seconds := range s.Spent {
		spent += seconds
	}
	for _, phase := range s.Timeline {
		drawn += phase.Seconds
	}
	if s.Largest != cause || s.Tier != tier || math.Abs(spent-s.Seconds) > 1e-6 || math.Abs(drawn-s.Seconds) > 1e-6 {
		n.t.Errorf("want a start from the tier %s that is blamed on %s, and adds up; got %+v", tier, cause, s)
	}
	n.t.Logf("%.2f s: %v", s.Seconds, s.Spent)
	return s
}

// A slowWriter passes on about 8 MB a second, in all.
type slowWriter struct {
	http.ResponseWriter
	wire *sync.Mutex
}

func (w slowWriter) Write(p []byte) (int, error) {
	w.wire.Lock()
	time.Sleep(time.Duration(len(p)) * 125 * time.Nanosecond)
	w.wire.Unlock()
	return w.ResponseWriter.Write(p)
}

func TestASlowStartIsBlamedOnItsCause(t *testing.T) {
	files := synth.Llama(synth.Spec{Size: 24 * MiB, Shards: 3})
	originOf := func(t *testing.T) *s3stub.Server {
		origin := newOrigin(t)
		origin.PutModel("m", files)
		return origin
	}
	t.Run("source", func(t *testing.T) {
		withAndWithoutKeeper(t, func(t *testing.T, prepare func(*s3stub.Server, ...string) *node) {
			origin := originOf(t)
			origin.SetShape(s3stub.Shape{Total: 12e6})
			n := prepare(origin).start()
			n.loadInShell("m", "0")
			s := n.expectBlame(api.CauseSource, api.TierNone)
			if s.OriginBytes < 24*MiB*9/10 || s.Revision != n.model("m").Revision || s.Readers[0].Process != "cat" {
				t.Errorf("the start is %+v", s)
			}
		})
	})
	for name, fault := range map[string]s3stub.Fault{
		"throttling":     refusingFor(http.StatusServiceUnavailable, ""),
		"a stated delay": refusingFor(http.StatusTooManyRequests, "2"),
		"errors":         refusingFor(http.StatusInternalServerError, ""),
	} {
		t.Run(name, func(t *testing.T) {
			origin := originOf(t)
			n := serve(t, origin)
			until := sync.OnceValue(func() time.Time { return time.Now().Add(2 * time.Second) })
			origin.SetFault(func(w http.ResponseWriter, r *http.Request, next http.Handler) bool {
				return r.Header.Get("Range") != "" && time.Now().Before(until()) && fault(w, r, next)
			})
			n.loadInShell("m", "0")
			n.expectBlame(api.CauseRetries, api.TierNone)
		})
	}
	t.Run("peers", func(t *testing.T) {
		origin, hints := originOf(t), startHints(t)
		address := fmt.Sprint("127.0.0.1:", freePort(t))
		forward := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: address})
		var wire sync.Mutex
		narrow := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			forward.ServeHTTP(slowWriter{w, &wire}, r)
		}))
		t.Cleanup(narrow.Close)
		hints.join(origin, "a", "--listen", address, "--advertise", narrow.URL)[0].run("pull", "m")
		n := hints.join(origin, "b")[0]
		hints.await("m", "a=disk b=none")
		origin.SetFault(func(_ http.ResponseWriter, r *http.Request, _ http.Handler) bool { // So that no hedge wins.
			isRange := r.Header.Get("Range") != ""
			if isRange {
				<-r.Context().Done()
			}
			return isRange
		})
		n.loadInShell("m", "0")
		if s := n.expectBlame(api.CausePeers, api.TierNone); s.PeerBytes < s.OriginBytes {
			t.Errorf("the start is %+v", s)
		}
	})
	t.Run("disk", func(t *testing.T) {
		needRoot(t)
		withAndWithoutKeeper(t, func(t *testing.T, prepare func(*s3stub.Server, ...string) *node) {
			cgroup, isV2 := newCgroup(t, "blkio")
			n := prepare(originOf(t), "--cache-disk", limitedDisk(t, cgroup, isV2, 12e6)+"/cache").start()
			n.run("pull", "m")
			_, err := n.DropPages(t.Context(), "m")
			check(t, err)
			check(t, os.WriteFile(cgroup+"/cgroup.procs", fmt.Append(nil, n.process.PID()), 0))
			shell(t, `echo $$ >"$1/cgroup.procs"; cat "$2"/*.safetensors >/dev/null`, cgroup, n.path("m"))
			n.expectBlame(api.CauseDisk, api.TierDisk)
		})
	})
	t.Run("loader", func(t *testing.T) {
		n := serve(t, originOf(t))
		n.loadInShell("m", "1")
		if s := n.expectBlame(api.CauseLoader, api.TierNone); s.Seconds < 2 {
			t.Errorf("the start took %v s", s.Seconds)
		}
		n.loadInShell("m", "0.5")
		n.expectBlame(api.CauseLoader, api.TierDisk)
		if got := len(n.starts()); got != 2 {
			t.Errorf("two loads made %d starts", got)
		}
	})
}

func TestAStartSaysWhyItsModelHadGone(t *testing.T) {
	origin := newOrigin(t)
	for i, name := range []string{"m", "other"} {
		origin.PutModel(name, synth.Llama(synth.Spec{Size: 24 * MiB, Shards: 2, Seed: uint64(i)}))
	}
	n := serve(t, origin, "--cache-size", "40MiB")
	n.run("pull", "m")
	before := time.Now()
	eventually(t, "the other model has taken its room", func() bool {
		_, _, code := n.try("pull", "other")
		return code == 0 && n.model("m").CachedBytes == 0
	})
	n.stop()
	n.start().loadInShell("m", "0")
	n.stop()

	n.start()
	e := n.starts("m")[0].Evicted
	if e == nil || e.Reason != api.EvictedForRoom || e.For != "other" || e.At.Before(before) {
		t.Fatalf("the eviction is %+v", e)
	}
	expectWords(t, n.run("starts"), "LARGEST", "evicted "+e.At.Local().Format(time.DateTime)+" for other", "cat[")
	if got := n.starts("other"); len(got) > 0 {
		t.Errorf("a pull counts as a start: %+v", got)
	}
}

func TestAttachesAndEnginesAreStarts(t *testing.T) {
	origin := newOrigin(t)
	origin.PutModel("m", synth.Llama(synth.Spec{Size: 4 * MiB, Shards: 2}))
	n := serve(t, origin)
	shell(t, `cat "$1"`, n.path("m/config.json"))
	for range 2 {
		attachment, err := n.Attach(t.Context(), api.ResidentRequest{Model: "m", Device: "cpu"})
		check(t, err)
		check(t, attachment.Close())
	}
	starts := n.starts()
	if len(starts) != 2 || starts[0].Tier != api.TierMemory || starts[1].Tier != api.TierNone || starts[0].Readers[0].PID != os.Getpid() {
		t.Fatalf("a cold attach and a warm one are %+v", starts)
	}

	n.run("run", "m", "--", "sh", "-c", `sleep 1; cat "$0"/*.safetensors >/dev/null`, "{}")
	eventually(t, "the engine's start has ended", func() bool { return !n.starts()[0].Running })
	if s := n.expectBlame(api.CauseLoader, api.TierDisk); s.Seconds < 1 {
		t.Errorf("the engine's start, with its imports, took %v s", s.Seconds)
	}
	if got := strings.Count(n.run("starts", "m@"+starts[0].Revision[:8], "--limit", "2"), "\n"); got != 3 {
		t.Errorf("the table has %d lines", got)
	}
}
