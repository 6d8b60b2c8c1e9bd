package e2e

import (
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"net/http/httptest"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/sim/hubstub"
	"stoke.dev/stoke/internal/sim/synth"
)

// hubNode has no token, unless it is added to its environment.
func hubNode(t *testing.T, hub *hubstub.Hub, flags ...string) *node {
	n := newNode(t, "", flags...)
	n.env = append(n.env, "STOKE_SOURCE=hf://", "HF_ENDPOINT="+hub.URL, "HF_HOME="+n.cache+".home")
	n.env = append(n.env, "HF_TOKEN=", "HUGGING_FACE_HUB_TOKEN=", "HF_TOKEN_PATH=")
	return n
}

const shard1, shard2 = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"

func twoShards(size int64, seed uint64) synth.Model {
	return synth.Llama(synth.Spec{Size: size, Shards: 2, Seed: seed})
}

func countOf(calls []string, part string) int {
	return len(slices.DeleteFunc(slices.Clone(calls), func(call string) bool { return !strings.Contains(call, part) }))
}

func TestRedirectsKeepTheTokenInsideTheHub(t *testing.T) {
	t.Parallel()
	hub, files := hubstub.Start(t), twoShards(40*MiB, 0)
	files["sub/dir/a b+%20#?.txt"], files["empty"] = text("odd"), text("")
	hub.Commit("new/m", "main", files)
	hub.Set(hubstub.Settings{Renamed: map[string]string{"old/m": "new/m"}, Private: map[string]bool{"new/m": true}})
	n := hubNode(t, hub)
	shell(t, `mkdir "$1"; printf '%s\r\n' "$2" >"$1/token"`, n.cache+".home", hubstub.Token)
	n.start().mustReadModel("old/m", files)
	calls, fetches := hub.Traffic()
	for _, r := range fetches {
		if r.Header.Get("Authorization") != "" {
			t.Fatal("the file server saw the token")
		}
	}
	if len(fetches) < 6 || countOf(calls, "old/m/resolve") != len(files)-1 || countOf(calls, "old/m/revision") != 1 {
		t.Errorf("%d ranges of %d files took the calls %q", len(fetches), len(files), calls)
	}
	if got := n.names("") + n.names("old") + n.names("old/m/sub"); got != "old/m/dir/" || n.model("old/m").Tier != api.TierDisk {
		t.Errorf("listed %s, and %+v", got, n.model("old/m"))
	}
}

func TestGatedIsToldFromMissing(t *testing.T) {
	t.Parallel()
	hub, files := hubstub.Start(t), twoShards(MiB, 0)
	hub.Commit("org/gated", "main", files)
	hub.Commit("org/private", "main", files)
	hub.Set(hubstub.Settings{Gated: map[string]bool{"org/gated": true}, Private: map[string]bool{"org/private": true}})
	n := hubNode(t, hub, "--source", "hub=hf://org").start()
	for name, words := range map[string]string{
		"gated": "accept its terms", "private": "missing or private", "nope": "missing or private", "gated@v9": "no such branch",
	} {
		if _, said, code := n.try("pull", "hub/"+name); code != 1 || !strings.Contains(said, words) {
			t.Errorf("%s gave %d, %s", name, code, said)
		}
	}
	if _, err := os.Stat(n.path("hub/nope")); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("a missing repo gave %v", err)
	}
	n.stop()
	n.env = append(n.env, "HF_TOKEN="+hubstub.Token)
	n.start().mustReadModel("hub/gated", files)
	n.run("pull", "hub/private")
	n.stop()
	n.env = append(n.env, "HF_TOKEN=hf_expired")
	n.start().mustReadModel("hub/private", files) // "Missing or private" is no proof that it has gone.
}

