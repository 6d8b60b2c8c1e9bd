package bundle

import (
	"archive/tar"
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"testing/iotest"
	"time"
)

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func keepAll(string, bool) bool { return true }

func list(t *testing.T, dir string) Listing {
	t.Helper()
	listing, err := List(dir, keepAll)
	check(t, err)
	return listing
}

func pack(t *testing.T, dir string) []byte {
	t.Helper()
	var packed bytes.Buffer
	check(t, Pack(&packed, dir, list(t, dir).Entries))
	return packed.Bytes()
}

// fillAtRandom uses names that sort on both sides of a slash.
func fillAtRandom(t *testing.T, rng *rand.Rand, dir string) {
	names := []string{"a", "a-b", "a.b", "a0", "模型", "\xff", "new\nline", strings.Repeat("x", 200), "..a"}
	folders := []string{dir}
	for range 60 {
		path := filepath.Join(folders[rng.IntN(len(folders))], names[rng.IntN(len(names))])
		if _, err := os.Lstat(path); err == nil {
			continue
		}
		switch rng.IntN(4) {
		case 0:
			check(t, os.Mkdir(path, 0o700))
			folders = append(folders, path)
		case 1:
			check(t, os.Symlink(folders[rng.IntN(len(folders))], path))
		default:
			content := make([]byte, rng.IntN(3)*rng.IntN(2*bufferBytes))
			_, _ = rand.NewChaCha8([32]byte{byte(rng.Int())}).Read(content)
			check(t, os.WriteFile(path, content, []fs.FileMode{0o600, 0o700, 0o400}[rng.IntN(3)]))
			check(t, os.Chtimes(path, time.Time{}, time.Unix(rng.Int64N(4e9), rng.Int64N(1e9))))
		}
	}
}

func TestAFolderComesBackAsItWas(t *testing.T) {
	for seed := range uint64(20) {
		from, to := t.TempDir(), t.TempDir()
		fillAtRandom(t, rand.New(rand.NewPCG(seed, 0)), from)
		packed := pack(t, from)
		check(t, Check(bytes.NewReader(packed)))
		made, err := Unpack(bytes.NewReader(packed), to)
		check(t, err)
		want := list(t, from)
		if !slices.Equal(made, want.Entries) || !bytes.Equal(pack(t, to), packed) || want.LeftOut != nil {
			t.Errorf("seed %d: got\n%v\nwant\n%v", seed, list(t, to), want)
		}
	}
}

func tarOf(t testing.TB, headers ...tar.Header) []byte {
	var packed bytes.Buffer
	out := tar.NewWriter(&packed)
	for _, header := range headers {
		check(t, out.WriteHeader(&header))
	}
	_ = out.Close() // It fails for a header that states more than is there.
	return packed.Bytes()
}

func file(name string) tar.Header { return tar.Header{Name: name, Typeflag: tar.TypeReg, Mode: 0o600} }
func folder(name string) tar.Header {
	return tar.Header{Name: name, Typeflag: tar.TypeDir, Mode: 0o700}
}

func link(name, to string) tar.Header {
	return tar.Header{Name: name, Typeflag: tar.TypeSymlink, Linkname: to}
}

func TestNothingLeavesTheFolder(t *testing.T) {
	var deep []tar.Header
	for i := range maxDepth + 1 {
		deep = append(deep, folder(strings.Repeat("d/", i)+"d"))
	}
	for name, c := range map[string]struct {
		headers []tar.Header
		words   string
	}{
		"a path above":           {[]tar.Header{file("../x")}, "not a plain one"},
		"a path that climbs":     {[]tar.Header{folder("a"), file("a/../../x")}, "not a plain one"},
		"an absolute path":       {[]tar.Header{file("/x")}, "not a plain one"},
		"the root":               {[]tar.Header{folder("./")}, "not a plain one"},
		"an absolute link":       {[]tar.Header{link("l", "/etc")}, "leads out"},
		"a link above":           {[]tar.Header{folder("a"), link("a/l", "../..")}, "leads out"},
		"a link through another": {[]tar.Header{folder("a"), link("a/l", ".."), link("b", "a/l/..")}, "leads out"},
		"a file in a link":       {[]tar.Header{link("l", "."), file("l/x")}, "does not follow its folder"},
		"a file over a link":     {[]tar.Header{link("l", "x"), file("l")}, "twice"},
		"a hard link":            {[]tar.Header{{Name: "h", Typeflag: tar.TypeLink, Linkname: "/etc/passwd"}}, "not a folder"},
		"a device":               {[]tar.Header{{Name: "d", Typeflag: tar.TypeChar}}, "not a folder"},
		"too deep":               {deep, "64 levels"},
		"a long name":            {[]tar.Header{file(strings.Repeat("x", 256))}, "255 in a name"},
		"too large":              {[]tar.Header{{Name: "x", Typeflag: tar.TypeReg, Size: MaxBytes + 1}}, "limit of 2"},
	} {
		packed := tarOf(t, c.headers...)
		outer := t.TempDir()
		check(t, os.Mkdir(outer+"/in", 0o700))
		_, unpackErr := Unpack(bytes.NewReader(packed), outer+"/in")
		for _, err := range []error{Check(bytes.NewReader(packed)), unpackErr} {
			if err == nil || !strings.Contains(err.Error(), c.words) {
				t.Errorf("%s gave %v", name, err)
			}
		}
		if left, _ := os.ReadDir(outer); len(left) != 1 {
			t.Errorf("%s left %v", name, left)
		}
	}
}

