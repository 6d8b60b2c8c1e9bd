package e2e

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"strings"
	"syscall"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/client"
	"stoke.dev/stoke/internal/sim/synth"
)

// pod makes a volume with attach, and gives the client of its socket.
func (k *kubelet) pod(volume, namespace, model string) *client.Node {
	k.t.Helper()
	k.namespace, k.attach = namespace, "true"
	check(k.t, k.publish(volume, model))
	return client.NewNode(k.socketOf(volume))
}

func (k *kubelet) socketOf(volume string) string { return k.pods + "/" + volume + "/.stoke.sock" }

func expectLastTensor(t *testing.T, node *client.Node, req api.ResidentRequest, file synth.Content) {
	t.Helper()
	a, err := node.Attach(t.Context(), req)
	check(t, err)
	defer a.Close()
	last, _ := io.ReadAll(io.NewSectionReader(a.File, a.Tensors[len(a.Tensors)-1].Offset, MiB))
	if len(last) != MiB || !file.Matches(last, file.Size-MiB) {
		t.Errorf("the last tensor of %q is wrong", req.Model)
	}
}

func inRAM(model string) api.ResidentRequest { return api.ResidentRequest{Model: model, Device: "cpu"} }

func expectRefusal(t *testing.T, node *client.Node, req api.ResidentRequest, want int) {
	t.Helper()
	a, err := node.Attach(t.Context(), req)
	if err == nil {
		a.Close()
	}
	if !hasStatus(err, want) {
		t.Errorf("%+v gave %v; want %d", req, err, want)
	}
}

func publishAt(t *testing.T, socket, variant string) {
	t.Helper()
	conn, err := net.Dial("unix", socket)
	check(t, err)
	defer conn.Close()
	body := `{"model":"m","device":"cpu","variant":"` + variant + `","tensors":[{"name":"t","dtype":"U8","shape":[9]}]}`
	fmt.Fprintf(conn, "POST /v1/publish HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%s", len(body), body)
	_, err = conn.Read(make([]byte, 1))
	check(t, err)
	fmt.Fprint(conn, "commit\ndone\n")
	if answer, _ := io.ReadAll(conn); !strings.HasSuffix(string(answer), "{}\n") {
		t.Fatalf("the publish gave %s", answer)
	}
}

func TestAVolumesSocketReachesOnlyItsRevision(t *testing.T) {
	t.Parallel()
	origin, old := newOrigin(t), weightsFile(2*MiB, 1)
	for _, name := range []string{"m", "m2", "secret"} {
		origin.Put(name+"/w.safetensors", old)
	}
	origin.Put("m/tokenizer/vocab.txt", text("words"))
	k := newKubelet(t, origin, "--metadata-ttl", "0")
	k.stop()
	k.keep()
	k.start()
	pod := k.pod("v", "ours", "m")
	k.awaitDisk("m")
	first := k.model("m").Revision
	origin.Put("m/w.safetensors", weightsFile(2*MiB, 2))
	k.run("pull", "m")

	for range 2 { // Again after a crash, with no call from the kubelet.
		check(t, compareFile(k.pods+"/v/w.safetensors", old))
		check(t, compareFile(k.pods+"/v/tokenizer/vocab.txt", text("words")))
		for _, name := range []string{"m", "m/", "m@" + first, "m/w.safetensors", "", ".", "./w.safetensors"} {
			expectLastTensor(t, pod, inRAM(name), old)
		}
		k.kill()
		k.start()
	}
	origin.Reset()
	newer := "m@" + k.model("m").Revision
	for _, name := range []string{"secret", "m2", "absent", "m/../secret", "./../secret", "..", k.mount + "/secret", newer} {
		expectRefusal(t, pod, inRAM(name), http.StatusForbidden)
	}
	for _, r := range origin.Requests() {
		if strings.Contains(fmt.Sprint(r), "secret") {
			t.Errorf("the source was asked %+v", r)
		}
	}
	if _, err := pod.Status(t.Context()); !hasStatus(err, http.StatusForbidden) {
		t.Errorf("status gave %v", err)
	}
	if _, err := pod.Evict(t.Context(), "m"); !hasStatus(err, http.StatusForbidden) {
		t.Errorf("evict gave %v", err)
	}

	check(t, k.publish("v", "m"))
	if len(k.mounts()) != 2 {
		t.Errorf("the mounts are %q", k.mounts())
	}
	k.unpublish("v")
	if len(k.mounts()) > 0 || k.status().Cache.Pinned > 0 {
		t.Errorf("left %q and %d pins", k.mounts(), k.status().Cache.Pinned)
	}
}

func TestNamespacesShareOnlyWhatNobodyCanChange(t *testing.T) {
	t.Parallel()
	k := newKubelet(t, oneModel(t))
	k.stop()
	k.env = append(k.env, fakeCUDA(t))
	k.start()
	ours, alsoOurs, theirs := k.pod("a", "ours", "m"), k.pod("b", "ours", "m"), k.pod("c", "theirs", "m")
	owners := func() (list []string) {
		for _, r := range k.status().Residents {
			list = append(list, r.Device[:3]+":"+r.Namespace+":"+r.Variant)
		}
		return list
	}
	expectOwners := func(want string) {
		t.Helper()
		eventually(t, "the leases have ended", func() bool { return !strings.Contains(k.run("gpu", "ls"), " 1 lease") })
		if got := strings.Join(owners(), " "); got != want {
			t.Errorf("the arenas are %s; want %s", got, want)
		}
	}

	k.run("gpu", "load", "m")
	for _, pod := range []*client.Node{ours, alsoOurs, theirs} {
		expectLastTensor(t, pod, api.ResidentRequest{Model: "m", Device: "cuda:0"}, weightsFile(4*MiB, 1))
		expectLastTensor(t, pod, inRAM("m"), weightsFile(4*MiB, 1))
	}
	expectOwners("GPU:ours: cpu:: GPU:theirs:")

	publishAt(t, k.socketOf("a"), "fp8")
	variant := api.ResidentRequest{Model: "m", Device: "cpu", Variant: "fp8"}
	_, err := alsoOurs.Load(t.Context(), variant)
	check(t, err)
	expectRefusal(t, theirs, variant, http.StatusNotFound)
	expectRefusal(t, k.Node, variant, http.StatusNotFound)
	publishAt(t, k.socketOf("c"), "fp8")
	expectOwners("GPU:ours: cpu:: GPU:theirs: cpu:ours:fp8 cpu:theirs:fp8")

	_, err = theirs.Unload(t.Context(), api.ResidentRequest{Model: "m"})
	check(t, err)
	expectOwners("GPU:ours: cpu:: cpu:ours:fp8")
}

