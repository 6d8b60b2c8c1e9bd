//go:build real

package e2e

import (
	"strings"
	"testing"
)

// One process runs every case, because its imports take longer than they do.
func TestRealClientBuildsWhatFromPretrainedDoes(t *testing.T) {
	source := scratch(t)
	n := newNode(t, "", "--source", "file://"+source, "--metadata-ttl", "1ms").start()
	t.Setenv("STOKE_SOCKET", n.socket)
	t.Setenv("HF_HOME", scratch(t))
	program(t, "python", "testdata/attach_models.py", source, n.mount, stoke)
}

func TestRealPublishKeepsLayouts(t *testing.T) {
	n := serve(t, oneModel(t), "--no-mount")
	t.Setenv("STOKE_SOCKET", n.socket)
	program(t, "python", "testdata/publish.py")
}

func TestRealClientWaitsForKernelsBeforeItUnmaps(t *testing.T) {
	origin, driver := newOrigin(t), fakeCUDA(t)
	origin.Put("m/w.safetensors", weightsFile(2*MiB, 1))
	n := newNode(t, origin.URL, "--no-mount")
	n.env = append(n.env, driver)
	n.start()
	name, value, _ := strings.Cut(driver, "=")
	t.Setenv(name, value)
	t.Setenv("FAKE_CUDA_LIVE", scratch(t)+"/live")
	t.Setenv("STOKE_SOCKET", n.socket)
	program(t, "python", "testdata/attach_kernel.py")
	n.awaitResidents("m GPU 0")
}

func TestRealClientFindsAVolumesSocket(t *testing.T) {
	origin := oneModel(t)
	origin.Put("other/w.safetensors", weightsFile(MiB, 2))
	k := newKubelet(t, origin)
	k.pod("first one", "ours", "other")
	k.pod("second", "ours", "m")
	const script = `import stoke, sys, torch
from safetensors.torch import load_file
for model, folder in (("m", "second"), (sys.argv[1] + "/first one", "first one"), (sys.argv[1] + "/second/w.safetensors", "second")):
    got, want = stoke.attach(model, "cpu"), load_file(f"{sys.argv[1]}/{folder}/w.safetensors")
    assert got.keys() == want.keys() and all(torch.equal(got[k].view(torch.uint8), want[k].view(torch.uint8)) for k in want)`
	program(t, "python", "-c", script, k.pods)
}

func TestRealGPUCheckPassesInRAM(t *testing.T) {
	out := program(t, "python", "../python/gpu_check.py", "--device", "cpu", "--mib", "16", "--binary", stoke)
	for _, want := range []string{"ok  attach", "ok  publish", "ok  build_model", "ok  a kernel", "not run  demotion"} {
		if !strings.Contains(out, want) {
			t.Errorf("it lacks %q:\n%s", want, out)
		}
	}
}
