package e2e

import (
	"errors"
	"os"
	"testing"
)

// Each event comes between two shards, when the source has a newer revision.
func TestNothingBetweenShardsSwitchesALoadsRevision(t *testing.T) {
	t.Parallel()
	loseRecords := func(n *node) { // As a crash straight after the model's first open does.
		n.kill()
		check(n.t, errors.Join(os.Remove(n.cache+"/models.db"), os.Remove(n.cache+"/catalog.db")))
		n.start()
	}
	cases := map[string]func(n *node, first *os.File){
		"evict":              func(n *node, first *os.File) { first.Close(); n.run("evict", "m") },
		"crash, shard open":  func(n *node, _ *os.File) { loseRecords(n); n.quiet() },
		"crash, then a pull": func(n *node, first *os.File) { first.Close(); loseRecords(n); n.run("pull", "m") },
	}
	for name, event := range cases {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			origin, old, next := newOrigin(t), twoShards(4*MiB, 0), twoShards(4*MiB, 1)
			origin.PutModel("m", old)
			n := newNode(t, origin.URL, "--metadata-ttl", "0")
			n.keep()
			n.start().run("pull", "m")
			first := n.open("m/" + shard1)
			check(t, compare(first, old[shard1], 0, old[shard1].Size))
			origin.PutModel("m", next)
			event(n, first)
			if err := compareFile(n.path("m/"+shard2), old[shard2]); errors.Is(err, errWrongBytes) {
				t.Errorf("the second shard is of another revision: %v", err)
			}
		})
	}
}