func TestTheSocketsOfOddVolumes(t *testing.T) {
	t.Parallel()
	origin := newOrigin(t)
	files := map[string]synth.Content{
		"lone.safetensors": weightsFile(MiB, 1), "two/a/w.safetensors": weightsFile(MiB, 2), "two/b/w.safetensors": weightsFile(MiB, 3),
	}
	for key, content := range files {
		origin.Put(key, content)
	}
	k := newKubelet(t, origin)
	for model, key := range map[string]string{"lone.safetensors": "lone.safetensors", "two/a/w.safetensors": "two/a/w.safetensors"} {
		pod := k.pod("v", "ours", model)
		for _, name := range []string{model, ".", "./" + key[strings.LastIndexByte(key, '/')+1:]} {
			expectLastTensor(t, pod, inRAM(name), files[key])
		}
		expectRefusal(t, pod, inRAM("two/b"), http.StatusForbidden)
		k.unpublish("v")
	}

	for _, wrong := range [][2]string{{"ours", "yes please"}, {"", "true"}} {
		k.namespace, k.attach = wrong[0], wrong[1]
		if err := k.publish("v", "two/a"); status.Code(err) != codes.InvalidArgument {
			t.Errorf("%q gave %v", wrong, err)
		}
	}
}

func TestAVolumesSocketKeepsToItsLimitAndItsTenant(t *testing.T) {
	t.Parallel()
	config := writeFile(t, "tenants: {a: {prefixes: m, namespaces: [ours]}}")
	k := newKubelet(t, oneModel(t), "--config", config)
	greedy, other := k.pod("a", "ours", "m"), k.pod("b", "ours", "m")
	publishAt(t, k.socketOf("b"), "fp8")
	for range 64 {
		a, err := greedy.Attach(t.Context(), inRAM("m"))
		check(t, err)
		defer a.Close()
	}
	expectRefusal(t, greedy, inRAM("m"), http.StatusTooManyRequests)
	expectLastTensor(t, other, inRAM("m"), weightsFile(4*MiB, 1))

	check(t, os.WriteFile(config, []byte("tenants: {a: {prefixes: m}}"), 0o600))
	check(t, syscall.Kill(k.process.PID(), syscall.SIGHUP))
	eventually(t, "the tenants are reloaded", func() bool { return k.logged("reloaded") > 0 })
	expectRefusal(t, other, inRAM("m"), http.StatusForbidden)
}

func TestALinkInPlaceOfTheSocketIsNotFollowed(t *testing.T) {
	t.Parallel()
	k, outside := newKubelet(t, oneModel(t)), writeFile(t, "the node's")
	check(t, os.Chmod(outside, 0o600))
	pod := k.pod("v", "ours", "m")
	k.stop()
	shell(t, `ln -sf "$1" "$2"`, outside, k.socketOf("v"))
	k.start()
	expectLastTensor(t, pod, inRAM("m"), weightsFile(4*MiB, 1))
	if got := shell(t, `stat -c %a "$1"; cat "$1"`, outside); got != "600\nthe node's" {
		t.Errorf("the file is now %q", got)
	}
}

func TestAPinEndsWhenTheKubeletHasLostItsPod(t *testing.T) {
	t.Parallel()
	k := newKubelet(t, oneModel(t))
	check(t, k.publish("kept", "m"))
	k.pod("lost", "ours", "m")
	k.pod("idle", "ours", "m")
	k.stop()
	k.unmountAll() // As at a reboot.
	check(t, os.Remove(k.pods+"/lost"))
	if volumes := k.start().model("m").Volumes; volumes != 2 {
		t.Errorf("%d volumes have pins", volumes)
	}
	k.unpublish("idle")
}

func TestACopyThatLeavesAGPUIsNotHeldTwiceInRAM(t *testing.T) {
	t.Parallel()
	k := newKubelet(t, oneModel(t))
	k.stop()
	driver := k.useDriverIn()
	installFakeDriver(t, driver)
	k.start()
	pod := k.pod("v", "ours", "m")
	pushOff := func() {
		expectLastTensor(t, pod, api.ResidentRequest{Model: "m", Device: "cuda:0"}, weightsFile(4*MiB, 1))
		evicted := k.logged("evicted an idle model")
		check(t, os.WriteFile(driver+"/full", nil, 0o600))
		eventually(t, "it has left the GPU", func() bool { return k.logged("evicted an idle model") > evicted })
		check(t, os.Remove(driver+"/full"))
	}

	pushOff()
	expectLastTensor(t, pod, inRAM("m"), weightsFile(4*MiB, 1))
	k.awaitResidents("m cpu 0")

	k.run("gpu", "unload", "m")
	k.run("gpu", "load", "m", "--device", "cpu")
	pushOff()
	k.awaitResidents("m cpu 0")
}
