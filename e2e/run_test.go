package e2e

// `stoke run` as a wrapper of a command.

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/sim/s3stub"
)

func TestRunRestoresWhatTheLastStartCompiled(t *testing.T) {
	t.Parallel()
	n := serve(t, oneModel(t))
	e := n.engine()
	const show = `THEN=echo "at $1 $k $(stat -c %y $k)"`
	first := e.says("WORD=one;"+show, "start cache: miss", "compiled\n", "the engine compiled 9 B in 1 file", "saved", "at "+n.path("m")+" ")
	shown, _, _ := strings.Cut(first[strings.Index(first, "at /"):], "\n")
	n.awaitDisk("m") // Nothing has read it.

	n.kill()
	n.start()
	e.says(show, "start cache: hit", "found one", "the engine compiled nothing", shown)
	e.with(func(e *engine) { e.model = n.path("m") + "/" }).says(show, "found one", shown)
	e.says("THEN=echo more >$TRITON_CACHE_DIR/more", "hit", `the engine compiled anyway: 5 B in 1 file, such as "triton/more"`, "saved")
	e.says("THEN=cat $TRITON_CACHE_DIR/more", "found one", "more\n", "nothing")

	if got := n.expectStartCaches(1)[0]; got.Model != "m" || got.Program != "sh" || got.Generation != 2 || !got.Usable {
		t.Errorf("got %+v", got)
	}
	expectWords(t, n.run("ls", "--all"), "start cache of sh", "1 hit")
	for _, name := range []string{"m", n.path("m"), "m@" + n.model("m").Revision} {
		expectWords(t, n.run("ls", "--all", name), "start cache of sh")
	}
	n.fails(1, []string{"ls", "--all", "typo"}, `no model "typo"`)
	if left, _ := filepath.Glob(e.tempDir + "/*/*"); len(left) > 0 || len(n.status().Transfers) > 0 || n.status().Cache.Models != 1 {
		t.Errorf("left %q, with the status %+v", left, n.status())
	}
}

func TestAnotherRevisionCommandOrKeyIsAMiss(t *testing.T) {
	t.Parallel()
	origin := oneModel(t)
	n := serve(t, origin)
	e := n.engine()
	e.says("", "miss", "saved")
	e.flagged("--key", "image-2").says("", "miss", "compiled\n")
	e.with(func(e *engine) { e.script += " " }).says("", "miss", "compiled\n")
	e.with(func(e *engine) { e.tempDir = scratch(t) }).says("", "miss", "compiled\n")
	e.says("", "hit")

	old := n.model("m").Revision
	origin.Put("m/w.safetensors", weightsFile(MiB, 9))
	n.run("pull", "m")
	e.says("", "miss", "compiled\n")
	e.with(func(e *engine) { e.model = "m@" + old }).says("", "hit")
}

func TestRunLeavesTheUsersOwnSettings(t *testing.T) {
	t.Parallel()
	own := scratch(t)
	e := serve(t, oneModel(t)).engine()
	e.says("TORCHINDUCTOR_CACHE_DIR="+own, "compiled\n", "the engine compiled nothing")
	if _, err := os.Stat(own + "/kernel"); err != nil {
		t.Error(err)
	}
	e.flagged("--literal").says("THEN=echo $1", "{}\n")
	e.flagged("--mount", "/elsewhere").says("THEN=echo $1", "/elsewhere/m\n")
}

