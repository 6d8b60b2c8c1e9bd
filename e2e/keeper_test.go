package e2e

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/sim/synth"
	"stoke.dev/stoke/internal/util/child"
)

// keep starts the node's keeper. Call it before start.
func (n *node) keep(flags ...string) *child.Process {
	n.t.Helper()
	n.env = append(n.env, "STOKE_KEEPER="+n.socket+".keeper")
	p, err := child.Start(n.command(context.Background(), append([]string{"keep"}, flags...)...))
	check(n.t, err)
	n.t.Cleanup(func() {
		if err := p.Stop(); n.t.Failed() || err != nil && !strings.Contains(err.Error(), "killed") {
			n.t.Errorf("the keeper ended with %v:\n%s", err, tail(p.Log()))
		}
	})
	check(n.t, p.Ready(n.t.Context(), func() bool { return strings.Contains(p.Log(), "keeping") }))
	return p
}

func tail(log string) string { return log[max(0, len(log)-4000):] }

func (n *node) mounts() int {
	table, _ := os.ReadFile("/proc/self/mountinfo")
	return strings.Count(string(table), " "+n.mount+" ")
}

// container gives the command that runs args as another user under runc, with binds of
// the host's folders at the same paths.
func container(t testing.TB, args, env []string, binds ...string) *exec.Cmd {
	needRoot(t)
	runc, bundle := needProgram(t, "runc", "the runc package"), scratch(t)
	shell(t, `cd "$1"; mkdir root; for d in bin lib lib64; do ln -s usr/$d root/$d; done`, bundle)
	mounts := []map[string]any{
		{"destination": "/proc", "type": "proc", "source": "proc"},
		{"destination": "/dev", "type": "tmpfs", "source": "tmpfs"},
	}
	for _, bind := range append(binds, "/usr") {
		from, to, _ := strings.Cut(bind, ":")
		mounts = append(mounts, map[string]any{"destination": cmp.Or(to, from), "type": "bind", "source": from, "options": []string{"rbind"}})
	}
	config, _ := json.Marshal(map[string]any{
		"ociVersion": "1.0.2", "root": map[string]any{"path": "root", "readonly": true}, "mounts": mounts,
		"process": map[string]any{
			"user": map[string]int{"uid": 1000, "gid": 1000}, "cwd": "/",
			"env": append(env, "PATH=/bin"), "noNewPrivileges": true, "args": args,
		},
		"linux": map[string]any{"namespaces": []map[string]string{{"type": "pid"}, {"type": "mount"}, {"type": "network"}, {"type": "ipc"}}},
	})
	check(t, os.WriteFile(bundle+"/config.json", config, 0o600))
	name := filepath.Base(bundle)
	t.Cleanup(func() { _ = exec.Command(runc, "--root", bundle+"/state", "delete", "--force", name).Run() })
	return exec.Command(runc, "--root", bundle+"/state", "run", "--bundle", bundle, name)
}

// containedReader is a reader in a container that sees only dir.
func containedReader(t testing.TB, dir string) *reader {
	binary := scratch(t) + "/reader"
	shell(t, `install -m 755 "$1" "$2"`, os.Args[0], binary)
	return startReader(t, container(t, []string{binary}, []string{readerEnv + "=1"}, dir, binary))
}

func TestCachedBytesNeedNoDaemon(t *testing.T) {
	eachMode(t, func(t *testing.T, flags ...string) {
		t.Parallel()
		origin, whole, part := newOrigin(t), synth.Noise(16*MiB, 1), synth.Noise(64*MiB, 2)
		origin.Put("whole/w", whole)
		origin.Put("part/w", part)
		origin.SetFault(func(w http.ResponseWriter, r *http.Request, _ http.Handler) bool {
			var off int64
			_, _ = fmt.Sscanf(r.Header.Get("Range"), "bytes=%d", &off)
			return off >= 32*MiB && hangAll(w, r, nil)
		})
		n := newNode(t, origin.URL, flags...)
		n.keep()
		n.start().run("pull", "whole")
		complete, partial, mapped := n.open("whole/w"), n.open("part/w"), mapFile(t, n.path("part/w"))
		check(t, compare(partial, part, 7*MiB, 1)) // The rest arrives after the open, and is never read until the daemon has gone.
		eventually(t, "half is written", func() bool { return n.model("part").CachedBytes == 32*MiB && n.diskUse() >= whole.Size+32*MiB })
		time.Sleep(time.Second) // A block takes its disk a moment before its write has ended.

		pause(t, n.process)
		check(t, errors.Join(compare(complete, whole, 0, 4*MiB), compare(partial, part, 10*MiB, 4*MiB)))
		n.kill()
		check(t, errors.Join(compare(complete, whole, 0, whole.Size), compare(partial, part, 0, 20*MiB)))
		mapped.mustTouch(part, 20*MiB, 8*MiB)
		shell(t, `df "$1"`, n.mount)

		shell(t, `fallocate -p -o 31M -l 4K "$1"`, n.largestBlob()) // This, and what was never fetched, must wait.
		rest := make(chan error)
		go func() { rest <- compare(partial, part, 28*MiB, 36*MiB) }()
		origin.SetFault(nil)
		n.start()
		check(t, <-rest)
		n.fails(1, []string{"evict", "whole"}, "in use")
	})
}

