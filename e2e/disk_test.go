package e2e

import (
	"bytes"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"os"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/origin"
	"stoke.dev/stoke/internal/sim/s3stub"
	"stoke.dev/stoke/internal/sim/synth"
)

// mountImage mounts an ext4 image on a loop device. With a size it makes the image first.
func mountImage(t *testing.T, image, size string) (dir string) {
	t.Helper()
	needRoot(t)
	dir = scratch(t)
	if size != "" {
		shell(t, `truncate -s "$3" "$2"; "$1" -q -b 4096 "$2"`, needProgram(t, "mkfs.ext4", "the e2fsprogs package"), image, size)
	}
	shell(t, `mount -o loop "$1" "$2"`, image, dir)
	t.Cleanup(func() { _ = syscall.Unmount(dir, syscall.MNT_DETACH) })
	return dir
}

func TestPowerCutsLeaveOnlyRightBytes(t *testing.T) {
	t.Parallel()
	const models, size = 8, 12 * MiB
	origin := newOrigin(t)
	origin.SetShape(s3stub.Shape{Total: 100e6})
	for i := range models {
		origin.Put(fmt.Sprintf("m/%d/w", i), synth.Noise(size, uint64(i)))
	}
	// The image lies on a filesystem of its own. Freezing that stops the device in mid-write, so
	// a copy is what the disk held at one moment.
	outer := mountImage(t, scratch(t)+"/outer", "256M")
	disk := mountImage(t, outer+"/image", "128M")
	n := serve(t, origin, "--cache-dir", disk+"/cache", "--cache-size", "64MiB")
	n.run("pull", "m/0", "--pin")
	r := newReader(t)
	r.do("churn", "read", n.path("m"), size, models, 1)
	copies, rng := scratch(t), rand.New(rand.NewPCG(1, 1))
	for cut := range 8 * *effort {
		time.Sleep(time.Duration(rng.IntN(900)) * time.Millisecond)
		if cut%2 == 1 { // The journal is then ahead of the data.
			shell(t, `touch "$1/other"; sync "$1/other"`, disk)
		}
		shell(t, `fsfreeze -f "$1"; trap 'fsfreeze -u "$1"' EXIT; cp --sparse=always "$1/image" "$2"`, outer, copies+"/image")
		t.Run(fmt.Sprint("cut ", cut), func(t *testing.T) {
			after := mountImage(t, copies+"/image", "")
			defer os.Remove(copies + "/image")
			m := serve(t, origin, "--cache-dir", after+"/cache", "--cache-size", "100MiB")
			if pulled := m.model("m/0"); pulled.Tier != api.TierDisk || !pulled.Pinned {
				t.Errorf("a pull that had returned is now %+v", pulled)
			}
			cached, err := m.Models(t.Context(), "")
			check(t, err)
			for _, model := range cached {
				m.mustRead(model.Model+"/w", synth.Noise(size, uint64(model.Model[len("m/")]-'0')))
			}
		})
	}
	r.send("result")
	if !strings.HasPrefix(r.answer(), "read ") {
		t.Error(r.out.Text())
	}
}

// rot damages a file's page under the filesystem, so no time changes, and the page cache
// still has good bytes.
func rot(t *testing.T, image string, file synth.Content, off int64) {
	raw, err := os.ReadFile(image)
	check(t, err)
	mark := make([]byte, 4096)
	_, _ = file.ReadAt(mark, off)
	for from := 0; bytes.Contains(raw[from:], mark); from += len(mark) {
		from += bytes.Index(raw[from:], mark)
		shell(t, `printf rot | dd of="$1" bs=1 seek="$2" conv=notrunc status=none`, image, fmt.Sprint(from))
	}
}

func TestTheScrubRepairsRot(t *testing.T) {
	t.Parallel()
	origin, file, image := newOrigin(t), synth.Noise(12*MiB, 1), scratch(t)+"/image"
	origin.Put("m/w", file)
	disk := mountImage(t, image, "64M")
	n := serve(t, origin, "--cache-dir", disk+"/cache", "--scrub-interval", "1s", "--scrub-speed", "20MB/s")
	n.run("pull", "m")
	rot(t, image, file, 7*MiB)
	eventually(t, "it is repaired", func() bool { return n.logged("repaired=true") > 0 && n.model("m").Tier == api.TierDisk })
	n.run("verify")
	n.mustRead("m/w", file)
	if s := n.status(); s.Activity.DamagedBytes < MiB || float64(s.Activity.ScrubbedBytes) > 20e6*time.Since(s.Started).Seconds()+8*MiB {
		t.Errorf("got %+v after %v", s.Activity, time.Since(s.Started))
	}
}

func rightOrEIO(t *testing.T, err error) {
	t.Helper()
	if err != nil && !errors.Is(err, syscall.EIO) {
		t.Errorf("got %v; want right bytes or EIO", err)
	}
}

// shutDown makes a filesystem fail every call, as it does when its device has died.
func shutDown(t *testing.T, disk string) {
	const shutdown, withoutFlush = 0x8004587d, 2
	dir, err := os.Open(disk)
	check(t, err)
	defer dir.Close()
	check(t, unix.IoctlSetPointerInt(int(dir.Fd()), shutdown, withoutFlush))
}

