package api

import "time"

// A Report is what a node tells the hint service, at POST /v1/report.
type Report struct {
	Node    string `json:"node"`
	Mount   string `json:"mount,omitempty"`
	PeerURL string `json:"peer_url,omitempty"` // An empty host stands for the address that the report came from.
	Leaving bool   `json:"leaving,omitempty"`

	// Digest stands for Models, which a heartbeat leaves nil.
	Digest string    `json:"digest"`
	Models []Holding `json:"models,omitzero"`
	// Checkpoints comes with Models, and has those of the revisions that have several.
	Checkpoints []HeldCheckpoint `json:"checkpoints,omitempty"`
	// So do the node's start caches, and its measured starts.
	StartCaches  []StartCache  `json:"start_caches,omitempty"`
	EngineStarts []EngineStart `json:"engine_starts,omitempty"`
	// So do the fleet's choices that it knows of, and its latest tasks.
	Choices []Choice `json:"choices,omitempty"`
	Tasks   []Task   `json:"tasks,omitempty"`

	ChoicesDigest string `json:"choices_digest,omitempty"` // It stands for Choices. A daemon that is too old has none.
	Draining      bool   `json:"draining,omitempty"`

	FreeBytes   int64  `json:"free_bytes"`   // Of the cache: unused,
	RoomBytes   int64  `json:"room_bytes"`   // and not pinned.
	QueuedBytes int64  `json:"queued_bytes"` // Still to be fetched.
	Speeds      Speeds `json:"speeds"`
	GPUs        []GPU  `json:"gpus,omitempty"`

	// With Wait, the answer is held until there is an order, or a heartbeat is due.
	Wait      bool  `json:"wait,omitempty"`
	LastOrder int64 `json:"last_order,omitempty"` // The ID of the last order received.
}

// A Holding is one revision of a model that a node has, or has seen.
type Holding struct {
	Model       string    `json:"model"`
	Revision    string    `json:"revision"`
	Tier        Tier      `json:"tier"`
	TotalBytes  int64     `json:"total_bytes"`
	CachedBytes int64     `json:"cached_bytes"`
	Fetching    bool      `json:"fetching,omitempty"`
	Confirmed   time.Time `json:"confirmed,omitzero"`   // When the source last showed this revision.
	Checkpoint  string    `json:"checkpoint,omitempty"` // The selected one, which the tier and the bytes are of.
	// Weights is opaque, and the same in each revision that has that checkpoint's weights.
	Weights string `json:"weights,omitempty"`
}

// A HeldCheckpoint is one of the checkpoints of a Holding's revision.
type HeldCheckpoint struct {
	Holding
	Sets []string `json:"sets"` // The paths of its files, without the numbers of shards.
}

// Speeds are measured, in bytes a second. Zero means not measured yet.
type Speeds struct {
	Network float64 `json:"network,omitempty"`
	Disk    float64 `json:"disk,omitempty"`
	Device  float64 `json:"device,omitempty"` // From host memory to a GPU.
}

// The kinds of GPU.
const (
	GPUWhole  = "whole"  // One replica at a time.
	GPUSlice  = "mig"    // A MIG slice; also one at a time.
	GPUShared = "shared" // By time-slicing or MPS: up to Slots replicas.
)

// A GPU is something that a replica can be given.
type GPU struct {
	UUID        string   `json:"uuid"`
	Name        string   `json:"name,omitempty"`
	Kind        string   `json:"kind"`
	Slots       int      `json:"slots,omitempty"`
	TotalBytes  int64    `json:"total_bytes"`
	FreeBytes   *int64   `json:"free_bytes,omitempty"`  // Nil where the driver does not say,
	Processes   *int     `json:"processes,omitempty"`   // which is never taken for free
	Utilization *int     `json:"utilization,omitempty"` // or idle. Percent.
	PIDs        []int    `json:"pids,omitempty"`        // Of all processes on it, the daemon's included.
	IdleBytes   int64    `json:"idle_bytes,omitempty"`  // Of resident models that would give way.
	Resident    []string `json:"resident,omitempty"`    // Models in its memory, as name@revision.
}

// A ReportAnswer answers a Report.
type ReportAnswer struct {
	NeedModels bool     `json:"need_models,omitempty"` // The digest is unknown here.
	Orders     []Order  `json:"orders,omitempty"`
	Choices    []Choice `json:"choices,omitempty"` // All of the fleet's, if the node's differ.
}

// An Order asks a node to pull a model. It is repeated until its ID is acknowledged.
type Order struct {
	ID      int64    `json:"id"`
	Model   string   `json:"model,omitempty"`
	GiveWay bool     `json:"give_way,omitempty"` // Instead, free the GPUs of idle models,
	Keep    []string `json:"keep,omitempty"`     // but for these.
	// Namespace is that of the pod that GiveWay is for. Another's copy of a model is not kept.
	Namespace string `json:"namespace,omitempty"`
	PullOptions
}

