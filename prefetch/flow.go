package prefetch

// How a fetch's bytes reach the queue's books. The copy loop never takes q.mu, which all
// fetches share. It notes its progress in a flow of its own, and the queue collects that on
// each tick, and before a decision that depends on it.

import (
	"io"
	"sync"
	"time"
)

// A flow is what one fetch has done since the queue last collected it.
type flow struct {
	mu sync.Mutex // Guards the fields below. It may be taken with q.mu held.
	flowState
}

type flowState struct {
	moved      time.Time // When bytes last came,
	progress   time.Time // and when those were new to the file.
	filled     time.Time // When the fetch began, or last filled its buffer.
	writeBegan time.Time // Zero unless it is writing.

	// Each collection clears these.
	bytes  int64
	onDisk time.Duration // The time that its writes took.
	brisk  bool          // A buffer filled within stalledAfter of the one before.
}

// take gives the flow's state, and clears what must count only once.
func (w *flow) take() flowState {
	w.mu.Lock()
	defer w.mu.Unlock()
	state := w.flowState
	w.bytes = 0
	w.onDisk = 0
	w.brisk = false
	return state
}

// arrived counts n bytes that are about to be written. filled is false if the body broke off.
func (f *fetch) arrived(n int64, filled bool) {
	f.bytes += n
	f.job.writers.Add(1)
	now := time.Now()
	w := &f.flow
	w.mu.Lock()
	defer w.mu.Unlock()
	w.writeBegan = now
	if n == 0 {
		return
	}
	w.bytes += n
	w.moved = now
	if filled {
		w.brisk = w.brisk || now.Sub(w.filled) <= stalledAfter
		w.filled = now
	}
}

// written ends the write that arrived began. Only bytes that the cache has taken are the file's progress.
func (f *fetch) written(n int) {
	f.job.writers.Add(-1)
	w := &f.flow
	w.mu.Lock()
	defer w.mu.Unlock()
	w.onDisk += time.Since(w.writeBegan)
	w.writeBegan = time.Time{}
	if n > 0 {
		w.progress = time.Now()
	}
}

// A pulse counts a body as alive while bytes come, even too slowly to fill a buffer.
type pulse struct {
	body   io.Reader
	flow   *flow
	noted  time.Time
	wanted bool // The bytes are new, so they are also the file's progress.
}

func (p *pulse) Read(buf []byte) (int, error) {
	n, err := p.body.Read(buf)
	if n > 0 && time.Since(p.noted) > tickEvery {
		p.noted = time.Now()
		p.flow.mu.Lock()
		p.flow.moved = p.noted
		if p.wanted {
			p.flow.progress = p.noted
		}
		p.flow.mu.Unlock()
	}
	return n, err
}

// collectLocked moves f's flow into the books of f, its job, its lane and the queue.
func (f *fetch) collectLocked() {
	j, l, q := f.job, f.lane, f.job.q
	state := f.flow.take()
	f.off += state.bytes
	l.bytes += state.bytes
	q.stats.Bytes += state.bytes
	if state.bytes > 0 {
		q.latest = l
	}
	j.progress = later(j.progress, state.progress)
	f.moved = later(f.moved, state.moved)
	f.filled = state.filled
	f.writing = !state.writeBegan.IsZero()
	f.since = f.since.Add(state.onDisk) // A slow write moves the watchdog's clock on.
	if state.brisk {
		l.sluggish = false
		f.setMovingLocked(true)
	}
}

func (j *Job) collectLocked() {
	for _, f := range j.fetches {
		f.collectLocked()
	}
}

func (q *Queue) collectLocked() {
	for _, l := range q.active {
		for f := range l.fetches {
			f.collectLocked()
		}
	}
}
