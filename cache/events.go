package cache

import (
	"maps"
	"slices"
)

// An EventKind says what has happened to a blob.
type EventKind int

// The kinds.
const (
	// Completed says that every block has become readable, or the blob is no window any more.
	Completed EventKind = iota + 1
	// Invalidated says that bytes which may have been read were found wrong. Copies of them must go.
	Invalidated
	// Resized says that its DiskBytes have changed. It is too frequent to wake the receiver of Watch.
	Resized
)

// An Event is a change that spares the cache's owner a look at every blob.
type Event struct {
	Kind EventKind
	ID   ID
}

// Watch starts to record events. The channel has a value when TakeEvents has some to
// give. It is for one receiver.
func (c *Cache) Watch() <-chan struct{} {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.events == nil {
		c.events = map[Event]bool{}
	}
	return c.eventsWaiting
}

// TakeEvents gives each event since the last call once, in no order. The cache calls
// nobody, so its owner may take any lock while it handles them.
func (c *Cache) TakeEvents() []Event {
	c.mu.Lock()
	defer c.mu.Unlock()
	events := slices.Collect(maps.Keys(c.events))
	clear(c.events)
	return events
}

// announce is called with c.mu held.
func (c *Cache) announce(kind EventKind, id ID) {
	if c.events == nil {
		return
	}
	c.events[Event{kind, id}] = true
	if kind == Resized {
		return
	}
	select {
	case c.eventsWaiting <- struct{}{}:
	default:
	}
}
