package load

import (
	"log/slog"
	"sync"
	"time"

	"stoke.dev/stoke/internal/engine/revision"
	"stoke.dev/stoke/internal/util/background"
	"stoke.dev/stoke/internal/util/backoff"
)

// coldPoll is how often a cold start is looked at, to see whether it has ended.
const coldPoll = 100 * time.Millisecond

// A Progress is the state of a revision's selected checkpoint.
type Progress struct {
	Tenant      string
	CachedBytes int64
	Complete    bool
	Fetching    bool
}

// ColdStarts measures how long readers wait, and the starts that have to fetch. It is safe for concurrent use.
type ColdStarts struct {
	Progress   func(*revision.Revision) Progress
	Ended      func(took time.Duration)
	Background *background.Group
	Log        *slog.Logger

	mu      sync.Mutex // Guards the fields below.
	watched map[*revision.Revision]*watch
	blocked time.Duration
}

// A watch lasts while a revision has a reader who waits, or a cold start.
type watch struct {
	waiters   int
	countedTo time.Time
	start     *coldStart
}

// A coldStart begins with the open of a file that was not all there.
type coldStart struct {
	began                  time.Time
	originBytes, peerBytes int64 // The revision's totals then.
	blocked                time.Duration
	isLoad                 bool // One that reads only headers or a config is no start.
}

// update changes a revision's watch, once the time that its readers have waited is counted.
func (c *ColdStarts) update(r *revision.Revision, change func(*watch)) {
	c.mu.Lock()
	defer c.mu.Unlock()
	w := c.watched[r]
	if w == nil {
		w = &watch{}
	}
	now := time.Now()
	if w.waiters > 0 {
		c.blocked += now.Sub(w.countedTo)
		r.Traffic.Blocked.Add(int64(now.Sub(w.countedTo)))
		if w.start != nil {
			w.start.blocked += now.Sub(w.countedTo)
		}
	}
	w.countedTo = now
	change(w)

	if w.waiters == 0 && w.start == nil {
		delete(c.watched, r)
		return
	}
	if c.watched == nil {
		c.watched = map[*revision.Revision]*watch{}
	}
	c.watched[r] = w
}

// Waiting notes that a reader of r waits, until the result is called.
func (c *ColdStarts) Waiting(r *revision.Revision) (done func()) {
	c.update(r, func(w *watch) { w.waiters++ })
	r.Traffic.Waiting.Enter()
	return func() {
		r.Traffic.Waiting.Leave()
		c.update(r, func(w *watch) { w.waiters-- })
	}
}

// Blocked sums, over the revisions, the time that any reader of each has waited.
func (c *ColdStarts) Blocked() time.Duration {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.blocked
}

// Missed follows the open of a file that is not all there, which may begin a cold start.
func (c *ColdStarts) Missed(r *revision.Revision) {
	start := &coldStart{began: time.Now(), originBytes: r.Traffic.OriginBytes.Load(), peerBytes: r.Traffic.PeerBytes.Load()}
	var begins bool
	c.update(r, func(w *watch) {
		begins = w.start == nil
		if begins {
			w.start = start
		}
	})
	if !begins {
		return
	}
	c.Background.Go(func() {
		for backoff.Sleep(c.Background.Context(), coldPoll) && !c.tryEnd(r, start) {
			continue
		}
	})
}

// Loading says that r's weights are being read, which makes its cold start count.
func (c *ColdStarts) Loading(r *revision.Revision) {
	c.update(r, func(w *watch) {
		if w.start != nil {
			w.start.isLoad = true
		}
	})
}

// tryEnd ends a start whose checkpoint is whole, or that has gone quiet.
func (c *ColdStarts) tryEnd(r *revision.Revision, start *coldStart) (ended bool) {
	progress := c.Progress(r)
	lastByte := time.Unix(0, max(r.Traffic.LastByte.Load(), start.began.UnixNano()))
	isQuiet := !progress.Fetching && time.Since(lastByte) >= Gap
	c.update(r, func(w *watch) {
		isLoaded := progress.Complete && start.isLoad
		ended = w.waiters == 0 && (isLoaded || isQuiet)
		if ended {
			w.start = nil
		}
	})
	if ended && start.isLoad {
		c.report(r, start, progress, lastByte.Sub(start.began))
	}
	return ended
}

func (c *ColdStarts) report(r *revision.Revision, start *coldStart, progress Progress, took time.Duration) {
	fromOrigin := r.Traffic.OriginBytes.Load() - start.originBytes
	fromPeers := r.Traffic.PeerBytes.Load() - start.peerBytes
	if fromOrigin+fromPeers == 0 {
		return
	}
	c.Ended(took)
	c.Log.Info("cold start", "model", r.Name, "revision", r.Revision, "tenant", progress.Tenant,
		"disk_bytes", max(0, progress.CachedBytes-fromOrigin-fromPeers), "peer_bytes", fromPeers, "origin_bytes", fromOrigin,
		"blocked_seconds", start.blocked.Round(time.Millisecond).Seconds(), "seconds", took.Round(time.Millisecond).Seconds(),
		"complete", progress.Complete)
}
