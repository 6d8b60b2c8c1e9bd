// Package api holds the JSON types of Stoke's HTTP interfaces. docs/openapi.yaml
// describes the routes. Fields are only ever added.
package api

import "time"

// A Tier says where a model's bytes are on a node.
type Tier string

// The tiers, best first.
const (
	TierGPU     Tier = "gpu"
	TierMemory  Tier = "memory"
	TierDisk    Tier = "disk"
	TierPartial Tier = "partial"
	TierNone    Tier = "none"
)

// A Model is the state of a model's selected checkpoint on one node.
type Model struct {
	Model       string    `json:"model"`
	Revision    string    `json:"revision"`
	Tier        Tier      `json:"tier"`
	TotalBytes  int64     `json:"total_bytes"`
	CachedBytes int64     `json:"cached_bytes"`
	Pinned      bool      `json:"pinned"`
	Tenant      string    `json:"tenant,omitempty"`
	Blocks      string    `json:"blocks,omitempty"`     // On request: a digit for each 128th of it, from 0, empty, to 9, full.
	Checkpoint  string    `json:"checkpoint,omitempty"` // Absent for the whole folder.
	Volumes     int       `json:"volumes,omitempty"`    // CSI volumes that hold it.
	OpenFiles   int       `json:"open_files,omitempty"`
	Fetching    bool      `json:"fetching,omitempty"`
	Outdated    bool      `json:"outdated,omitempty"`
	LastUsed    time.Time `json:"last_used,omitzero"`
	Missing     string    `json:"missing,omitempty"` // The first file that the checkpoint needs, and its source lacks.

	Chosen        bool      `json:"chosen,omitempty"`        // `stoke use` has made the plain name mean this revision.
	WeightsOpened time.Time `json:"weights_opened,omitzero"` // When a reader last opened any, since the daemon started.
}

// Models answers GET /v1/models.
type Models struct {
	Models []Model `json:"models"`
}

// A ModelRequest is the body of a pull, pin, unpin, evict or verify.
type ModelRequest struct {
	Model string `json:"model"`
	All   bool   `json:"all,omitempty"` // Pull and pin: the whole folder.
	Pin   bool   `json:"pin,omitempty"` // Pull: pin it too.
	To    Tier   `json:"to,omitempty"`  // Pull: the tier to reach. Default disk.

	StartCaches bool `json:"start_caches,omitempty"` // Evict: only the model's start caches.
}

// A PullRequest is the body of POST /v1/pull.
type PullRequest struct {
	ModelRequest
	Include []string `json:"include,omitempty"` // Take the files that match, and no others.
	Exclude []string `json:"exclude,omitempty"` // Never take these.
	DryRun  bool     `json:"dry_run,omitempty"` // Only say what would be taken.
}

// A PullEvent is one line of the answer to POST /v1/pull. The last has Done or Error,
// and one that has Done is also a Pulled.
type PullEvent struct {
	Model
	Done   bool   `json:"done,omitempty"`
	Error  string `json:"error,omitempty"`
	Notice string `json:"notice,omitempty"` // Why the pull is waiting, or what else its user should know.
}

// Pulled is the result of a pull.
type Pulled struct {
	Model
	Files   []File    `json:"files,omitempty"` // Of a dry run: what a pull would take.
	LeftOut []LeftOut `json:"left_out"`
}

// A LeftOut is a file of the model's tree that a pull did not take.
type LeftOut struct {
	Path  string `json:"path"`
	Bytes int64  `json:"bytes"`
	// Reason is format, precision, version, duplicate, training, adapter, sidecar, unnamed or filtered.
	Reason string `json:"reason"`
}

// Evicted answers POST /v1/evict.
type Evicted struct {
	Model
	FreedBytes int64 `json:"freed_bytes"`
}

// Verified answers POST /v1/verify.
type Verified struct {
	Sound  bool      `json:"sound"` // Nothing was damaged, or all of it is repaired.
	Models []Verdict `json:"models"`
}

// A Verdict is what verifying one revision found.
type Verdict struct {
	Model        string `json:"model"`
	Revision     string `json:"revision"`
	CheckedBytes int64  `json:"checked_bytes"`
	DamagedBytes int64  `json:"damaged_bytes"`
	Error        string `json:"error,omitempty"` // Why the damage is not repaired.
}

// Status answers GET /v1/status.
type Status struct {
	Node      string        `json:"node"`
	Version   string        `json:"version"`
	PID       int           `json:"pid"`
	Started   time.Time     `json:"started"`
	Sources   []Source      `json:"sources"`
	Mount     MountStatus   `json:"mount"`
	Cache     CacheStatus   `json:"cache"`
	Disks     []Disk        `json:"disks"`
	Origin    OriginStatus  `json:"origin"`
	Peers     PeerStatus    `json:"peers"`
	Activity  Activity      `json:"activity"`
	Hints     []HintsStatus `json:"hints,omitempty"`
	GPUs      []GPU         `json:"gpus"`
	Residents []Resident    `json:"residents"`
	Transfers []Model       `json:"transfers"` // The models being fetched.
	Draining  bool          `json:"draining,omitempty"`
}