func TestAFailingDiskGivesRightBytesOrEIO(t *testing.T) {
	t.Parallel()
	for name, fail := range map[string]func(t *testing.T, disk string){
		"full": func(_ *testing.T, disk string) { _ = os.WriteFile(disk+"/filler", make([]byte, 96*MiB), 0o600) },
		"dead": shutDown,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			origin := newOrigin(t)
			files := synth.Model{"cached/w": synth.Noise(8*MiB, 1), "open/w": synth.Noise(40*MiB, 2), "cold/w": synth.Noise(8*MiB, 3)}
			for key, content := range files {
				origin.Put(key, content)
			}
			disk := mountImage(t, scratch(t)+"/image", "96M")
			n := serve(t, origin, "--cache-dir", disk+"/cache", "--read-timeout", "1s", "--prefetch", "off")
			n.run("pull", "cached", "--pin")
			open := n.open("open/w")
			check(t, compare(open, files["open/w"], 0, MiB))
			fail(t, disk)
			rightOrEIO(t, compare(open, files["open/w"], 0, 40*MiB))
			for key, content := range files {
				rightOrEIO(t, compareFile(n.path(key), content))
			}
			n.try("pull", "cold", "--pin")
			n.try("verify")
			time.Sleep(1500 * time.Millisecond) // For the work in the background to meet it too.
			if !n.model("cached").Pinned || name == "dead" && n.logged("check the disk") == 0 {
				t.Errorf("got %+v", n.model("cached"))
			}
			if os.Remove(disk+"/filler") == nil {
				eventually(t, "reads work again", func() bool { return compareFile(n.path("cold/w"), files["cold/w"]) == nil })
			}
			n.kill() // It may have nowhere to save its state.
		})
	}
}

func TestDamageToAnOpenFileIsNeverServed(t *testing.T) {
	t.Parallel()
	origin, file := newOrigin(t), synth.Noise(24*MiB, 1)
	origin.Put("m/w", file)
	for name, script := range map[string]string{
		"deleted": `rm "$1"`, "cut": `truncate -s 5M "$1"`, "cut and regrown": `truncate -s 0 "$1"; truncate -s 24M "$1"`,
		"punched":        `fallocate -p -o 9M -l 64K "$1"`,
		"folder deleted": `rm -r "${1%/*}"`, "a link": `echo mine >"$2.other"; ln -sf "$2.other" "$1"`,
		"index cut":         `truncate -s 0 "$2"/*.db`,
		"index overwritten": `for f in "$2"/*.db; do head -c 32768 /dev/urandom | dd of="$f" conv=notrunc status=none; done`,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			n := newNode(t, origin.URL, "--passthrough", "off")
			if len(name)%2 == 0 {
				n.keep()
			}
			n.start().run("pull", "m", "--pin")
			f := n.open("m/w")
			shell(t, script, n.largestBlob(), n.cache)
			check(t, errors.Join(compare(f, file, 0, file.Size), f.Close()))
			n.run("unpin", "m")
			n.run("evict", "m")
			n.try("pull", "m", "--pin") // It may report the index, once.
			n.run("pull", "m", "--pin")
			n.stop()
			n.start().mustRead("m/w", file)
			if other, err := os.ReadFile(n.cache + ".other"); err == nil && string(other) != "mine\n" || !n.model("m").Pinned {
				t.Errorf("the link's target has %d bytes, and the model is %+v", len(other), n.model("m"))
			}
		})
	}
}

func TestTheSourcesChecksumIsChecked(t *testing.T) {
	t.Parallel()
	file := synth.Noise(12*MiB, 1)
	for _, algorithm := range []string{origin.SHA256, origin.CRC32C, origin.CRC64NVME} {
		t.Run(algorithm, func(t *testing.T) {
			t.Parallel()
			hash, s3 := origin.Checksum{Algorithm: algorithm}.New(0), newOrigin(t)
			_, _ = io.Copy(hash, file.Reader())
			var flips atomic.Int32
			s3.SetFault(func(w http.ResponseWriter, r *http.Request, next http.Handler) bool {
				if sum := base64.StdEncoding.EncodeToString(hash.Sum(nil)); r.Header.Get("X-Amz-Checksum-Mode") == "ENABLED" {
					if strings.Contains(r.URL.Path, "parts") {
						sum = base64.StdEncoding.EncodeToString(make([]byte, hash.Size())) + "-3"
					}
					w.Header().Set("X-Amz-Checksum-"+algorithm, sum)
				}
				return r.Header.Get("Range") != "" && flips.Add(-1) >= 0 && flipping(w, r, next)
			})
			for _, name := range []string{"once", "always", "read", "parts"} {
				s3.Put(name+"/w", file)
			}
			n := serve(t, s3)
			n.run("pull", "parts")
			flips.Store(1)
			n.run("pull", "once")
			n.mustRead("once/w", file)

			flips.Store(1)
			_, _ = os.ReadFile(n.path("read/w"))
			eventually(t, "the check in the background has run", func() bool { return n.status().Activity.ChecksumFailures == 2 })
			n.mustRead("read/w", file)

			flips.Store(1e6)
			n.fails(1, []string{"pull", "always"}, "checksum", "upload it again")
			if _, err := os.ReadFile(n.path("always/w")); !errors.Is(err, syscall.EIO) {
				t.Errorf("a file that is always wrong gave %v", err)
			}
		})
	}
}
