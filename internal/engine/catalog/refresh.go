package catalog

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"path"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/origin"
)

const (
	staleWait = 2 * time.Second // How long a refresh is waited for when there is an old listing.
	coolDown  = time.Second     // After a failure, so that lookups cannot become a storm.

	maxFolderEntries = 1_000_000
	maxEntries       = 300_000 // Beyond this, listings that no cached model needs are forgotten.
)

// A folder is what is known of one path as a folder.
type folder struct {
	listing  *Listing
	err      error     // Why the last refresh gave no listing.
	listed   time.Time // When the listing was asked for.
	due      time.Time // No refresh is needed before this.
	expired  time.Time // A refresh begun before this does not count,
	forced   time.Time // and one begun after this need not settle.
	pending  *Listing  // One that has not settled,
	changed  time.Time // and when it last changed.
	used     time.Time
	flight   *flight
	manifest *Manifest
	tree     treeState
}

// A flight is one refresh, shared by all who need it.
type flight struct {
	began    time.Time
	stumbled chan struct{} // Closed at the first failure, or at the end.
	done     chan struct{}
	resumes  atomic.Int64 // The end of a delay that the source has stated, in Unix nanoseconds.
}

func newFlight() *flight {
	return &flight{began: time.Now(), stumbled: make(chan struct{}), done: make(chan struct{})}
}

// failed gives the function that is told of each failed attempt.
func (fl *flight) failed(stumble func()) func(error) {
	return func(err error) {
		if e, ok := errors.AsType[*origin.Error](err); ok && e.IsRateLimit() {
			fl.resumes.Store(time.Now().Add(e.After).UnixNano())
		}
		stumble()
	}
}

