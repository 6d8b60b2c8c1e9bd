package gpuload

import (
	"regexp"
	"slices"
	"strings"

	"stoke.dev/stoke/internal/engine/weights"
)

var variantName = regexp.MustCompile(`^[\w.:=+/-]{1,128}$`)

// Publish leases an empty arena for the tensors, which need only a name, a dtype
// and a shape. The client writes them and calls Commit. Until then nobody else can
// attach, and Release leaves nothing.
func (m *Manager) Publish(req Request, tensors []Tensor) (*Lease, error) {
	t, err := m.tier(req.Device)
	if err != nil {
		return nil, err
	}
	if !variantName.MatchString(req.Variant) || strings.HasPrefix(req.Variant, rankPrefix) || len(tensors) == 0 {
		return nil, &Error{Invalid, `publishing needs tensors, and a variant like "fp8-tp2-0" that does not start with "` + rankPrefix + `"`}
	}
	layout := &table{}
	for _, tensor := range tensors {
		var ok bool
		tensor.Bytes, ok = weights.Bytes(tensor.DType, tensor.Shape)
		if !ok || tensor.Bytes > 1<<44 || layout.size > 1<<44 {
			return nil, errorf(Invalid, "tensor %q needs a possible shape, and a dtype of whole bytes as safetensors names it",
				tensor.Name)
		}
		if _, err := layout.add(tensor); err != nil {
			return nil, &Error{Invalid, err.Error()}
		}
	}
	m.mu.Lock()
	if m.findLocked(req.key(), t.name) != nil || m.findLocked(req.key(), "") != nil {
		m.mu.Unlock()
		return nil, errorf(Conflict, "%q is already published for %s; attach to it, or unload it first",
			req.Variant, req.Checkpoint.Model)
	}
	r := m.beginLocked(req.key(), t, req.priority())
	r.table = m.sharedLocked(layout)
	r.published = true
	m.mu.Unlock()
	if err := m.allocate(r); err != nil {
		m.release(r)
		return nil, err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.leaseLocked(r), nil
}

// sharedLocked gives another arena's table if it equals t, as those of a model's ranks do, and otherwise t.
func (m *Manager) sharedLocked(t *table) *table {
	same := func(a, b Tensor) bool {
		sameName := a.Name == b.Name && a.Component == b.Component
		samePlace := a.Offset == b.Offset && a.Bytes == b.Bytes
		return sameName && samePlace && a.DType == b.DType && slices.Equal(a.Shape, b.Shape)
	}
	for _, r := range m.residents {
		settled := r.published || !r.Loading // A load sets its table without the lock.
		if settled && r.table != nil && slices.EqualFunc(r.table.tensors, t.tensors, same) {
			return r.table
		}
	}
	return t
}

// Commit makes a published arena one that others can attach to.
func (l *Lease) Commit() error {
	if err := l.r.arena.seal(); err != nil {
		return err
	}
	l.m.mu.Lock()
	defer l.m.mu.Unlock()
	l.r.endLoadingLocked()
	l.m.opts.Changed()
	return nil
}

// Declare counts a model that another process holds as resident, and against the
// budget, until the lease is released. bytes defaults to the checkpoint's size.
func (m *Manager) Declare(req Request, bytes int64) (*Lease, error) {
	t, err := m.tier(req.Device)
	if err != nil {
		return nil, err
	}
	if bytes <= 0 || bytes > 1<<44 {
		bytes = req.Checkpoint.Bytes
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	r := m.beginLocked(req.key(), t, req.priority())
	r.External, r.Bytes = true, bytes
	r.endLoadingLocked()
	return m.leaseLocked(r), nil
}
