// Package prefetch moves bytes from a range reader into the cache, fast.
//
// Whoever needs bytes files a Want with the one Queue. The queue cuts wants into
// ranges, most urgent class first, and keeps as many requests in flight as the
// wire can use. Each block is fetched once however many wants cover it, and a
// fetch outlives the want that started it. Retries, hedging and throttling all
// live here and nowhere else. A Tracker turns a file's reads into what to want
// next.
package prefetch

import (
	"cmp"
	"context"
	"errors"
	"io"
	"slices"
	"sync"
	"time"

	"stoke.dev/stoke/cache"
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
	MaxConnections int           // Requests in flight, and so buffers, for the whole daemon. Default 128.
	MaxBandwidth   int64         // Bytes a second for Rest and Mirror. Default unlimited.
	Patience       time.Duration // How long a file may make no progress before its wants fail. Default 30 s.
	RangeBlocks    int           // The most blocks in one request. Default 8.
}

// A Queue schedules every fetch of one daemon.
type Queue struct {
	opts    Options
	ctx     context.Context
	cancel  context.CancelCauseFunc
	running sync.WaitGroup

	mu      sync.Mutex // Guards the fields below, and all state of jobs, wants and gates.
	wants   [classes][]*Want
	fetches map[*fetch]bool
	gates   map[string]*gate
	pace    pace
	cap     bucket
	stats   Stats
	hedged  int64 // Bytes that hedges have asked for.
	ticking bool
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
	q := &Queue{opts: opts, fetches: map[*fetch]bool{}, gates: map[string]*gate{}, pace: newPace(opts.MaxConnections), cap: bucket{rate: float64(opts.MaxBandwidth)}}
	q.ctx, q.cancel = context.WithCancelCause(context.Background())
	return q
}

// Close fails every want and waits for the fetches to end.
func (q *Queue) Close() {
	q.mu.Lock()
	q.cancel(ErrClosed)
	q.end(ErrClosed, func(*Want) bool { return true })
	q.mu.Unlock()
	q.running.Wait()
}

// Stats reports the queue's work so far.
func (q *Queue) Stats() Stats {
	q.mu.Lock()
	defer q.mu.Unlock()
	s := q.stats
	s.WireSpeed = q.pace.wire
	s.InFlight, s.Connections, s.Speed = len(q.fetches), q.pace.limit, q.pace.speed
	return s
}

// A Source is where one blob's bytes come from, and where its room does.
type Source struct {
	// Origin names the server. Sources that share it are throttled together.
	Origin string

	// Read makes one attempt to stream a range. An error is retried. Its methods,
	// if it has them, can say more:
	//
	//	Permanent() bool                   A retry is pointless.
	//	Throttled() (time.Duration, bool)  The server asks for fewer requests, and perhaps for a pause.
	//	Alone() bool                       That pause is only for this blob.
	//	Down() bool                        That pause is for an outage, so the patience runs on.
	//	Whole() bool                       The server sends no ranges, only the whole blob.
	//
	// A body with a method Patient() that returns true is slow for a good reason,
	// and is hedged only after a long silence.
	Read func(ctx context.Context, r Request) (io.ReadCloser, error)

	// Fill reserves blocks [lo, hi), as cache.Blob.Fill does, making room if it can.
	Fill func(lo, hi int, class Class) (*cache.Writer, error)

	// Fetched, if set, is told of each range when it ends.
	Fetched func(Transfer)
}

// A Request is one attempt at a range. It never crosses a multiple of the full
// range size, unless the source has asked to send the whole blob.
type Request struct {
	Offset, Bytes int64
	Class         Class
	Hedge         bool // Another attempt at it is crawling.
}

// A Transfer is one range that was asked for.
type Transfer struct {
	Class         Class
	Offset, Bytes int64 // Bytes counts what arrived.
	Start, End    time.Time
}

