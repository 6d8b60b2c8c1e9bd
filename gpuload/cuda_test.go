//go:build cgo

package gpuload

import (
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"

	"stoke.dev/stoke/internal/sim/synth"
)

func TestMain(m *testing.M) {
	dir, err := os.MkdirTemp("", "fakecuda-")
	if err != nil {
		panic(err)
	}
	defer os.RemoveAll(dir)
	cudaLibrary = dir + "/libcuda.so.1"
	if out, err := exec.Command("cc", "-shared", "-fPIC", "-o", cudaLibrary, "testdata/fakecuda.c").CombinedOutput(); err != nil {
		panic(string(out))
	}
	os.Setenv("FAKE_CUDA_LIVE", dir+"/live")
	m.Run()
}

func expectNoLeak(t *testing.T) {
	t.Helper()
	if live, _ := os.ReadFile(os.Getenv("FAKE_CUDA_LIVE")); len(live) > 0 && string(live) != "0" {
		t.Errorf("%s things are still allocated", live)
	}
}

// gpuManager has 32 MiB on each of the fake driver's two devices.
func gpuManager(t *testing.T, hostBudget int64) *Manager {
	t.Cleanup(func() { expectNoLeak(t) })
	return newManager(t, hostBudget)
}

func TestLoadsOntoEachGPU(t *testing.T) {
	m, files := gpuManager(t, 0), synth.Llama(synth.Spec{Size: 24 * mib, Shards: 3})
	checkLoad(t, m, request("m", "cuda:1", files), files)
	checkLoad(t, m, request("m", "MIG-A0A0A0A0-a0a0-a0a0-a0a0-a0a0a0a0a0a0", nil), files) // From the other GPU.
	checkLoad(t, m, request("odd", "cuda:0", odd), odd)
	expectError(t, m.CheckDevice("cuda:2"), "no device")
}

// Four ranks share each device's stages, which one arena makes and another may free.
func TestRanksLoadOntoTheGPUsTogether(t *testing.T) {
	g := newRig(t, twoShards())
	g.Manager = gpuManager(t, 0)
	eachRank(func(rank int) { g.mustLoad(g.request(fmt.Sprint("cuda:", rank%2), Slicing{Rank: rank, Ranks: 8})) })
}

func TestEvictionGoesFromGPUToRAMToDisk(t *testing.T) {
	m := gpuManager(t, 30*mib)
	for i, want := range []string{"a@GPU", "a@cpu b@GPU", "b@cpu c@GPU"} {
		attach(t, m, request("abc"[i:i+1], "cuda:0", ofSize(int64(20+i)*mib))).Release()
		if got := where(m); got != want {
			t.Errorf("got %s; want %s", got, want)
		}
	}
	checkLoad(t, m, request("b", Host, nil), ofSize(21*mib))
}

func TestIdleModelsGiveWayUnderPressure(t *testing.T) {
	m := gpuManager(t, 30*mib)
	attach(t, m, request("idle", "cuda:0", ofSize(mib))).Release()
	attach(t, m, request("elsewhere", "cuda:1", ofSize(mib))).Release()
	busy := attach(t, m, request("busy", "cuda:0", ofSize(mib)))
	defer busy.Release()
	for _, c := range []struct {
		free *int64
		want string
	}{{nil, "idle@GPU"}, {new(int64(32 * mib)), "idle@GPU"}, {new(int64(0)), "idle@cpu"}} {
		m.Relieve(&Inventory{read: func() []Device { return []Device{{UUID: busy.Device, TotalBytes: 64 * mib, FreeBytes: c.free}} }}, 20)
		if got := where(m); got != "busy@GPU elsewhere@GPU "+c.want {
			t.Errorf("got %s", got)
		}
	}
}

func TestEveryDriverErrorFreesEverything(t *testing.T) {
	header, _ := os.ReadFile("cuda_driver.h")
	unfailing := regexp.MustCompile(`Error|Pop|Release|Free|Unregister|Unmap|Destroy|Import|DtoH`) // Clean-up, and what a load does not call.
	for _, call := range regexp.MustCompile(`X\(cu\w+, (\w+)`).FindAllStringSubmatch(string(header), -1) {
		if symbol := call[1]; !unfailing.MatchString(symbol) {
			t.Run(symbol, func(t *testing.T) {
				t.Setenv("FAKE_CUDA_FAIL", symbol)
				m := gpuManager(t, 0)
				_, err := m.Attach(t.Context(), request("m", "cuda:0", ofSize(9*mib)))
				expectError(t, err, "CUDA could not")
				if where(m) != "" {
					t.Errorf("left %s", where(m))
				}
			})
		}
	}
	if !strings.Contains(string(header), "X(cuInit, cuInit") {
		t.Error("the header has changed its form, and no call was tested")
	}
}
