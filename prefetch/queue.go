// Package prefetch moves bytes from a range reader into the cache, fast.
//
// Whoever needs bytes files a Want with the one Queue. The queue cuts wants into
// ranges, most urgent class first. Each server has a lane of its own, which keeps as
// many requests in flight as its wire can use. Each block is fetched once however
// many wants cover it, and a fetch outlives the want that started it. Retries, hedging
// and throttling all live here and nowhere else. A Tracker turns a file's reads into
// what to want next.
package prefetch

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"
)

// A Class says how urgent a Want is, most urgent first.
type Class int

// The classes.
const (
	Blocked Class = iota // A reader is waiting.
	Lent                 // Another node is waiting. It has slots of its own, or two nodes could fill theirs waiting on each other.
	Ahead                // A reader is about to.
	Rest                 // A checkpoint that is being loaded.
	Mirror               // A pull, which no reader waits for.
	classes
)

// ErrClosed ends the wants of a closed Queue.
var ErrClosed = errors.New("the daemon is stopping")

// Options configure a Queue. Zero values take the defaults.
type Options struct {
	// MaxConnections bounds the requests in flight, and so the buffers, of all sources
	// together. A request that has stalled counts only against its own source. Default 128.
	MaxConnections int

	MaxBandwidth int64         // Bytes a second for Rest and Mirror. Default unlimited.
	Patience     time.Duration // How long a file may make no progress before its wants fail. Default 30 s.
	RangeBlocks  int           // The most blocks in one request. Default 8.
}

// A Queue schedules every fetch of one daemon.
type Queue struct {
	opts    Options
	ctx     context.Context
	cancel  context.CancelCauseFunc
	running sync.WaitGroup
	speed   atomic.Int64 // Stats.Speed at the last tick.

	mu        sync.Mutex       // Guards the fields below, and all state of lanes, jobs and wants.
	lanes     map[string]*lane // By Source.Origin.
	checks    *lane            // For blocks that are on disk, and need no source.
	active    []*lane          // The lanes that have fetches or wants in line, or had at the last tick.
	latest    *lane            // The lane that last brought bytes.
	moving    tally            // The fetches of all lanes that have not stalled.
	crowded   map[*Job]bool    // The jobs of which a want has left the line because there were too many writers.
	bandwidth bucket
	stats     Stats // Without what Stats reads off the lanes.
	turns     int64 // Numbers the places in line.
	ticking   bool
}

// Stats count a queue's work since it began.
type Stats struct {
	Requests    int64
	Bytes       int64
	Retries     int64
	Hedges      int64
	InFlight    int
	Connections int     // How many requests it would keep in flight now.
	Speed       float64 // Bytes a second, when it was last busy.
	WireSpeed   float64 // The best of late with every slot in use, or 0.
}

// New returns an idle queue.
func New(opts Options) *Queue {
	opts.MaxConnections = cmp.Or(opts.MaxConnections, 128)
	opts.Patience = cmp.Or(opts.Patience, 30*time.Second)
	opts.RangeBlocks = cmp.Or(opts.RangeBlocks, 8)
	q := &Queue{opts: opts, lanes: map[string]*lane{}, crowded: map[*Job]bool{}, bandwidth: bucket{rate: float64(opts.MaxBandwidth)}}
	q.checks = newLane(q)
	q.latest = q.checks
	q.ctx, q.cancel = context.WithCancelCause(context.Background())
	return q
}

// Close fails every want and waits for the fetches to end.
func (q *Queue) Close() {
	q.mu.Lock()
	q.cancel(ErrClosed)
	for _, l := range q.lanes {
		l.alarm.stop()
		for j := range l.jobs {
			j.endLocked(ErrClosed, func(*Want) bool { return true })
		}
	}
	q.mu.Unlock()
	q.running.Wait()
}

// Stats reports the queue's work so far. Connections and Speed are the sums over
// the sources that are sending, or those of the last one that did.
func (q *Queue) Stats() Stats {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.collectLocked()
	return q.statsLocked()
}

// Speed is Stats.Speed, at most one tick old. It takes no lock, so it may be called for each read.
func (q *Queue) Speed() float64 { return float64(q.speed.Load()) }

func (q *Queue) publishSpeedLocked() { q.speed.Store(int64(q.statsLocked().Speed)) }

func (q *Queue) statsLocked() Stats {
	s := q.stats
	for _, l := range q.active {
		if l != q.latest && l != q.checks && l.moving.own() > 0 {
			s.Connections += l.pace.limit
			s.Speed += l.pace.speed
		}
	}
	s.Connections = min(s.Connections+q.latest.pace.limit, q.opts.MaxConnections)
	s.Speed += q.latest.pace.speed
	for _, l := range q.lanes {
		s.WireSpeed = max(s.WireSpeed, l.pace.wire)
	}
	return s
}
