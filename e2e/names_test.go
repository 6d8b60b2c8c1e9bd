package e2e

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/sim/s3stub"
	"stoke.dev/stoke/internal/sim/synth"
)

func text(s string) synth.Content { return synth.Bytes([]byte(s)) }

func TestListingReadsNoObjectBytes(t *testing.T) {
	t.Parallel()
	origin := newOrigin(t)
	origin.PutModel("org/llama", synth.Llama(synth.Spec{Size: 1 << 30, Shards: 3}))
	for i := range 2500 {
		origin.Put(fmt.Sprintf("many/%04d", i), text("x"))
	}
	n := serve(t, origin)
	if got := strings.TrimSpace(shell(t, `ls -lR "$1" >/dev/null; du -s "$1" >/dev/null; find "$1" -type f | wc -l`, n.mount)); got != "2505" {
		t.Errorf("found %s files", got)
	}
	if m := n.model("org/llama"); m.Tier != api.TierNone || m.TotalBytes < 1000*MiB {
		t.Errorf("got %+v", m)
	}
	if gets, _ := origin.Sent(""); gets != 0 {
		t.Errorf("listing made %d GETs", gets)
	}
}

func TestFileAndFolderWithOneName(t *testing.T) {
	t.Parallel()
	for _, quirks := range []s3stub.Quirks{{}, {PageSize: 2}, {PageSize: 2, Unsorted: true}} {
		origin := newOrigin(t)
		origin.SetQuirks(quirks)
		for _, key := range []string{"m/ckpt", "m/ckpt.json", "m/ckpt/a.bin"} {
			origin.Put(key, text(key))
		}
		n := serve(t, origin, "--metadata-ttl", "0")
		if got := n.names("m"); got != "ckpt/,ckpt.json" {
			t.Errorf("%+v: listed %s", quirks, got)
		}
		if info, err := os.Stat(n.path("m/ckpt")); err != nil || !info.IsDir() {
			t.Errorf("%+v: stat gave %v, %v", quirks, info, err)
		}
		n.mustRead("m/ckpt/a.bin", text("m/ckpt/a.bin"))
		eventually(t, "the clash is logged", func() bool { return n.logged("object=m/ckpt") > 0 })
		if got := n.logged("object=m/ckpt"); got != 1 {
			t.Errorf("%+v: %d warnings", quirks, got)
		}
	}
}

func TestKeysThatAreNotPaths(t *testing.T) {
	t.Parallel()
	origin := newOrigin(t)
	for _, key := range []string{"m/ok.bin", "m//x", "m/./y", "m/../z", "m/" + strings.Repeat("n", 300)} {
		origin.Put(key, text(key))
	}
	n := serve(t, origin)
	if got := shell(t, `cd "$1"; ls m; find .`, n.mount); got != "ok.bin\n.\n./m\n./m/ok.bin\n" {
		t.Errorf("got %q", got)
	}
	n.mustRead("m/ok.bin", text("m/ok.bin"))
	eventually(t, "the keys are reported", func() bool { return n.logged("not valid paths") == 1 && n.logged("count=4") == 1 })
	if got := shell(t, `ls "$1"/blobs | grep -vE '^[0-9a-f]{32}\.blob$' || true`, n.cache); got != "" {
		t.Errorf("the cache has %q", got)
	}
}

func TestFolderMarkers(t *testing.T) {
	t.Parallel()
	origin := newOrigin(t)
	origin.Put("a/", text(""))
	origin.Put("empty/", text(""))
	origin.Put("a/w.bin", text("aw"))
	origin.Put("b/c/d/w.bin", text("deep"))
	n := serve(t, origin)
	n.mustRead("b/c/d/w.bin", text("deep"))
	for dir, want := range map[string]string{"": "a/,b/,empty/", "a": "w.bin", "empty": "", "b": "c/"} {
		if got := n.names(dir); got != want {
			t.Errorf("%q lists %q; want %q", dir, got, want)
		}
	}
	n.run("pull", "a")
	before := n.model("a")
	origin.Delete("a/")
	n.run("pull", "a")
	if after := n.model("a"); after.Revision != before.Revision || after.TotalBytes != 2 || after.Tier != api.TierDisk {
		t.Errorf("the marker counted: %+v, then %+v", before, after)
	}
}

func TestURLEncodedListings(t *testing.T) {
	t.Parallel()
	for _, ignore := range []bool{false, true} {
		names := []string{"a b", "a+b", "a%20b", "q?#&.bin", "模型.bin"}
		if !ignore { // XML cannot carry it unencoded.
			names = append(names, "c\x03d")
		}
		origin := newOrigin(t)
		origin.SetQuirks(s3stub.Quirks{PageSize: 2, IgnoreEncoding: ignore})
		for _, name := range names {
			origin.Put("x+y %41/"+name, text(name))
		}
		n := serve(t, origin)
		if got := n.names("x+y %41"); strings.Count(got, ",") != len(names)-1 {
			t.Errorf("listed %q", got)
		}
		for _, name := range names {
			n.mustRead("x+y %41/"+name, text(name))
		}
	}
}

