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

// Watch starts to record events, which spare the cache's owner a look at every blob. The
// channel has a value when there are some to take. It is for one receiver.
func (c *Cache) Watch() <-chan struct{} {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.events == nil {
		c.events = map[EventKind]map[ID]bool{}
	}
	return c.eventsWaiting
}

// TakeEvents gives, once each and in no order, the blobs that have had an event of a kind
// since the last call. The cache calls nobody, so its owner may take any lock meanwhile.
func (c *Cache) TakeEvents(kind EventKind) []ID {
	c.mu.Lock()
	ids := c.events[kind]
	delete(c.events, kind)
	c.mu.Unlock()
	return slices.Collect(maps.Keys(ids))
}

// announceLocked records an event.
func (c *Cache) announceLocked(kind EventKind, id ID) {
	if c.events == nil {
		return
	}
	if c.events[kind] == nil {
		c.events[kind] = map[ID]bool{}
	}
	c.events[kind][id] = true
	if kind == Resized {
		return
	}
	select {
	case c.eventsWaiting <- struct{}{}:
	default:
	}
}