func TestSignedLinksThatStopWorking(t *testing.T) {
	t.Parallel()
	hub, file := hubstub.Start(t), synth.Noise(24*MiB, 1)
	hub.Commit("org/m", "main", synth.Model{"a.bin": file})
	hub.Commit("org/refused", "main", synth.Model{"b.bin": synth.Noise(8*MiB, 2)})
	hub.Commit("org/silent", "main", synth.Model{"c.bin": synth.Noise(8*MiB, 3)})
	var sent transferLog
	hub.Set(hubstub.Settings{LinkLife: 700 * time.Millisecond, Files: func(w http.ResponseWriter, r *http.Request, next http.Handler) bool {
		time.Sleep(200 * time.Millisecond)
		return sent.record(w, r, next)
	}})
	n := hubNode(t, hub, "--read-timeout", "4s", "--max-connections", "2").start()
	began := time.Now()
	n.mustRead("org/m/a.bin", file)
	calls, _ := hub.Traffic()
	if resolves := countOf(calls, "a.bin"); resolves < 2 || resolves > 2+int(time.Since(began).Seconds()*2) {
		t.Errorf("%d resolves in %v", resolves, time.Since(began))
	}
	n.mustHaveFetchedOnce(sent.Requests(), file.Size)

	hub.Set(hubstub.Settings{Files: hubstub.RefuseLink})
	n.fails(1, []string{"pull", "org/refused"}, "403", "Request has expired")
	err := compareFile(n.path("org/refused/b.bin"), synth.Noise(8*MiB, 2))
	if !errors.Is(err, syscall.EIO) || n.logged(hubstub.Signature) > 0 {
		t.Errorf("got %v, and the log has the signature %d times", err, n.logged(hubstub.Signature))
	}

	hub.Set(hubstub.Settings{Files: func(w http.ResponseWriter, r *http.Request, next http.Handler) bool {
		next.ServeHTTP(&cutWriter{w, 0, func() { <-r.Context().Done() }}, r)
		return true
	}})
	if err := compareFile(n.path("org/silent/c.bin"), synth.Noise(8*MiB, 3)); !errors.Is(err, syscall.EIO) {
		t.Errorf("silence gave %v", err)
	}
	eventually(t, "the cause is logged", func() bool { return n.logged("no bytes for 4s") > 0 })
}

// A cutWriter lets some bytes of a body through, then calls cut.
type cutWriter struct {
	http.ResponseWriter
	left int
	cut  func()
}

func (w *cutWriter) Write(p []byte) (int, error) {
	n, err := w.ResponseWriter.Write(p[:min(len(p), w.left)])
	w.left -= n
	if err == nil && n < len(p) {
		_ = http.NewResponseController(w.ResponseWriter).Flush()
		w.cut()
		err = errors.New("cut")
	}
	return n, err
}

func TestRateLimitsStopNoCachedModel(t *testing.T) {
	t.Parallel()
	hub, files := hubstub.Start(t), twoShards(4*MiB, 0)
	commit := hub.Commit("org/m", "main", files)
	n := hubNode(t, hub).start()
	n.run("pull", "org/m")
	hub.Traffic()
	lookups := func() {
		for i := range 50 {
			_, inside := os.Stat(n.path(fmt.Sprint("org/m/nope", i)))
			if _, beside := os.Stat(n.path("org/nope")); !errors.Is(inside, fs.ErrNotExist) || beside == nil {
				t.Fatalf("got %v and %v", inside, beside)
			}
		}
	}
	lookups()
	if calls, _ := hub.Traffic(); len(calls) != 1 {
		t.Errorf("failed lookups took %q", calls)
	}

	hub.Set(hubstub.Settings{Hub: func(w http.ResponseWriter, _ *http.Request, _ http.Handler) bool {
		w.Header().Set("Retry-After", "600")
		http.Error(w, "<html>Slow down</html>", http.StatusTooManyRequests)
		return true
	}})
	n.stop()
	n.start("--metadata-ttl", "0")
	var readers errgroup.Group
	for range 20 {
		readers.Go(func() error { return compareFile(n.path("org/m/"+shard1), files[shard1]) })
	}
	check(t, readers.Wait())
	n.mustReadModel("org/m@"+commit, files)
	lookups()
	n.fails(1, []string{"pin", "org/other"}, "rate limit")
	if calls, _ := hub.Traffic(); len(calls) != 1 {
		t.Errorf("the delay was not honoured: %q", calls)
	}
}

func TestPagedTreesMirrorsAndOddRevisions(t *testing.T) {
	t.Parallel()
	var strayed atomic.Int32
	second := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { strayed.Add(1) }))
	defer second.Close()
	hub, files := hubstub.Start(t), synth.Model{}
	for i := range 25 {
		files[fmt.Sprint("f", i)] = text(fmt.Sprint("file ", i))
	}
	n := hubNode(t, hub).start()
	for repo, c := range map[string]struct{ host, revision string }{"org/a": {"", "refs/pr/4"}, "org/b": {second.URL, "refs%2Fpr%2F4"}} {
		hub.Commit(repo, "refs/pr/4", files)
		hub.Set(hubstub.Settings{PageSize: 10, PageHost: c.host})
		n.mustReadModel(repo+"@"+c.revision, files)
		calls, _ := hub.Traffic()
		if calls[0] != "GET /api/models/"+repo+"/revision/refs%2Fpr%2F4" || countOf(calls, "/tree/") != 3 || strayed.Load() > 0 {
			t.Errorf("the calls were %q, and %d strayed", calls, strayed.Load())
		}
	}
}

