package e2e

import (
	"os"
	"testing"

	"stoke.dev/stoke/internal/sim/hubstub"
	"stoke.dev/stoke/internal/sim/synth"
)

func gatedHub(t *testing.T, files synth.Model) *hubstub.Hub {
	hub := hubstub.Start(t)
	hub.Commit("org/m", "main", files)
	hub.Set(hubstub.Settings{Gated: map[string]bool{"org/m": true}})
	return hub
}

func TestACachedGatedRepoOutlivesItsToken(t *testing.T) {
	t.Parallel()
	files := twoShards(4*MiB, 0)
	n := hubNode(t, gatedHub(t, files))
	n.env = append(n.env, "HF_TOKEN="+hubstub.Token)
	n.start().run("pull", "org/m")
	n.stop()
	n.env = append(n.env, "HF_TOKEN=")
	n.start().mustReadModel("org/m", files)
}

func TestAListingWithoutHashesIsNotTrustedForTheTTL(t *testing.T) {
	t.Parallel()
	n := hubNode(t, gatedHub(t, twoShards(4*MiB, 0)), "--metadata-ttl", "1h").start()
	starred := n.model("org/m").Revision
	shell(t, `mkdir "$1"; echo "$2" >"$1/token"`, n.cache+".home", hubstub.Token)
	eventually(t, "the hashes show", func() bool {
		_, err := os.Stat(n.path("org/m/" + shard1))
		return err == nil && n.model("org/m").Revision != starred
	})
}
