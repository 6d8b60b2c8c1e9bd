package space

import (
	"slices"

	"stoke.dev/stoke/cache"
	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/engine/revision"
)

// A Claim is blobs that a user has asked to have removed. Until Release, a new pin or promise
// of any of them waits. So the pins that its owner sees after taking it are all that there are.
type Claim struct {
	m   *Manager
	ids []cache.ID
}

// Claim takes blobs, kept or not.
func (m *Manager) Claim(ids []cache.ID) *Claim {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, id := range ids {
		m.removing[id]++
	}
	return &Claim{m, ids}
}

// Release ends the claim.
func (c *Claim) Release() { c.m.unmark(c.ids) }

// IsBeingPinned reports whether a revision that has one of the blobs has a pin on its way to the
// disk. Ask it before looking at the pins: one that lands between the two is then seen by the second.
func (c *Claim) IsBeingPinned() bool {
	c.m.mu.Lock()
	defer c.m.mu.Unlock()
	for _, id := range c.ids {
		if slices.ContainsFunc(c.m.ledger.usersOf(id), func(a *account) bool { return a.has(pinning) }) {
			return true
		}
	}
	return false
}

// StopTasks ends those tasks of a revision that may refill the blobs, and reports whether there were any.
func (c *Claim) StopTasks(r *revision.Revision, cause error) (found bool) {
	c.m.mu.Lock()
	defer c.m.mu.Unlock()
	a := c.m.accounts[r]
	if a == nil || len(a.tasks) == 0 {
		return false
	}
	claimed := map[cache.ID]bool{}
	for _, id := range c.ids {
		claimed[id] = true
	}
	for u := range a.tasks {
		mayRefill := u.files == nil || slices.ContainsFunc(u.files, func(f model.File) bool { return claimed[r.ID(f)] })
		if mayRefill && u.cancel != nil {
			u.cancel(cause)
			found = true
		}
	}
	return found
}

// Remove deletes those of the blobs that are not in use, and gives the disk that this frees.
// A load that goes on with other files no longer has room kept for these.
func (c *Claim) Remove() (freed int64) {
	m := c.m
	freed = m.remove(c.ids)
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, id := range c.ids {
		for _, a := range m.ledger.usersOf(id) {
			m.changePromiseLocked(a, id, func(p *promise) { p.untilIdle = false })
		}
	}
	return freed
}
