package store

import (
	"errors"
	"testing"
	"testing/synctest"

	"stoke.dev/stoke/internal/engine/enginetest"
)

func TestAChoiceDuringALoadsFirstOpenMakesItLookAgain(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		source := &enginetest.Source{}
		source.Put("m/model.bin", make([]byte, 50_000))
		s := openOver(t, source)
		<-startPull(t, s).Done()
		old := s.revisions.Current("m")
		source.Put("m/model.bin", make([]byte, 60_000))
		<-startPull(t, s).Done()

		located, err := s.locate(t.Context(), "m/model.bin", "")
		if err != nil || located.Revision == old {
			t.Fatalf("got %+v, %v", located, err)
		}
		if _, err := s.Use(t.Context(), old.Key()); err != nil {
			t.Fatal(err)
		}
		f, err := s.openLocated(located, "m/model.bin", Opening{}, 0)
		if err == nil {
			f.Close()
		}
		if !errors.Is(err, ErrStale) {
			t.Errorf("a load began with a revision that its name will not keep: %v", err)
		}
	})
}
