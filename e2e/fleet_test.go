package e2e

// The commands that a script runs a fleet by: use, prewarm, drain, ls and prune.

import (
	"context"
	"fmt"
	"net/http"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/sim/synth"
)

// upload gives one release of a model.
func upload(seed uint64) synth.Model {
	return synth.Llama(synth.Spec{Size: 6 * MiB, Shards: 3, Seed: seed})
}

// seedOfLoad reads a model's shards by its plain name, and says which release they all are of.
func seedOfLoad(n *node, seeds ...uint64) (uint64, error) {
	var found []uint64
	for _, name := range upload(0).Names() {
		if !strings.HasSuffix(name, ".safetensors") {
			continue
		}
		data, err := os.ReadFile(n.path("m/" + name))
		if err != nil {
			return 0, err
		}
		for _, seed := range seeds {
			if want := upload(seed)[name]; int64(len(data)) == want.Size && want.Matches(data, 0) {
				found = append(found, seed)
			}
		}
	}
	if len(found) != 3 || found[0] != found[1] || found[1] != found[2] {
		return 0, fmt.Errorf("one load got shards of the releases %v", found)
	}
	return found[0], nil
}

// awaitRelease waits, without a load, for the end of one that keeps the name.
func (n *node) awaitRelease(seed uint64) {
	n.t.Helper()
	const shard = "model-00003-of-00003.safetensors"
	eventually(n.t, fmt.Sprint("the plain name means release ", seed), func() bool {
		return compareFile(n.path("m/"+shard), upload(seed)[shard]) == nil
	})
	n.mustReadModel("m", upload(seed))
}

// keepLoading fails the test if a load gets a mix of releases, or an error.
func keepLoading(t *testing.T, nodes []*node) (stop func()) {
	ctx, cancel := context.WithCancel(t.Context())
	var loaders sync.WaitGroup
	for _, n := range nodes {
		loaders.Go(func() {
			for ctx.Err() == nil {
				if _, err := seedOfLoad(n, 1, 2); err != nil {
					t.Error(err)
					return
				}
				time.Sleep(20 * time.Millisecond)
			}
		})
	}
	stop = func() {
		cancel()
		loaders.Wait()
	}
	t.Cleanup(stop)
	return stop
}

func TestAFleetRollsBackWithOneCommand(t *testing.T) {
	t.Parallel()
	origin, hints := newOrigin(t), startHints(t)
	origin.PutModel("m", upload(1))
	nodes := hints.join(origin, "a b c")
	a := nodes[0]
	a.run("prewarm", "m", "--nodes", "a,b", "--wait")
	old := a.model("m").Revision

	origin.PutModel("m", upload(2))
	expectWords(t, a.run("prewarm", "m", "--count", "3", "--wait"), "REVISION")
	for _, n := range nodes {
		if m := n.model("m"); m.Revision == old || m.Tier != api.TierDisk {
			t.Fatalf("after the roll-out a node has %+v", m)
		}
	}
	expectWords(t, a.run("ls", "--hints", hints.url), old[:12], a.model("m").Revision[:12])

	stop := keepLoading(t, nodes)
	origin.Reset()
	use := a.command(t.Context(), "use", "m@"+old[:8], "--hints", hints.url)
	check(t, use.Start())
	for _, n := range nodes {
		eventually(t, "the choice has arrived", func() bool { return n.model("m").Chosen })
	}
	stop() // Loads that follow each other keep their revision for 30 s, and the command waits for that.
	check(t, use.Wait())
	nodes = append(nodes, hints.join(origin, "d")...)
	nodes[3].mustReadModel("m", upload(1)) // Its very first load.
	hints.process.Kill()
	hints.start()
	nodes[1].stop()
	nodes[1].start()
	hints.await("m", "a=disk b=disk c=disk d=disk")
	nodes = append(nodes, hints.join(origin, "e")...)
	for _, n := range nodes {
		n.awaitRelease(1)
		eventually(t, "the old revision is chosen and pinned", func() bool {
			m := n.model("m")
			return m.Revision == old && m.Chosen && m.Pinned && !m.Outdated
		})
	}
	if found, err := hints.Locality(t.Context(), "m", 0); err != nil || found.Revision != old {
		t.Errorf("placement goes by %s, %v", found.Revision, err)
	}

	nodes[2].stop() // It misses the release.
	a.run("use", "m", "--latest", "--hints", hints.url)
	nodes[2].start()
	for _, n := range nodes {
		eventually(t, "the choice is lifted", func() bool { m := n.model("m"); return !m.Chosen && !m.Pinned && m.Revision != old })
	}
}

