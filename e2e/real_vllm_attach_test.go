//go:build real

package e2e

import (
	"slices"
	"testing"
)

func TestEngineServesFromTheMount(t *testing.T) {
	rig, source := newVLLMRig(t), scratch(t)
	want := rig.makeModel(source+"/llama", 0, 1)
	n := newNode(t, "", "--source", "file://"+source).start()
	port := freePort(t)
	env := slices.Concat(rig.podEnv(), vllmCacheEnv(t, scratch(t)))
	server := startVLLM(t, port, env, rig.serveArgs(n.path("llama"), port, "--enforce-eager"))
	server.mustGenerate(want)
	check(t, server.stop())
}
