package e2e

// The mount in the layout of a Hugging Face cache.

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"stoke.dev/stoke/internal/sim/hubstub"
	"stoke.dev/stoke/internal/sim/s3stub"
	"stoke.dev/stoke/internal/sim/synth"
)

// A cachedRepo is one id's folder in a Hub cache, used as the Hub's client does.
type cachedRepo struct {
	t   *testing.T
	dir string
}

// repoIn takes the folder that holds the cache.
func repoIn(t *testing.T, root, id string) cachedRepo {
	return cachedRepo{t, root + "/.hf-cache/models--" + strings.ReplaceAll(id, "/", "--")}
}

func (r cachedRepo) ref(branch string) string {
	r.t.Helper()
	commit, err := os.ReadFile(r.dir + "/refs/" + branch)
	check(r.t, err)
	return string(commit)
}

func (r cachedRepo) file(commit, name string) string {
	return r.dir + "/snapshots/" + commit + "/" + name
}

func (r cachedRepo) mustHave(commit string, files synth.Model) {
	r.t.Helper()
	for name, content := range files {
		check(r.t, compareFile(r.file(commit, name), content))
	}
	if listed := shell(r.t, `ls "$1"/snapshots`, r.dir); !strings.Contains(listed, commit) {
		r.t.Errorf("the snapshots are %q, without %s", listed, commit)
	}
}

func mustLack(t *testing.T, paths ...string) {
	t.Helper()
	for _, path := range paths {
		if _, err := os.Stat(path); !errors.Is(err, fs.ErrNotExist) {
			t.Errorf("%s gave %v; want that it does not exist", path, err)
		}
	}
}

func mustBeOneFile(t *testing.T, a, b string) {
	t.Helper()
	first, errA := os.Stat(a)
	second, errB := os.Stat(b)
	check(t, errors.Join(errA, errB))
	if !os.SameFile(first, second) {
		t.Errorf("%s and %s are two files", a, b)
	}
}

func commitAtHub(t *testing.T, url, id string) string {
	t.Helper()
	info, _ := askHub[struct{ SHA string }](t, url+"/api/models/"+id)
	return info.SHA
}

func TestTheMountIsAHubCache(t *testing.T) {
	withAndWithoutKeeper(t, func(t *testing.T, prepare func(*s3stub.Server, ...string) *node) {
		origin, files := newOrigin(t), twoShards(4*MiB, 0)
		files["sub/a b.txt"], files["empty"] = text("odd"), text("")
		lone := synth.Model{"lone.gguf": synth.Noise(MiB, 1)}
		for _, name := range []string{"org/m", "plain", "prod/llama/8b", "teams/a/m"} {
			origin.PutModel(name, files)
		}
		origin.Put("lone.gguf", lone["lone.gguf"])
		origin.Put(".hf-cache/stray", text("hidden"))
		n := prepare(origin, "--hub-alias", "meta/llama=prod/llama/8b", "--hub-alias", "a=teams/a")
		url := n.listen()
		n.start()

		for id, want := range map[string]synth.Model{"org/m": files, "plain": files, "meta/llama": files, "a/m": files, "lone.gguf": lone} {
			repo := repoIn(t, n.mount, id)
			commit := repo.ref("main")
			repo.mustHave(commit, want)
			if atHub := commitAtHub(t, url, id); atHub != commit {
				t.Errorf("%s is at %s in the cache, and at %s in the Hub API", id, commit, atHub)
			}
		}
		if listed := n.names(""); strings.Contains(listed, "hf-cache") || n.names(".hf-cache") != "" {
			t.Errorf("the mount lists %s", listed)
		}

		repo := repoIn(t, n.mount, "org/m")
		commit := repo.ref("main")
		shell(t, `diff -r "$1" "$2"`, repo.file(commit, ""), n.path("org/m"))
		shell(t, `cd "$1"; mkdir -p blobs refs ../.locks/models--org--m`, repo.dir)
		mustBeOneFile(t, repo.dir+"/.no_exist/"+commit+"/a", repo.dir+"/.no_exist/"+commit+"/custom_generate/generate.py")
		shell(t, `cd "$1"; test -f nope.json; test -f sub/nope.json; test -z "$(cat nope.json)"`, repo.dir+"/.no_exist/"+commit)
		mustLack(t, repo.dir+"/.no_exist/"+commit+"/config.json", repo.file(commit, "nope"), repo.file("main", shard1),
			repo.file(strings.Repeat("0", 40), shard1), repo.dir+"/refs/v2", repo.dir+"/refs/"+commit,
			repoIn(t, n.mount, "org/nope").dir, repoIn(t, n.mount, "org").dir, repoIn(t, n.mount, "prod/llama/8b").dir,
			repoIn(t, n.mount, "org/..").dir, n.path(".hf-cache/datasets--org--m"), n.path(".hf-cache/stray"), n.path("org/m/.hf-cache"),
			n.path(".hf-cache/.locks/models--org--nope"), n.path(".hf-cache/.locks/.locks"))
		eventually(t, "the log names the fix", func() bool {
			mustLack(t, repoIn(t, n.mount, "org/nope").dir)
			return n.logged("--hub-alias") > 0
		})
		if err := os.WriteFile(repo.dir+"/refs/main", nil, 0o600); !errors.Is(err, syscall.EROFS) {
			t.Errorf("a write gave %v", err)
		}
	})
}

