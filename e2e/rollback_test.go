package e2e

// What `stoke use` keeps, and when it returns.

import (
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	"stoke.dev/stoke/internal/sim/hubstub"
	"stoke.dev/stoke/internal/sim/synth"
)

// precisions gives one release of a model that has two checkpoints, and no usual one.
func precisions(seed uint64) synth.Model {
	return synth.Model{
		"q4.gguf": synth.GGUF(tensors(2*MiB), 10, 0, 0, seed),
		"q8.gguf": synth.GGUF(tensors(2*MiB), 10, 0, 0, seed+100),
	}
}

func TestUsePinsEveryCheckpointThatTheNodeHas(t *testing.T) {
	t.Parallel()
	origin := newOrigin(t)
	n := serve(t, origin, "--cache-size", "30MiB")
	for name, pull := range map[string]string{"all": "pull all --all", "each": "pull each/q4.gguf each/q8.gguf"} {
		origin.PutModel(name, precisions(1))
		n.run(strings.Fields(pull)...)
		old := n.model(name).Revision
		origin.PutModel(name, precisions(2))
		n.run(strings.Fields(pull)...)
		n.run("use", name+"@"+old)
	}
	origin.Put("big/w", synth.Noise(26*MiB, 1))
	n.fails(1, []string{"pull", "big"}, "pinned")
	n.mustReadModel("all", precisions(1))
	n.mustReadModel("each", precisions(1))
}

func TestUseRefusesToGuessACheckpoint(t *testing.T) {
	t.Parallel()
	origin := newOrigin(t)
	origin.PutModel("m", precisions(1))
	n := serve(t, origin)
	exact := "m@" + n.model("m").Revision
	n.fails(1, []string{"use", exact}, "several checkpoints")
	n.run("use", exact+"/q8.gguf")
	n.awaitDisk("m/q8.gguf")
}

func TestARollbackFetchesTheCheckpointThatANodeServes(t *testing.T) {
	t.Parallel()
	origin, hints := newOrigin(t), startHints(t)
	nodes := hints.join(origin, "a b")
	a, b := nodes[0], nodes[1]
	origin.PutModel("m", precisions(1))
	a.run("prewarm", "m/q4.gguf", "--nodes", "a", "--wait")
	old := a.model("m").Revision
	origin.PutModel("m", precisions(2))
	a.run("prewarm", "m/q4.gguf", "--nodes", "b", "--wait")
	a.run("use", "m@"+old, "--hints", hints.url)
	a.stop()
	b.mustRead("m/q4.gguf", precisions(1)["q4.gguf"])
}

func TestUseKeepsItsPinWhenAnotherEndsMeanwhile(t *testing.T) {
	t.Parallel()
	origin := newOrigin(t)
	origin.PutModel("m", upload(1))
	n := serve(t, origin)
	n.run("pull", "m")
	old := n.model("m").Revision
	origin.PutModel("m", upload(2))
	n.run("pull", "m", "--include", "*.json")
	latest := n.model("m").Revision

	var once sync.Once
	origin.SetFault(func(_ http.ResponseWriter, r *http.Request, _ http.Handler) bool {
		if strings.HasSuffix(r.URL.Path, ".safetensors") {
			once.Do(func() { n.try("use", "m@"+old) })
		}
		return false
	})
	n.run("use", "m@"+latest)
	if m := n.model("m"); m.Revision != latest || !m.Pinned {
		t.Errorf("the model is %+v", m)
	}
}

// A script restarts its replicas next, and they must not join a load of the bad revision.
func TestUseReturnsOnlyOnceTheNameHasChanged(t *testing.T) {
	t.Parallel()
	for _, where := range []string{"node", "fleet"} {
		t.Run(where, func(t *testing.T) {
			t.Parallel()
			origin, hints := newOrigin(t), startHints(t)
			n := hints.join(origin, "a")[0]
			origin.PutModel("m", twoShards(2*MiB, 1))
			n.run("prewarm", "m", "--wait")
			use := []string{"use", "m@" + n.model("m").Revision}
			if where == "fleet" {
				use = append(use, "--hints", hints.url)
			}
			origin.PutModel("m", twoShards(2*MiB, 2))
			n.run("pull", "m")
			n.mustRead("m/"+shard1, twoShards(2*MiB, 2)[shard1]) // This loader crashes between its shards.
			n.run(use...)
			n.mustReadModel("m", twoShards(2*MiB, 1))
		})
	}
}

func TestAHubModelRollsBack(t *testing.T) {
	t.Parallel()
	hub, hints := hubstub.Start(t), startHints(t)
	join := func(name string) *node {
		n := hubNode(t, hub, "--node", name, "--listen", "127.0.0.1:0", "--hints", hints.url)
		n.env = append(n.env, "STOKE_TOKEN_FILE="+hints.tokenFile)
		eventually(t, name+" has reported", n.start().reporting)
		return n
	}
	unseen := hub.Commit("org/m", "main", twoShards(2*MiB, 0))
	commit := hub.Commit("org/m", "main", twoShards(2*MiB, 1))
	a := join("a")
	a.run("pull", "org/m")
	old := a.model("org/m").Revision
	hub.Commit("org/m", "main", twoShards(2*MiB, 2))
	a.run("pull", "org/m")

	a.run("prewarm", "org/m@"+commit, "--wait", "--hints", hints.url)
	a.fails(1, []string{"use", "org/m@" + unseen}, "a model of its own")
	a.fails(1, []string{"use", "org/m@" + unseen, "--hints", hints.url}, "stoke ls --hints")
	expectWords(t, a.run("use", "org/m@"+commit[:8]), old[:12])
	a.run("use", "org/m@"+old, "--hints", hints.url)
	join("b").mustReadModel("org/m", twoShards(2*MiB, 1))
}

func TestALoadThatHasReadOnlyItsConfigKeepsItsRevision(t *testing.T) {
	origin := newOrigin(t)
	origin.PutModel("m", twoShards(2*MiB, 1))
	n := serve(t, origin)
	n.run("pull", "m")
	use := n.command(t.Context(), "use", "m@"+n.model("m").Revision)
	latest := twoShards(2*MiB, 2)
	origin.PutModel("m", latest)
	n.run("pull", "m")

	n.mustRead("m/config.json", latest["config.json"])
	check(t, use.Start())
	eventually(t, "the choice is in force", func() bool { return n.model("m").Chosen })
	time.Sleep(100 * time.Millisecond) // The loader builds its layers.
	n.mustRead("m/"+shard1, latest[shard1])
	check(t, use.Wait())
}