func TestUseHoldsOneNodeAcrossRestarts(t *testing.T) {
	t.Parallel()
	origin := newOrigin(t)
	origin.PutModel("m", upload(1))
	n := serve(t, origin)
	n.run("pull", "m")
	old := n.model("m").Revision
	origin.PutModel("m", upload(2))
	n.run("pull", "m")

	n.fails(1, []string{"use", "m"}, "MODEL@REVISION", "--latest")
	n.fails(1, []string{"use", "m@00000000"}, "00000000")
	n.fails(1, []string{"use", "m@" + old, "--latest"}, "one of the two")
	n.run("use", "m@"+old[:12])
	n.mustReadModel("m", upload(1))
	if byID := repoIn(t, n.mount, "m"); byID.ref("main") == old {
		byID.mustHave(old, upload(1))
	} else {
		t.Errorf("the Hub id means %s", byID.ref("main"))
	}
	n.fails(1, []string{"evict", "m"}, "stoke use m --latest")
	n.run("prune", "--unused-for", "0s")

	for name := range upload(2) { // The source loses the model altogether.
		origin.Delete("m/" + name)
	}
	n.kill()
	n.start().mustReadModel("m", upload(1))
	expectWords(t, n.run("ls"), old[:12], "chosen")

	origin.PutModel("m", upload(2))
	n.run("use", "m", "--latest")
	n.awaitRelease(2)
	if m := n.model("m@" + old); m.Pinned {
		t.Error("the old revision is still pinned")
	}
}

func TestUseLatestOfAModelThatTheSourceHasLostSaysThatItIsReleased(t *testing.T) {
	t.Parallel()
	origin := newOrigin(t)
	origin.PutModel("m", upload(1))
	n := serve(t, origin)
	n.run("use", "m@"+n.pull("m").Revision)
	for name := range upload(1) {
		origin.Delete("m/" + name)
	}
	n.fails(1, []string{"use", "m", "--latest"}, "follows its source", "has no model")
}

func TestUseOfARevisionThatIsGoneChangesNothing(t *testing.T) {
	origin := newOrigin(t)
	origin.PutModel("m", upload(1))
	n := serve(t, origin)
	n.mustRead("m/config.json", upload(1)["config.json"])
	old := n.model("m").Revision
	origin.PutModel("m", upload(2))
	n.run("pull", "m")
	n.fails(1, []string{"use", "m@" + old}, old)
	n.awaitRelease(2)
	if m := n.model("m"); m.Chosen || strings.Contains(n.run("ls"), "pinned") {
		t.Errorf("the model is %+v", m)
	}
}

func TestPrewarmTellsTheTruth(t *testing.T) {
	t.Parallel()
	origin, hints := newOrigin(t), startHints(t)
	origin.PutModel("m", upload(1))
	nodes := append(hints.join(origin, "a b"), hints.join(origin, "small", "--cache-size", "4MiB")...)
	a, b := nodes[0], nodes[1]
	expectFailure := func(words string, args ...string) {
		t.Helper()
		if _, said, code := a.try(append([]string{"prewarm"}, args...)...); code != 1 || !strings.Contains(said, words) {
			t.Errorf("prewarm %q exited with %d, and said %q without %q", args, code, said, words)
		}
	}
	expectFailure("mistyped", "mistyped")
	expectFailure("nobody", "m", "--nodes", "nobody")
	expectFailure("small", "m", "--nodes", "small", "--wait")

	a.run("prewarm", "m", "--nodes", "a", "--wait", "--pin", "--to", "memory")
	old := a.model("m")
	if old.Tier != api.TierMemory || !old.Pinned {
		t.Errorf("the model is %+v", old)
	}
	a.run("unpin", "m")

	origin.PutModel("m", upload(2))
	var state api.Locality
	a.runJSON(&state, "prewarm", "m", "--nodes", "a", "--wait")
	if m := a.model("m"); state.Revision == old.Revision || m.Revision != state.Revision || m.Tier != api.TierDisk {
		t.Errorf("after a new upload, prewarm says %+v, and the node has %+v", state, m)
	}

	// Only a peer has the old one now.
	a.run("prewarm", "m@"+old.Revision[:12], "--nodes", "b", "--wait")
	b.mustReadModel("m@"+old.Revision, upload(1))

	origin.PutModel("broken", upload(3))
	origin.SetFault(func(w http.ResponseWriter, r *http.Request, next http.Handler) bool {
		return r.Header.Get("Range") != "" && refusingFor(http.StatusForbidden, "")(w, r, next)
	})
	expectFailure("on b: ", "broken", "--nodes", "b", "--wait")
}

