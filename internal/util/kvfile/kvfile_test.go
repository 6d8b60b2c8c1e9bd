package kvfile

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"math/rand/v2"
	"os"
	"testing"

	"github.com/cespare/xxhash/v2"
	bolt "go.etcd.io/bbolt"
)

type records = map[string][]byte

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func mustOpen(t testing.TB, path string) (*File, records) {
	t.Helper()
	file, found, err := Open(path, slog.New(slog.DiscardHandler))
	check(t, err)
	t.Cleanup(func() { file.Close() })
	return file, found
}

// write opens the file, makes each write, and closes it.
func write(t testing.TB, path string, writes ...records) {
	t.Helper()
	file, _ := mustOpen(t, path)
	for _, changes := range writes {
		check(t, file.Write(changes))
	}
	check(t, file.Close())
}

func filled(count, size int, fill byte) records {
	made := records{}
	for i := range count {
		made[fmt.Sprint("key", i)] = bytes.Repeat([]byte{fill + byte(i)}, size)
	}
	return made
}

func equal(a, b records) bool { return maps.EqualFunc(a, b, bytes.Equal) }

func isSetAside(path string) bool {
	_, err := os.Stat(path + ".damaged")
	return err == nil
}

// Whatever is written over a file, it gives the records of one whole write or is set
// aside, and it takes further writes.
func FuzzDamage(f *testing.F) {
	original := f.TempDir() + "/db"
	earlier, latest := filled(40, 300, 0), filled(40, 300, 100)
	write(f, original, earlier, latest) // The free pages hold the earlier records.
	sound, err := os.ReadFile(original)
	check(f, err)
	for page := range uint32(20) {
		f.Add(page*4096+8, []byte{0xff, 0xff, 0xff}, uint16(0))
		f.Add(page*4096+10, []byte{1}, uint16(0))
		f.Add(page*4096+10, bytes.Repeat([]byte{0xff}, 10), uint16(0))
		f.Add(page*4096+15, []byte{0xff}, uint16(0))
		for target := range byte(20) { // Where the page has links, one now leads to itself or to a free page.
			f.Add(page*4096+24, []byte{target}, uint16(0))
		}
	}
	f.Add(uint32(0), []byte{}, uint16(30_000))
	f.Fuzz(func(t *testing.T, at uint32, damage []byte, cut uint16) {
		path, content := t.TempDir()+"/db", bytes.Clone(sound)
		copy(content[int(at)%len(content):], damage)
		check(t, os.WriteFile(path, content[:max(0, len(content)-int(cut))], 0o600))

		file, found := mustOpen(t, path)
		whole := equal(found, latest) || equal(found, earlier) // bbolt takes a bad header for a write that never ended.
		if whole == isSetAside(path) || !whole && len(found) > 0 {
			t.Fatalf("it gave %d records; of one write: %v; set aside: %v", len(found), whole, isSetAside(path))
		}

		check(t, file.Write(records{"key1": nil, "new": {1}}))
		check(t, file.Close())
		want := records{"new": {1}}
		maps.Copy(want, found)
		delete(want, "key1")
		if _, got := mustOpen(t, path); !equal(got, want) {
			t.Errorf("after a write it gave %d records; want %d", len(got), len(want))
		}
	})
}

func TestOpenWritesNothing(t *testing.T) {
	path := t.TempDir() + "/db"
	write(t, path, filled(1000, 100, 0))
	before, err := os.Stat(path)
	check(t, err)
	_, found := mustOpen(t, path)
	after, err := os.Stat(path)
	check(t, err)
	if !os.SameFile(before, after) || !before.ModTime().Equal(after.ModTime()) {
		t.Error("the file was written again")
	}
	if !equal(found, filled(1000, 100, 0)) {
		t.Errorf("it gave %d records", len(found))
	}
}

