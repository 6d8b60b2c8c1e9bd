package pagecache

import (
	"os"
	"testing"
	"time"
)

func TestPagesAreReadInPinnedAndDropped(t *testing.T) {
	const size, off, n = 16<<20 + 100, 4 << 20, 1 << 20
	file, err := os.Create(t.TempDir() + "/f")
	if err == nil {
		_, err = file.Write(make([]byte, size))
	}
	if err != nil || file.Sync() != nil {
		t.Fatal(err)
	}
	v, err := Of(file, size)
	if err != nil {
		t.Fatal(err)
	}
	defer v.Close()
	if err := v.Drop(); err != nil || v.Has(off, 1) {
		t.Fatalf("%v; the test needs a TMPDIR on a disk", err)
	}

	for deadline := time.Now().Add(time.Minute); !v.Has(off, n) || !v.Has(size-200, 200); time.Sleep(time.Millisecond) {
		v.ReadIn(off, n)
		v.ReadIn(size-200, n)
		if time.Now().After(deadline) {
			t.Fatal("the pages never came")
		}
	}
	if v.Has(off-1, n) || v.Has(off, n+1) {
		t.Error("a span with a missing page is said to be there")
	}

	unpin := v.Pin(off, n)
	if unpin == nil {
		t.Fatal("it cannot lock 1 MiB")
	}
	_ = v.Drop()
	if !v.Has(off, n) {
		t.Error("pinned pages were dropped")
	}
	unpin()
}
