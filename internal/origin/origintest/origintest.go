// Package origintest is the conformance suite that every origin.Source passes.
package origintest

import (
	"bytes"
	"errors"
	"io"
	"io/fs"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"

	"stoke.dev/stoke/internal/origin"
)

// A Subject is a source that starts empty, and the means to change it.
type Subject struct {
	Source origin.Source
	Put    func(key string, data []byte)
	Delete func(key string)
}

// Run checks the contract of origin.Source.
func Run(t *testing.T, s Subject) {
	data := make([]byte, 100_000)
	rng := rand.New(rand.NewPCG(1, 1))
	for i := range data {
		data[i] = byte(1 + rng.IntN(255))
	}
	odd := []string{"a b", "a+b", "a%20b", "q?#&.bin", "模型.bin"}
	for _, name := range odd {
		s.Put("odd/"+name, []byte(name))
	}
	s.Put("m/w.bin", data)
	s.Put("m/empty", nil)
	s.Put("m/sub/deep/x", []byte("x"))
	s.Put("m2/y", []byte("y"))

	t.Run("lists direct children", func(t *testing.T) {
		got := list(t, s.Source, "m")
		rightKinds := len(got) == 3 && got["sub"].Dir && !got["empty"].Dir
		rightFile := got["w.bin"].Size == int64(len(data)) && got["w.bin"].Version != ""
		if !rightKinds || !rightFile {
			t.Errorf("got %+v", got)
		}
		if names := slices.Sorted(maps.Keys(list(t, s.Source, ""))); !slices.Equal(names, []string{"m", "m2", "odd"}) {
			t.Errorf("the root has %q", names)
		}
	})
	if lister, ok := s.Source.(origin.TreeLister); ok {
		t.Run("lists a whole tree", func(t *testing.T) {
			files := map[string]origin.Entry{}
			for e, err := range lister.ListTree(t.Context(), "m") {
				if err != nil {
					t.Fatal(err)
				}
				if !e.Dir {
					files[e.Name] = e
				}
			}
			if names := slices.Sorted(maps.Keys(files)); !slices.Equal(names, []string{"empty", "sub/deep/x", "w.bin"}) {
				t.Errorf("the tree has %q", names)
			}
			if got, want := files["w.bin"], list(t, s.Source, "m")["w.bin"]; got.Version != want.Version || got.Size != want.Size {
				t.Errorf("the tree has %+v, and its folder %+v", got, want)
			}
		})
	}
	t.Run("a missing folder does not exist", func(t *testing.T) {
		for _, dir := range []string{"nope", "m/w.bin", "od"} {
			var last error
			for _, err := range s.Source.List(t.Context(), dir) {
				last = err
			}
			if !errors.Is(last, fs.ErrNotExist) {
				t.Errorf("List(%q) ended with %v", dir, last)
			}
		}
	})
	t.Run("odd names keep their bytes", func(t *testing.T) {
		listed := list(t, s.Source, "odd")
		for _, name := range odd {
			got, err := read(t, s.Source, object("odd", listed[name]), 0, int64(len(name)))
			if err != nil || string(got) != name {
				t.Errorf("%q holds %q, %v", name, got, err)
			}
		}
	})
	obj := object("m", list(t, s.Source, "m")["w.bin"])
	t.Run("reads ranges", func(t *testing.T) {
		for _, r := range [][2]int64{{0, obj.Size}, {0, 1}, {obj.Size - 1, 1}, {4095, 70_001}} {
			got, err := read(t, s.Source, obj, r[0], r[1])
			if err != nil || !bytes.Equal(got, data[r[0]:r[0]+r[1]]) {
				t.Errorf("range %v: %d bytes, %v", r, len(got), err)
			}
		}
	})
	t.Run("an old version is refused", func(t *testing.T) {
		other := slices.Clone(data)
		slices.Reverse(other)
		for _, change := range []func(){
			func() { s.Put(obj.Key, other) },
			func() { s.Put(obj.Key, other[:10]) },
			func() { s.Delete(obj.Key) },
		} {
			change()
			if got, err := read(t, s.Source, obj, 500, 100); !errors.Is(err, origin.ErrChanged) || len(got) > 0 {
				t.Errorf("got %d bytes, %v; want ErrChanged", len(got), err)
			}
		}
	})
}

func object(dir string, e origin.Entry) origin.Object {
	return origin.Object{Key: dir + "/" + e.Name, Version: e.Version, Size: e.Size}
}

func list(t *testing.T, src origin.Source, dir string) map[string]origin.Entry {
	t.Helper()
	got := map[string]origin.Entry{}
	for e, err := range src.List(t.Context(), dir) {
		if err != nil {
			t.Fatalf("List(%q): %v", dir, err)
		}
		got[e.Name] = e
	}
	return got
}

func read(t *testing.T, src origin.Source, obj origin.Object, off, n int64) ([]byte, error) {
	body, err := src.Read(t.Context(), obj, off, n)
	if err != nil {
		return nil, err
	}
	defer body.Close()
	return io.ReadAll(body)
}

// FirstError gives why the root of a source cannot be listed, or nil.
func FirstError(t *testing.T, src origin.Source) error {
	for _, err := range src.List(t.Context(), "") {
		return err
	}
	return nil
}

// RunHistory checks the contract of origin.Historian, on a store that keeps old versions.
func RunHistory(t *testing.T, s Subject) {
	s.Put("past/a b", []byte("first"))
	s.Put("past/a b2", []byte("another"))
	first := list(t, s.Source, "past")["a b"]
	s.Put("past/a b", []byte("second"))
	second := list(t, s.Source, "past")["a b"]
	s.Delete("past/a b")
	for want, e := range map[string]origin.Entry{"irst": first, "econd": second} {
		for range 2 {
			if got, err := read(t, s.Source, object("past", e), 1, e.Size-1); err != nil || string(got) != want {
				t.Errorf("an old version gave %q, %v; want %q", got, err, want)
			}
		}
	}
	changes, err := s.Source.(origin.Historian).History(t.Context(), "past/")
	var written []string
	for _, c := range changes {
		if c.Name == "past/a b" && !c.Ended {
			written = append(written, c.Version)
		}
	}
	if err != nil || !slices.Equal(written, []string{first.Version, second.Version}) {
		t.Errorf("the history is %+v, %v", changes, err)
	}
}
