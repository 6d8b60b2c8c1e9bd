package integrity

// What is remembered of a blob that has failed its checksum, or that was downloaded before its check.
//
// A download hands out bytes before their copy is checked. If that copy then fails, the blob is
// tainted: a range does not say when the bytes before it were sent, so no resume of it is let through.

import (
	"sync"
	"sync/atomic"
	"time"

	"stoke.dev/stoke/cache"
	"stoke.dev/stoke/internal/engine/revision"
)

const (
	// A file that has failed its checksum twice is not fetched again for this long.
	rejectFor = 10 * time.Minute
	// taintFor is how long resumes are refused. Clients that fetch only by range cannot get the file meanwhile.
	taintFor = time.Hour
)

// A place is where a copy came from. Failures count by place, so that a repo which serves
// wrong bytes for a SHA-256 does not close that blob to the repos which serve the right ones.
type place struct{ path, version string }

func placeOf(f revision.File) place { return place{f.MountPath(), f.Version} }

type suspects struct {
	anyFailed atomic.Bool // Spares every read the lock, on a node where no file has ever failed.

	mu     sync.Mutex
	byBlob map[cache.ID]*suspect
}

type suspect struct {
	failures     map[place]failure
	downloads    int
	discards     int  // Copies that have failed, from any place.
	handedOut    bool // A client has unchecked bytes of the present copy.
	taintedUntil time.Time
}

type failure struct {
	count int
	last  time.Time
}

// update looks at or changes a blob's record, which is kept only while it says something.
func (s *suspects) update(id cache.ID, change func(*suspect)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	found := s.byBlob[id]
	if found == nil {
		found = &suspect{}
	}
	change(found)
	isClean := len(found.failures) == 0 && !found.isTainted()
	if isClean && found.downloads == 0 && !found.handedOut {
		delete(s.byBlob, id)
		return
	}
	if s.byBlob == nil {
		s.byBlob = map[cache.ID]*suspect{}
	}
	s.byBlob[id] = found
}

func (s *suspect) isTainted() bool { return time.Now().Before(s.taintedUntil) }

// standing forgives all failures but one, once they are old.
func (f failure) standing() int {
	if time.Since(f.last) > rejectFor {
		return min(f.count, 1)
	}
	return f.count
}

func (s *suspects) failures(id cache.ID, from place) (count int) {
	if s.anyFailed.Load() {
		s.update(id, func(found *suspect) { count = found.failures[from].standing() })
	}
	return count
}

func (s *suspects) countFailure(id cache.ID, from place) {
	s.anyFailed.Store(true)
	s.update(id, func(found *suspect) {
		if found.failures == nil {
			found.failures = map[place]failure{}
		}
		found.failures[from] = failure{found.failures[from].standing() + 1, time.Now()}
	})
}

func (s *suspects) pardon(f revision.File) {
	s.update(f.ID, func(found *suspect) {
		delete(found.failures, placeOf(f))
		found.handedOut = false
		found.taintedUntil = time.Time{}
	})
}

// beginDownload gives the number of the present copy, which holds until endDownload.
func (s *suspects) beginDownload(id cache.ID) (copyNumber int) {
	s.update(id, func(found *suspect) {
		found.downloads++
		copyNumber = found.discards
	})
	return copyNumber
}

func (s *suspects) endDownload(id cache.ID) {
	s.update(id, func(found *suspect) { found.downloads-- })
}

func (s *suspects) isDiscarded(id cache.ID, copyNumber int) (discarded bool) {
	s.update(id, func(found *suspect) { discarded = found.discards != copyNumber })
	return discarded
}

// handOut records that a client gets unchecked bytes of a copy. It refuses if that copy has failed.
func (s *suspects) handOut(id cache.ID, copyNumber int) (ok bool) {
	s.update(id, func(found *suspect) {
		ok = found.discards == copyNumber
		found.handedOut = found.handedOut || ok
	})
	return ok
}

// copyPassed clears the bytes that clients have of a blob's present copy.
func (s *suspects) copyPassed(id cache.ID) {
	s.update(id, func(found *suspect) { found.handedOut = false })
}

// copyGone is for a copy that can never be checked now, since it has left the cache.
func (s *suspects) copyGone(id cache.ID) { s.copyPassed(id) }

// copyDiscarded follows the discard of a copy that failed. Were it first, a download that
// began between the two would take the old bytes for those of the new copy.
func (s *suspects) copyDiscarded(id cache.ID) {
	s.update(id, func(found *suspect) {
		if found.handedOut {
			found.taintedUntil = time.Now().Add(taintFor)
		}
		found.handedOut = false
		found.discards++
	})
}

// isTainted covers every revision and repo that shares the blob.
func (s *suspects) isTainted(id cache.ID) (tainted bool) {
	s.update(id, func(found *suspect) { tainted = found.isTainted() })
	return tainted
}
