package planner

// What the opens and reads of one file show.

import (
	"sync"
	"sync/atomic"
	"time"

	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/engine/object"
	"stoke.dev/stoke/internal/engine/space"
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

// A Reader follows one open of a file. It is safe for concurrent use.
type Reader struct {
	p       *Planner
	use     *space.Use
	handle  *object.Handle
	plan    *plan
	reading *reading
	loading func(byReads bool)

	reportedLoad atomic.Bool
}

// A reading is what the reads of a blob have shown, from its first open until its last close.
type reading struct {
	readers int

	mu       sync.Mutex     // Guards the fields below.
	handle   *object.Handle // From the first read on. It has the wants.
	tracker  prefetch.Tracker
	ahead    map[int]*object.Want // By stream.
	furthest int64
	header   *header // Nil until it is parsed.
	counted  bool    // In the planner's loadingNow.
	ended    bool
}

// A header is what the start of a file says of the rest.
type header struct {
	dataStart  int64
	hasTensors bool // It says, soundly or not, that there is more than header.
	sound      bool // The file is what its name says.
}

// Open follows an open file. Its use and handle must outlast the Reader. loading, unless nil, is called
// at each sign that the file is being loaded, and before that has anything fetched.
func (p *Planner) Open(use *space.Use, h *object.Handle, loading func(byReads bool)) *Reader {
	r := &Reader{p: p, use: use, handle: h, loading: loading, plan: p.joinPlan(h.File.Revision)}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.readings[h.File.ID] == nil {
		p.readings[h.File.ID] = &reading{}
	}
	r.reading = p.readings[h.File.ID]
	r.reading.readers++
	return r
}

// Close ends the read-ahead, if this was the blob's last reader.
func (r *Reader) Close() {
	p := r.p
	p.leavePlan(r.plan)
	p.mu.Lock()
	r.reading.readers--
	wasLast := r.reading.readers == 0
	if wasLast {
		delete(p.readings, r.handle.File.ID)
	}
	p.mu.Unlock()
	if wasLast {
		p.endReading(r.reading)
	}
}

func (p *Planner) endReading(g *reading) {
	g.mu.Lock()
	g.ended = true
	handle := g.handle
	if g.counted {
		p.loadingNow.Add(-1)
	}
	g.mu.Unlock()
	if handle != nil {
		handle.Close()
	}
}

// Opened starts a checkpoint on the evidence of opens alone: the kernel reports no reads of a complete file.
func (r *Reader) Opened() {
	f := r.handle.File
	if model.IsIndex(f.Path) {
		r.p.swapIndex(f.Revision, f.Path)
		return
	}
	if !model.IsWeights(f.File) {
		return
	}
	if index := r.p.swapIndex(f.Revision, ""); index != "" {
		r.startLoad(evidence{index: index, whole: true})
	} else if r.handle.Info().Complete {
		// A small file becomes complete when only its header is read.
		r.startLoad(evidence{whole: true, selectOnly: f.Size <= headerSlack})
	}
}

// startLoad acts on a sign that the file is being loaded.
func (r *Reader) startLoad(why evidence) {
	f := r.handle.File
	if !r.reportedLoad.Swap(true) && f.MeansLoad() {
		r.p.ColdStarts.Loading(f.Revision)
	}
	if r.loading != nil && !why.selectOnly {
		r.loading(why.byReads)
	}
	if !r.plan.has(f.Path) {
		r.p.start(f, why)
	}
}

// Read fetches ahead of a read of [off, end), once it is more than a header's.
func (r *Reader) Read(off, end int64) {
	budget := r.budget()
	if why, isLoading := r.track(off, end, budget); isLoading {
		r.startLoad(why)
	}
}

// budget is how far ahead the file's streams may fetch together.
func (r *Reader) budget() int64 {
	p, f := r.p, r.handle.File
	budget := int64(maxAhead)
	if f.Revision.History().Windowed {
		budget = p.Space.WindowBytes(f.Revision) / 2 / max(1, p.loadingNow.Load())
	}
	if p.Prefetch && r.use.IsPromised(f.ID) && !r.handle.Info().Complete {
		// All of it is on its way. What a stream asks for beyond its last tensor would
		// only go before bytes that the loader needs sooner.
		budget = min(budget, max(minAhead, int64(p.Queue.Speed()*aheadTime.Seconds())))
	}
	return budget
}

// track adds a read to the reading, and files the read-ahead that is due.
func (r *Reader) track(off, end, budget int64) (why evidence, isLoading bool) {
	g := r.reading
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.ended {
		return why, false
	}
	if g.handle == nil {
		r.beginReadingLocked(off)
	}
	g.furthest = max(g.furthest, end)
	why, isLoading = r.judgeLocked()
	if !isLoading {
		budget = 0
	}
	plan, due, forgotten := g.tracker.Read(off, end, budget)
	for _, stream := range []int{forgotten, plan.Stream} {
		if old := g.ahead[stream]; old != nil {
			old.Drop()
			delete(g.ahead, stream)
		}
	}
	if due {
		g.ahead[plan.Stream] = g.handle.Want(plan.Offset, plan.End-plan.Offset, prefetch.Ahead)
	}
	return why, isLoading
}

// judgeLocked reports whether the reads so far are of tensors.
func (r *Reader) judgeLocked() (why evidence, isLoading bool) {
	g := r.reading
	if g.header == nil {
		return why, false
	}
	pastHeader := g.furthest > g.header.dataStart+headerSlack
	if pastHeader && !g.counted && !g.ended {
		g.counted = true
		r.p.loadingNow.Add(1)
	}
	reachedEnd := g.furthest == r.handle.File.Size && g.header.hasTensors
	return evidence{whole: g.header.sound, byReads: true}, pastHeader || reachedEnd
}

func (r *Reader) beginReadingLocked(off int64) {
	g, f := r.reading, r.handle.File
	g.handle = r.handle.Clone()
	g.tracker.Step = rangeBytes
	g.ahead = map[int]*object.Want{}
	if off < headerSlack && !f.Revision.History().Windowed {
		// Whether this is a header or a load, these bytes come next. Asking for
		// them side by side saves the round trips of the kernel's slow start.
		g.handle.Want(0, headerSlack, prefetch.Ahead)
	}
	format := weights.FormatOf(f.Path)
	if format == "" || g.handle.Info().Complete {
		g.header = &header{hasTensors: true, sound: true}
		return
	}
	// The parse outlives the reader, who may be done with a small shard first.
	own := r.handle.Clone()
	ctx, use := r.p.Space.Begin(r.p.Background.Context(), f.Revision, space.Fetching)
	end := func() {
		own.Close()
		use.End()
	}
	started := r.p.Background.Go(func() {
		defer end()
		why, isLoading := r.setHeader(r.p.parseHeader(ctx, own, format))
		if isLoading && ctx.Err() == nil {
			r.startLoad(why)
		}
	})
	if !started {
		end()
	}
}

func (r *Reader) setHeader(h *header) (why evidence, isLoading bool) {
	r.reading.mu.Lock()
	defer r.reading.mu.Unlock()
	r.reading.header = h
	return r.judgeLocked()
}