func TestByIdAndByPathAModelIsInMemoryOnce(t *testing.T) {
	withAndWithoutKeeper(t, func(t *testing.T, prepare func(*s3stub.Server, ...string) *node) {
		for _, mode := range []string{"auto", "off"} {
			origin, files := newOrigin(t), twoShards(48*MiB, 1)
			origin.PutModel("m", files)
			origin.SetShape(s3stub.Shape{Total: 50e6}) // So that the views are open in time on a busy machine.
			n := prepare(origin, "--passthrough", mode).start()
			repo := repoIn(t, n.mount, "m")
			commit := repo.ref("main")
			for _, shard := range []string{shard1, shard2} {
				mapFile(t, repo.file(commit, shard)).mustTouch(files[shard], 0, files[shard].Size)
			}
			n.awaitWritten("m")
			n.awaitReadIn(files) // By its path, which nothing has read yet.
			n.mustReadModel("m", files)
			mustBeOneFile(t, repo.file(commit, shard1), n.path("m/"+shard1))
			if twice := n.blobsInMemory(); twice > fewPages {
				t.Errorf("with passthrough %s, %d bytes are in memory twice", mode, twice)
			}
			n.mustHaveFetchedOnce(origin.Requests(), files.Size())
		}
	})
}

func TestALoadByIdKeepsItsRevision(t *testing.T) {
	withAndWithoutKeeper(t, func(t *testing.T, prepare func(*s3stub.Server, ...string) *node) {
		origin, old, latest := newOrigin(t), twoShards(4*MiB, 0), twoShards(4*MiB, 1)
		origin.PutModel("org/m", old)
		n := prepare(origin, "--metadata-ttl", "0")
		url := n.listen()
		n.start().run("pull", "org/m")
		repo := repoIn(t, n.mount, "org/m")
		first := repo.ref("main")
		check(t, compareFile(repo.file(first, shard1), old[shard1]))

		origin.PutModel("org/m", latest)
		if inCache, atHub := repo.ref("main"), commitAtHub(t, url, "org/m"); inCache != first || atHub != first {
			t.Errorf("between two shards of %s, main is %s in the cache and %s in the Hub API", first, inCache, atHub)
		}
		repo.mustHave(first, old)

		eventually(t, "main moves on", func() bool { time.Sleep(100 * time.Millisecond); return repo.ref("main") != first })
		second := repo.ref("main")
		repo.mustHave(second, latest)
		repo.mustHave(first, old)
		if atHub := commitAtHub(t, url, "org/m"); atHub != second {
			t.Errorf("main is %s in the cache and %s in the Hub API", second, atHub)
		}
	})
}

func TestStokeRunKeepsMainUntilItsEngineIsReady(t *testing.T) {
	t.Parallel()
	origin, dir := newOrigin(t), scratch(t)
	origin.PutModel("org/m", twoShards(2*MiB, 0))
	n := serve(t, origin, "--metadata-ttl", "0")
	repo := repoIn(t, n.mount, "org/m")
	first := repo.ref("main")
	neverReady := fmt.Sprint("tcp://127.0.0.1:", freePort(t))
	engine := n.command(t.Context(), "run", "org/m", "--temp-dir", dir, "--ready", neverReady, "--", "sh", "-c", "touch $0; cat", dir+"/began")
	stdin, err := engine.StdinPipe()
	check(t, err)
	check(t, engine.Start())
	eventually(t, "the engine has begun", func() bool { _, err := os.Stat(dir + "/began"); return err == nil })
	origin.PutModel("org/m", twoShards(2*MiB, 1))
	if latest, shown := n.pull("org/m").Revision, repo.ref("main"); latest == first || shown != first {
		t.Errorf("main went from %s to %s, and the source is at %s", first, shown, latest)
	}
	check(t, errors.Join(stdin.Close(), engine.Wait()))
	eventually(t, "main moves on", func() bool { return repo.ref("main") != first })
}

func TestASnapshotThatIsLostGivesNoOtherBytes(t *testing.T) {
	t.Parallel()
	origin, old := newOrigin(t), twoShards(4*MiB, 0)
	origin.PutModel("org/m", old)
	n := serve(t, origin, "--metadata-ttl", "0")
	repo := repoIn(t, n.mount, "org/m")
	first := repo.ref("main")
	_, err := os.Stat(repo.file(first, shard1))
	check(t, err)
	origin.PutModel("org/m", twoShards(4*MiB, 1))
	n.run("pull", "org/m")
	if err := compareFile(repo.file(first, shard1), old[shard1]); err == nil || errors.Is(err, errWrongBytes) {
		t.Errorf("got %v", err)
	}
}

