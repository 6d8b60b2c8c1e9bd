package space

import (
	"math"

	"stoke.dev/stoke/cache"
)

// IsLoose reports whether no pin or promise keeps a blob.
func (m *Manager) IsLoose(id cache.ID) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return !m.ledger.isKept(id)
}

// Orphans gives the loose blobs that no revision has.
func (m *Manager) Orphans() []cache.ID {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.catchUpLocked()
	return idsOf(m.ledger.looseOrphans())
}

// RemoveLoose deletes those of the blobs that are neither kept nor in use, and gives the disk that this frees.
func (m *Manager) RemoveLoose(ids []cache.ID) int64 { return m.removeLoose(ids, math.MaxInt64, nil) }
