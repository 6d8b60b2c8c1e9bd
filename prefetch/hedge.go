package prefetch

import (
	"bufio"
	"errors"
	"io"
	"time"
)

// Hedges may ask again for one part in hedgeShare of the bytes fetched, and for
// hedgeStart full ranges before that. Most of what they ask for is never sent
// twice, since the loser is cancelled before its body starts.
const (
	hedgeShare = 16
	hedgeStart = 2
)

// longestSilence is the longest that a silent request goes without a new hedge,
// whatever the budget. Its connection may be dead; but the source may only be slow,
// so the request itself is kept for all of the patience.
const longestSilence = 10 * time.Second

var errOvertaken = errors.New("a second request answered first")

// A watchdog is what the queue knows of a fetch's recent speed.
type watchdog struct {
	since   time.Time // When the current look began,
	from    int64     // and the offset then.
	moved   time.Time // When the last bytes came.
	rescued time.Time // When silence last brought a hedge.
	writing bool      // Time spent on the disk is not the origin's fault.
	hedge   *attempt  // A second request that has not answered yet.
	winner  *attempt  // One that has, and is about to take over.
}

func (f *fetch) watchFrom(now time.Time) { f.since, f.from, f.moved = now, f.off, now }

// written ends a write. A slow one moves the watchdog's clock on.
func (f *fetch) written() {
	q := f.job.q
	q.mu.Lock()
	defer q.mu.Unlock()
	f.writing = false
	f.job.writers--
	f.since = f.since.Add(time.Since(f.moved))
}

// crawling reports whether f has had less than an eighth of its share of the
// total speed since the look began.
func (q *Queue) crawling(f *fetch, now time.Time) bool {
	share := q.pace.speed / float64(max(len(q.fetches), q.pace.limit))
	return float64(f.off-f.from) <= share/8*now.Sub(f.since).Seconds()
}

// watch hedges a slow fetch, and ends a silent one. q.mu is held.
func (q *Queue) watch(f *fetch, now time.Time) {
	if f.current == nil || f.writing || f.winner != nil {
		return
	}
	if now.Sub(f.moved) > q.opts.Patience {
		f.current.cancel(errStalled)
		return
	}
	if f.off >= f.end {
		return
	}
	silence := now.Sub(later(f.moved, f.rescued))
	if silence > min(q.opts.Patience/3, longestSilence) && now.After(f.job.pauseEnd()) {
		f.rescued = now
		f.dropHedge()
		q.sendHedge(f, now)
		return
	}
	if now.Sub(f.since) < q.pace.hedgeAfter() || f.current.patient || f.whole {
		return
	}
	if !q.crawling(f, now) {
		f.since, f.from = now, f.off
		f.dropHedge()
		return
	}
	budget := q.stats.Bytes/hedgeShare + hedgeStart*int64(q.opts.RangeBlocks)*f.job.blob.BlockSize()
	healthy := f.job.lastErr == nil && f.job.gate.open(now)
	if f.hedge == nil && healthy && q.hedged+f.end-f.off <= budget {
		q.hedged += f.end - f.off
		q.sendHedge(f, now)
	}
}

// sendHedge is called with q.mu held.
func (q *Queue) sendHedge(f *fetch, now time.Time) {
	q.stats.Hedges++
	f.hedge = f.newAttempt()
	f.hedge.hedge = true
	if f.whole {
		f.hedge.off = 0
	}
	f.since, f.from = now, f.off
	hedge, end := f.hedge, f.end
	q.running.Go(func() { f.race(hedge, end) })
}

// awaitByte waits for the first byte of a's body, and leaves it there. Headers prove
// nothing: a proxy may send them long before it has the bytes.
func (a *attempt) awaitByte() error {
	peeked := bufio.NewReaderSize(a.body, 16)
	_, err := peeked.Peek(1)
	a.body = struct {
		io.Reader
		io.Closer
	}{peeked, a.body}
	return err
}

// race sends a hedge. If the first request is still crawling when its bytes begin,
// it takes over. Only one of them ever writes.
func (f *fetch) race(hedge *attempt, end int64) {
	err := f.open(hedge, end)
	if err == nil {
		err = hedge.awaitByte()
	}
	q := f.job.q
	q.mu.Lock()
	won := err == nil && f.hedge == hedge && f.current != nil && q.crawling(f, time.Now())
	if f.hedge == hedge {
		f.hedge, f.since = nil, time.Now()
	}
	if won {
		f.winner = hedge
		f.current.cancel(errOvertaken)
	}
	q.mu.Unlock()
	if !won {
		hedge.close()
	}
}

func (f *fetch) dropHedge() {
	if f.hedge != nil {
		f.hedge.cancel(errAborted)
		f.hedge = nil
	}
}

// retire ends the watch of a fetch that will make no more attempts.
func (f *fetch) retire() {
	q := f.job.q
	q.mu.Lock()
	winner := f.winner
	f.current, f.winner = nil, nil
	f.dropHedge()
	q.mu.Unlock()
	if winner != nil {
		winner.close()
	}
}
