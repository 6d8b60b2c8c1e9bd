package catalog

import (
	"context"
	"fmt"
	"path"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"stoke.dev/stoke/internal/origin"
)

// A versioned bucket remembers its changes.
type versioned struct {
	*bucket
	changes []origin.Change
}

func (v *versioned) write(version string, keys ...string) {
	for _, key := range keys {
		time.Sleep(time.Second)
		v.put(version, key)
		v.changes = append(v.changes, origin.Change{Entry: origin.Entry{Name: key, Size: 1, Version: version}, At: time.Now()})
	}
}

func (v *versioned) delete(key string) {
	v.change(func() { delete(v.folders[path.Dir(key)], path.Base(key)) })
	v.changes = append(v.changes, origin.Change{Entry: origin.Entry{Name: key}, At: time.Now(), Ended: true})
}

func (v *versioned) History(_ context.Context, prefix string) ([]origin.Change, error) {
	return slices.DeleteFunc(slices.Clone(v.changes), func(c origin.Change) bool { return !strings.HasPrefix(c.Name, prefix) }), nil
}

func TestEachPastRevisionIsFoundAsItWasListed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := &versioned{bucket: newBucket()}
		w := openWorld(t, Root{"r", b})
		var seen []*Manifest
		for _, change := range []func(){
			func() {
				b.write("1", "m/config.json", "m/a", "m/sub/deep/w", "m/sub.bin", "m2/w", "one.gguf", "one.gguf2")
			},
			func() { b.write("2", "m/a", "m/extra", "one.gguf") },
			func() { b.delete("m/a") },
			func() { b.write("3", "m/a", "m/extra/inside", "m/bad\x00name") },
			func() { b.write("4", "m/config.json", "one.gguf") },
		} {
			change()
			time.Sleep(time.Second)
			w.Expire("r", true)
			seen = append(seen, w.model("r/m", ToTakeFolder), w.model("r/one.gguf", ToTake))
		}
		for _, want := range seen {
			got := w.FindPast(t.Context(), want.Name, want.Revision[:8])
			if got == nil || got.Revision != want.Revision || got.Dir != want.Dir || got.Source != want.Source || got.Name != want.Name {
				t.Fatalf("got %+v; want %+v", got, want)
			}
			if !slices.Equal(got.Folders, slices.Sorted(slices.Values(want.Folders))) {
				t.Errorf("its folders are %q; want %q", got.Folders, want.Folders)
			}
		}
		for _, name := range []string{"r/m2", "r", "r/nope", "nope/m"} {
			if got := w.FindPast(t.Context(), name, seen[0].Revision); got != nil {
				t.Errorf("%s has %+v", name, got)
			}
		}
	})
}

func TestASearchOfThePastIsBounded(t *testing.T) {
	b := &versioned{bucket: newBucket()}
	w := openWorld(t, Root{"", b})
	b.changes = []origin.Change{{Entry: origin.Entry{Name: "m/first", Version: "1"}}}
	first := w.FindPast(t.Context(), "m", "")
	for i := range origin.MaxHistory - 1 {
		b.changes = append(b.changes, origin.Change{Entry: origin.Entry{Name: fmt.Sprintf("m/w%05d", i), Version: "1"}})
	}
	if got := w.FindPast(t.Context(), "m", first.Revision); got != nil {
		t.Errorf("it went through every state, to %+v", got)
	}
}
