package api

// A UseRequest is the body of POST /v1/use, at a daemon or at the hint service.
type UseRequest struct {
	Model  string `json:"model"`            // MODEL@REVISION, or with Latest MODEL.
	Latest bool   `json:"latest,omitempty"` // Follow the source again.
}

// A Choice is what `stoke use` has made a model's plain name mean, on the whole fleet.
type Choice struct {
	Model    string `json:"model"`
	Revision string `json:"revision,omitempty"` // Absent if it follows the source again.
	At       int64  `json:"at"`                 // The later of two choices wins.
}

// Choices answers GET /v1/choices.
type Choices struct {
	Choices []Choice `json:"choices"`
}

// Chosen answers POST /v1/use at the hint service.
type Chosen struct {
	Choice
	Task string `json:"task"` // Each node reports under this how it has fared.
}

// The states of a task.
const (
	TaskTaken    = "taken"    // The node is looking the model up.
	TaskFetching = "fetching" // It has found it, and has the room.
	TaskDone     = "done"
	TaskFailed   = "failed"
)

// A Task is how one node has fared with an order.
type Task struct {
	ID       string `json:"id,omitempty"`
	State    string `json:"state,omitempty"`
	Exact    string `json:"exact,omitempty"` // What the order's name means there, with its revision.
	Revision string `json:"revision,omitempty"`
	Error    string `json:"error,omitempty"`
}

// Tasks answers GET /v1/tasks with every live node.
type Tasks struct {
	Nodes []NodeTask `json:"nodes"`
}

// A NodeTask has no State if the node has said nothing of the task.
type NodeTask struct {
	Task
	Node     string `json:"node"`
	Draining bool   `json:"draining,omitempty"`
	TooOld   bool   `json:"too_old,omitempty"` // Its daemon reports no tasks, and takes no choices.
}

// A DrainRequest is the body of POST /v1/drain.
type DrainRequest struct {
	Undo bool `json:"undo,omitempty"`
}

// Drained answers POST /v1/drain.
type Drained struct {
	Draining bool   `json:"draining"`
	Safe     bool   `json:"safe"`   // Other nodes have all that this one has whole.
	Copies   []Copy `json:"copies"` // Of what only this one had.
}

// A Copy is a checkpoint or a start cache that another node was to take.
type Copy struct {
	Model      string `json:"model"`
	Revision   string `json:"revision"`
	Checkpoint string `json:"checkpoint,omitempty"`
	StartCache string `json:"start_cache,omitempty"`
	Bytes      int64  `json:"bytes"`
	Node       string `json:"node,omitempty"`
	Error      string `json:"error,omitempty"`
}

// A PruneRequest is the body of POST /v1/prune.
type PruneRequest struct {
	UnusedSeconds *float64 `json:"unused_seconds,omitempty"` // Also take what has not been used for this long.
	DryRun        bool     `json:"dry_run,omitempty"`
}

// Pruned answers POST /v1/prune.
type Pruned struct {
	Removed    []Removal `json:"removed"`
	Kept       []Removal `json:"kept"` // They would have gone, but for their Reason.
	FreedBytes int64     `json:"freed_bytes"`
}

// A Removal is a revision, a start cache, or with no Model the files that belong to none.
type Removal struct {
	Model      string `json:"model,omitempty"`
	Revision   string `json:"revision,omitempty"`
	StartCache string `json:"start_cache,omitempty"`
	Bytes      int64  `json:"bytes"`
	Reason     string `json:"reason"` // outdated, unused or orphaned; or if it is kept, pinned or in use.
}
