package gpuload

// The loads of one checkpoint that are under way together share its open files, its headers
// and its scan. None of them owns these, so any can leave.

import (
	"context"
	"slices"
)

// A reading is a checkpoint that is open for one or more loads.
type reading struct {
	users int // Guarded by the manager's mu.
	stop  context.CancelFunc
	ended chan struct{} // Closed when the files are.

	opened  chan struct{} // Closed when the fields below are set.
	err     error
	headers []header
	scan    *scan
}

// loadFiles reads the headers before it makes room, so that a bad file evicts nothing.
func (m *Manager) loadFiles(ctx context.Context, r *resident, req Request) error {
	shared := m.joinReading(ctx, r, req.Checkpoint)
	defer m.leaveReading(r)
	select {
	case <-shared.opened:
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	if shared.err != nil {
		return shared.err
	}
	ended := shared.scan.expect()
	defer ended()
	layout, parts, err := plan(shared.headers, req.Slicing)
	if err != nil {
		return err
	}
	r.table = layout
	if err := m.allocate(r); err != nil {
		return err
	}
	return shared.scan.fill(ctx, r, parts, req.Slicing.Ranks)
}

func (m *Manager) joinReading(ctx context.Context, r *resident, c Checkpoint) *reading {
	m.mu.Lock()
	defer m.mu.Unlock()
	shared := m.findReadingLocked(r)
	if shared == nil {
		ctx, stop := context.WithCancel(context.WithoutCancel(ctx))
		shared = &reading{stop: stop, ended: make(chan struct{}), opened: make(chan struct{})}
		go shared.run(ctx, c, &m.turns)
	}
	shared.users++
	r.reading = shared
	return shared
}

// findReadingLocked passes over the reading of a condemned arena, since its headers may be wrong.
func (m *Manager) findReadingLocked(r *resident) *reading {
	for _, other := range m.residents {
		if other.reading == nil || other.Condemned || other.reading.failed() {
			continue
		}
		key := other.Key
		key.Variant = r.Variant
		if key == r.Key && slices.Equal(other.files, r.files) {
			return other.reading
		}
	}
	return nil
}

// leaveReading closes the files, if r was the last to load from them.
func (m *Manager) leaveReading(r *resident) {
	m.mu.Lock()
	shared := r.reading
	r.reading = nil
	shared.users--
	wasLast := shared.users == 0
	m.mu.Unlock()
	if wasLast {
		shared.stop()
		<-shared.ended
	}
}

func (g *reading) failed() bool {
	select {
	case <-g.opened:
		return g.err != nil
	default:
		return false
	}
}

func (g *reading) run(ctx context.Context, c Checkpoint, t *turns) {
	defer close(g.ended)
	files, err := openFiles(ctx, c)
	for _, f := range files {
		defer f.Close()
	}
	if err == nil {
		g.headers, err = readHeaders(ctx, c.Files, files)
	}
	g.err = err
	g.scan = newScan(files)
	close(g.opened)
	if err == nil {
		t.run(ctx, g.scan)
	}
}

// openFiles gives the files that it has opened, even with an error.
func openFiles(ctx context.Context, c Checkpoint) (files []File, err error) {
	for _, name := range c.Files {
		f, err := c.Open(ctx, name)
		if err != nil {
			return files, err
		}
		files = append(files, f)
	}
	return files, nil
}
