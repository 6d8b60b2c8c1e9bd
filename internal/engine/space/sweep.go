package space

// Removing a file costs about the same whatever its size, and most of a model's files are
// small. When a load evicts hundreds of models, their configs and tokenizers would take most
// of the time and give almost none of the room. So they are left over, and swept up later.

import (
	"math"
	"slices"
)

const (
	smallFile = 64 << 10
	// smallRemovalsAtOnce is how many small files go with their models before any is left over.
	smallRemovalsAtOnce = 64
	// A victim's small files are left over only if they are at most this fraction of its bytes.
	leftoverFraction = 16
	// maxLeftovers is how many revisions may wait for the fetches to end.
	maxLeftovers = 4096
)

// leaveSmallFiles gives what of a victim is to go now.
func (m *Manager) leaveSmallFiles(v victim) victim {
	if v.account == nil || v.isLeftover {
		return v
	}
	large := v
	large.blobs = slices.DeleteFunc(slices.Clone(v.blobs), func(b looseBlob[*account]) bool { return b.disk <= smallFile })
	smallFiles := len(v.blobs) - len(large.blobs)
	isWorthIt := smallFiles > 0 && v.disk()-large.disk() <= v.disk()/leftoverFraction

	m.mu.Lock()
	defer m.mu.Unlock()
	if m.smallRemovals < smallRemovalsAtOnce || !isWorthIt || v.account.isBusy() {
		m.smallRemovals += smallFiles
		return v
	}
	m.leftovers[v.account] = true
	m.idle.Delete(v.account)
	return large
}

// sweep removes the leftovers, for as long as nothing is being fetched.
func (m *Manager) sweep() {
	for m.Background.Context().Err() == nil && m.sweepOne() {
		continue
	}
}

func (m *Manager) sweepOne() (swept bool) {
	a := m.takeLeftover()
	if a == nil {
		return false
	}
	m.evicting.Lock()
	defer m.evicting.Unlock()
	if v, ok := m.survey(claimant{}).victimOf(a); ok {
		m.evictedBytes.Add(m.removeLoose(idsOf(v.blobs), math.MaxInt64, a))
	}
	return true
}

// takeLeftover gives a revision to sweep, or nil if there is none or this is no time for it.
func (m *Manager) takeLeftover() *account {
	m.mu.Lock()
	defer m.mu.Unlock()
	for a := range m.inUse {
		if a.has(Fetching) && len(m.leftovers) < maxLeftovers {
			return nil
		}
	}
	for a := range m.leftovers {
		delete(m.leftovers, a)
		m.stale[a] = true
		return a
	}
	m.smallRemovals = 0
	return nil
}
