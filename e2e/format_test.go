package e2e

import (
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/sim/synth"
)

var newFixture = flag.String("new-fixture", "", "write a cache folder of today's format to this .tar.gz")

// fixtureSource exists only while a fixture is written, so all that is read is from the cache.
const fixtureSource = "/var/tmp/stoke-fixture-source"

// counted is content that compresses, and whose pages all differ.
func counted(size int, name string) synth.Content {
	var data []byte
	for len(data) < size {
		data = fmt.Appendf(data, "%-4096s", fmt.Sprint(name, len(data)))
	}
	return synth.Bytes(data[:size])
}

var fixtureFiles = synth.Model{
	"org/whole/config.json": text("{}"), "org/whole/model.bin": counted(2*MiB+5, "whole"), "org/part/model.bin": counted(16*MiB, "part"),
}

func writeFixture(t *testing.T, path string) {
	defer os.RemoveAll(fixtureSource)
	for name, content := range fixtureFiles {
		name = filepath.Join(fixtureSource, name)
		check(t, os.MkdirAll(filepath.Dir(name), 0o755))
		check(t, os.WriteFile(name, content.Head, 0o644))
	}
	n := newNode(t, "", "--source", "file://"+fixtureSource, "--prefetch", "off").start()
	n.run("pull", "org/whole", "--pin")
	check(t, compare(n.open("org/part/model.bin"), fixtureFiles["org/part/model.bin"], 0, 1))
	n.quiet()
	n.stop()
	shell(t, `tar -cz --sparse --sort=name --owner=0 --group=0 --numeric-owner -f "$1" -C "$2" .`, path, n.cache)
}

// Each fixture was written by a release. None may ever be changed or removed.
func TestEveryEarlierCacheFolderOpens(t *testing.T) {
	t.Parallel()
	if *newFixture != "" {
		writeFixture(t, *newFixture)
	}
	fixtures, _ := filepath.Glob("testdata/cache-*.tar.gz")
	if len(fixtures) == 0 {
		t.Fatal("there is no fixture")
	}
	for _, fixture := range fixtures {
		n := newNode(t, "", "--source", "file://"+fixtureSource)
		shell(t, `mkdir "$2"; tar -xzf "$1" --no-same-owner -C "$2"`, fixture, n.cache)
		for range 2 { // Also as this version leaves it.
			n.start().mustRead("org/whole/model.bin", fixtureFiles["org/whole/model.bin"])
			n.mustRead("org/whole/config.json", text("{}"))
			check(t, compare(n.open("org/part/model.bin"), fixtureFiles["org/part/model.bin"], 0, MiB))
			var used api.Usage
			n.runJSON(&used, "usage")
			whole, part := n.model("org/whole"), n.model("org/part")
			if whole.Tier != api.TierDisk || !whole.Pinned || part.CachedBytes != 6*MiB || used.Tenants[0].FetchedBytes != 8*MiB+7 ||
				n.logged("damaged") > 0 {
				t.Errorf("%s has %+v, %+v and %+v", fixture, whole, part, used)
			}
			n.stop()
		}
	}
}
