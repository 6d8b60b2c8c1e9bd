package prefetch

import (
	"context"
	"errors"
	"fmt"
	"io"
	"sync"
	"time"

	"stoke.dev/stoke/cache"
)

// bufferSize is all the memory that a request needs: bodies stream into the
// file. It is small enough to stay in the CPU's cache between the read, the
// hash and the write.
const bufferSize = 256 << 10

var buffers = sync.Pool{New: func() any { return new([bufferSize]byte) }}

var (
	errAborted = errors.New("the fetch was cancelled")
	errStalled = errors.New("the origin does not answer; check the network and the server")
)

// A span is blocks [lo, hi).
type span struct{ lo, hi int }

// A fetch brings one run of blocks, in as many attempts as make progress.
type fetch struct {
	job   *Job
	lane  *lane
	class Class
	span
	checkOnly bool // The blocks are on disk, and only need their hashes checked.
	whole     bool // It takes the blob in one pass,
	wanted    span // for the sake of these blocks.
	began     time.Time
	ctx       context.Context
	cancel    context.CancelCauseFunc
	bytes     int64 // What has arrived. Only the fetch's own goroutine uses it.
	flow      flow

	// Guarded by q.mu, and as recent as the last collection of the flow.
	off, end int64 // What is left.
	current  *attempt
	filled   time.Time // When it began, or last filled its buffer.
	moving   bool      // That was recent, so it counts against the cap that all lanes share.
	watchdog
}

// An attempt is one request.
type attempt struct {
	off     int64
	hedge   bool
	patient bool // Guarded by q.mu.
	ctx     context.Context
	cancel  context.CancelCauseFunc
	body    io.ReadCloser
}

// cause gives why a was cancelled, if that is what err comes of.
func (a *attempt) cause(err error) error {
	if err != nil && a.ctx.Err() != nil {
		return context.Cause(a.ctx)
	}
	return err
}

func (a *attempt) close() {
	if a.body != nil {
		a.body.Close()
	}
	a.cancel(errAborted)
}

func (f *fetch) run() error {
	j := f.job
	if f.checkOnly {
		for i := f.lo; i < f.hi; i++ {
			j.blob.Check(i)
		}
		return nil
	}
	if f.whole {
		return f.runWhole()
	}
	w, err := j.src.Fill(f.lo, f.hi, f.class)
	if err != nil {
		return err
	}
	defer w.Close()
	first, _ := w.Remaining()
	if j.src.Fetched != nil {
		defer func() { j.src.Fetched(Transfer{f.class, first, f.bytes, f.began, time.Now()}) }()
	}
	for {
		off, n := w.Remaining()
		a := f.nextAttempt(off, n)
		retry, err := f.stream(a, w)
		err = a.cause(err)
		a.close()
		// A body that broke resumes where it stopped. One that gave nothing goes
		// back to the queue, which backs off.
		reached, _ := w.Remaining()
		broke := err != nil && retry && f.ctx.Err() == nil
		worthResuming := reached > off || errors.Is(err, errOvertaken)
		if !broke || !worthResuming {
			f.retire()
			return err
		}
	}
}

// nextAttempt gives the hedge that overtook the last attempt, or a new request.
func (f *fetch) nextAttempt(off, n int64) *attempt {
	q := f.job.q
	q.mu.Lock()
	defer q.mu.Unlock()
	f.collectLocked()
	f.off = off
	f.end = off + n
	f.current = f.winner
	f.winner = nil
	if f.current == nil {
		f.current = f.newAttemptLocked()
	}
	f.watchFromLocked(time.Now())
	return f.current
}

func (f *fetch) newAttemptLocked() *attempt {
	a := &attempt{off: f.off}
	a.ctx, a.cancel = context.WithCancelCause(f.ctx)
	f.job.q.stats.Requests++
	return a
}

// open sends a's request.
func (f *fetch) open(a *attempt, end int64) error {
	began := time.Now()
	body, err := f.job.src.Read(a.ctx, Request{a.off, end - a.off, f.class, a.hedge})
	if err != nil {
		return err
	}
	a.body = body
	q := f.job.q
	q.mu.Lock()
	if b, ok := body.(interface{ Patient() bool }); ok {
		a.patient = b.Patient()
	} else {
		f.lane.pace.answered(time.Since(began))
	}
	q.mu.Unlock()
	return nil
}

// stream copies a's body into w. retry is false for a fault of the cache's.
func (f *fetch) stream(a *attempt, w *cache.Writer) (retry bool, err error) {
	off, n := w.Remaining()
	if a.body == nil {
		if err := f.open(a, off+n); err != nil {
			return true, err
		}
	}
	body := &pulse{body: a.body, flow: &f.flow, noted: time.Now()}
	if _, err := io.CopyN(io.Discard, body, off-a.off); err != nil { // A hedge, or a whole pass, may start behind.
		return true, err
	}
	body.wanted = true
	for n > 0 {
		if retry, err := f.copySome(a.ctx, body, w); err != nil {
			return retry, err
		}
		_, n = w.Remaining()
	}
	return false, nil
}

// copySome moves the body's next bytes into w, up to a multiple of bufferSize. It reads
// straight into the cache's memory if w has some.
func (f *fetch) copySome(ctx context.Context, body io.Reader, w *cache.Writer) (retry bool, err error) {
	f.arrived(0, false) // A wait for the disk is not the source's fault.
	buf, err := w.Buffer(ctx)
	f.written(0)
	if err != nil {
		return true, err
	}
	if buf == nil {
		pooled := buffers.Get().(*[bufferSize]byte)
		defer buffers.Put(pooled)
		buf = pooled[:]
	}
	off, n := w.Remaining()
	got, readErr := io.ReadFull(body, buf[:min(n, int64(len(buf)), bufferSize-off%bufferSize)])
	f.arrived(int64(got), readErr == nil)
	taken, err := w.Write(buf[:got])
	f.written(taken)
	if err != nil {
		return false, err
	}
	if readErr != nil {
		return true, fmt.Errorf("the body broke off: %w", readErr)
	}
	return false, nil
}
