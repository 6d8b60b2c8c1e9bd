package api

import "time"

// A RunRequest is the body of POST /v1/run and /v1/start-cache/restore.
type RunRequest struct {
	Model string `json:"model"`
	// Key stands for the command, the software and the hardware. The daemon adds the revision and the caller.
	Key string `json:"key"`
}

// A Run answers POST /v1/run. The model's name keeps its revision while the connection lasts.
type Run struct {
	Model    string `json:"model"`
	Revision string `json:"revision"`
	Exact    string `json:"exact"`          // What was asked for, at that revision. Restore and save by this name.
	Path     string `json:"path,omitempty"` // Of what was asked for, in the daemon's mount.
	Outdated bool   `json:"outdated,omitempty"`

	StartCache   string `json:"start_cache,omitempty"`    // The ID of this caller's, whether or not it exists;
	NoStartCache string `json:"no_start_cache,omitempty"` // or why the caller can have none.
}

// A StartCache is what an engine compiled in an earlier start.
type StartCache struct {
	Model    string `json:"model"`
	Revision string `json:"revision"`
	ID       string `json:"id"`
	Program  string `json:"program,omitempty"`

	// It belongs to the pods of Namespace, or else to User.
	Tenant    string `json:"tenant,omitempty"`
	Namespace string `json:"namespace,omitempty"`
	User      uint32 `json:"user,omitempty"`

	SHA256     string    `json:"sha256"`
	Bytes      int64     `json:"bytes"`
	Generation int       `json:"generation"` // How many starts have added to it.
	Saved      time.Time `json:"saved,omitzero"`
}

// StartCacheHeader has a RestoredStartCache, as JSON, in the answer to POST /v1/start-cache/restore.
const StartCacheHeader = "Stoke-Start-Cache"

// A RestoredStartCache says what is being restored.
type RestoredStartCache struct {
	Generation int    `json:"generation"`
	Peer       string `json:"peer,omitempty"` // The node that it has just come from.
}

// A SaveRequest is the query of POST /v1/start-cache/save, whose body is the bundle.
type SaveRequest struct {
	RunRequest
	Program    string
	SHA256     string
	Bytes      int64
	Generation int
}

// An EngineStart is how long a model's engine last took to be ready on a node, without the time
// that it waited for weights. Zero is not measured.
type EngineStart struct {
	Model       string  `json:"model"`
	ColdSeconds float64 `json:"cold_seconds,omitempty"` // Without a start cache,
	WarmSeconds float64 `json:"warm_seconds,omitempty"` // and with one.
}

// A StartCacheRequest is the body of the hint service's POST /v1/start-cache/find.
type StartCacheRequest struct {
	Node  string `json:"node"`
	Model string `json:"model"`
	ID    string `json:"id"`
}

// A FoundStartCache answers that. It has no peers if no other node has one.
type FoundStartCache struct {
	StartCache StartCache `json:"start_cache,omitzero"`
	Peers      []Peer     `json:"peers"`
}

// Contents answers GET /v1/contents. Its disk bytes add up to the cache's, for a caller who may read every model.
type Contents struct {
	Models      []StoredModel      `json:"models"`
	StartCaches []StoredStartCache `json:"start_caches"`
	OtherBytes  int64              `json:"other_bytes"` // The indexes, and files that no known revision has.
}

// A StoredModel is one checkpoint of one revision.
type StoredModel struct {
	Model
	DiskBytes int64 `json:"disk_bytes"` // A file that several have counts for only one.
}

// A StoredStartCache is a start cache on one node.
type StoredStartCache struct {
	StartCache
	DiskBytes int64     `json:"disk_bytes"`
	Usable    bool      `json:"usable"` // It is whole, and has not been replaced.
	Restores  int       `json:"restores"`
	LastUsed  time.Time `json:"last_used,omitzero"`
}