func TestZeroByteAndBlockEdgeFiles(t *testing.T) {
	t.Parallel()
	origin := newOrigin(t)
	files := synth.Model{"__init__.py": text("")}
	for _, size := range []int64{1, MiB - 1, MiB, MiB + 1} {
		files[fmt.Sprint("f", size)] = synth.Noise(size, uint64(size))
	}
	origin.PutModel("read", files)
	origin.PutModel("pulled", files)
	n := serve(t, origin)
	n.mustReadModel("read", files)
	n.run("pull", "pulled")
	n.mustReadModel("pulled", files)
	for _, name := range []string{"read", "pulled"} {
		if m := n.model(name); m.Tier != api.TierDisk || m.CachedBytes != files.Size() {
			t.Errorf("got %+v", m)
		}
		if gets, _ := origin.Sent(name + "/__init__.py"); gets != 0 {
			t.Errorf("%d GETs of an empty file", gets)
		}
	}
}

func TestOrdinaryTools(t *testing.T) {
	t.Parallel()
	needProgram(t, "getfattr", "the attr package")
	needProgram(t, "python3", "the python3 package")
	origin := newOrigin(t)
	files := synth.Llama(synth.Spec{Size: 4 * MiB, Shards: 2})
	origin.PutModel("m", files)
	n, copies := serve(t, origin), scratch(t)
	out := shell(t, `cd "$1"; df -h . >/dev/null; du -s m >/dev/null; ls -l m >/dev/null; getfattr -d m/config.json
		cp -a m "$2/cp"; python3 -c 'import shutil, sys; shutil.copytree("m", sys.argv[1])' "$2/py"; flock -s m/config.json true`,
		n.mount, copies)
	if out != "" {
		t.Errorf("the tools said %q", out)
	}
	for name, c := range files {
		check(t, compareFile(copies+"/cp/"+name, c))
		check(t, compareFile(copies+"/py/"+name, c))
	}
	var st syscall.Statfs_t
	if err := syscall.Statfs(n.mount, &st); err != nil || st.Blocks == 0 || st.Bavail == 0 || st.Files == 0 || st.Namelen != 255 {
		t.Errorf("statfs gave %+v, %v", st, err)
	}
	for _, err := range []error{
		os.WriteFile(n.path("m/new"), nil, 0o644), os.WriteFile(n.path("m/config.json"), nil, 0o644),
		os.Mkdir(n.path("d"), 0o755), os.Remove(n.path("m/config.json")), os.Chmod(n.path("m/config.json"), 0o600),
	} {
		if !errors.Is(err, syscall.EROFS) {
			t.Errorf("a write gave %v", err)
		}
	}
	if n.logged("level=ERROR")+n.logged("level=WARN") > 0 {
		t.Error("the daemon complained")
	}
}

func TestOtherUsersAndMountNamespacesCanRead(t *testing.T) {
	t.Parallel()
	needRoot(t)
	origin := newOrigin(t)
	origin.Put("m/w.txt", text("weights"))
	n, inside := serve(t, origin), scratch(t)
	for _, state := range []string{"cold", "complete"} {
		cmd := exec.Command("sh", "-ec", `mount --bind "$1" "$2"; exec setpriv --reuid 65534 --regid 65534 --clear-groups cat "$2/w.txt"`,
			"sh", n.path("m"), inside)
		cmd.SysProcAttr = &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNS, Cloneflags: syscall.CLONE_NEWPID}
		if out, err := cmd.CombinedOutput(); err != nil || string(out) != "weights" {
			t.Errorf("%s: got %q, %v", state, out, err)
		}
	}
}

func TestNamedSourcesAndFileSource(t *testing.T) {
	t.Parallel()
	origin, share := newOrigin(t), scratch(t)
	origin.Put("team/m/w.gguf", synth.Noise(3*MiB, 1))
	origin.Put("team/lone.gguf", synth.Noise(MiB, 2))
	check(t, os.MkdirAll(share+"/my models/m", 0o755))
	check(t, os.WriteFile(share+"/my models/m/w.bin", []byte("shared"), 0o644))
	check(t, os.WriteFile(share+"/secret", []byte("secret"), 0o644))
	check(t, os.Symlink("w.bin", share+"/my models/m/inside"))
	check(t, os.Symlink("../../secret", share+"/my models/m/outside"))
	n := serve(t, origin, "--source", "s3=s3://models/team/", "--source", "nfs=file://"+share+"/my%20models")
	if got := n.names("") + " " + n.names("nfs/m"); got != "nfs/,s3/ inside,w.bin" {
		t.Errorf("listed %q", got)
	}
	n.mustRead("s3/m/w.gguf", synth.Noise(3*MiB, 1))
	n.mustRead("s3/lone.gguf", synth.Noise(MiB, 2))
	n.mustRead("nfs/m/inside", text("shared"))
	var got api.Models
	n.runJSON(&got, "ls")
	if len(got.Models) != 3 || got.Models[0].Model != "nfs/m" || got.Models[1].Model != "s3/lone.gguf" || got.Models[2].Model != "s3/m" {
		t.Errorf("got %+v", got)
	}
	for _, missing := range []string{"nope", "s3/nope", "nfs/m/outside"} {
		if _, err := os.Stat(n.path(missing)); !errors.Is(err, fs.ErrNotExist) {
			t.Errorf("%s: %v", missing, err)
		}
	}
}

func TestInodeNumbersSurviveARestart(t *testing.T) {
	t.Parallel()
	origin := newOrigin(t)
	origin.Put("m/w", text("w"))
	n := serve(t, origin)
	inodes := func() string { return shell(t, `stat -c %i "$1" "$2"`, n.path("m"), filepath.Join(n.path("m"), "w")) }
	before := inodes()
	n.mustRead("m/w", text("w"))
	n.stop()
	n.start()
	if after := inodes(); after != before {
		t.Errorf("%q became %q", before, after)
	}
}
