package store

import (
	"testing"
	"testing/synctest"

	"stoke.dev/stoke/internal/engine/catalog"
	"stoke.dev/stoke/internal/engine/enginetest"
)

// A replica has the same objects at another place.
type replica struct{ *enginetest.Source }

func (replica) ID() string { return "replica" }

func TestALookupDescribesTheBlobThatAnOpenGetsAfterItsSourceMoved(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		source := &enginetest.Source{}
		source.Put("m/model.bin", make([]byte, 50_000))
		s := openOver(t, source)
		<-startPull(t, s).Done()
		s.catalog.SetRoots([]catalog.Root{{Source: replica{source}}})
		attr, err := s.Lookup(t.Context(), "m/model.bin")
		if err != nil || !attr.Whole {
			t.Errorf("got %+v, %v", attr, err)
		}
	})
}