func TestTheHubCacheHasAHubsCommitsAndBranches(t *testing.T) {
	t.Parallel()
	hub, onMain, onBranch := hubstub.Start(t), twoShards(2*MiB, 0), twoShards(2*MiB, 1)
	proposed := hub.Commit("org/m", "refs/pr/4", onBranch)
	latest := hub.Commit("org/m", "main", onMain)
	alone := hub.Commit("gpt2", "main", onMain)
	n := hubNode(t, hub).start()
	repo, noOrg := repoIn(t, n.mount, "org/m"), repoIn(t, n.mount, "gpt2")
	if got := repo.ref("main") + repo.ref("refs/pr/4") + noOrg.ref("main"); got != latest+proposed+alone {
		t.Errorf("the commits are %s", got)
	}
	repo.mustHave(latest, onMain)
	repo.mustHave(proposed, onBranch)
	noOrg.mustHave(alone, onMain)
	mustBeOneFile(t, repo.file(latest, shard1), n.path("org/m/"+shard1))
	mustLack(t, repo.dir+"/refs/nope", repoIn(t, n.mount, "org/nope").dir)

	inRevision := repoIn(t, n.path("org/m@refs%2Fpr%2F4@"+n.model("org/m@refs%2Fpr%2F4").Revision), "org/m")
	if got := inRevision.ref("main") + inRevision.ref("refs/pr/4"); got != proposed+proposed {
		t.Errorf("the branch's own cache has the commits %s", got)
	}
	inRevision.mustHave(proposed, onBranch)
}

func TestTheHubCacheWhileItsSourceIsDown(t *testing.T) {
	t.Parallel()
	origin, files := newOrigin(t), twoShards(2*MiB, 0)
	origin.PutModel("org/m", files)
	origin.PutModel("other/m", files)
	n := serve(t, origin, "--read-timeout", "1s")
	n.run("pull", "org/m")
	n.stop()
	origin.Close()
	n.start()
	repo := repoIn(t, n.mount, "org/m")
	repo.mustHave(repo.ref("main"), files)
	if _, err := os.Stat(repoIn(t, n.mount, "other/m").dir); !errors.Is(err, syscall.EIO) {
		t.Errorf("a model that was never listed gave %v; want EIO", err)
	}
}

func TestAVolumesHubCacheHasOnlyItsRevision(t *testing.T) {
	t.Parallel()
	origin, old := newOrigin(t), twoShards(2*MiB, 0)
	origin.PutModel("prod/llama/8b", old)
	origin.PutModel("org/theirs", twoShards(2*MiB, 2))
	origin.Put("org/odd/.hf-cache/w", text("its own"))
	origin.Put("org/odd/config.json", text("{}"))
	k := newKubelet(t, origin, "--metadata-ttl", "0", "--hub-alias", "meta/llama=prod/llama/8b")
	check(t, k.publish("plain", "prod/llama/8b"))
	k.pod("attached", "team", "prod/llama/8b")
	k.pod("odd", "team", "org/odd")
	first := k.pull("prod/llama/8b").Revision
	origin.PutModel("prod/llama/8b", twoShards(2*MiB, 1))
	second := k.pull("prod/llama/8b").Revision
	theirs := k.pull("org/theirs").Revision

	for _, volume := range []string{k.pods + "/plain", k.pods + "/attached"} {
		repo, other := repoIn(t, volume, "meta/llama"), repoIn(t, volume, "org/theirs")
		if commit := repo.ref("main"); commit != first {
			t.Errorf("main is %s; want %s", commit, first)
		}
		repo.mustHave(first, old)
		mustBeOneFile(t, repo.file(first, shard1), volume+"/"+shard1)
		mustLack(t, repo.file(second, shard1), repo.file(theirs, shard1), other.dir, other.file(first, shard1))
	}
	check(t, compareFile(k.pods+"/odd/.hf-cache/w", text("its own")))

	script := `cd /models/.hf-cache; cat models--meta--llama/snapshots/$(cat models--meta--llama/refs/main)/config.json | wc -c
		ls -a /models | grep hf-cache || ls models--org--theirs 2>/dev/null || echo alone`
	got, err := container(t, []string{"sh", "-c", script}, nil, k.pods+"/plain:/models").CombinedOutput()
	if want := fmt.Sprint(old["config.json"].Size, "\nalone\n"); string(got) != want {
		t.Errorf("got %q, %v; want %q", got, err, want)
	}
	for _, volume := range []string{"plain", "attached", "odd"} {
		k.unpublish(volume)
	}
}

func TestAReleasedKeeperServesTheHubCache(t *testing.T) {
	eachRelease(t, func(t *testing.T, commit string) {
		origin, files := newOrigin(t), twoShards(24*MiB, 1)
		origin.PutModel("org/m", files)
		n := newNode(t, origin.URL, "--prefetch", "off")
		n.keepAs(commit)
		n.start()
		repo := repoIn(t, n.mount, "org/m")
		revision := repo.ref("main")
		cold, err := os.Open(repo.file(revision, shard2))
		check(t, err)
		defer cold.Close()
		n.kill()
		n.start()
		check(t, compare(cold, files[shard2], 0, files[shard2].Size))
		repo.mustHave(revision, files)
		n.mustReadModel("org/m", files)
	})
}