func TestTheCommandRunsWhateverTheDaemonDoes(t *testing.T) {
	t.Parallel()
	n := serve(t, oneModel(t))
	e := n.engine().with(func(e *engine) { e.script = `echo "ran $1 [$TORCHINDUCTOR_CACHE_DIR]"; exit 7` })
	runsWithout := func(e *engine, path, cause string) {
		t.Helper()
		if out := e.exits(7, "", "no start cache", cause, "ran "+path+" []"); strings.Count(out, "\n") != 2 {
			t.Errorf("it said more than one line:\n%s", out)
		}
	}
	runsWithout(e.with(func(e *engine) { e.model = n.path("typo") }), n.path("typo"), `no model "typo"`)
	runsWithout(e.with(func(e *engine) { e.model = "typo" }), n.path("typo"), `no model "typo"`)
	runsWithout(e.with(func(e *engine) { e.tempDir = "/proc/none" }), n.path("m"), "--temp-dir")
	runsWithout(e.flagged("--socket", n.socket+"x"), "/models/m", "no daemon answers")

	squatted := n.engine().tempDir
	check(t, os.Symlink(scratch(t), fmt.Sprint(squatted, "/stoke-", os.Geteuid())))
	runsWithout(e.with(func(e *engine) { e.tempDir = squatted }), n.path("m"), "not a folder of this user alone")

	pause(t, n.process)
	runsWithout(e.flagged("--timeout", "200ms", "--mount", n.mount), n.path("m"), "within 200ms")
}

func TestSignalsAndStatusesPassThroughRun(t *testing.T) {
	t.Parallel()
	n := serve(t, oneModel(t))
	e := n.engine()
	e.exits(3, "THEN=exit 3", "not saved, since the command failed")
	e.exits(137, "THEN=kill -KILL $$", "not saved")

	const traps = `THEN=trap "echo got USR1" USR1; trap "echo got INT; exit 0" INT; echo $$ waits; while sleep 0.02; do :; done`
	p := e.spawn(traps)
	awaitWords(t, p, "waits")
	check(t, syscall.Kill(p.PID(), syscall.SIGUSR1))
	awaitWords(t, p, "got USR1")
	check(t, syscall.Kill(p.PID(), syscall.SIGINT))
	check(t, p.Wait(t.Context()))
	expectWords(t, p.Log(), "got INT", "not saved, since the command was stopped")

	// A kill of `stoke run` itself ends the command, and the next start of any command sweeps up.
	p = e.spawn(traps)
	awaitWords(t, p, "waits")
	check(t, syscall.Kill(p.PID(), syscall.SIGKILL))
	<-p.Done()
	eventually(t, "the command and its folder have gone", func() bool {
		e.flagged("--key", "other").exits(1, "THEN=sleep 0.1 && exit 1")
		left, _ := filepath.Glob(e.tempDir + "/*/*")
		return len(left) == 0
	})
	n.expectStartCaches(0)

	for program, want := range map[string]int{"no-such-program": 127, "/etc/passwd": 126} {
		if _, said, got := n.try("run", "m", "--temp-dir", e.tempDir, "--", program); got != want || !strings.Contains(said, program) {
			t.Errorf("%s gave %d: %s", program, got, said)
		}
	}
	n.fails(2, []string{"run", "m", "vllm"}, "--")
	n.fails(2, []string{"run", "--", "vllm"}, "MODEL")
	n.fails(2, []string{"run", "m", "--ready", "8000", "--", "vllm"}, "http://")
}

func TestRunSavesAServerWhenItIsReady(t *testing.T) {
	t.Parallel()
	n, h := serve(t, oneModel(t)), newHealth(t)
	e := n.engine("--ready", h.url)
	const serves = "THEN=echo serves && exec sleep 600"

	p := e.spawn(serves)
	awaitWords(t, p, "serves")
	_ = p.Stop()
	expectWords(t, p.Log(), "not saved, since the command ended before it was ready")

	h.isReady.Store(true)
	e.exits(1, "THEN=sleep 0.5 && exit 1", "another server answers")
	h.isReady.Store(false)
	n.expectStartCaches(0)

	p = e.spawn(serves, "WORD=served")
	awaitWords(t, p, "serves")
	n.stop()
	n.start()
	h.isReady.Store(true)
	awaitWords(t, p, "start cache: saved")
	p.Kill()
	e.says("", "hit", "found served")
}

func TestAServerThatIsKilledBeforeItsFolderIsStillSavesNothing(t *testing.T) {
	t.Parallel()
	n, h := serve(t, oneModel(t)), newHealth(t)
	events := scratch(t) + "/events"
	p := n.engine("--ready", h.url, "--events", events).spawn(
		`THEN=echo serves; until grep -q '"ready"' ` + events + `; do sleep 0.02; done; kill -KILL $$`)
	awaitWords(t, p, "serves")
	h.isReady.Store(true)
	<-p.Done()
	expectWords(t, p.Log(), "not saved: the engine died")
	n.expectStartCaches(0)
}

