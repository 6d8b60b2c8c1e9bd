package kvfile

import (
	"bytes"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"os"
	"testing"
)

// Whatever is written over a file, it opens, and gives no record that was not stored.
func FuzzDamage(f *testing.F) {
	log, stored := slog.New(slog.DiscardHandler), map[string][]byte{}
	for i := range 40 {
		stored[fmt.Sprint("key", i)] = bytes.Repeat([]byte{byte(i)}, 300)
	}
	original := f.TempDir() + "/db"
	file, err := create(original, stored)
	if err != nil {
		f.Fatal(err)
	}
	file.Close()
	sound, _ := os.ReadFile(original)
	for page := range 16 {
		f.Add(uint16(page*4096+8), []byte{0xff, 0xff, 0xff}, uint16(0))
		for target := range 16 { // A branch that leads to itself.
			f.Add(uint16(page*4096+24), []byte{byte(target)}, uint16(0))
		}
	}
	f.Add(uint16(0), []byte{}, uint16(30_000))
	f.Fuzz(func(t *testing.T, at uint16, damage []byte, cut uint16) {
		path, content := t.TempDir()+"/db", bytes.Clone(sound)
		copy(content[int(at)%len(content):], damage)
		_ = os.WriteFile(path, content[:max(0, len(content)-int(cut))], 0o600)
		file, records, err := Open(path, log)
		if err != nil {
			t.Fatal(err)
		}
		defer file.Close()
		for key, value := range records {
			if !bytes.Equal(value, stored[key]) {
				t.Errorf("%q holds %x", key, value)
			}
		}
	})
}

// Freed pages keep their old links, and must not pass for a loop.
func TestAMuchChangedFileIsSound(t *testing.T) {
	path, rng := t.TempDir()+"/db", rand.New(rand.NewPCG(1, 1))
	file, err := create(path, nil)
	if err != nil {
		t.Fatal(err)
	}
	defer file.Close()
	file.db.NoSync = true
	for range 300 {
		changes := map[string][]byte{}
		for range 1 + rng.IntN(30) {
			changes[fmt.Sprintf("%0300d", rng.IntN(600))] = [][]byte{nil, make([]byte, rng.IntN(3000))}[rng.IntN(2)]
		}
		if err := errors.Join(file.Write(changes), checkLoops(path, os.Getpagesize())); err != nil {
			t.Fatal(err)
		}
	}
}
