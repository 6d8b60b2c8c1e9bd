package e2e

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/client"
	"stoke.dev/stoke/internal/sim/s3stub"
)

// installFakeDriver builds both of the test driver's libraries.
func installFakeDriver(t *testing.T, dir string) {
	shell(t, `mkdir -p "$1"; cc -shared -fPIC -o "$1/libcuda.so.1" ../gpuload/testdata/fakecuda.c
		cc -shared -fPIC -o "$1/libnvidia-ml.so.1" ../gpuload/testdata/fakenvml.c`, dir)
}

// useDriverIn gives the folder of the next daemon's driver, which is not there yet.
func (n *node) useDriverIn() (dir string) {
	dir = scratch(n.t) + "/driver"
	n.env = append(n.env, "LD_LIBRARY_PATH="+dir, "FAKE_NVML="+dir)
	return dir
}

// holders gives those of the daemon and its children that have a library mapped.
func (n *node) holders(library string) (pids []int) {
	all := []string{fmt.Sprint(n.process.PID())}
	lists, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/children", n.process.PID()))
	for _, list := range lists {
		children, _ := os.ReadFile(list) // Threads come and go.
		all = append(all, strings.Fields(string(children))...)
	}
	for _, pid := range all {
		if maps, _ := os.ReadFile("/proc/" + pid + "/maps"); strings.Contains(string(maps), library) {
			number, _ := strconv.Atoi(pid)
			pids = append(pids, number)
		}
	}
	return pids
}

func oneModel(t *testing.T) *s3stub.Server {
	origin := newOrigin(t)
	origin.Put("m/w.safetensors", weightsFile(4*MiB, 1))
	return origin
}

func TestALateDriverIsFoundAndHeldOnlyWhileNeeded(t *testing.T) {
	t.Parallel()
	n := newNode(t, oneModel(t).URL, "--no-mount")
	driver := n.useDriverIn()
	n.start().fails(1, []string{"gpu", "load", "m"}, "no usable GPU", "libcuda.so.1")
	eventually(t, "the list says why it is empty", func() bool { return strings.Contains(n.run("gpu", "ls"), "no NVIDIA driver") })

	installFakeDriver(t, driver)
	eventually(t, "the GPU is found with nobody asking", func() bool { return len(n.status().GPUs) == 1 })
	if g := n.status().GPUs[0]; g.Utilization == nil || *g.Utilization != 0 {
		t.Errorf("an idle GPU is %+v", g)
	}
	isLetGo := func() bool { return len(n.holders(driver)) == 0 }
	eventually(t, "the driver is let go", isLetGo)

	for range 2 {
		n.run("gpu", "load", "m")
		if len(n.holders("libcuda")) != 1 {
			t.Errorf("CUDA is held by %v", n.holders("libcuda"))
		}
		check(t, os.WriteFile(driver+"/full", nil, 0o600))
		n.awaitResidents("m cpu 0")
		check(t, os.Remove(driver+"/full"))
		eventually(t, "the driver is let go again", isLetGo)
		n.run("gpu", "unload", "m")
	}
}

func TestGPUsOffNeverOpensTheDriver(t *testing.T) {
	t.Parallel()
	n := newNode(t, oneModel(t).URL, "--no-mount", "--gpus", "off")
	installFakeDriver(t, n.useDriverIn())
	n.start().fails(1, []string{"gpu", "load", "m"}, "--gpus off")
	n.run("gpu", "load", "m", "--device", "cpu")
	if out := n.run("gpu", "ls"); !strings.Contains(out, "--gpus off") || len(n.status().GPUs) > 0 {
		t.Error(out)
	}
}

func TestNothingWaitsForAHungDriver(t *testing.T) {
	t.Parallel()
	k := newKubelet(t, oneModel(t))
	k.stop()
	driver, url := k.useDriverIn(), k.listen()
	installFakeDriver(t, driver)
	check(t, os.WriteFile(driver+"/hang", nil, 0o600))
	k.start()
	eventually(t, "the driver hangs", func() bool { return len(k.holders("libnvidia-ml")) == 1 })
	hung := k.holders("libnvidia-ml")[0]

	check(t, k.publish("v", "m"))
	k.run("gpu", "load", "m", "--device", "cpu")
	for _, route := range []string{"/readyz", "/metrics"} {
		if status, _, _ := ask(t, "GET "+url+route); status != http.StatusOK {
			t.Errorf("%s gave %d", route, status)
		}
	}
	if still := k.holders("libnvidia-ml"); len(still) != 1 || still[0] != hung {
		t.Errorf("the calls outlasted the hang: %v", still)
	}
	k.stop()
	eventually(t, "the helper ends with the daemon", func() bool {
		maps, _ := os.ReadFile(fmt.Sprintf("/proc/%d/maps", hung))
		return len(maps) == 0
	})
}

func TestArenasOutliveTheProcessThatHoldsTheDriver(t *testing.T) {
	t.Parallel()
	origin := oneModel(t)
	origin.Put("other/w.safetensors", weightsFile(MiB, 2))
	n := newNode(t, origin.URL, "--no-mount")
	n.env = append(n.env, fakeCUDA(t))
	n.start().run("gpu", "load", "m")
	helper := n.holders("libcuda")[0]
	check(t, syscall.Kill(helper, syscall.SIGKILL))
	eventually(t, "it has ended", func() bool { return syscall.Kill(helper, 0) != nil })

	expectLastTensor(t, client.NewNode(n.socket), api.ResidentRequest{Model: "m", Device: "cuda:0"}, weightsFile(4*MiB, 1))
	expectLastTensor(t, client.NewNode(n.socket), api.ResidentRequest{Model: "m", Device: "cpu"}, weightsFile(4*MiB, 1))
	n.run("gpu", "load", "other")
}

func TestAHungCUDAHoldsUpTheRAMTierOnlyForAWhile(t *testing.T) {
	t.Parallel()
	n := newNode(t, oneModel(t).URL, "--no-mount")
	n.env = append(n.env, fakeCUDA(t))
	n.start().run("gpu", "load", "m")
	check(t, syscall.Kill(n.holders("libcuda")[0], syscall.SIGSTOP))
	expectLastTensor(t, client.NewNode(n.socket), inRAM("m"), weightsFile(4*MiB, 1))
}
