package starts

import (
	"slices"
	"time"

	"stoke.dev/stoke/api"
)

// causes are in the order that wins a tie.
var causes = [...]api.Cause{api.CauseLoader, api.CauseSource, api.CauseRetries, api.CausePeers, api.CauseDisk}

const (
	maxBins    = 48
	firstWidth = 10 * time.Millisecond
)

// A bin has the time of each of the causes.
type bin [len(causes)]time.Duration

func (b *bin) add(other bin) {
	for i, spent := range other {
		b[i] += spent
	}
}

func (b *bin) total() (sum time.Duration) {
	for _, spent := range b {
		sum += spent
	}
	return sum
}

func (b *bin) largest() api.Cause { return causes[slices.Index(b[:], slices.Max(b[:]))] }

// A timeline takes the same memory however long it gets: when its bins are full, each two become one.
type timeline struct {
	bins     [maxBins]bin
	length   time.Duration
	doubling int
}

func (t *timeline) width() time.Duration { return firstWidth << t.doubling }

// extend adds time at the end.
func (t *timeline) extend(cause api.Cause, by time.Duration) {
	for t.length+by > maxBins*t.width() {
		t.coarsen()
	}
	for by > 0 {
		part := min(by, t.width()-t.length%t.width())
		t.bins[t.length/t.width()][slices.Index(causes[:], cause)] += part
		t.length += part
		by -= part
	}
}

func (t *timeline) coarsen() {
	var merged [maxBins]bin
	for i, b := range t.bins {
		merged[i/2].add(b)
	}
	t.bins = merged
	t.doubling++
}

// describe fills in where a start's time went.
func (t *timeline) describe(row *api.Start) {
	var sum bin
	row.Timeline = []api.Phase{}
	for _, b := range t.bins {
		if b.total() == 0 {
			break
		}
		sum.add(b)
		last := len(row.Timeline) - 1
		if last < 0 || row.Timeline[last].Cause != b.largest() {
			row.Timeline = append(row.Timeline, api.Phase{Cause: b.largest()})
			last++
		}
		row.Timeline[last].Seconds += b.total().Seconds()
	}
	row.Seconds = t.length.Seconds()
	row.Largest = sum.largest()
	row.Spent = map[api.Cause]float64{}
	for i, cause := range causes {
		row.Spent[cause] = sum[i].Seconds()
	}
}
