package store

// Whether a client may hold bytes of a copy that failed its checksum. A download hands out
// bytes before their copy is checked. If that copy then fails, the blob is tainted: a range
// does not say when the bytes before it were sent, so no resume of it is let through.

import (
	"maps"
	"time"

	"stoke.dev/stoke/cache"
)

// taintFor is how long resumes are refused. Clients that fetch only by range cannot get the file meanwhile.
const taintFor = time.Hour

// An exposure is what downloads have handed out of one suspect.
type exposure struct {
	discards     int  // Copies of the blob that have failed, under any name.
	handedOut    bool // A client has unchecked bytes of the present copy.
	taintedUntil time.Time
}

// suspectLocked gives a file's record, and makes it if there is none. s.mu is held.
func (s *Store) suspectLocked(key string, id cache.ID) *suspect {
	found := s.suspects[key]
	if found == nil {
		maps.DeleteFunc(s.suspects, func(_ string, old *suspect) bool { return s.isObsolete(old) })
		found = &suspect{blob: id}
		s.suspects[key] = found
	}
	return found
}

// isObsolete reports whether a record is only of downloads, and of a file that has gone. s.mu is held.
func (s *Store) isObsolete(old *suspect) bool {
	if old.failures > 0 || time.Now().Before(old.taintedUntil) {
		return false
	}
	return len(s.ledger.Blob(old.blob).Users) == 0 && s.objects[old.blob] == nil
}

// discards changes each time that a copy of the file is discarded.
func (s *Store) discards(key string, id cache.ID) int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.suspectLocked(key, id).discards
}

// handOut records that a client gets unchecked bytes of the copy that followed so many
// discards. It refuses if that copy has failed since.
func (s *Store) handOut(key string, id cache.ID, discards int) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	found := s.suspectLocked(key, id)
	if found.discards != discards {
		return false
	}
	found.handedOut = true
	return true
}

// copyPassed clears the bytes that clients have of a blob's present copy.
func (s *Store) copyPassed(id cache.ID) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, found := range s.suspects {
		if found.blob == id {
			found.handedOut = false
		}
	}
}

// copyDiscarded follows the discard of a copy that failed. Were it first, a download that
// began between the two would take the old bytes for those of the new copy.
func (s *Store) copyDiscarded(id cache.ID) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, found := range s.suspects {
		if found.blob != id {
			continue
		}
		if found.handedOut {
			found.taintedUntil = time.Now().Add(taintFor)
		}
		found.handedOut = false
		found.discards++
	}
}

// isTainted covers every revision and repo that shares the blob.
func (s *Store) isTainted(id cache.ID) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, found := range s.suspects {
		if found.blob == id && time.Now().Before(found.taintedUntil) {
			return true
		}
	}
	return false
}