func TestTheNumberOfEntriesIsLimited(t *testing.T) {
	var headers []tar.Header
	for i := range MaxEntries + 1 {
		headers = append(headers, file(fmt.Sprintf("%06d", i)))
	}
	check(t, Check(bytes.NewReader(tarOf(t, headers[1:]...))))
	if err := Check(bytes.NewReader(tarOf(t, headers...))); !errors.Is(err, ErrTooMany) {
		t.Errorf("got %v", err)
	}
}

func TestNoFileGetsASpecialMode(t *testing.T) {
	dir := t.TempDir()
	_, err := Unpack(bytes.NewReader(tarOf(t, tar.Header{Name: "x", Typeflag: tar.TypeReg, Mode: 0o6700})), dir)
	check(t, err)
	if info, _ := os.Stat(dir + "/x"); info.Mode() != 0o700 {
		t.Errorf("got %v", info.Mode())
	}
}

func TestWhatCannotBePackedIsLeftOut(t *testing.T) {
	dir := t.TempDir()
	check(t, errors.Join(os.Symlink("/etc", dir+"/out"), os.Symlink("../x", dir+"/up"), syscall.Mkfifo(dir+"/pipe", 0o600)))
	if got := list(t, dir); len(got.Entries) != 0 || !slices.Equal(got.LeftOut, []string{"out", "up"}) {
		t.Errorf("got %+v", got)
	}
}

func TestALinkThatStaysInsideIsKeptHoweverItIsSpelt(t *testing.T) {
	for spelt, want := range map[string]string{
		"./k.so": "k.so", "lib/": "lib", "./../a//./k.so": "../a/k.so", "./../../x": "", "other/../k.so": "",
	} {
		dir := t.TempDir()
		check(t, errors.Join(os.Mkdir(dir+"/a", 0o700), os.Symlink(spelt, dir+"/a/l")))
		entries := list(t, dir).Entries
		if got := entries[len(entries)-1].Link; got != want {
			t.Errorf("%s is kept as %q, not %q", spelt, got, want)
		}
	}
}

func TestAFileThatChangesIsNotPacked(t *testing.T) {
	for name, change := range map[string]func(string) error{
		"grown":   func(path string) error { return os.WriteFile(path, []byte("longer"), 0o600) },
		"touched": func(path string) error { return os.Chtimes(path, time.Time{}, time.Unix(1, 0)) },
		"removed": os.Remove,
	} {
		dir := t.TempDir()
		check(t, os.WriteFile(dir+"/x", []byte("x"), 0o600))
		listing := list(t, dir)
		check(t, change(dir+"/x"))
		if err := Pack(io.Discard, dir, listing.Entries); !errors.Is(err, ErrChanged) {
			t.Errorf("%s gave %v", name, err)
		}
	}
}

func TestAStreamThatBreaksAnywhereIsAnError(t *testing.T) {
	packed := tarOf(t, file("a"), file("b"))
	for cut := 0; cut <= len(packed); cut += 256 {
		broken := io.MultiReader(bytes.NewReader(packed[:cut]), iotest.ErrReader(io.ErrUnexpectedEOF))
		if _, err := Unpack(broken, t.TempDir()); err == nil {
			t.Errorf("a cut at %d passed", cut)
		}
	}
}

func FuzzUnpack(f *testing.F) {
	f.Add(tarOf(f, folder("a"), link("a/l", ".."), file("a/x"), link("b", "a/l")))
	f.Fuzz(func(t *testing.T, packed []byte) {
		dir := t.TempDir()
		made, err := Unpack(bytes.NewReader(packed), dir)
		if err != nil {
			return
		}
		for _, e := range made {
			if to, err := filepath.EvalSymlinks(filepath.Join(dir, e.Path)); err == nil && !strings.HasPrefix(to+"/", dir+"/") {
				t.Errorf("%q leads to %q", e.Path, to)
			}
		}
	})
}
