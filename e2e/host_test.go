package e2e

import (
	"context"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	registration "k8s.io/kubelet/pkg/apis/pluginregistration/v1"

	"stoke.dev/stoke/internal/sim/synth"
	"stoke.dev/stoke/internal/util/child"
)

func freeOn(t *testing.T, disk string) int64 {
	var st syscall.Statfs_t
	check(t, syscall.Statfs(disk, &st))
	return int64(st.Bavail) * st.Bsize
}

func TestEachDiskKeepsItsMinFree(t *testing.T) {
	t.Parallel()
	origin := newOrigin(t)
	small, large := mountImage(t, scratch(t)+"/image", "64M"), mountImage(t, scratch(t)+"/image", "256M")
	n := newNode(t, origin.URL, "--cache-disk", small+"/c", "--cache-disk", large+"/c", "--cache-size", "100%")
	n.fails(1, append([]string{"serve", "--min-free", "1GiB"}, n.flags...), "--min-free", "lower it")
	n.fails(2, []string{"serve", "--min-free", "15"}, "15%")

	n.start("--min-free", "24MiB")
	for i := range 10 {
		origin.PutModel(fmt.Sprint("m/", i), synth.Llama(synth.Spec{Size: 8 * MiB, Shards: 2, Seed: uint64(i)}))
		n.run("pull", fmt.Sprint("m/", i))
	}
	if free := freeOn(t, small); free < 23*MiB || free > 36*MiB {
		t.Errorf("%d MiB are free", free/MiB)
	}
	shell(t, `fallocate --length 16M "$1/others"`, small) // The other disk has room for all.
	eventually(t, "the cache has made way", func() bool { return freeOn(t, small) >= 24*MiB })
}

func TestTheRAMTierFollowsTheCgroup(t *testing.T) {
	t.Parallel()
	origin := newOrigin(t)
	origin.Put("m/w.safetensors", weightsFile(600*MiB, 1))
	cgroup := cappedCgroup(t, 512*MiB)
	for size, budget := range map[string]string{"25%": "budget is 128 MiB", "8GiB": "budget is 256 MiB"} {
		n := newNode(t, origin.URL, "--no-mount", "--prefetch", "off")
		inCgroup := exec.Command("sh", "-c", `echo $$ >"$0/cgroup.procs"; exec "$@"`, cgroup, stoke, "serve", "--no-mount", "--memory-size", size)
		inCgroup.Env = n.command(context.Background()).Env
		var err error
		n.process, err = child.Start(inCgroup)
		check(t, err)
		check(t, n.process.Ready(t.Context(), func() bool { return n.logged("serving") > 0 }))
		n.fails(1, []string{"gpu", "load", "m", "--device", "cpu"}, budget)
		n.stop()
	}
}

func TestTheSocketGetsItsGroup(t *testing.T) {
	t.Parallel()
	needRoot(t)
	n := newNode(t, newOrigin(t).URL, "--no-mount")
	n.fails(2, []string{"serve", "--socket-group", "no-such-group"}, "no-such-group", "groupadd")
	n.start("--socket-group", "4321")
	if got := shell(t, `stat -c '%g %a' "$1"`, n.socket); got != "4321 660\n" {
		t.Errorf("the socket has %q", got)
	}
}

func TestADaemonWaitsForALateKeeper(t *testing.T) {
	t.Parallel()
	n := newNode(t, oneModel(t).URL)
	n.spawn("--keeper", n.socket+".keeper", "--keeper-timeout", "5m")
	check(t, n.process.Ready(t.Context(), func() bool { return n.logged("waiting for the keeper") > 0 }))
	n.keep()
	check(t, n.process.Ready(t.Context(), func() bool { return n.logged("serving") > 0 }))
	n.mustRead("m/w.safetensors", weightsFile(4*MiB, 1))
	n.stop()
}

func TestADriverThatTheKubeletRefusedIsOfferedAgain(t *testing.T) {
	t.Parallel()
	socket := scratch(t) + "/plugins_registry/csi.sock"
	n := newNode(t, newOrigin(t).URL, "--csi-socket", socket)
	url := n.listen()
	n.start()
	expectReady := func(want int, words string) {
		t.Helper()
		if status, _, body := ask(t, "GET "+url+"/readyz"); status != want || !strings.Contains(string(body), words) {
			t.Errorf("/readyz gave %d %s", status, body)
		}
	}
	tell := func(verdict *registration.RegistrationStatus) {
		conn, err := grpc.NewClient("unix://"+socket, grpc.WithTransportCredentials(insecure.NewCredentials()))
		check(t, err)
		defer conn.Close()
		_, err = registration.NewRegistrationClient(conn).NotifyRegistrationStatus(t.Context(), verdict, grpc.WaitForReady(true))
		check(t, err)
	}
	expectReady(http.StatusServiceUnavailable, "has not registered")

	first, err := os.Stat(socket)
	check(t, err)
	tell(&registration.RegistrationStatus{Error: "the API server is away"})
	expectReady(http.StatusServiceUnavailable, "the API server is away")
	eventually(t, "the socket is a new one", func() bool {
		now, err := os.Stat(socket)
		return err == nil && now.ModTime().After(first.ModTime())
	})
	tell(&registration.RegistrationStatus{PluginRegistered: true})
	expectReady(http.StatusOK, "ok")
}

func TestReadsWorkOnADiskThatOthersHaveFilledPastMinFree(t *testing.T) {
	t.Parallel()
	origin, file, disk := newOrigin(t), synth.Noise(96*MiB, 1), mountImage(t, scratch(t)+"/image", "2G")
	origin.Put("m/w", file)
	shell(t, `fallocate --length 1600M "$1/others"`, disk)
	before := freeOn(t, disk)
	n := serve(t, origin, "--cache-dir", disk+"/c", "--min-free", "25%", "--read-timeout", "10s")
	n.mustRead("m/w", file)
	if taken := before - freeOn(t, disk); taken > 44*MiB {
		t.Errorf("the cache has taken %d MiB", taken/MiB)
	}
}
