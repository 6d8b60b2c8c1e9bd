package store

import (
	"context"
	"time"

	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/engine/weights"
	"stoke.dev/stoke/prefetch"
)

const (
	// headerSlack is how far past a header the kernel may read on behalf of
	// someone who wants only the header: three of the mount's read-ahead windows.
	// A read beyond it is a read of tensors.
	headerSlack = 6 << 20

	rangeBytes = 8 << 20
	maxAhead   = 256 << 20 // For one file's streams together. It is disk, not memory.
	minAhead   = 48 << 20
	aheadTime  = 120 * time.Millisecond
)

// A reading is what an open file's reads have shown so far.
type reading struct {
	tracker  prefetch.Tracker
	ahead    map[int]*prefetch.Want // By stream.
	furthest int64

	parsed     bool
	dataStart  int64
	hasTensors bool // A header, sound or not, says that there is more than header.
	sound      bool // The file is what its name says.
}

func (r *reading) stop() {
	for _, want := range r.ahead {
		want.Drop()
	}
}

// opened starts a checkpoint on the evidence of opens alone: the kernel reports
// no reads of a complete file. s.mu is held.
func (s *Store) opened(open *File) {
	switch e, o, f := open.e, open.o, open.file; {
	case model.IsIndex(f.Path):
		e.index = f.Path
	case !model.IsWeights(f):
	case e.index != "":
		s.plan(e, f, evidence{index: e.index, whole: true})
		e.index = ""
	case s.cache.Info(o.id).Complete:
		// A small file becomes complete when only its header is read.
		s.plan(e, f, evidence{whole: true, selectOnly: f.Size <= headerSlack})
	}
}

// read fetches ahead of a read of [off, end), once it is more than a header's.
func (s *Store) read(f *File, off, end int64) {
	e, o := f.e, f.o
	s.mu.Lock()
	defer s.mu.Unlock()
	r := o.reading
	if r == nil {
		r = s.beginReading(f, off)
		o.reading = r
	}
	r.furthest = max(r.furthest, end)
	loading := s.consider(f, r)

	budget := int64(maxAhead)
	if e.Windowed {
		budget = s.windowBytes(s.tenants().Owner(e.Name)) / 2 / int64(s.windowReaders())
	}
	if e.promised[o.id] > 0 && s.prefetch {
		// All of it is on its way. What a stream asks for beyond its last tensor would
		// only go before bytes that the loader needs sooner.
		budget = min(budget, max(minAhead, int64(s.queue.Stats().Speed*aheadTime.Seconds())))
	}
	if !loading {
		budget = 0
	}
	plan, due, forgotten := r.tracker.Read(off, end, budget)
	for _, stream := range []int{forgotten, plan.Stream} {
		if old := r.ahead[stream]; old != nil {
			old.Drop()
			delete(r.ahead, stream)
		}
	}
	if due {
		r.ahead[plan.Stream] = o.job.Want(plan.Offset, plan.End-plan.Offset, prefetch.Ahead)
	}
}

// consider reports whether the reads so far are of tensors, and if so starts the rest.
func (s *Store) consider(f *File, r *reading) bool {
	loading := r.parsed && (r.furthest > r.dataStart+headerSlack || r.furthest == f.o.size && r.hasTensors)
	if loading {
		s.plan(f.e, f.file, evidence{whole: r.sound})
	}
	return loading
}

func (s *Store) beginReading(f *File, off int64) *reading {
	e, o := f.e, f.o
	r := &reading{tracker: prefetch.Tracker{Step: rangeBytes}, ahead: map[int]*prefetch.Want{}}
	if off < headerSlack && !e.Windowed {
		// Whether this is a header or a load, these bytes come next. Asking for
		// them side by side saves the round trips of the kernel's slow start.
		r.ahead[-1] = o.job.Want(0, headerSlack, prefetch.Ahead)
	}
	format := weights.FormatOf(f.file.Path)
	if format == "" || s.cache.Info(o.id).Complete {
		r.parsed, r.hasTensors, r.sound = true, true, true
		return r
	}
	o.refs++
	if !s.background(func() { defer s.release(o); s.parseHeader(f, r, format) }) {
		o.refs--
	}
	return r
}

// parseHeader finds where tensor data starts. A bad header costs only the
// knowledge of what belongs with the file. It outlives the reader, who may be
// done with a small shard before the parse is.
func (s *Store) parseHeader(f *File, r *reading, format weights.Format) {
	e, o := f.e, f.o
	var h *weights.Header
	fetchErr, err := s.scan(s.ctx, o, func(in *scanner) (err error) {
		h, err = weights.Parse(format, in, o.size)
		return err
	})
	if err != nil && fetchErr == nil {
		s.log.Warn("a weights header is bad; the file is served as it is, and its checkpoint is not prefetched", "file", f.path(), "cause", err)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	r.parsed, r.hasTensors, r.sound = true, true, err == nil || fetchErr != nil
	if err == nil {
		r.dataStart, r.hasTensors = h.DataStart, len(h.Tensors) > 0
		if format == weights.GGUF && h.Parts == 1 && model.SetName(f.file.Path) != f.file.Path && !e.Facts.Unsplit[f.file.Path] {
			s.learn(e, func(facts model.Facts) { facts.Unsplit[f.file.Path] = true })
		}
	}
	s.consider(f, r)
}

// scan runs a parser over the start of o. fetchErr is set when the parser failed
// only because it could not have the bytes.
func (s *Store) scan(ctx context.Context, o *object, parse func(*scanner) error) (fetchErr, err error) {
	// Wait for the first bytes before taking a turn, so that many shards' round
	// trips overlap.
	hold, err := s.await(ctx, o, 0, min(o.size, 64<<10), func(bool) {})
	if err != nil {
		return err, err
	}
	defer hold.Release()
	select {
	case s.parsing <- struct{}{}:
		defer func() { <-s.parsing }()
	case <-ctx.Done():
		return ctx.Err(), ctx.Err()
	}
	in := &scanner{s: s, ctx: ctx, o: o}
	defer in.close()
	err = parse(in)
	return in.err, err
}
