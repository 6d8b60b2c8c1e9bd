package prefetch

import (
	"cmp"
	"slices"
	"time"
)

const (
	startConnections = 10
	epoch            = 250 * time.Millisecond
	worthwhile       = 1.2 // The gain in speed that justifies twice the requests.
	maxRest          = 64  // Epochs between trials.
)

// A pace decides how many requests to keep in flight. It tries twice as many for
// an epoch, and keeps them if the total speed rose. Once the wire is full more
// requests only slow each other, and each waiting reader with them, so it goes
// back, and tries ever more rarely.
type pace struct {
	limit, most int
	saturated   bool    // Work had to wait for a slot in this epoch.
	speed       float64 // Bytes a second.
	wire        float64 // A slowly fading maximum of it.
	began       time.Time
	bytes       int64

	before     int // The limit before the trial under way, or 0.
	rest, wait int // Epochs between trials, and until the next.

	waits [32]time.Duration // Recent times to first byte.
	seen  int
}

func newPace(most int) pace { return pace{limit: min(startConnections, most), most: most, wait: 1} }

// restart begins a spell of work. Its first epoch is mostly waiting for first bytes.
func (p *pace) restart(now time.Time, bytes int64) {
	p.abandonTrial()
	p.wait = max(p.wait, 1)
	p.beginEpoch(now, bytes)
}

func (p *pace) beginEpoch(now time.Time, bytes int64) {
	p.began = now
	p.bytes = bytes
	p.saturated = false
}

// abandonTrial goes back to the limit from before the trial under way, if there is one.
func (p *pace) abandonTrial() {
	p.limit = cmp.Or(p.before, p.limit)
	p.before = 0
}

func (p *pace) adapt(now time.Time, bytes int64) {
	took := now.Sub(p.began)
	if took < max(epoch, 4*p.typicalWait()) {
		return
	}
	speed := float64(bytes-p.bytes) / took.Seconds()
	last, saturated := p.speed, p.saturated
	p.beginEpoch(now, bytes)
	if !saturated || speed == 0 { // It says nothing of the wire.
		p.speed = cmp.Or(last, speed)
		return
	}
	p.speed = speed
	p.wire = max(speed, p.wire*0.98)
	switch {
	case p.before > 0 && speed < last*worthwhile:
		p.rest = min(max(8, 2*p.rest), maxRest)
		p.wait = p.rest
		p.abandonTrial()
	case p.before > 0 && p.limit == p.most:
		p.before = 0
	case p.wait > 0:
		p.wait--
	case p.limit < p.most:
		p.before = p.limit
		p.limit = min(2*p.limit, p.most)
	}
}

func (p *pace) answered(wait time.Duration) {
	p.waits[p.seen%len(p.waits)] = wait
	p.seen++
}

// typicalWait is the median of the recent times to first byte, or 0.
func (p *pace) typicalWait() time.Duration {
	waits := p.waits
	recent := waits[:max(1, min(p.seen, len(waits)))]
	slices.Sort(recent)
	return recent[len(recent)/2]
}

// hedgeAfter is how long a request may crawl before a second one races it.
func (p *pace) hedgeAfter() time.Duration {
	if p.seen == 0 {
		return 500 * time.Millisecond
	}
	return max(4*p.typicalWait(), 150*time.Millisecond)
}

// A bucket caps a speed. It lends a whole range at a time, and stays shut until
// the debt is repaid.
type bucket struct {
	rate   float64 // Zero means no cap.
	credit float64
	at     time.Time
}

func (b *bucket) open(now time.Time) bool {
	if b.rate == 0 {
		return true
	}
	b.credit = min(b.credit+b.rate*now.Sub(b.at).Seconds(), b.rate*2*tickEvery.Seconds())
	b.at = now
	return b.credit > 0
}

func (b *bucket) take(bytes int64) { b.credit -= float64(bytes) }

// inDebt reports whether the bucket was shut when it was last used.
func (b *bucket) inDebt() bool { return b.rate > 0 && b.credit <= 0 }
