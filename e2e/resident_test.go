package e2e

import (
	"fmt"
	"io"
	"net"
	"os/exec"
	"strings"
	"testing"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/bench"
	"stoke.dev/stoke/internal/sim/synth"
	"stoke.dev/stoke/internal/util/child"
)

// fakeCUDA builds the test driver, and gives the setting that has a process load it.
func fakeCUDA(t *testing.T) string {
	dir := scratch(t)
	shell(t, `cc -shared -fPIC -o "$1/libcuda.so.1" ../gpuload/testdata/fakecuda.c`, dir)
	return "LD_LIBRARY_PATH=" + dir
}

func (n *node) awaitResidents(want string) {
	n.t.Helper()
	eventually(n.t, "the residents are "+want, func() bool {
		var list []string
		for _, r := range n.status().Residents {
			list = append(list, fmt.Sprint(r.Model, " ", r.Device[:3], " ", r.Leases, map[bool]string{true: " external"}[r.External]))
		}
		return strings.Join(list, ", ") == want
	})
}

func TestTiersReachTheHintService(t *testing.T) {
	t.Parallel()
	origin, hints, file := newOrigin(t), startHints(t), weightsFile(12*MiB, 1)
	origin.Put("m/w.safetensors", file)
	n := newNode(t, origin.URL, "--node", "a", "--hints", hints.url, "--token-file", hints.tokenFile, "--no-mount")
	n.env = append(n.env, fakeCUDA(t))
	n.start().run("pull", "m", "--to", "memory")
	hints.await("m", "a=memory")
	n.run("gpu", "load", "m")
	hints.await("m", "a=gpu")

	a, err := n.Attach(t.Context(), api.ResidentRequest{Model: "m", Device: "cpu"})
	check(t, err)
	if last, _ := io.ReadAll(io.NewSectionReader(a.File, 11*MiB, MiB)); len(last) != MiB || !file.Matches(last, file.Size-MiB) {
		t.Error("the last tensor is wrong")
	}
	n.fails(1, []string{"gpu", "unload", "m"}, "in use")
	n.fails(1, []string{"evict", "m"}, "in use")
	a.Close()
	n.awaitResidents("m cpu 0, m GPU 0")
	n.run("gpu", "unload", "m")
	hints.await("m", "a=disk")

	other, err := child.Start(exec.Command("sleep", "1000"))
	check(t, err)
	defer other.Kill()
	n.run("gpu", "declare", "m", "--pid", fmt.Sprint(other.PID()))
	hints.await("m", "a=gpu")
	other.Kill()
	hints.await("m", "a=disk")
}

func TestAPublisherThatDiesLeavesNothing(t *testing.T) {
	t.Parallel()
	origin := newOrigin(t)
	origin.Put("m/w", text("w"))
	n := serve(t, origin)
	conn, err := net.Dial("unix", n.socket)
	check(t, err)
	const body = `{"model":"m","device":"cpu","variant":"v","tensors":[{"name":"t","dtype":"U8","shape":[9]}]}`
	fmt.Fprintf(conn, "POST /v1/publish HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%s", len(body), body)
	n.awaitResidents("m cpu 1")
	conn.Close()
	n.awaitResidents("")
}

func TestWhatCannotBeResidentIsRefused(t *testing.T) {
	t.Parallel()
	origin := newOrigin(t)
	origin.PutModel("m", synth.Llama(synth.Spec{Size: 8 * MiB, Shards: 2}))
	origin.Put("big/w.safetensors", weightsFile(20*MiB, 1))
	origin.Put("lfs/w.safetensors", text("version https://git-lfs.github.com/spec/v1\n"))
	n := newNode(t, origin.URL, "--memory-size", "16MiB")
	n.env = append(n.env, "CUDA_VISIBLE_DEVICES=", "STOKE_GPUS=auto")
	n.start().run("gpu", "load", "m", "--device", "cpu")
	n.fails(1, []string{"gpu", "load", "big", "--device", "cpu"}, "20 MiB", "16 MiB", "--memory-size")
	n.fails(1, []string{"pull", "lfs", "--to", "memory"}, "w.safetensors", "Git LFS")
	n.fails(1, []string{"pull", "m", "--to", "gpu"}, "no usable GPU")
	var report bench.Report
	n.runJSON(&report, "bench", "m", "--state", "memory,gpu")
	if len(report.Results) != 1 || !report.Results[0].Checked || len(report.Notes) != 1 {
		t.Errorf("got %+v", report)
	}
	n.awaitResidents("m cpu 0")
}