// PullOptions say more of a pull that the hint service orders.
type PullOptions struct {
	Task       string `json:"task,omitempty"` // If set, the node reports under this how it has fared. The rest need one.
	Pin        bool   `json:"pin,omitempty"`
	All        bool   `json:"all,omitempty"`
	To         Tier   `json:"to,omitempty"`
	FromPeers  bool   `json:"from_peers,omitempty"`  // Never race a slow peer with the source.
	StartCache string `json:"start_cache,omitempty"` // Fetch this start cache of the model, and no weights.
}

// Locality answers GET /v1/locality and POST /v1/prewarm.
type Locality struct {
	Model    string      `json:"model"`
	Revision string      `json:"revision,omitempty"` // Absent if no node has seen the model.
	Nodes    []NodeScore `json:"nodes"`              // Best first.
}

// A NodeScore is how soon a node could have a model ready.
type NodeScore struct {
	Node         string  `json:"node"`
	Tier         Tier    `json:"tier"`
	CachedBytes  int64   `json:"cached_bytes"`
	TotalBytes   int64   `json:"total_bytes"`
	ReadySeconds float64 `json:"ready_seconds"`
	// EngineSeconds is the part of that which the engine itself takes, where `stoke run` has measured it.
	EngineSeconds float64 `json:"engine_seconds,omitempty"`
	StartCache    bool    `json:"start_cache,omitempty"` // The node has one for the revision.
}

// The ways to place several replicas.
const (
	StrategyFastest = "fastest" // Each where it is ready soonest. The default.
	StrategyPack    = "pack"    // On as few nodes and GPUs as possible.
	StrategySpread  = "spread"  // On as many nodes as possible.
)

// A PlaceRequest is the body of POST /v1/place.
type PlaceRequest struct {
	Model          string   `json:"model"`
	Replicas       int      `json:"replicas"`
	GPUMemoryBytes int64    `json:"gpu_memory_bytes"` // On each of a replica's GPUs, weights included.
	GPUs           int      `json:"gpus,omitempty"`   // For each replica. Default 1, or 0 if it needs no GPU memory.
	Strategy       string   `json:"strategy,omitempty"`
	Nodes          []string `json:"nodes,omitempty"`   // If given, the only ones to consider.
	DryRun         bool     `json:"dry_run,omitempty"` // Do not count the answer as load.
}

// Placements answers POST /v1/place.
type Placements struct {
	Model      string      `json:"model"`
	Placements []Placement `json:"placements"`
	Unplaced   int         `json:"unplaced"` // Replicas for which there is no room.
}

// A Placement is where one replica should go.
type Placement struct {
	NodeScore
	Devices []string `json:"devices"` // UUIDs.
}

// A PrewarmRequest is the body of POST /v1/prewarm.
type PrewarmRequest struct {
	Model string   `json:"model"`
	Count int      `json:"count"`           // How many nodes should have it. Default: all of Nodes, or 1.
	Nodes []string `json:"nodes,omitempty"` // If given, the only ones to consider.
	PullOptions
}

// A PeersRequest is the body of POST /v1/peers. It also says that the node is
// fetching that revision.
type PeersRequest struct {
	Node     string `json:"node"`
	Model    string `json:"model"`
	Revision string `json:"revision"`
}

// Peers answers POST /v1/peers with other nodes that have the revision, or are
// fetching it. Those that have had it longest, or most of it, come first.
type Peers struct {
	Peers []Peer `json:"peers"`
}

// A Peer is a node that can be asked for blocks.
type Peer struct {
	Node     string `json:"node"`
	URL      string `json:"url"`
	Complete bool   `json:"complete,omitempty"`
	Fetching bool   `json:"fetching,omitempty"`
}

// Fleet answers GET /v1/fleet: the most widely held models, on the first nodes by name.
type Fleet struct {
	Nodes       []string     `json:"nodes"`
	Models      []FleetModel `json:"models"`
	TotalNodes  int          `json:"total_nodes"` // That match the query, shown or not.
	TotalModels int          `json:"total_models"`
	Draining    []string     `json:"draining,omitempty"` // Of Nodes.
}

// A FleetModel is where a model's current revision is.
type FleetModel struct {
	Model      string          `json:"model"`
	Revision   string          `json:"revision"`
	TotalBytes int64           `json:"total_bytes"`
	Holders    int             `json:"holders"`             // Live nodes that have any of it.
	Tiers      []Tier          `json:"tiers"`               // On each of Nodes.
	Chosen     bool            `json:"chosen,omitempty"`    // `stoke use` has set the revision.
	Revisions  []FleetRevision `json:"revisions,omitempty"` // Those that have holders, the current one first.
}

// A FleetRevision is who has one revision.
type FleetRevision struct {
	Revision   string        `json:"revision"`
	TotalBytes int64         `json:"total_bytes"`
	Holders    int           `json:"holders"`
	Nodes      []FleetHolder `json:"nodes"` // The first few by name.
}

// A FleetHolder is a node's part of a revision.
type FleetHolder struct {
	Node        string `json:"node"`
	Tier        Tier   `json:"tier"`
	CachedBytes int64  `json:"cached_bytes"`
}
