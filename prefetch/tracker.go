package prefetch

// maxStreams is how many readers of one file are followed at once.
const maxStreams = 64

// A Tracker finds the sequential streams among one file's reads, and says how
// far ahead of each to fetch. One handle carries many threads, so it goes by
// offsets alone. It does no I/O, and is not safe for concurrent use.
type Tracker struct {
	// Step is the unit of read-ahead: the size of a full range.
	Step    int64
	streams []stream // Least recently used first.
	lastID  int
}

type stream struct {
	id         int
	start, end int64 // The run read so far.
	asked      int64 // Read-ahead has been asked for up to here.
}

// A Plan is read-ahead for one stream. It replaces that stream's last plan.
type Plan struct {
	Stream      int
	Offset, End int64
}

// Read notes a read of [off, end). It returns new read-ahead, if that is due,
// and a stream that is no longer followed, or 0. The streams' windows together
// stay near budget.
func (t *Tracker) Read(off, end, budget int64) (plan Plan, due bool, forgotten int) {
	// The kernel's read-ahead and the loader's threads reorder reads a little.
	slack := t.Step / 2
	s := stream{start: off}
	for i := len(t.streams) - 1; i >= 0; i-- {
		if near := t.streams[i]; off >= near.end-slack && off <= near.end+slack {
			s = near
			t.streams = append(t.streams[:i], t.streams[i+1:]...)
			break
		}
	}
	if s.id == 0 {
		t.lastID++
		s.id = t.lastID
		if len(t.streams) == maxStreams {
			forgotten = t.streams[0].id
			t.streams = t.streams[1:]
		}
	}
	s.end = max(s.end, end)

	// A run shorter than the kernel's own window may be one page fault.
	if run := s.end - s.start; run > t.Step/4 {
		running := int64(1)
		for _, other := range t.streams {
			if other.asked > other.end {
				running++
			}
		}
		window := min(4*run, budget/running)
		ahead := s.end + window
		if window >= t.Step { // Whole ranges only, or each read would add a scrap.
			ahead -= ahead % t.Step
		}
		if ahead > s.asked && ahead > s.end {
			s.asked = ahead
			plan = Plan{s.id, s.end, ahead}
			due = true
		}
	}
	t.streams = append(t.streams, s)
	return plan, due, forgotten
}
