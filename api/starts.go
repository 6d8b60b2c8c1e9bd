package api

import "time"

// Starts answers GET /v1/starts, the latest first.
type Starts struct {
	Starts []Start `json:"starts"`
}

// A Cause is what a start spends time on.
type Cause string

// The causes.
const (
	CauseSource  Cause = "source"
	CauseRetries Cause = "retries" // And throttling.
	CausePeers   Cause = "peers"
	CauseDisk    Cause = "disk"
	CauseLoader  Cause = "loader" // All that is left.
)

// A Start is one load of a model's weights.
type Start struct {
	Model      string    `json:"model"`
	Revision   string    `json:"revision"`
	Checkpoint string    `json:"checkpoint,omitempty"`
	Began      time.Time `json:"began"`
	Readers    []Reader  `json:"readers"` // The first few. Empty for the daemon's own reads, for an attach or a download.
	Running    bool      `json:"running,omitempty"`

	Tier        Tier  `json:"tier"` // Where the weights were when it began.
	OriginBytes int64 `json:"origin_bytes"`
	PeerBytes   int64 `json:"peer_bytes"`
	FailedReads int   `json:"failed_reads,omitempty"`

	Seconds  float64           `json:"seconds"`
	Spent    map[Cause]float64 `json:"spent"` // They add up to Seconds.
	Largest  Cause             `json:"largest"`
	Timeline []Phase           `json:"timeline"`

	Evicted *Eviction `json:"evicted,omitempty"` // Why the weights were no longer here.
}

// A Reader is a process, or a pod.
type Reader struct {
	User      uint32 `json:"user"`
	PID       int    `json:"pid,omitempty"`
	Process   string `json:"process,omitempty"`
	Namespace string `json:"namespace,omitempty"`
}

// A Phase is a part of a start in which one cause was the largest.
type Phase struct {
	Cause   Cause   `json:"cause"`
	Seconds float64 `json:"seconds"`
}

// An Eviction is the removal of a revision's bytes.
type Eviction struct {
	At     time.Time `json:"at"`
	Reason string    `json:"reason"`        // room, limit, evict or prune.
	For    string    `json:"for,omitempty"` // The model that needed the room, if the caller may read it.
}

// The reasons.
const (
	EvictedForRoom  = "room"
	EvictedForLimit = "limit" // The cache was over its size or a quota, or its disk was full.
	EvictedByUser   = "evict"
	EvictedByPrune  = "prune"
)