func TestAMuchChangedFileIsSound(t *testing.T) {
	path, rng, want := t.TempDir()+"/db", rand.New(rand.NewPCG(1, 1)), records{}
	for range 10 {
		var writes []records
		for range 5 {
			changes := records{}
			for range 1 + rng.IntN(100) {
				key := fmt.Sprintf("%0300d", rng.IntN(600))
				changes[key] = nil
				delete(want, key)
				if rng.IntN(3) > 0 {
					changes[key] = bytes.Repeat([]byte{byte(rng.Int())}, rng.IntN(3000))
					want[key] = changes[key]
				}
			}
			writes = append(writes, changes)
		}
		write(t, path, writes...)
	}
	if _, got := mustOpen(t, path); !equal(got, want) || isSetAside(path) {
		t.Errorf("it gave %d records; want %d", len(got), len(want))
	}
}

// They fill several batches of the copy, and one is more than a step of bbolt's may allocate.
func TestLargeRecordsOutlastTheFirstWrite(t *testing.T) {
	path, want := t.TempDir()+"/db", filled(10, 1<<20, 0)
	want["key5"] = make([]byte, 20<<20)
	write(t, path, want)
	write(t, path, records{"new": {1}})
	want["new"] = []byte{1}
	if _, got := mustOpen(t, path); !equal(got, want) {
		t.Errorf("it gave %d records; want %d", len(got), len(want))
	}
}

func TestAFileOfTheFirstReleaseOpens(t *testing.T) {
	path, want := t.TempDir()+"/db", filled(100, 300, 0)
	db, err := bolt.Open(path, 0o600, nil)
	check(t, err)
	check(t, db.Update(func(tx *bolt.Tx) error {
		b, err := tx.CreateBucket([]byte("records"))
		check(t, err)
		for key, value := range want {
			sum := binary.LittleEndian.AppendUint64(nil, xxhash.Sum64String(key)^xxhash.Sum64(value))
			check(t, b.Put([]byte(key), append(sum, value...)))
		}
		return nil
	}))
	check(t, db.Close())

	write(t, path, records{"key1": nil})
	delete(want, "key1")
	if _, got := mustOpen(t, path); !equal(got, want) {
		t.Errorf("it gave %d records; want %d", len(got), len(want))
	}
}

func TestDamageAfterOpenIsReportedByAWrite(t *testing.T) {
	damages := map[string]func(path string) error{
		"cut":     func(path string) error { return os.Truncate(path, 8192) },
		"removed": os.Remove,
	}
	for name, damage := range damages {
		path := t.TempDir() + "/db"
		write(t, path, filled(100, 300, 0))
		file, _ := mustOpen(t, path)
		check(t, damage(path))
		if err := file.Write(records{"first": {1}}); !errors.Is(err, ErrReplaced) {
			t.Errorf("%s: the write gave %v", name, err)
		}
		check(t, file.Write(records{"second": {2}}))
		check(t, file.Close())
		if _, got := mustOpen(t, path); !equal(got, records{"first": {1}, "second": {2}}) {
			t.Errorf("%s: it gave %d records", name, len(got))
		}
	}
}

func TestWithNoRoomForACopyAWriteGoesToTheOldFile(t *testing.T) {
	path, want := t.TempDir()+"/db", filled(100, 300, 0)
	write(t, path, want)
	file, _ := mustOpen(t, path)
	check(t, os.Symlink("/dev/full", path+freshSuffix))
	check(t, file.Write(records{"key1": nil}))
	check(t, file.Close())
	delete(want, "key1")
	if _, got := mustOpen(t, path); !equal(got, want) {
		t.Errorf("it gave %d records; want %d", len(got), len(want))
	}
}

func TestAClosedFileTakesNoWrite(t *testing.T) {
	path := t.TempDir() + "/db"
	write(t, path, filled(1, 1, 0))
	file, _ := mustOpen(t, path)
	check(t, file.Close())
	if err := file.Write(records{"late": {1}}); err == nil {
		t.Error("the write succeeded")
	}
}

func BenchmarkOpen100000Records(b *testing.B) {
	path := b.TempDir() + "/db"
	write(b, path, filled(100_000, 100, 0))
	for b.Loop() {
		file, _ := mustOpen(b, path)
		check(b, file.Close())
	}
}
