package placement

import "maps"

// A table has a value for each of some nodes. A Go map never shrinks, so a table
// remembers how large it has been. A nil table is empty.
type table[V any] struct {
	byNode map[*node]V
	peak   int // The most entries that byNode has had.
}

// all is only for reading.
func (t *table[V]) all() map[*node]V {
	if t == nil {
		return nil
	}
	return t.byNode
}

func (t *table[V]) has(n *node) bool {
	_, ok := t.all()[n]
	return ok
}

func (t *table[V]) set(n *node, value V) {
	if t.byNode == nil {
		t.byNode = map[*node]V{}
	}
	t.byNode[n] = value
	t.peak = max(t.peak, len(t.byNode))
}

func (t *table[V]) remove(n *node) {
	if t == nil {
		return
	}
	delete(t.byNode, n)
	if len(t.byNode) < t.peak/2 || len(t.byNode) == 0 {
		t.shrink()
	}
}

func (t *table[V]) shrink() {
	old := t.byNode
	t.byNode = nil
	t.peak = len(old)
	if len(old) > 0 {
		t.byNode = make(map[*node]V, len(old))
		maps.Copy(t.byNode, old)
	}
}