// A Job is one blob's place in the queue. A blob has at most one.
type Job struct {
	q    *Queue
	blob *cache.Blob
	src  Source
	gate *gate

	eager    int          // Wants for the whole blob, whose fetches need not be sparing.
	claimed  map[int]bool // Blocks that a fetch is bringing.
	inFlight int
	writers  int    // The fetches that are writing, or waiting to.
	idle     func() // Called when inFlight next reaches zero.
	progress time.Time
	backoff
	lastErr      error
	failingSince time.Time
	pausedUntil  time.Time
	gaveUp       time.Time
	whole        bool // The next fetch, or the one in flight, takes the blob in one pass.
}

// NewJob lets blob be wanted.
func (q *Queue) NewJob(blob *cache.Blob, src Source) *Job {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.gates[src.Origin] == nil {
		q.gates[src.Origin] = &gate{}
	}
	return &Job{q: q, blob: blob, src: src, gate: q.gates[src.Origin], claimed: map[int]bool{}}
}

// WhenIdle calls f once none of the job's fetches is in flight, which may be at
// once. Only then may the blob be closed. A later call replaces an earlier f.
func (j *Job) WhenIdle(f func()) {
	j.q.mu.Lock()
	if j.inFlight > 0 {
		j.idle, f = f, func() {}
	}
	j.q.mu.Unlock()
	f()
}

// Idle reports whether none of the job's fetches is in flight.
func (j *Job) Idle() bool {
	j.q.mu.Lock()
	defer j.q.mu.Unlock()
	return j.inFlight == 0
}

// Abort cancels the job's fetches in flight. Wants that remain start new ones.
func (j *Job) Abort() {
	j.q.mu.Lock()
	defer j.q.mu.Unlock()
	for f := range j.q.fetches {
		if f.job == j {
			f.cancel(errAborted)
		}
	}
}

// A Want asks for a span of a blob until it is there, has failed or is dropped.
type Want struct {
	job    *Job
	class  Class
	lo, hi int // Blocks. lo moves up as they land, so none is asked for twice.
	next   int // No block below this is left to claim.
	start  int
	since  time.Time
	done   chan struct{}
	err    error
	ended  bool
}

// Want asks for bytes [off, off+n), cut to the blob's size.
func (j *Job) Want(off, n int64, class Class) *Want {
	size, end := j.blob.BlockSize(), min(off+n, j.blob.Size())
	w := &Want{job: j, class: class, lo: int(off / size), hi: int((end + size - 1) / size), since: time.Now(), done: make(chan struct{})}
	w.next, w.start = w.lo, w.lo
	q := j.q
	q.mu.Lock()
	defer q.mu.Unlock()
	w.count(+1)
	switch {
	case off >= end || w.satisfied():
		w.finish(nil)
	case q.ctx.Err() != nil:
		w.finish(ErrClosed)
	case class == Blocked && w.since.Sub(j.gaveUp) < failAgainFor:
		w.finish(q.timeout(j, time.Now()))
	default:
		q.wants[class] = append(q.wants[class], w)
		q.dispatch()
	}
	return w
}

// Done is closed when the span has arrived, or the want has failed or been dropped.
func (w *Want) Done() <-chan struct{} { return w.done }

// Err says why the span did not arrive. Call it after Done is closed.
func (w *Want) Err() error { return w.err }

// Drop withdraws the want. Fetches that it started carry on.
func (w *Want) Drop() {
	q := w.job.q
	q.mu.Lock()
	defer q.mu.Unlock()
	if !w.ended {
		q.end(context.Canceled, func(other *Want) bool { return other == w })
	}
}

func (w *Want) count(n int) {
	if w.class >= Rest {
		w.job.eager += n
	}
}

func (w *Want) satisfied() bool {
	w.lo, _, _ = w.job.blob.Gap(w.lo, w.hi, 0)
	return w.lo >= w.hi
}

func (w *Want) finish(err error) {
	w.count(-1)
	w.err, w.ended = err, true
	close(w.done)
}

// end finishes the wants that match.
func (q *Queue) end(err error, match func(*Want) bool) {
	for class := range q.wants {
		q.wants[class] = slices.DeleteFunc(q.wants[class], func(w *Want) bool {
			if !match(w) {
				return false
			}
			w.finish(err)
			return true
		})
	}
}