func TestHandlesInAnotherNamespaceOutliveTheDaemon(t *testing.T) {
	t.Parallel()
	origin := newOrigin(t)
	files := synth.Model{"open": synth.Noise(40*MiB, 1), "mapped": synth.Noise(40*MiB, 2)}
	origin.PutModel("m", files)
	n := newNode(t, origin.URL, "--prefetch", "off", "--metadata-ttl", "0")
	n.keep()
	held := n.start().open("m/open")
	var inside *reader
	for i := range int64(5) {
		if i%3 == 0 {
			inside = containedReader(t, n.path("m"))
			inside.do("map", n.path("m/mapped"))
		}
		if i%2 == 0 {
			n.kill()
		} else {
			n.stop() // As an upgrade does.
		}
		n.start()
		check(t, compare(held, files["open"], i*8*MiB, MiB))
		inside.mustTouch(files["mapped"], i*8*MiB, MiB)
		inside.do("map", n.path("m/mapped"))
	}
	if mount := n.status().Mount; n.mounts() != 1 || mount.Keeper == "" || mount.Path != n.mount {
		t.Errorf("there are %d mounts, and %+v", n.mounts(), mount)
	}
}

func TestAnOpenFileKeepsItsVersionAcrossARestart(t *testing.T) {
	t.Parallel()
	origin, old, next := newOrigin(t), twoShards(8*MiB, 0), twoShards(8*MiB, 1)
	origin.PutModel("m", old)
	n := newNode(t, origin.URL, "--passthrough", "off")
	n.keep()
	n.start().run("pull", "m")
	f := n.open("m/" + shard1)
	n.kill()
	origin.PutModel("m", next)
	n.start()
	check(t, compare(f, old[shard1], 0, old[shard1].Size))
	n.mustRead("m/"+shard2, old[shard2]) // Its load is still under way.
	eventually(t, "the new revision shows", func() bool { return compareFile(n.path("m/"+shard2), next[shard2]) == nil })
}

func TestAKeeperAndItsDaemonNameEachOthersFaults(t *testing.T) {
	t.Parallel()
	origin := newOrigin(t)
	origin.Put("m/w", text("w"))
	n := newNode(t, origin.URL)
	url := n.listen()
	n.fails(1, []string{"serve", "--keeper", n.socket + ".none"}, "stoke keep")
	n.fails(2, []string{"keep"}, "--keeper")
	keeper := n.keep("--daemon-timeout", "200ms")
	if _, err := os.ReadFile(n.path("m/w")); !errors.Is(err, syscall.EIO) {
		t.Errorf("with no daemon a read gave %v", err)
	}
	n.fails(1, []string{"serve", "--mount", n.mount + "2"}, "the same --mount")
	n.start().fails(1, []string{"serve", "--cache-dir", n.cache + "2"}, "another daemon")
	n.fails(1, []string{"keep"}, "another")
	n.mustRead("m/w", text("w"))

	keeper.Kill()
	eventually(t, "the daemon notices", func() bool { return n.status().Mount.Mode == api.ModeNone })
	if status, _, body := ask(t, "GET "+url+"/readyz"); status != http.StatusServiceUnavailable {
		t.Errorf("readyz gave %d %s", status, body)
	}
	n.keep("--daemon-timeout", "1h")
	n.mustRead("m/w", text("w"))

	n.kill()
	waiting := newReader(t)
	waiting.send("map", n.path("m/w"))
	time.Sleep(200 * time.Millisecond)
	waiting.process.Kill()
	if !isClosed(waiting.process.Done()) {
		t.Error("a reader that waits for the daemon cannot be killed")
	}
}

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

func TestAModelTooLargeForTheCacheIsReadAcrossKills(t *testing.T) {
	t.Parallel()
	origin, file := newOrigin(t), weightsFile(120*MiB, 1)
	origin.Put("m/w.safetensors", file)
	n := newNode(t, origin.URL, "--cache-size", "32MiB")
	n.keep()
	f := n.start().open("m/w.safetensors")
	n.staysWithin(32*MiB, func() {
		for off := int64(0); off < 120*MiB; off += 40 * MiB {
			check(t, compare(f, file, off, 40*MiB))
			time.Sleep(1100 * time.Millisecond) // So that the next daemon finds the file in its index.
			n.kill()
			n.start()
		}
	})
}