func TestDrainingTheOnlyHolderLeavesACopy(t *testing.T) {
	t.Parallel()
	origin, hints := newOrigin(t), startHints(t)
	origin.PutModel("m", upload(1))
	origin.PutModel("shared", upload(2))
	a := hints.join(origin, "a")[0]
	a.run("pull", "m", "shared")
	if _, said, code := a.try("drain"); code != 1 || !strings.Contains(said, "nowhere else") {
		t.Errorf("the only node drained with %d: %s", code, said)
	}
	a.run("drain", "--undo")

	b := hints.join(origin, "b")[0]
	b.run("pull", "shared")
	hints.await("shared", "a=disk b=disk")
	origin.Reset()
	var drained api.Drained
	a.runJSON(&drained, "drain")
	if !drained.Safe || len(drained.Copies) != 1 || drained.Copies[0].Model != "m" || drained.Copies[0].Node != "b" {
		t.Errorf("the drain gave %+v", drained)
	}
	a.stop()
	b.mustReadModel("m", upload(1))
	if gets, _ := origin.Sent(""); gets > 0 {
		t.Errorf("the source was asked for bytes %d times", gets)
	}

	a.start()
	eventually(t, "a has reported", a.reporting)
	if tiers := hints.tiers("m"); tiers != "b=disk" || !a.status().Draining {
		t.Errorf("after its restart, placement has %s", tiers)
	}
	expectWords(t, a.run("prewarm", "m", "--nodes", "a", "--wait"), "100%")
	a.run("drain", "--undo")
	hints.await("m", "a=disk b=disk")
}

func TestAllOfTheDiskCanBeSeenAndPruned(t *testing.T) {
	origin := newOrigin(t)
	n := serve(t, origin)
	old := map[string]string{}
	for i, name := range []string{"kept", "m"} {
		origin.PutModel(name, upload(uint64(10+i)))
		n.run("pull", name)
		old[name] = strings.Fields(strings.Split(n.run("ls", name), "\n")[1])[1] // As `ls` prints it.
		origin.PutModel(name, upload(uint64(20+i)))
		n.run("pull", name)
	}
	n.run("pin", "kept@"+old["kept"])
	listed := func() (bytes int64) {
		all := n.contents()
		for _, m := range all.Models {
			bytes += m.DiskBytes
		}
		return bytes + all.OtherBytes
	}
	eventually(t, "all that is used is listed", func() bool { return listed() == n.status().Cache.UsedBytes })
	ofModels := func() (bytes int64) { // The records beside them grow by themselves.
		for _, m := range n.contents().Models {
			bytes += m.DiskBytes
		}
		return bytes
	}
	used := ofModels()
	if len(n.contents().Models) != 4 || used < 24*MiB {
		t.Errorf("the cache has %+v", n.contents())
	}

	if got := n.run("ls", "--all", "m@"+old["m"]); strings.Count(got, "\nm ") != 1 || !strings.Contains(got, "outdated") {
		t.Errorf("one revision is listed as:\n%s", got)
	}

	var planned, pruned api.Pruned
	n.runJSON(&planned, "prune", "--dry-run")
	if ofModels() != used {
		t.Error("a dry run freed something")
	}
	n.runJSON(&pruned, "prune")
	isRight := len(pruned.Removed) == 1 && pruned.Removed[0].Model == "m" && len(pruned.Kept) == 1 && pruned.Kept[0].Reason == "pinned"
	if !isRight || pruned.FreedBytes != planned.FreedBytes || used-pruned.FreedBytes != ofModels() {
		t.Errorf("of %d bytes, the plan was %+v, and the result %+v", used, planned, pruned)
	}

	n.runJSON(&pruned, "prune", "--unused-for", "1h")
	if pruned.FreedBytes != 0 {
		t.Errorf("what has just been used went: %+v", pruned)
	}
	open := n.open("m/config.json")
	defer open.Close()
	expectWords(t, n.run("prune", "--unused-for", "0s"), "unused", "kept: in use")
	if n.model("kept").CachedBytes > MiB || n.model("m").Tier != api.TierDisk {
		t.Errorf("what is left is %+v", n.contents())
	}
	n.mustReadModel("kept@"+n.model("kept@"+old["kept"]).Revision, upload(10))
}

