package file

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"stoke.dev/stoke/internal/origin"
	"stoke.dev/stoke/internal/origin/origintest"
)

func put(t *testing.T, path string, data []byte) {
	t.Helper()
	time.Sleep(15 * time.Millisecond) // Older kernels stamp files by the tick.
	old := time.Unix(1, 0)
	err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o700), os.WriteFile(path, data, 0o600), os.Chtimes(path, old, old))
	if err != nil {
		t.Fatal(err)
	}
}

func TestConformance(t *testing.T) {
	dir := t.TempDir()
	origintest.Run(t, origintest.Subject{
		Source: New(dir, slog.Default()),
		Put:    func(key string, data []byte) { put(t, filepath.Join(dir, key), data) },
		Delete: func(key string) { os.Remove(filepath.Join(dir, key)) },
	})
}

func TestAnOverwriteInPlaceEndsTheBody(t *testing.T) {
	dir := t.TempDir()
	put(t, dir+"/w", []byte("aaaa"))
	source := New(dir, slog.Default())
	for e := range source.List(t.Context(), "") {
		body, err := source.Read(t.Context(), origin.Object{Key: "w", Version: e.Version, Size: 4}, 0, 4)
		if err != nil {
			t.Fatal(err)
		}
		defer body.Close()
		put(t, dir+"/w", []byte("bbbb"))
		if got, err := io.ReadAll(body); len(got) > 0 || !errors.Is(err, origin.ErrChanged) {
			t.Errorf("got %q, %v", got, err)
		}
	}
}

func TestAMissingShareIsNotADeletion(t *testing.T) {
	for _, err := range New(t.TempDir()+"/unmounted", slog.Default()).List(t.Context(), "m") {
		if err == nil || errors.Is(err, fs.ErrNotExist) {
			t.Errorf("got %v", err)
		}
	}
}

// Revisions and cache files are named after versions, so the form of one can never change.
func TestAVersionIsSizeAndBothTimes(t *testing.T) {
	dir := t.TempDir()
	put(t, dir+"/w", make([]byte, 255))
	var stat syscall.Stat_t
	if err := syscall.Stat(dir+"/w", &stat); err != nil {
		t.Fatal(err)
	}
	var got string
	for e := range New(dir, slog.Default()).List(t.Context(), "") {
		got = e.Version
	}
	if want := fmt.Sprintf("ff-3b9aca00-%x", stat.Ctim.Nano()); got != want {
		t.Errorf("got %q; want %q", got, want)
	}
}
