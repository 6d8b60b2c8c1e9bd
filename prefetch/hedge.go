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

// doubtedSilence takes its place once, for a reader who asks just after a timeout.
const doubtedSilence = 100 * time.Millisecond

var errOvertaken = errors.New("a second request answered first")

// A watchdog is what the queue knows of a fetch's recent speed.
type watchdog struct {
	since   time.Time // When the current look began,
	from    int64     // and the offset then.
	moved   time.Time // When the last bytes came.
	rescued time.Time // When silence last brought a hedge.
	doubted bool      // A reader who cannot wait long depends on it.
	writing bool      // Time spent on the disk is not the origin's fault.
	hedge   *attempt  // A second request that has not answered yet.
	winner  *attempt  // One that has, and is about to take over.
}

func (f *fetch) watchFromLocked(now time.Time) {
	f.moved = now
	f.lookFromLocked(now)
}

// lookFromLocked begins a new measurement of f's speed.
func (f *fetch) lookFromLocked(now time.Time) {
	f.since = now
	f.from = f.off
}

// isCrawlingLocked reports whether f has had less than an eighth of its share of its
// lane's speed since the look began.
func (f *fetch) isCrawlingLocked(now time.Time) bool {
	l := f.lane
	share := l.pace.speed / float64(max(len(l.fetches), l.pace.limit))
	return float64(f.off-f.from) <= share/8*now.Sub(f.since).Seconds()
}

// watchLocked hedges a slow fetch, and ends a silent one.
func (f *fetch) watchLocked(now time.Time) {
	l, opts := f.lane, f.job.q.opts
	if f.current == nil || f.writing || f.winner != nil {
		return
	}
	if now.Sub(f.moved) > opts.Patience {
		f.current.cancel(errStalled)
		return
	}
	if f.off >= f.end {
		return
	}
	if f.needsRescueLocked(now) {
		f.rescued = now
		f.doubted = false
		f.dropHedgeLocked()
		f.sendHedgeLocked(now)
		return
	}
	if now.Sub(f.since) < l.pace.hedgeAfter() || f.current.patient || f.whole {
		return
	}
	if !f.isCrawlingLocked(now) {
		f.lookFromLocked(now)
		f.dropHedgeLocked()
		return
	}
	budget := l.bytes/hedgeShare + hedgeStart*int64(opts.RangeBlocks)*f.job.blob.BlockSize()
	affordable := l.hedged+f.end-f.off <= budget
	healthy := f.job.lastErr == nil && l.gate.open(now)
	if f.hedge == nil && healthy && affordable {
		l.hedged += f.end - f.off
		f.sendHedgeLocked(now)
	}
}

// needsRescueLocked reports whether f has been silent for so long that it is hedged whatever the budget.
func (f *fetch) needsRescueLocked(now time.Time) bool {
	longest := min(f.job.q.opts.Patience/3, longestSilence)
	if f.doubted {
		longest = min(longest, doubtedSilence)
	}
	return now.Sub(later(f.moved, f.rescued)) > longest && now.After(f.job.pauseEndLocked())
}

func (f *fetch) sendHedgeLocked(now time.Time) {
	q := f.job.q
	q.stats.Hedges++
	f.hedge = f.newAttemptLocked()
	f.hedge.hedge = true
	if f.whole {
		f.hedge.off = 0
	}
	f.lookFromLocked(now)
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
	f.collectLocked()
	stillWanted := f.hedge == hedge && f.current != nil
	won := err == nil && stillWanted && f.isCrawlingLocked(time.Now())
	if f.hedge == hedge {
		f.hedge = nil
		f.since = time.Now()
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

func (f *fetch) dropHedgeLocked() {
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
	f.current = nil
	f.winner = nil
	f.dropHedgeLocked()
	q.mu.Unlock()
	if winner != nil {
		winner.close()
	}
}