func TestTheBranchMovesDuringALoad(t *testing.T) {
	t.Parallel()
	for _, squash := range []bool{false, true} {
		hub, old, next := hubstub.Start(t), twoShards(4*MiB, 0), twoShards(4*MiB, 1)
		next["config.json"] = text(`{"new": true}`)
		first := hub.Commit("org/m", "main", old)
		n := hubNode(t, hub, "--metadata-ttl", map[bool]string{false: "0", true: "1h"}[squash], "--prefetch", "off").start()
		n.mustRead("org/m/"+shard1, old[shard1])
		second := hub.Commit("org/m", "main", next)
		if !squash {
			n.mustRead("org/m/"+shard2, old[shard2])
			n.mustRead("org/m/config.json", old["config.json"])
			eventually(t, "the new commit shows", func() bool { return compareFile(n.path("org/m/config.json"), next["config.json"]) == nil })
		} else {
			hub.Squash(first)
			if err := compareFile(n.path("org/m/"+shard2), old[shard2]); !errors.Is(err, syscall.EIO) && !errors.Is(err, errWrongBytes) {
				t.Errorf("a commit that has gone gave %v", err)
			}
			eventually(t, "the cause is logged", func() bool { return n.logged("no longer has commit "+first) > 0 })
		}
		n.mustReadModel("org/m", next)
		if calls, _ := hub.Traffic(); countOf(calls, "/resolve/") != countOf(calls, "/resolve/"+first)+countOf(calls, "/resolve/"+second) {
			t.Errorf("a fetch named no commit: %q", calls)
		}
	}
}

func TestSharedWeightsAreStoredOnce(t *testing.T) {
	t.Parallel()
	hub, weights := hubstub.Start(t), weightsFile(16*MiB, 1)
	first := hub.Commit("org/a", "v1", synth.Model{"w.safetensors": weights, "config.json": text("1")})
	hub.Commit("org/a", "main", synth.Model{"w.safetensors": weights, "config.json": text("2")})
	hub.Commit("other/b", "main", synth.Model{"copy.safetensors": weights, "config.json": text("3")})
	var sent transferLog
	hub.Set(hubstub.Settings{Files: sent.record})
	n := hubNode(t, hub).start()
	for _, name := range []string{"org/a@" + first, "org/a@v1", "org/a", "other/b"} {
		n.run("pull", name)
	}
	n.run("evict", "org/a")
	n.mustRead("other/b/copy.safetensors", weights)
	n.mustRead("org/a@"+first+"/config.json", text("1"))
	n.mustHaveFetchedOnce(sent.Requests(), weights.Size)
	if n.diskUse() > 18*MiB {
		t.Errorf("stored %d bytes", n.diskUse())
	}
}

// A flipWriter damages the first byte of a body.
type flipWriter struct {
	http.ResponseWriter
	done bool
}

func (w *flipWriter) Write(p []byte) (int, error) {
	if !w.done && len(p) > 0 {
		p, w.done = append([]byte{^p[0]}, p[1:]...), true
	}
	return w.ResponseWriter.Write(p)
}

func flipping(w http.ResponseWriter, r *http.Request, next http.Handler) bool {
	if r.Header.Get("Range") != "" {
		w = &flipWriter{ResponseWriter: w}
	}
	next.ServeHTTP(w, r)
	return true
}

func TestFilesAreCheckedAgainstTheHubsHash(t *testing.T) {
	t.Parallel()
	hub := hubstub.Start(t)
	files := synth.Model{"config.json": text("{}"), "small.bin": synth.Noise(MiB, 1), "model.bin": synth.Noise(12*MiB, 2)}
	hub.Commit("org/m", "main", files)
	hub.Set(hubstub.Settings{Hub: flipping, Files: flipping})
	n := hubNode(t, hub).start()
	for _, name := range []string{"config.json", "small.bin"} { // Not one byte of these gets out.
		if err := compareFile(n.path("org/m/"+name), files[name]); !errors.Is(err, syscall.EIO) {
			t.Errorf("%s gave %v", name, err)
		}
	}
	if _, err := os.ReadFile(n.path("org/m/model.bin")); !errors.Is(err, syscall.EIO) {
		t.Errorf("reading to the end gave %v", err)
	}
	n.fails(1, []string{"pull", "org/m"}, "checksum")
	hub.Set(hubstub.Settings{})
	n.run("evict", "org/m")
	n.mustReadModel("org/m", files)
}
