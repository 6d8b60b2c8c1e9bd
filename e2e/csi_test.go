package e2e

import (
	"errors"
	"io/fs"
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"
	registration "k8s.io/kubelet/pkg/apis/pluginregistration/v1"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/sim/s3stub"
	"stoke.dev/stoke/internal/sim/synth"
)

// A kubelet calls a daemon's CSI driver as the real one would.
type kubelet struct {
	*node
	conn                       *grpc.ClientConn
	csiSocket, pods, namespace string
	attach, startCache         string // The attributes of the next volumes.
}

func newKubelet(t *testing.T, origin *s3stub.Server, flags ...string) *kubelet {
	needRoot(t)
	k := &kubelet{pods: scratch(t)}
	k.csiSocket = k.pods + "/csi.sock"
	k.node = serve(t, origin, append(flags, "--csi-socket", k.csiSocket)...)
	var err error
	k.conn, err = grpc.NewClient("unix://"+k.csiSocket, grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithDefaultCallOptions(grpc.WaitForReady(true)))
	check(t, err)
	t.Cleanup(func() {
		k.conn.Close()
		k.unmountAll()
	})
	return k
}

func (k *kubelet) unmountAll() {
	for _, point := range k.mounts() {
		_ = syscall.Unmount(point, syscall.MNT_DETACH) // It may have gone with the one above it.
	}
}

func (k *kubelet) mounts() (points []string) {
	table, _ := os.ReadFile("/proc/self/mountinfo")
	for line := range strings.Lines(string(table)) {
		if point := strings.Fields(line)[4]; strings.HasPrefix(point, k.pods+"/") {
			points = append(points, strings.ReplaceAll(point, `\040`, " "))
		}
	}
	return points
}

func (k *kubelet) publish(volume, model string) error {
	_, err := csi.NewNodeClient(k.conn).NodePublishVolume(k.t.Context(), &csi.NodePublishVolumeRequest{
		VolumeId: volume, TargetPath: k.pods + "/" + volume,
		VolumeContext: map[string]string{
			"model": model, "attach": k.attach, "startCache": k.startCache, "csi.storage.k8s.io/pod.namespace": k.namespace,
		},
		VolumeCapability: &csi.VolumeCapability{AccessType: &csi.VolumeCapability_Mount{Mount: &csi.VolumeCapability_MountVolume{}}},
	})
	return err
}

func (k *kubelet) unpublish(volume string) {
	k.t.Helper()
	_, err := csi.NewNodeClient(k.conn).NodeUnpublishVolume(k.t.Context(), &csi.NodeUnpublishVolumeRequest{
		VolumeId:   volume,
		TargetPath: k.pods + "/" + volume,
	})
	check(k.t, err)
	if _, err := os.Lstat(k.pods + "/" + volume); !errors.Is(err, fs.ErrNotExist) {
		k.t.Errorf("the target is left: %v", err)
	}
}

func TestAVolumeIsOneRevisionAndHoldsIt(t *testing.T) {
	t.Parallel()
	origin, files := newOrigin(t), synth.Llama(synth.Spec{Size: 8 * MiB, Shards: 2})
	origin.PutModel("org/m", files)
	k := newKubelet(t, origin, "--metadata-ttl", "0")
	info, err := registration.NewRegistrationClient(k.conn).GetInfo(t.Context(), &registration.InfoRequest{})
	if err != nil || info.GetName() != "csi.stoke.dev" || info.GetType() != "CSIPlugin" {
		t.Errorf("registration gave %v, %v", info, err)
	}
	check(t, k.publish("v", "org/m"))
	k.awaitDisk("org/m") // Nothing has read it.
	origin.PutModel("org/m", synth.Llama(synth.Spec{Size: 8 * MiB, Shards: 2, Seed: 1}))
	k.run("pull", "org/m")
	k.run("unpin", "org/m")
	k.fails(1, []string{"evict", "org/m"}, "a pod has it")
	for range 2 { // Again after a crash, which leaves a dead mount.
		check(t, k.publish("v", "org/m"))
		for name, content := range files {
			check(t, compareFile(k.pods+"/v/"+name, content))
		}
		if err := os.WriteFile(k.pods+"/v/x", nil, 0o600); !errors.Is(err, syscall.EROFS) || len(k.mounts()) != 1 {
			t.Errorf("a write gave %v, and the mounts are %q", err, k.mounts())
		}
		k.kill()
		k.start()
	}
	k.unpublish("v")
	k.unpublish("v")
	check(t, os.Mkdir(k.pods+"/plain", 0o700))
	k.unpublish("plain")
	k.run("evict", "org/m")
	if len(k.mounts()) > 0 {
		t.Errorf("left %q", k.mounts())
	}
}

