package e2e

import (
	"strings"
	"testing"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/sim/synth"
)

// firstRelease cut subfolders out of a model, so its revisions name less than today's.
const firstRelease = "796c709"

func TestNamesOfTheFirstReleaseOpenThoughTheirTreesHaveGrown(t *testing.T) {
	t.Parallel()
	origin := newOrigin(t)
	trees := map[string]synth.Model{"embedder": wholeFolders["embedder"], "triton": wholeFolders["triton"], "base": folderOf(everything)}
	for name, files := range trees {
		origin.PutModel(name, files)
	}
	only := func(name, files string) synth.Model {
		kept := synth.Model{}
		for _, file := range strings.Fields(files) {
			kept[file] = trees[name][file]
		}
		return kept
	}
	// What that release's pull took of each name.
	pulled := map[string]synth.Model{
		"embedder":         only("embedder", "modules.json config.json model.safetensors"),
		"embedder/2_Dense": {"model.safetensors": trees["embedder"]["2_Dense/model.safetensors"]},
		"triton":           only("triton", "config.pbtxt"),
		"triton/1":         {"model.onnx": trees["triton"]["1/model.onnx"]},
		"base":             only("base", "config.json tokenizer.json model.safetensors"),
	}
	n := newNode(t, origin.URL, "--read-timeout", "5s").startAs(firstRelease)
	revisions := map[string]string{}
	for name := range pulled {
		revisions[name] = name + "@" + n.pull(name, "--pin").Revision
	}
	n.run("pin", revisions["embedder"])
	n.run("pull", "base/adapters/a", "--pin")
	n.stop()

	opensWhole := func(n *node) {
		t.Helper()
		for name, files := range pulled {
			n.mustReadModel(name, files)
			n.mustReadModel(revisions[name], files)
		}
		if got := n.names(revisions["embedder"]); got != "config.json,model.safetensors,modules.json" {
			t.Errorf("the old revision now has %s", got)
		}
	}
	stillPinned := func() {
		t.Helper()
		for _, name := range []string{"embedder", "embedder/2_Dense", "triton", "triton/1", "base", "base/adapters/a"} {
			n.fails(1, []string{"evict", name}, "pinned")
		}
	}

	origin.Close()
	for range 2 { // Also as today's daemon leaves it.
		n.start()
		opensWhole(n)
		n.mustRead("base/adapters/a/adapter_model.safetensors", trees["base"]["adapters/a/adapter_model.safetensors"])
		if got := n.attachedNames("base"); got != "model.safetensors" {
			t.Errorf("the base model attaches %s", got)
		}
		stillPinned()
		n.stop()
	}

	// With its source back, the pin follows to the whole tree, and no byte is fetched again.
	check(t, origin.Restart())
	origin.Reset()
	n.start()
	if m := n.model("embedder"); m.Tier != api.TierPartial || !m.Pinned || "embedder@"+m.Revision == revisions["embedder"] {
		t.Errorf("the model that lacks a module is %+v", m)
	}
	n.run("pull", "embedder", "triton")
	if _, sent := origin.Sent(""); sent != trees["embedder"]["1_Pooling/config.json"].Size {
		t.Errorf("%d bytes were fetched", sent)
	}
	opensWhole(n)
	stillPinned()
	n.run("unpin", "base/adapters/a")
	n.run("evict", "base/adapters/a")

	// The names are in scripts, which also run on nodes that never had that release.
	opensWhole(serve(t, origin))
}
