package e2e

import (
	"errors"
	"net/http"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/sim/s3stub"
	"stoke.dev/stoke/internal/sim/synth"
)

func refuseAll(status int, code string) s3stub.Fault {
	return func(w http.ResponseWriter, _ *http.Request, _ http.Handler) bool {
		s3stub.Refuse(w, status, code)
		return true
	}
}

func hangAll(_ http.ResponseWriter, r *http.Request, _ http.Handler) bool {
	<-r.Context().Done()
	return true
}

func TestNothingCachedIsFetchedAgain(t *testing.T) {
	t.Parallel()
	origin, files, half := newOrigin(t), synth.Llama(synth.Spec{Size: 16 * MiB, Shards: 2}), synth.Noise(64*MiB, 1)
	origin.PutModel("m", files)
	origin.Put("half/w", half)
	n := serve(t, origin, "--prefetch", "off")
	n.run("pull", "m")
	n.kill() // A pull returns only when it is durable.
	n.start()
	check(t, compare(n.open("half/w"), half, 0, 2*MiB))
	n.quiet()
	cached := n.model("half").CachedBytes
	n.stop()
	if entries, _ := os.ReadDir(n.mount); len(entries) > 0 {
		t.Error("SIGTERM left the mount")
	}
	origin.Reset()
	n.start()
	n.mustReadModel("m", files)
	n.mustRead("half/w", half)
	if cached == 0 {
		t.Error("nothing of the half-read file was cached")
	}
	n.mustHaveFetchedOnce(origin.Requests(), half.Size-cached)
}

func TestAKillInMidFetchServesNoHole(t *testing.T) {
	t.Parallel()
	origin, file := newOrigin(t), weightsFile(96*MiB, 1)
	origin.SetShape(s3stub.Shape{Total: 30e6})
	origin.Put("m/w.safetensors", file)
	n := serve(t, origin)
	check(t, compare(n.open("m/w.safetensors"), file, 40*MiB, MiB))
	eventually(t, "half is fetched", func() bool { return n.model("m").CachedBytes > 60*MiB })
	n.kill()
	origin.SetShape(s3stub.Shape{})
	n.start()
	mapFile(t, n.path("m/w.safetensors")).mustTouch(file, 0, file.Size)
}

func TestAnOutageIsNotADeletion(t *testing.T) {
	t.Parallel()
	for name, breakOrigin := range map[string]func(*s3stub.Server){
		"refused": (*s3stub.Server).Close,
		"500":     func(s *s3stub.Server) { s.SetFault(refuseAll(500, "InternalError")) },
		"403":     func(s *s3stub.Server) { s.SetFault(refuseAll(403, "AccessDenied")) },
		"silent":  func(s *s3stub.Server) { s.SetFault(hangAll) },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			origin, files, other := newOrigin(t), synth.Llama(synth.Spec{Size: 4 * MiB, Shards: 2}), synth.Noise(MiB, 1)
			origin.PutModel("org/m", files)
			origin.Put("org/m/pytorch_model.bin", synth.Noise(100*MiB, 2))
			origin.Put("org/unlisted/w", other)
			n := serve(t, origin, "--metadata-ttl", "0", "--read-timeout", "1500ms")
			n.run("pull", "org/m")
			listed := n.names("") + n.names("org") + n.names("org/m")
			breakOrigin(origin)
			for range 2 {
				if got := n.names("") + n.names("org") + n.names("org/m"); got != listed {
					t.Errorf("listed %s; want %s", got, listed)
				}
				n.mustReadModel("org/m", files)
				if m := n.model("org/m"); m.Tier != api.TierDisk {
					t.Errorf("got %+v", m)
				}
				for _, name := range []string{"org/m/pytorch_model.bin", "org/unlisted/w"} {
					if _, err := os.ReadFile(n.path(name)); !errors.Is(err, syscall.EIO) {
						t.Errorf("%s gave %v; want EIO", name, err)
					}
				}
				n.stop()
				n.start()
			}
			if got := mapFile(t, n.path("org/m/pytorch_model.bin")).touch(synth.Noise(100*MiB, 2), 50*MiB, 1); got != "SIGBUS" {
				t.Errorf("a mapping gave %s", got)
			}
			origin.SetFault(nil)
			if name == "refused" {
				check(t, origin.Restart())
			}
			eventually(t, "reads work again", func() bool { return compareFile(n.path("org/unlisted/w"), other) == nil })
		})
	}
}

func TestABlockedReaderCanBeKilled(t *testing.T) {
	t.Parallel()
	origin := newOrigin(t)
	origin.Put("m/w", synth.Noise(8*MiB, 1))
	origin.Put("unlisted/w", text("w"))
	n := serve(t, origin, "--read-timeout", "1h")
	n.open("m/w")
	origin.SetFault(hangAll)
	direct, mapped, lookup := newReader(t), mapFile(t, n.path("m/w")), newReader(t)
	direct.do("timer") // The harmless signals use up the kernel's one interrupt.
	direct.send("direct", n.path("m/w"))
	mapped.send("sum", 7*MiB, 1)
	lookup.send("map", n.path("unlisted/w"))
	time.Sleep(300 * time.Millisecond)
	for _, r := range []*reader{direct, mapped, lookup} {
		r.process.Kill()
		if !isClosed(r.process.Done()) {
			t.Error("a killed reader is still there")
		}
	}
}

