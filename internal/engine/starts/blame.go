package starts

import (
	"time"

	"stoke.dev/stoke/api"
)

const (
	// throttledFor is how long after a source's refusal the queue is taken to be slowed by it.
	throttledFor = time.Second
	// retryingFor is how long after a failure a silence is taken for its back-off, or a stated delay.
	retryingFor = 2 * time.Minute
)

// A Glimpse is what is being done for a revision at one moment.
type Glimpse struct {
	Waiting bool // A reader waits for bytes.
	// These count the ranges that wait for each. One is at the disk while it gets room, or is being written or checked.
	AtSource, AtPeers, AtDisk int
	Reading                   bool      // The daemon reads the disk for a loader, past the page cache.
	Failed, Throttled         time.Time // When the revision's source last failed a request, and asked for fewer.
}

// blame gives the cause of a wait. hadAll says that the checkpoint was on the disk when its start began.
func (g Glimpse) blame(now time.Time, hadAll bool) api.Cause {
	most := max(g.AtSource, g.AtPeers, g.AtDisk)
	isIdle := most == 0
	switch {
	case isIdle && hadAll: // After a restart, its blocks are checked against their hashes.
		return api.CauseDisk
	case isIdle && now.Sub(g.Failed) < retryingFor:
		return api.CauseRetries
	case !isIdle && most == g.AtPeers: // A tie is a peer that is so slow that the source races it.
		return api.CausePeers
	case most == g.AtSource && now.Sub(g.Throttled) < throttledFor:
		return api.CauseRetries
	case most == g.AtSource: // Or its ranges are in line behind another model's.
		return api.CauseSource
	}
	return api.CauseDisk
}
