package e2e

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/sim/synth"
)

func eachMode(t *testing.T, test func(t *testing.T, flags ...string)) {
	t.Parallel()
	for _, mode := range []string{"auto", "off"} {
		t.Run("passthrough="+mode, func(t *testing.T) { test(t, "--passthrough", mode) })
	}
}

func needPassthrough(n *node) {
	n.t.Helper()
	if mount := n.status().Mount; mount.Mode != api.ModePassthrough {
		lacks(n.t, "this test needs passthrough: %s", mount.Reason)
	}
}

func TestAFileCompletesWhileItIsMapped(t *testing.T) {
	eachMode(t, func(t *testing.T, flags ...string) {
		origin, file := newOrigin(t), weightsFile(32*MiB, 1)
		origin.Put("m/w.safetensors", file)
		n := serve(t, origin, flags...)
		first := mapFile(t, n.path("m/w.safetensors"))
		first.mustTouch(file, MiB, 4096)
		n.run("pull", "m")
		n.mustRead("m/w.safetensors", file)
		mapFile(t, n.path("m/w.safetensors")).mustTouch(file, 0, file.Size)
		first.mustTouch(file, 0, file.Size)
	})
}

func TestPassthroughNeedsNoDaemon(t *testing.T) {
	t.Parallel()
	origin, file := newOrigin(t), weightsFile(16*MiB, 1)
	origin.Put("m/w.safetensors", file)
	n := serve(t, origin)
	needPassthrough(n)
	n.run("pull", "m")
	f, r := n.open("m/w.safetensors"), mapFile(t, n.path("m/w.safetensors"))
	n.stop()
	check(t, compare(f, file, 0, file.Size))
	r.mustTouch(file, 0, file.Size)
}

func TestAMappedModelIsNotEvicted(t *testing.T) {
	eachMode(t, func(t *testing.T, flags ...string) {
		origin, file := newOrigin(t), weightsFile(40*MiB, 1)
		origin.Put("m/w.safetensors", file)
		origin.Put("other/w.safetensors", weightsFile(40*MiB, 2))
		n := serve(t, origin, append(flags, "--cache-size", "64MiB")...)
		n.run("pull", "m")
		r := mapFile(t, n.path("m/w.safetensors"))
		n.fails(1, []string{"evict", "m"}, "in use")
		n.fails(1, []string{"pull", "other"}, "40 MiB", "in use")
		n.mustRead("other/w.safetensors", weightsFile(40*MiB, 2))
		r.mustTouch(file, 0, file.Size)
		r.do("unmap")
		n.run("evict", "m")
	})
}

func TestDirectReads(t *testing.T) {
	eachMode(t, func(t *testing.T, flags ...string) {
		origin, file := newOrigin(t), synth.Noise(5*MiB+123, 1)
		big := synth.Noise(20*MiB+123, 2)
		origin.Put("m/w", file)
		origin.Put("part/w", big)
		n, out := serve(t, origin, append(flags, "--prefetch", "off")...), scratch(t)+"/out"
		dd := func(name string, want synth.Content) {
			shell(t, `dd iflag=direct bs=1M if="$1" of="$2" status=none`, n.path(name), out)
			check(t, compareFile(out, want))
		}
		cold := mapFile(t, n.path("m/w"))
		dd("m/w", file)
		n.awaitDisk("m")
		complete := mapFile(t, n.path("m/w"))
		dd("m/w", file)
		cold.mustTouch(file, 0, file.Size)
		complete.mustTouch(file, 0, file.Size)

		part := mapFile(t, n.path("part/w"))
		part.mustTouch(big, 0, 4096)
		dd("part/w", big)
		part.mustTouch(big, 0, big.Size)
	})
}

// In a user namespace the kernel agrees to passthrough, and then refuses it.
func TestFallbackWithoutPrivilege(t *testing.T) {
	t.Parallel()
	needRoot(t)
	cmd := exec.CommandContext(t.Context(), stoke, "demo", "--size", "16MiB", "--json")
	cmd.Stderr = new(strings.Builder)
	root := []syscall.SysProcIDMap{{HostID: os.Getuid(), Size: 1}}
	cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWUSER | syscall.CLONE_NEWNS, UidMappings: root, GidMappings: root}
	out, err := cmd.Output()
	var result struct{ Mode string }
	if err != nil || json.Unmarshal(out, &result) != nil || result.Mode != api.ModeFUSE {
		t.Errorf("got %s, %v: %s", out, err, fmt.Sprint(cmd.Stderr))
	}
}

// The test's own mount namespace gets a /dev/fuse that anyone may open, as most systems have.
func TestWithoutRoot(t *testing.T) {
	t.Parallel()
	needRoot(t)
	needProgram(t, "fusermount3", "the fuse3 package")
	cmd := exec.CommandContext(t.Context(), "sh", "-ec", `mount -t tmpfs tmpfs "$1"
		mknod -m 666 "$1/fuse" c 10 229; mount --bind "$1/fuse" /dev/fuse
		exec setpriv --reuid 65534 --regid 65534 --clear-groups "$2" demo --size 16MiB`, "sh", scratch(t), stoke)
	cmd.SysProcAttr = &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNS}
	if out, err := cmd.CombinedOutput(); err != nil || !strings.Contains(string(out), "in fuse mode") {
		t.Errorf("%v\n%s", err, out)
	}
}
