package store

import (
	"testing"
	"testing/synctest"
	"time"
)

func TestOnlyBytesOfTheFailedCopyTaintAndOnlyForAnHour(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const key, blob = "m/w", "blob"
		s := &Store{suspects: map[string]*suspect{}}
		s.handOut(key, blob, 0)
		s.copyPassed(blob)
		s.copyDiscarded(blob)
		if s.isTainted(blob) {
			t.Error("bytes of a copy that passed taint the blob")
		}
		if s.handOut(key, blob, 0) {
			t.Error("bytes of a discarded copy are handed out")
		}

		s.handOut(key, blob, s.discards(key, blob))
		s.copyDiscarded(blob)
		time.Sleep(59 * time.Minute)
		if !s.isTainted(blob) {
			t.Error("bytes of a copy that failed do not taint the blob")
		}
		s.copyDiscarded(blob) // No client has bytes of this one.
		time.Sleep(time.Minute)
		if s.isTainted(blob) {
			t.Error("the taint has not expired")
		}
	})
}
