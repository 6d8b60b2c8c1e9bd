package space

import (
	"context"

	"stoke.dev/stoke/cache"
	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/engine/revision"
	"stoke.dev/stoke/prefetch"
)

// A Kind says what a Use does with its revision.
type Kind int

// The kinds.
const (
	// Fetching brings bytes from the source. It keeps the revision from eviction.
	Fetching Kind = iota + 1
	// Quiet work reads only the disk. It is stopped when its revision's room is needed.
	Quiet

	reading // A reader has a file open.
	pinning // A pin is on its way to the disk.
)

// A Use is one reason why a revision is not forgotten. It lasts until End.
type Use struct {
	// Revision is the one that was asked for or, if that had just been forgotten, the one that stands for it.
	Revision *revision.Revision
	// IsFirstOpen says that it is a reader's, and that the revision had no other file open.
	IsFirstOpen bool

	m       *Manager
	account *account
	kind    Kind
	cancel  context.CancelCauseFunc // Nil unless it is a task.
	detach  func() bool

	// m.mu guards these.
	files    []model.File // What it has been promised room for,
	promised footprints   // and the same if that ends with it.
}

// OpenFile is a reader's use of a revision.
func (m *Manager) OpenFile(r *revision.Revision) *Use { return m.begin(r, &Use{kind: reading}) }

// Begin is a task's use of a revision. The context ends if the task is stopped, or the daemon is.
func (m *Manager) Begin(ctx context.Context, r *revision.Revision, kind Kind) (context.Context, *Use) {
	ctx, cancel := context.WithCancelCause(ctx)
	detach := context.AfterFunc(m.Background.Context(), func() { cancel(prefetch.ErrClosed) })
	return ctx, m.begin(r, &Use{kind: kind, cancel: cancel, detach: detach})
}

func (m *Manager) begin(r *revision.Revision, u *Use) *Use {
	m.mu.Lock()
	defer m.mu.Unlock()
	a := m.adoptLocked(r)
	u.m = m
	u.account = a
	u.Revision = a.Revision
	if u.kind == reading {
		u.IsFirstOpen = a.opens == 0
		a.opens++
	} else {
		if a.tasks == nil {
			a.tasks = map[*Use]bool{}
		}
		a.tasks[u] = true
	}
	m.inUse[a] = true
	if u.kind != Quiet {
		m.idle.Delete(a)
		delete(m.leftovers, a)
		m.version++
	}
	return u
}

// adoptLocked gives a revision's account. Tidy forgets under the same lock, so it cannot come between.
func (m *Manager) adoptLocked(r *revision.Revision) *account {
	if a := m.accounts[r]; a != nil {
		return a
	}
	r = m.Revisions.Adopt(r)
	m.followLocked(r.Name)
	return m.accounts[r]
}

// End ends the use. When its revision falls idle, that loses what it was promised.
func (u *Use) End() {
	m, a := u.m, u.account
	if u.cancel != nil {
		u.detach()
		u.cancel(nil)
	}
	if u.kind == Fetching {
		defer m.Changed()
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if u.kind == reading {
		a.opens--
	}
	delete(a.tasks, u)
	if u.kind != Quiet {
		m.version++
	}
	for id := range u.promised {
		m.changePromiseLocked(a, id, func(p *promise) { p.uses-- })
	}
	if a.isBusy() {
		return
	}
	for id := range a.promised {
		m.changePromiseLocked(a, id, func(p *promise) { p.untilIdle = false })
	}
	m.stale[a] = true
	if len(a.tasks) == 0 {
		a.tasks = nil
		delete(m.inUse, a)
		m.doubtful[a.Name] = true
	}
}

func (a *account) isBusy() bool { return a.opens > 0 || a.has(Fetching) || a.has(pinning) }

func (a *account) has(kind Kind) bool {
	for u := range a.tasks {
		if u.kind == kind {
			return true
		}
	}
	return false
}

func (a *account) isPromised(id cache.ID) bool {
	a.promising.RLock()
	defer a.promising.RUnlock()
	return a.promised[id].size > 0
}

// IsPromised reports whether one of the revision's blobs has been given room to be whole.
func (u *Use) IsPromised(id cache.ID) bool { return u.account.isPromised(id) }

// IsPromised is Use.IsPromised for one who has no use.
func (m *Manager) IsPromised(f revision.File) bool {
	m.mu.Lock()
	a := m.accounts[f.Revision]
	m.mu.Unlock()
	return a != nil && a.isPromised(f.ID)
}

// An Activity is what is being done with a revision at one moment.
type Activity struct {
	OpenFiles int
	Fetching  bool           // A task is at work on more than the disk.
	Quiet     bool           // A task is at work on the disk alone.
	Promised  [][]model.File // For each fetch that has been given room, its files.
	Pins      []Pin
}

// Activity describes the uses and pins of a revision.
func (m *Manager) Activity(r *revision.Revision) Activity {
	m.mu.Lock()
	defer m.mu.Unlock()
	found := Activity{Pins: m.pinsOfLocked(r)}
	a := m.accounts[r]
	if a == nil {
		return found
	}
	found.OpenFiles = a.opens
	found.Fetching = a.has(Fetching)
	found.Quiet = a.has(Quiet)
	for u := range a.tasks {
		if u.files != nil {
			found.Promised = append(found.Promised, u.files)
		}
	}
	return found
}

// StopQuietWork ends the quiet tasks of a revision, or with nil of all that are idle. It reports whether
// there were any. They begin again at their next turn.
func (m *Manager) StopQuietWork(r *revision.Revision, cause error) (found bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for a := range m.inUse {
		isMeant := a.Revision == r || r == nil && !a.isBusy()
		if !isMeant {
			continue
		}
		for u := range a.tasks {
			if u.kind == Quiet {
				u.cancel(cause)
				found = true
			}
		}
	}
	return found
}