func TestVolumesOfOddModels(t *testing.T) {
	t.Parallel()
	origin := newOrigin(t)
	files := synth.Model{
		"lone.gguf":   synth.Noise(MiB, 1),
		"two/q4.gguf": synth.Noise(MiB, 2),
		"two/q8.gguf": synth.Noise(MiB, 3),
		"huge/w":      synth.Noise(40*MiB, 4),
	}
	for key, content := range files {
		origin.Put(key, content)
	}
	k := newKubelet(t, origin, "--cache-size", "32MiB")
	for model, key := range map[string]string{"lone.gguf": "lone.gguf", "two": "two/q8.gguf", "huge": "huge/w"} {
		check(t, errors.Join(k.publish("v", model), k.publish("v", model)))
		check(t, compareFile(k.pods+"/v/"+key[strings.IndexByte(key, '/')+1:], files[key]))
		if err := k.publish("v", "two/q4.gguf"); status.Code(err) != codes.AlreadyExists && model != "two" {
			t.Errorf("another model on the same volume gave %v", err)
		}
		k.unpublish("v")
	}
	for model, want := range map[string]codes.Code{
		"": codes.InvalidArgument, ".": codes.InvalidArgument, "../cache": codes.InvalidArgument, "/etc": codes.InvalidArgument,
		"nope": codes.NotFound,
	} {
		if err := k.publish("bad", model); status.Code(err) != want {
			t.Errorf("%q gave %v", model, err)
		}
	}
	var left api.Status
	k.runJSON(&left, "status")
	if left.Cache.Pinned > 0 || len(k.mounts()) > 0 {
		t.Errorf("left %d pins and %q", left.Cache.Pinned, k.mounts())
	}
}

func TestAContainerSeesOnlyItsModel(t *testing.T) {
	t.Parallel()
	origin := newOrigin(t)
	origin.Put("org/mine/w", text("my weights"))
	origin.Put("org/theirs/w", text("their weights"))
	k := newKubelet(t, origin)
	check(t, k.publish("v", "org/mine"))
	script := `id -u; cat /models/w; echo; ls /models; ` +
		`cat /models/../theirs/w /models/theirs/w "$0"/org/theirs/w 2>/dev/null; touch /models/x 2>/dev/null || echo read-only`
	got, err := container(t, []string{"sh", "-c", script, k.mount}, nil, k.pods+"/v:/models").CombinedOutput()
	if string(got) != "1000\nmy weights\nw\nread-only\n" {
		t.Errorf("got %q, %v", got, err)
	}
	k.unpublish("v")
}

func TestAVolumeOutlivesTheDaemonUnderAKeeper(t *testing.T) {
	t.Parallel()
	origin, old := newOrigin(t), twoShards(8*MiB, 0)
	origin.PutModel("m", old)
	k := newKubelet(t, origin, "--metadata-ttl", "0")
	k.stop()
	k.keep()
	k.start()
	check(t, k.publish("v", "m"))
	k.awaitDisk("m")
	k.run("pull", "m")
	k.kill()
	origin.PutModel("m", twoShards(8*MiB, 1))
	k.start()
	for name, content := range old {
		check(t, compareFile(k.pods+"/v/"+name, content))
	}
	k.unpublish("v")
}