// A Source is where the models under one folder come from.
type Source struct {
	Name string `json:"name"` // Empty for the mount's root.
	URL  string `json:"url"`
}

// The ways in which a mount serves complete files.
const (
	ModePassthrough = "passthrough" // The kernel reads the cache file itself.
	ModeNone        = "none"        // There is no mount.
	ModeFUSE        = "fuse"        // Through the daemon, and then from the page cache.
)

// MountStatus describes the mount.
type MountStatus struct {
	Path   string `json:"path"`
	Mode   string `json:"mode"`
	Reason string `json:"reason,omitempty"` // Why the mode is not passthrough.
	Keeper string `json:"keeper,omitempty"` // The socket of the keeper that serves it, if one does.
}

// Activity counts what has happened since the daemon started.
type Activity struct {
	Opens            map[Tier]int64 `json:"opens"`           // Of files, and attaches, by where the bytes were.
	BlockedSeconds   float64        `json:"blocked_seconds"` // For each model, the time that any reader of it waited.
	ReadErrors       int64          `json:"read_errors"`
	Evictions        int64          `json:"evictions"` // Of models, to make room.
	EvictedBytes     int64          `json:"evicted_bytes"`
	ScrubbedBytes    int64          `json:"scrubbed_bytes"`
	DamagedBytes     int64          `json:"damaged_bytes"` // Withdrawn as cut, unreadable or wrong.
	ChecksumFailures int64          `json:"checksum_failures"`
}

// CacheStatus gives the cache's totals.
type CacheStatus struct {
	Dir        string `json:"dir"`
	LimitBytes int64  `json:"limit_bytes"`
	UsedBytes  int64  `json:"used_bytes"`
	Models     int    `json:"models"`
	Pinned     int    `json:"pinned"`
}

// A Disk is a folder that takes the cache's files.
type Disk struct {
	Dir       string `json:"dir"`
	UsedBytes int64  `json:"used_bytes"` // By those files.
	FreeBytes int64  `json:"free_bytes"` // Of its filesystem.
	// Direct says that it is written with O_DIRECT. If not, Reason says why, and a cold load is in memory twice.
	Direct   bool   `json:"direct"`
	Reason   string `json:"reason,omitempty"`
	SetAside string `json:"set_aside,omitempty"` // Why it is no longer used.
}

// OriginStatus counts ranged reads since the daemon started.
type OriginStatus struct {
	Requests       int64   `json:"requests"`
	Bytes          int64   `json:"bytes"`
	Retries        int64   `json:"retries"`
	Hedges         int64   `json:"hedges"`
	InFlight       int     `json:"in_flight"`
	Connections    int     `json:"connections"`      // How many the wire is thought to need.
	BytesPerSecond float64 `json:"bytes_per_second"` // When last busy.
}

// PeerStatus counts traffic with other nodes since the daemon started.
type PeerStatus struct {
	URL         string `json:"url,omitempty"` // Where this node serves them.
	Requests    int64  `json:"requests"`
	Bytes       int64  `json:"bytes"` // Received.
	ServedBytes int64  `json:"served_bytes"`
	Failures    int64  `json:"failures"` // Times that a peer was slow, damaged or gone.
}

// HintsStatus says whether reports reach one copy of the hint service.
type HintsStatus struct {
	URL   string `json:"url"`
	Error string `json:"error,omitempty"`
}

// An Error is the body of every answer that is not a success.
type Error struct {
	Message string `json:"error"` // What happened, and what to do.
	Status  int    `json:"-"`     // The HTTP status.
}

func (e *Error) Error() string { return e.Message }

// Files answers GET /v1/files: what a pull of the model would bring.
type Files struct {
	Model
	Dir   string `json:"dir"`   // Under the mount. The paths are relative to it.
	Files []File `json:"files"` // Weights first, in load order.
}

// The roles of a checkpoint's files.
const (
	RoleWeights = "weights"
	RoleIndex   = "index"
	RoleOther   = "other"
)

// A File is one file of a checkpoint.
type File struct {
	Path  string `json:"path"`
	Bytes int64  `json:"bytes"`
	Role  string `json:"role"`
}

// Fetches answers GET /v1/fetches with the latest ranges asked of the sources.
type Fetches struct {
	Fetches []Fetch `json:"fetches"`
}

// A Fetch is one range of one file.
type Fetch struct {
	Path   string    `json:"path"` // Under the mount.
	Offset int64     `json:"offset"`
	Bytes  int64     `json:"bytes"`
	Start  time.Time `json:"start"`
	End    time.Time `json:"end"`
}
