package gpuload

// A scan goes round a checkpoint's files, and reads each span once for all the ranks that
// want it. A rank that joins late gets the spans ahead together with the others, and those
// that it missed on the next round, which the others do not wait for.
//
// This file has who wants what. muster.go and turns.go say when a scan reads, and rank.go fills an arena.

import (
	"context"
	"slices"
	"sync"
)

// A span is what a lane reads at once. Spans start at multiples of spanBytes in their file.
const spanBytes = 2 << 20

type scan struct {
	files     []File
	firstSpan []int // The number of each file's first span.
	spans     int
	changed   chan struct{} // Signalled when a rank has joined or resumed, or an expected load has ended.

	mu       sync.Mutex // Guards the fields below, and the progress of each rank.
	ranks    []*rank
	expected int // The loads that have asked, whether or not they have joined yet.
	position int // Where to look for the next span. It counts on through the rounds.
}

func newScan(files []File) *scan {
	s := &scan{files: files, changed: make(chan struct{}, 1)}
	for _, f := range files {
		s.firstSpan = append(s.firstSpan, s.spans)
		s.spans += int((f.Size() + spanBytes - 1) / spanBytes)
	}
	return s
}

// locate gives a span's file, and its place there. The last span of a file may reach past the end.
func (s *scan) locate(span int) (file int, e extent) {
	next, _ := slices.BinarySearch(s.firstSpan, span+1)
	file = next - 1
	off := int64(span-s.firstSpan[file]) * spanBytes
	return file, extent{off, off + spanBytes}
}

// A progress is how far one rank has come in a scan.
type progress struct {
	wanted    []bool      // By span. False while the span is claimed, and once it is finished.
	unclaimed int         // The spans that are wanted.
	left      int         // The spans that are wanted or claimed.
	begun     map[int]int // For a span that a stalled device cut short, the pieces that were staged.
	paused    bool        // Its device has stalled, so the scan goes on without it.
	gone      bool
}

func (p *progress) want(span int) {
	p.wanted[span] = true
	p.unclaimed++
}

func (s *scan) join(r *rank) {
	r.progress = progress{wanted: make([]bool, s.spans), begun: map[int]int{}}
	for span := range s.spans {
		file, e := s.locate(span)
		if len(piecesIn(r.parts[file], e)) > 0 {
			r.want(span)
		}
	}
	r.left = r.unclaimed
	if r.left == 0 {
		close(r.staged)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.ranks = append(s.ranks, r)
	signal(s.changed)
}

func (s *scan) resume(r *rank) {
	s.mu.Lock()
	defer s.mu.Unlock()
	r.paused = false
	signal(s.changed)
}

// leave returns once nothing touches the rank's arena. It does not wait for reads.
func (s *scan) leave(r *rank) {
	s.mu.Lock()
	r.gone = true
	s.ranks = slices.DeleteFunc(s.ranks, func(other *rank) bool { return other == r })
	s.mu.Unlock()
	r.writing.Wait()
}

func signal(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

// awaitWork returns once a rank wants a span, or ctx has ended.
func (s *scan) awaitWork(ctx context.Context) {
	for ctx.Err() == nil {
		s.mu.Lock()
		hasWork := s.hasWorkLocked()
		s.mu.Unlock()
		if hasWork {
			return
		}
		select {
		case <-s.changed:
		case <-ctx.Done():
		}
	}
}

func (s *scan) hasWorkLocked() bool {
	return slices.ContainsFunc(s.ranks, func(r *rank) bool { return r.unclaimed > 0 && !r.paused })
}

// A claim is one span, on its way to the ranks that wanted it.
type claim struct {
	position, span, file int
	extent
	shares []share
}

// A share is one rank's pieces of a claim.
type share struct {
	*rank
	pieces []piece
}

// claim gives the next span that any rank wants, or nil.
func (s *scan) claim() *claim {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.hasWorkLocked() {
		return nil
	}
	for {
		c := &claim{position: s.position, span: s.position % s.spans}
		c.file, c.extent = s.locate(c.span)
		s.position++
		for _, r := range s.ranks {
			if r.paused || !r.wanted[c.span] {
				continue
			}
			r.wanted[c.span] = false
			r.unclaimed--
			pieces := piecesIn(r.parts[c.file], c.extent)
			c.shares = append(c.shares, share{r, pieces[r.begun[c.span]:]})
		}
		if len(c.shares) > 0 {
			return c
		}
	}
}

// extents gives the reads that cover every share.
func (c *claim) extents() []extent {
	var list []extent
	for _, share := range c.shares {
		for _, p := range share.pieces {
			list = p.appendExtents(list)
		}
	}
	return merge(list)
}

// fail ends the loads that needed the span.
func (c *claim) fail(err error) {
	for _, share := range c.shares {
		share.fail(err)
	}
}

// giveBack undoes a claim, so that its span is again the next.
func (s *scan) giveBack(c *claim) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.position = min(s.position, c.position)
	for _, share := range c.shares {
		share.want(c.span)
	}
}

// deliver hands a rank its share of a span that has been read into buf.
func (s *scan) deliver(c *claim, to share, buf []byte) {
	s.mu.Lock()
	if to.gone {
		s.mu.Unlock()
		return
	}
	to.writing.Add(1)
	s.mu.Unlock()
	defer to.writing.Done()

	staged := to.write(to.pieces, buf, c.off)

	s.mu.Lock()
	defer s.mu.Unlock()
	if staged < len(to.pieces) {
		to.begun[c.span] += staged
		to.want(c.span)
		to.paused = true
		signal(to.interrupted)
		return
	}
	to.left--
	if to.left == 0 {
		close(to.staged)
	}
}