func TestSignalsDoNotCancelReads(t *testing.T) {
	t.Parallel()
	origin, file := newOrigin(t), synth.Noise(24*MiB, 1)
	origin.SetShape(s3stub.Shape{FirstByte: 50 * time.Millisecond, PerConnection: 20e6})
	origin.Put("a/w", file)
	origin.Put("b/w", file)
	n := serve(t, origin)
	r := mapFile(t, n.path("a/w"))
	r.do("timer")
	r.mustTouch(file, 0, file.Size)
	r.do("direct", n.path("b/w"))
}

func TestOutsideDamageIsNeverServed(t *testing.T) {
	t.Parallel()
	origin, file := newOrigin(t), synth.Noise(12*MiB, 1)
	origin.Put("m/w", file)
	for name, script := range map[string]string{
		"deleted":   `rm "$1"`,
		"shortened": `truncate -s 5000000 "$1"`,
		"punched":   `fallocate -p -o 3M -l 64K "$1"`,
		"rewritten": `printf rot | dd of="$1" bs=1 seek=7000000 conv=notrunc status=none`,
	} {
		t.Run(name, func(t *testing.T) {
			n := serve(t, origin)
			n.run("pull", "m")
			shell(t, script, n.largestBlob())
			mapFile(t, n.path("m/w")).mustTouch(file, 0, file.Size)
			n.run("pull", "m")
			n.stop()
			shell(t, script, n.largestBlob())
			n.start().mustRead("m/w", file)
		})
	}
}

func TestACopiedCacheFolderIsStillGood(t *testing.T) {
	t.Parallel()
	origin, files := newOrigin(t), synth.Llama(synth.Spec{Size: 16 * MiB, Shards: 2})
	origin.PutModel("m", files)
	n := serve(t, origin)
	n.run("pull", "m")
	n.stop()
	shell(t, `cp -r "$1" "$1.copy"`, n.cache)
	origin.Close()
	n.start("--cache-dir", n.cache+".copy").mustReadModel("m", files)
}

func TestVerifyRepairs(t *testing.T) {
	t.Parallel()
	origin, file := newOrigin(t), synth.Noise(12*MiB, 1)
	origin.Put("m/w", file)
	n := serve(t, origin, "--read-timeout", "1s")
	n.run("pull", "m")
	rot := func() {
		shell(t, `printf rot | dd of="$1" bs=1 seek=7000000 conv=notrunc status=none`, n.largestBlob())
	}
	var v api.Verified
	n.runJSON(&v, "verify")
	if !v.Sound || v.Models[0].CheckedBytes != file.Size || v.Models[0].DamagedBytes != 0 {
		t.Errorf("got %+v", v)
	}
	rot()
	origin.Reset()
	n.runJSON(&v, "verify", "m")
	if !v.Sound || v.Models[0].DamagedBytes != MiB {
		t.Errorf("got %+v", v)
	}
	n.mustHaveFetchedOnce(origin.Requests(), MiB)
	n.mustRead("m/w", file)

	rot()
	origin.Close()
	if out, _, code := n.try("verify"); code != 1 || !strings.Contains(out, "not repaired") {
		t.Errorf("with the origin down: %d, %s", code, out)
	}
	if err := compareFile(n.path("m/w"), file); !errors.Is(err, syscall.EIO) {
		t.Errorf("the damaged file gave %v", err)
	}
}

func TestADamagedIndexIsSetAside(t *testing.T) {
	t.Parallel()
	origin, file := newOrigin(t), synth.Noise(4*MiB, 1)
	origin.Put("m/w", file)
	for name, script := range map[string]string{
		"cut":   `for f in "$1"/*.db; do truncate -s 8192 "$f"; done`,
		"noise": `for f in "$1"/*.db; do head -c 32768 /dev/urandom >"$f"; done`,
		"zeros": `for f in "$1"/*.db; do dd if=/dev/zero of="$f" bs=4096 seek=2 count=6 conv=notrunc status=none; done`,
	} {
		t.Run(name, func(t *testing.T) {
			n := serve(t, origin)
			n.run("pull", "m", "--pin")
			n.stop()
			shell(t, script, n.cache)
			for _, want := range []int{1, 0} {
				n.start().mustRead("m/w", file)
				if got := n.logged("index.db.damaged"); got != want || !n.model("m").Pinned {
					t.Errorf("%d warnings, and %+v", got, n.model("m"))
				}
				n.stop()
			}
		})
	}
}