func TestPruneSparesALoadBetweenItsShards(t *testing.T) {
	origin := newOrigin(t)
	files := twoShards(2*MiB, 1)
	origin.PutModel("m", files)
	n := serve(t, origin)
	n.run("pull", "m")
	origin.PutModel("m", twoShards(2*MiB, 2))
	n.mustRead("m/"+shard1, files[shard1])
	n.run("pull", "m")
	expectWords(t, n.run("prune"), "kept: in use")
	n.mustRead("m/"+shard2, files[shard2])
}

func TestDrainIsNotContentWithAnotherCheckpoint(t *testing.T) {
	t.Parallel()
	origin, hints := newOrigin(t), startHints(t)
	origin.PutModel("m", upload(1))
	origin.Put("m/q8.gguf", precisions(1)["q8.gguf"])
	nodes := hints.join(origin, "a b")
	a, b := nodes[0], nodes[1]
	a.run("pull", "m")
	a.run("prewarm", "m/q8.gguf", "--nodes", "b", "--wait")
	origin.Reset()
	a.run("drain")
	a.stop()
	b.mustReadModel("m", upload(1))
	if gets, _ := origin.Sent(""); gets > 0 {
		t.Errorf("the source was asked for bytes %d times", gets)
	}
}

func TestPrewarmOfAPartLooksAtAllOfItsModel(t *testing.T) {
	t.Parallel()
	origin, hints := newOrigin(t), startHints(t)
	a := hints.join(origin, "a")[0]
	origin.Put("pipe/model_index.json", text("{}"))
	for seed := range uint64(2) {
		origin.PutModel("pipe/unet", twoShards(2*MiB, seed))
		origin.PutModel("pipe/vae", twoShards(2*MiB, seed+10))
		a.run("prewarm", "pipe/unet", "--wait")
	}
	a.mustReadModel("pipe/vae", twoShards(2*MiB, 11))
}

func TestATenantSeesAndChangesOnlyItsOwn(t *testing.T) {
	t.Parallel()
	origin := newOrigin(t)
	reads, operates := tokenFile(t, "reads-a"), tokenFile(t, "operates-a")
	n := serve(t, origin, "--tenants", writeFile(t, fmt.Sprintf(`
a: {prefixes: a, reads: shared, readers: {token-files: %s}, operators: {token-files: %s}}
secret: {prefixes: secret}`, reads, operates)))
	old := map[string]string{}
	for i, name := range []string{"a/m", "shared/m", "secret/m"} {
		origin.Put(name+"/w.safetensors", weightsFile(MiB, uint64(i)))
		n.run("pull", name)
		n.mustRead(name+"/w.safetensors", weightsFile(MiB, uint64(i)))
		old[name] = name + "@" + n.model(name).Revision[:8]
		origin.Put(name+"/w.safetensors", weightsFile(MiB, uint64(10+i)))
		n.run("pull", name)
	}

	var seen api.Starts
	n.runJSON(&seen, "starts", "--token-file", reads)
	readers := map[string]int{}
	for _, start := range seen.Starts {
		readers[start.Model] += len(start.Readers)
	}
	if len(readers) != 2 || readers["a/m"] == 0 || readers["shared/m"] > 0 {
		t.Errorf("the tenant sees these models, with so many readers: %v", readers)
	}
	expectWords(t, n.run("starts", "secret", "--token-file", reads), "No such start")

	for _, args := range []string{"use " + old["shared/m"], "use " + old["secret/m"], "use secret/m --latest", "drain", "drain --undo"} {
		n.fails(1, append(strings.Fields(args), "--token-file", operates), "may")
	}
	n.fails(1, []string{"use", old["a/m"], "--token-file", reads})
	n.fails(1, []string{"prune", "--token-file", reads})
	n.run("use", old["a/m"], "--token-file", operates)

	var pruned api.Pruned
	n.runJSON(&pruned, "prune", "--unused-for", "0s", "--token-file", operates)
	if len(pruned.Removed) != 1 || len(pruned.Kept) != 1 || pruned.Removed[0].Model != "a/m" || pruned.Kept[0].Model != "a/m" {
		t.Errorf("the tenant pruned %+v", pruned)
	}
}

func TestACommandWaitsForTheNodesOfAServiceThatHasJustRestarted(t *testing.T) {
	t.Parallel()
	origin, hints := newOrigin(t), startHints(t)
	origin.PutModel("m", upload(1))
	nodes := hints.join(origin, "a b c")
	hints.process.Kill()
	eventually(t, "the last node has noticed", func() bool { return !nodes[2].reporting() })
	hints.start()
	nodes[0].run("prewarm", "m", "--count", "3", "--wait")
}