// RateLimit gives the stated delay that keeps the listing of dir from being refreshed, or nil.
func (c *Catalog) RateLimit(dir string) *origin.Error {
	if left := time.Until(c.PausedUntil(dir)); left > 0 {
		return &origin.Error{Cause: "the source has hit its rate limit; try again later", Busy: true, After: left}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if f := c.folders[dir]; f != nil {
		if e, ok := errors.AsType[*origin.Error](f.err); ok && e.IsRateLimit() {
			return e
		}
	}
	return nil
}

// PausedUntil gives the end of a delay that holds up a listing for p. It has passed if there is none.
func (c *Catalog) PausedUntil(p string) time.Time {
	c.mu.Lock()
	defer c.mu.Unlock()
	var resumes int64
	for dir := p; dir != ""; dir = model.Parent(dir) {
		f := c.folders[dir]
		if f != nil && f.flight != nil {
			resumes = max(resumes, f.flight.resumes.Load())
		}
		if f != nil && f.tree.flight != nil {
			resumes = max(resumes, f.tree.flight.resumes.Load())
		}
	}
	return time.Unix(0, resumes)
}

func (f *folder) expire(force bool) {
	if f.due, f.expired = (time.Time{}), time.Now(); force {
		f.forced = f.expired
	}
	f.tree.retryAt = time.Time{}
}

func (c *Catalog) folder(dir string) *folder {
	if c.folders[dir] == nil {
		c.folders[dir] = &folder{}
	}
	return c.folders[dir]
}

// refresh starts to list dir if that is due, and does not wait. c.mu is held.
func (c *Catalog) refresh(dir string) *folder {
	f, now := c.folder(dir), time.Now()
	f.used = now
	if f.flight == nil && !now.Before(f.due) && c.ctx.Err() == nil {
		fl := newFlight()
		f.flight = fl
		c.running.Go(func() { c.fly(dir, f, fl) })
	}
	return f
}

type freshness bool

const (
	fresh  freshness = true  // Within the TTL, if the source answers.
	anyAge freshness = false // Refreshed in the background.
)

func (c *Catalog) listing(ctx context.Context, dir string, want freshness) (*Listing, error) {
	if c.top != nil && dir == "" {
		return c.top, nil
	}
	src, _ := c.Locate(dir)
	if src == nil {
		return nil, notFound(dir)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	f := c.refresh(dir)
	for range 2 { // A refresh that began before the folder expired proves nothing.
		fl := f.flight
		if fl == nil || f.listing != nil && (want == anyAge || c.hung[src]) {
			break
		}
		ended, late := fl.done, (<-chan time.Time)(nil)
		if f.listing != nil {
			ended, late = fl.stumbled, time.After(time.Until(fl.began.Add(staleWait)))
		}
		c.mu.Unlock()
		hung := false
		select {
		case <-ended:
		case <-late:
			hung = true
		case <-ctx.Done():
		}
		c.mu.Lock()
		if ctx.Err() != nil {
			return nil, context.Cause(ctx)
		}
		if hung && f.flight == fl {
			c.hung[src] = true
		}
		if !fl.began.Before(f.expired) {
			break
		}
		f = c.refresh(dir)
	}
	if f.listing != nil {
		return f.listing, nil
	}
	if f.err == nil {
		return nil, context.Canceled // The catalog is closed.
	}
	return nil, f.err
}

// fly lists dir and records the outcome.
func (c *Catalog) fly(dir string, f *folder, fl *flight) {
	src, key := c.Locate(dir)
	stumble := sync.OnceFunc(func() { close(fl.stumbled) })
	var entries []origin.Entry
	err := c.retry(c.ctx, c.opts.Patience, fl.failed(stumble), func(ctx context.Context, alive func()) error {
		entries = entries[:0]
		for e, err := range c.raced(ctx, src.List, key) {
			if err != nil {
				return err
			}
			if entries = append(entries, e); len(entries) > maxFolderEntries {
				return &origin.Error{Final: true, Cause: fmt.Sprintf("%q has over %d entries; move the models to a folder of their own", dir, maxFolderEntries)}
			}
			alive()
		}
		return nil
	})
	gone := errors.Is(err, fs.ErrNotExist)
	if gone && key == "" {
		gone, err = false, nil // A source's root is there even when it is empty.
	}
	l, odd := newListing(entries)
	_, onHub := src.(origin.Hub)
	c.mu.Lock()
	defer c.mu.Unlock()
	defer close(fl.done)
	defer stumble()
	defer f.doubtIfGated()
	f.flight = nil
	if err == nil {
		err = f.lostAccess(l)
	}
	if err == nil || gone || time.Since(fl.began) < staleWait {
		delete(c.hung, src)
	}
	switch {
	case gone && !onHub:
		c.forget(dir)
		f.listing, f.err = nil, notFound(dir)
	case err != nil:
		if f.err == nil && f.listing != nil && c.ctx.Err() == nil {
			c.opts.Log.Warn("cannot refresh a listing; the last one stands, and cached files are served", "folder", "/"+dir, "cause", err)
		}
		f.err, f.due = err, time.Now().Add(coolDown)
		if onHub && (gone || origin.IsPermanent(err)) && !fl.began.Before(f.expired) {
			c.refused(f)
		}
	default:
		c.accept(dir, l, odd, fl.began)
		c.shrink()
	}
}

// accept records a listing that was asked for at began, unless it must settle first. c.mu is held.
func (c *Catalog) accept(dir string, l *Listing, odd oddities, began time.Time) {
	f := c.folder(dir)
	if began.Before(f.listed) || c.settling(f, l) {
		return
	}
	f.err = nil
	f.listed = began
	if !began.Before(f.expired) {
		f.due = began.Add(c.opts.TTL)
	}
	if !l.equal(f.listing) {
		c.report(dir, odd)
		c.entries += l.weight() - f.listing.weight()
		f.listing = l
		src, key := c.Locate(dir)
		c.saved.Set(savedKey(src, key), l)
	}
}

func (c *Catalog) report(dir string, odd oddities) {
	const most = 10
	for _, name := range odd.hidden[:min(most, len(odd.hidden))] {
		c.opts.Log.Warn("an object is hidden by a folder of the same name; rename one of them", "object", path.Join(dir, name))
	}
	if n := len(odd.invalid); n > 0 {
		c.opts.Log.Warn("skipped keys that are not valid paths; rename them to see them", "folder", "/"+dir, "count", n, "names", fmt.Sprintf("%.80q", odd.invalid[:min(most, n)]))
	}
}

func (c *Catalog) forget(dir string) {
	if f := c.folders[dir]; f != nil && f.listing != nil {
		src, key := c.Locate(dir)
		c.entries -= f.listing.weight()
		c.saved.Set(savedKey(src, key), nil)
	}
	delete(c.folders, dir)
}

// Protect names the models whose listings must never be forgotten, so that they
// open while their source is down. needed must not call the catalog.
func (c *Catalog) Protect(needed func() []*Manifest) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.needed = needed
}

// shrink forgets the listings used longest ago, to bound memory.
func (c *Catalog) shrink() {
	if c.entries <= maxEntries || c.needed == nil {
		return
	}
	keep := map[string]bool{"": true}
	for _, m := range c.needed() {
		for _, dir := range m.Folders {
			for ; !keep[dir]; dir = model.Parent(dir) {
				keep[dir] = true
			}
		}
	}
	for _, dir := range slices.SortedFunc(maps.Keys(c.folders), func(a, b string) int { return c.folders[a].used.Compare(c.folders[b].used) }) {
		f := c.folders[dir]
		if c.entries > maxEntries*3/4 && !keep[dir] && f.flight == nil && f.tree.flight == nil && time.Since(f.used) > staleWait {
			c.forget(dir)
		}
	}
}
