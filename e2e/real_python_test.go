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
