package space

// Room for the bytes of a fetch, as they are about to arrive.
//
// A tenant's cache quota is both a cap and a guarantee. Past it, the tenant makes
// room from its own models. Within it, no other tenant's model evicts them.

import (
	"errors"
	"fmt"
	"time"

	"stoke.dev/stoke/cache"
	"stoke.dev/stoke/internal/engine/revision"
	"stoke.dev/stoke/internal/engine/tenant"
	"stoke.dev/stoke/internal/util/backoff"
	"stoke.dev/stoke/prefetch"
)

// A fetch that no reader waits for tries again while quiet work lets go of its files.
const (
	retryPause = 10 * time.Millisecond
	minRetries = 3
	maxRetries = 100
)

var errRoomNeeded = errors.New("the model's room is needed")

// A Range is blocks [Lo, Hi) of a file, and how urgently they are wanted.
type Range struct {
	File   revision.File
	Blob   *cache.Blob
	Lo, Hi int
	Class  prefetch.Class
}

// A claimant is whom room is made for.
type claimant struct {
	*tenant.Tenant      // Nil for the disk itself, which spares nobody.
	ownOnly        bool // It is at its quota.
}

// A shortage is the room that a claimant lacks.
type shortage struct {
	claimant
	bytes   int64
	oneDisk bool // Only room on the disk of the range's blob helps.
}

func (s shortage) err() error {
	full := &cache.FullError{Short: s.bytes}
	if s.ownOnly {
		return fmt.Errorf("within the quota of %s, %w", s.Name, full)
	}
	return full
}

// An overdraft says which limits a blocked reader may pass, by up to cache.Overdraft.
type overdraft struct{ quota, cache bool }

// Fill reserves a range, and makes room for it if need be. Without room it gives a *cache.FullError.
func (m *Manager) Fill(r Range) (*cache.Writer, error) {
	for retries := 0; ; retries++ {
		w, err := m.fill(r)
		if err == nil {
			w.Background = r.Class == prefetch.Mirror
			return w, nil
		}
		if _, isFull := errors.AsType[*cache.FullError](err); !isFull || r.Class < prefetch.Rest {
			return nil, err
		}
		stoppedSome := m.StopQuietWork(nil, errRoomNeeded)
		worthRetrying := retries < minRetries || stoppedSome && retries < maxRetries
		if !worthRetrying || !backoff.Sleep(m.Background.Context(), retryPause) {
			return nil, err
		}
	}
}

func (m *Manager) fill(r Range) (*cache.Writer, error) {
	owner := r.File.Revision.Owner(m.Tenants())
	if m.overQuota(owner, m.footprintOf(r)) <= 0 {
		w, short, err := m.tryFill(r, owner, overdraft{})
		if short.bytes <= 0 {
			return w, err
		}
	}

	m.evicting.Lock()
	defer m.evicting.Unlock()
	var allowed overdraft
	for {
		w, short, err := m.tryFill(r, owner, allowed)
		if short.bytes <= 0 {
			return w, err
		}
		if m.makeRoom(short, &r) || short.oneDisk && m.leaveFullDisk(short, r) {
			continue
		}
		mayOverdraw := &allowed.cache
		if short.ownOnly {
			mayOverdraw = &allowed.quota
		}
		if r.Class != prefetch.Blocked || *mayOverdraw {
			return nil, short.err()
		}
		*mayOverdraw = true
	}
}

// leaveFullDisk moves a blob whose disk has nothing more to give, and reports whether it did. A file that
// was promised room may take it from the other disks' idle models.
func (m *Manager) leaveFullDisk(short shortage, r Range) bool {
	for !r.Blob.Move() {
		if !m.IsPromised(r.File) || !m.evictIdle(m.survey(short.claimant).neededBy(r.File.Revision), aheadBatch, false) {
			return false
		}
	}
	m.Log.Info("a file begins again on another disk, since its own is full of what is pinned or in use", "file", r.File.MountPath())
	return true
}

func (m *Manager) footprintOf(r Range) int64 {
	size := r.Blob.BlockSize()
	return m.Cache.Footprint(min(int64(r.Hi)*size, r.Blob.Size()) - int64(r.Lo)*size)
}

// tryFill reserves a range, or says what is short. It reserves first and then checks the
// quota, so that two fetches cannot both take a tenant's last room, and neither needs a lock.
func (m *Manager) tryFill(r Range, owner *tenant.Tenant, allowed overdraft) (*cache.Writer, shortage, error) {
	var slack int64
	if allowed.quota {
		slack = cache.Overdraft
	}
	w, err := r.Blob.Fill(r.Lo, r.Hi, allowed.cache)
	if full, isFull := errors.AsType[*cache.FullError](err); isFull {
		if over := m.overQuota(owner, m.footprintOf(r)); over > slack { // Its own models go before anybody else's.
			return nil, shortage{claimant: claimant{owner, true}, bytes: over}, nil
		}
		return nil, shortage{claimant: claimant{owner, false}, bytes: full.Short, oneDisk: full.OneDisk}, nil
	}
	if err != nil {
		return nil, shortage{}, err
	}
	if over := m.overQuota(owner, 0); over > slack {
		w.Close()
		return nil, shortage{claimant: claimant{owner, true}, bytes: over}, nil
	}
	return w, shortage{}, nil
}

// overQuota gives how far past its quota a tenant would be with so many more bytes. It is 0 if there is no quota.
func (m *Manager) overQuota(owner *tenant.Tenant, more int64) int64 {
	quota := m.quota(owner)
	if quota == 0 {
		return 0
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.catchUpLocked()
	return m.ledger.tenant(owner.Name).Disk + more - quota
}
