package catalog

// How one folder is listed again, and how long that is waited for.

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"path"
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
)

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
	if f := c.findLocked(dir); f != nil {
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
		f := c.findLocked(dir)
		if f != nil && f.flight != nil {
			resumes = max(resumes, f.flight.resumes.Load())
		}
		if f != nil && f.tree.flight != nil {
			resumes = max(resumes, f.tree.flight.resumes.Load())
		}
	}
	return time.Unix(0, resumes)
}

// refreshLocked starts to list dir if that is due, and does not wait.
func (c *Catalog) refreshLocked(dir string) *folder {
	f := c.folderLocked(dir)
	f.used = time.Now()
	due := !f.used.Before(f.due)
	if due && f.flight == nil && c.ctx.Err() == nil {
		fl := newFlight()
		f.flight = fl
		c.running.Go(func() { c.fly(f, fl) })
	}
	return f
}

type freshness bool

const (
	fresh  freshness = true  // Within the TTL, if the source answers.
	anyAge freshness = false // Refreshed in the background.
)

// listing gives the listing of dir, which lies in a source.
func (c *Catalog) listing(ctx context.Context, dir string, want freshness) (*Listing, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	f := c.refreshLocked(dir)
	for range 2 { // A refresh that began before the folder expired proves nothing.
		fl := f.flight
		oldWillDo := f.isListed() && (want == anyAge || f.src.hung)
		if fl == nil || oldWillDo {
			break
		}
		c.awaitLocked(ctx, f, fl)
		if ctx.Err() != nil {
			return nil, context.Cause(ctx)
		}
		if !fl.began.Before(f.expired) {
			break
		}
		f = c.refreshLocked(dir)
	}
	if f.isListed() {
		return f.listingLocked(), nil
	}
	if f.err == nil {
		return nil, context.Canceled // The catalog is closed.
	}
	return nil, f.err
}

// awaitLocked waits for a refresh of f, but not for long if there is an old listing. It
// releases c.mu meanwhile.
func (c *Catalog) awaitLocked(ctx context.Context, f *folder, fl *flight) {
	ended := fl.done
	var late <-chan time.Time
	if f.isListed() {
		ended = fl.stumbled
		late = time.After(time.Until(fl.began.Add(staleWait)))
	}
	c.mu.Unlock()
	silent := false
	select {
	case <-ended:
	case <-late:
		silent = true
	case <-ctx.Done():
	}
	c.mu.Lock()
	if silent && f.flight == fl {
		f.src.hung = true
	}
}

// An outcome is what a source said of one folder.
type outcome struct {
	began   time.Time
	listing *Listing
	odd     oddities
	err     error
}

func (o outcome) isGone() bool { return errors.Is(o.err, fs.ErrNotExist) }

// fly lists f and records the outcome.
func (c *Catalog) fly(f *folder, fl *flight) {
	stumble := sync.OnceFunc(func() { close(fl.stumbled) })
	defer close(fl.done)
	defer stumble()
	entries, err := c.listFolder(f, fl.failed(stumble))
	got := outcome{began: fl.began, err: err}
	got.listing, got.odd = newListing(entries)
	if got.isGone() && f.parent == nil {
		got.err = nil // A source's root is there even when it is empty.
	}

	c.mu.Lock()
	defer c.unlockAndWarn()
	f.flight = nil
	f.used = time.Now() // Or a shrink could take the listing from those who wait for it.
	if got.err == nil || got.isGone() || time.Since(fl.began) < staleWait {
		f.src.hung = false
	}
	f.src.names.recordLocked(f, got)
	c.shrinkIfHeavyLocked()
}

func (c *Catalog) listFolder(f *folder, failed func(error)) (entries []origin.Entry, err error) {
	err = c.retry(c.ctx, c.opts.Patience, failed, func(ctx context.Context, alive func()) error {
		entries = entries[:0]
		for e, err := range c.raced(ctx, f.src.Source.List, f.key()) {
			if err != nil {
				return err
			}
			entries = append(entries, e)
			if len(entries) > maxFolderEntries {
				cause := fmt.Sprintf("%q has over %d entries; move the models to a folder of their own", f.dir, maxFolderEntries)
				return &origin.Error{Final: true, Cause: cause}
			}
			alive()
		}
		return nil
	})
	return entries, err
}

// failLocked records a refresh that failed. The last listing stands.
func (c *Catalog) failLocked(f *folder, err error) {
	if f.err == nil && f.isListed() && c.ctx.Err() == nil {
		c.warnLocked("cannot refresh a listing; the last one stands, and cached files are served", "folder", "/"+f.dir, "cause", err)
	}
	f.err = err
	f.setDueLocked(time.Now().Add(coolDown))
}

// acceptLocked records a listing, unless a newer one is here or it must settle first.
func (c *Catalog) acceptLocked(f *folder, got outcome) {
	if got.began.Before(f.listed) || c.mustSettleLocked(f, got.listing) {
		return
	}
	f.err = nil
	f.listed = got.began
	if !got.began.Before(f.expired) {
		f.setDueLocked(got.began.Add(c.opts.TTL))
	}
	if !got.listing.equal(f.listingLocked()) {
		c.reportLocked(f.dir, got.odd)
		c.setListingLocked(f, got.listing, nil)
		c.saved.Set(savedKey(f.src.Source, f.key()), got.listing)
	}
}

func (c *Catalog) reportLocked(dir string, odd oddities) {
	const most = 10
	for _, name := range odd.hidden[:min(most, len(odd.hidden))] {
		c.warnLocked("an object is hidden by a folder of the same name; rename one of them", "object", path.Join(dir, name))
	}
	if n := len(odd.invalid); n > 0 {
		names := fmt.Sprintf("%.80q", odd.invalid[:min(most, n)])
		c.warnLocked("skipped keys that are not valid paths; rename them to see them", "folder", "/"+dir, "count", n, "names", names)
	}
}
