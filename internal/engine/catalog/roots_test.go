package catalog

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"stoke.dev/stoke/internal/origin"
)

// A place is a bucket with an ID of its own.
type place struct {
	*bucket
	id string
}

func (p place) ID() string { return p.id }

func denial(context.Context) error { return &origin.Error{Final: true, Cause: "denied"} }

func TestRootsAreAddedMovedAndRemoved(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, b := Root{"a", place{newBucket("m/w"), "1"}}, Root{"b", place{newBucket("n/w"), "2"}}
		w := openWorld(t, a)
		w.model("a/m", ToTake)
		w.SetRoots([]Root{a, b})
		if w.names("") != "a b" || w.model("b/n", ToTake).Source != "2" || w.HasMoved("a/m") {
			t.Errorf("after an addition there are %s", w.names(""))
		}
		w.SetRoots([]Root{{"a", place{newBucket("m/other"), "3"}}})
		if w.names("a/m") != "other" || w.model("a/m", ToTake).Source != "3" || !w.HasMoved("a/m") {
			t.Errorf("after a move a/m has %s", w.names("a/m"))
		}
		_, lookupErr := w.Lookup(t.Context(), "b")
		_, _, modelErr := w.Model(t.Context(), "b/n", ToTake)
		if w.names("") != "a" || !errors.Is(lookupErr, fs.ErrNotExist) || !errors.Is(modelErr, fs.ErrNotExist) {
			t.Errorf("a removed root gives %v and %v", lookupErr, modelErr)
		}
		if src, _ := w.Locate("b/n/w"); src != b.Source {
			t.Error("an open file of a removed root has lost its source")
		}
	})
}

func TestNewKeysForOnePlaceKeepItsListings(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := openWorld(t, Root{"", newBucket("m/config.json", "m/part/w")})
		revision, weight := w.model("m", ToTake).Revision, w.weight
		refused := newBucket()
		refused.fail(denial)
		w.SetRoots([]Root{{"", refused}})
		if got := w.model("m/part/w", ToRead).Revision; got != revision || w.weight != weight {
			t.Errorf("the revision is %s, and was %s; the weight is %d, and was %d", got, revision, w.weight, weight)
		}
	})
}

func TestAManifestIsOfOnePlaceWhileItsRootMoves(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		numbered := func(i int) Root {
			b := newBucket()
			b.put(fmt.Sprint(i), "m/config.json", "m/part/w")
			return Root{"a", place{b, fmt.Sprint(i)}}
		}
		w := openWorld(t, numbered(0))
		var readers sync.WaitGroup
		for i := range 50 {
			readers.Go(func() {
				m, _, err := w.Model(t.Context(), "a/m", ToTake)
				if err != nil || len(m.Files) != 2 || m.Files[0].Version != m.Source || m.Files[1].Version != m.Source {
					t.Errorf("got %+v, %v", m, err)
				}
			})
			time.Sleep(time.Duration(i) * 100 * time.Microsecond)
			w.SetRoots([]Root{numbered(i + 1)})
		}
		readers.Wait()
	})
}

func TestAStartNeedsOnlyOneSource(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		silent, denied := newBucket(), newBucket()
		silent.fail(silence)
		denied.fail(denial)
		began := time.Now()
		w := openWorld(t, Root{"silent", silent}, Root{"denied", denied}, Root{"good", newBucket("m/w")})
		if err := w.Check(t.Context()); err != nil || time.Since(began) > time.Second {
			t.Errorf("after %v: %v", time.Since(began), err)
		}
		text := fmt.Sprint(openWorld(t, Root{"one", denied}, Root{"two", denied}).Check(t.Context()))
		if !strings.Contains(text, `"one": denied`) || !strings.Contains(text, `"two": denied`) {
			t.Errorf("with no usable source: %s", text)
		}
	})
}