func TestReplicasOnOneHostShareAFolder(t *testing.T) {
	t.Parallel()
	n := serve(t, oneModel(t))
	e := n.engine()
	const starts = "THEN=echo starting && exec sleep 600"
	first := e.spawn(starts, "WORD=half")
	awaitWords(t, first, "starting")
	e.says("", "shared with a replica", "found half", "not saved: a replica that shares its folder is still starting")

	// Its death leaves the folder in doubt, for as long as another replica has it.
	done := scratch(t) + "/done"
	second := e.spawn("THEN=echo starting; until [ -e " + done + " ]; do sleep 0.02; done")
	awaitWords(t, second, "starting")
	_ = first.Stop()
	check(t, os.WriteFile(done, nil, 0o600))
	check(t, second.Wait(t.Context()))
	expectWords(t, second.Log(), "died in its start")
	e.says("WORD=whole", "miss", "compiled\n", "saved")
}

func TestAStartCacheStopsGrowing(t *testing.T) {
	t.Parallel()
	n := serve(t, oneModel(t))
	e := n.engine()
	const compilesAnew = "THEN=mktemp -p $VLLM_CACHE_ROOT"
	for range 8 {
		e.says(compilesAnew, "cache: saved")
	}
	e.says(compilesAnew, "compiled anyway", "not saved: 8 starts have added to it", "evict --start-caches")
	n.run("pin", "m")
	n.run("evict", "m", "--start-caches")
	e.says("THEN=truncate -s 3G $VLLM_CACHE_ROOT/huge", "miss", "not saved: the start cache is over the limit of 2")
	n.expectStartCaches(0)
	n.awaitDisk("m")
}

func TestAStartingEngineKeepsItsRevision(t *testing.T) {
	t.Parallel()
	origin, old, h := newOrigin(t), twoShards(8*MiB, 0), newHealth(t)
	origin.PutModel("m", old)
	n := serve(t, origin, "--metadata-ttl", "0")
	e := n.engine("--ready", h.url)
	awaitWords(t, e.spawn("THEN=echo imports && exec sleep 600"), "imports")
	n.awaitDisk("m")

	latest := twoShards(8*MiB, 1)
	origin.PutModel("m", latest)
	n.run("pull", "m")
	n.mustReadModel("m", old)
	e.says("", "has a newer revision")
	h.isReady.Store(true)
	eventually(t, "the name has moved on", func() bool {
		time.Sleep(500 * time.Millisecond)
		return compareFile(n.path("m/"+shard1), latest[shard1]) == nil
	})
}

func TestRunHasTheWeightsInMemoryOnceBeforeTheLoaderComes(t *testing.T) {
	withAndWithoutKeeper(t, func(t *testing.T, prepare func(*s3stub.Server, ...string) *node) {
		for _, mode := range []string{"auto", "off"} {
			origin, files := newOrigin(t), twoShards(64*MiB, 1)
			origin.PutModel("m", files)
			origin.SetShape(s3stub.Shape{Total: 50e6}) // So that the views are open in time on a busy machine.
			n := prepare(origin, "--passthrough", mode).start()
			e := n.engine()
			e.says("")
			n.awaitWritten("m")
			n.awaitReadIn(files)
			n.mustReadModel("m", files)
			if twice := n.blobsInMemory(); twice > fewPages {
				t.Errorf("with passthrough %s, %d bytes are in memory twice", mode, twice)
			}
			n.mustHaveFetchedOnce(origin.Requests(), files.Size())

			_, err := n.DropPages(t.Context(), "m")
			check(t, err)
			e.says("")
			if n.status().Mount.Mode != api.ModePassthrough {
				n.awaitReadIn(files)
				continue
			}
			eventually(t, "it is read from the disk", func() bool { return n.blobsInMemory() >= weightBytes(files)*4/5 })
		}
	})
}
