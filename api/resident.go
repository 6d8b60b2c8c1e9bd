package api

import "time"

// DeviceHost is the device that is RAM: the memory tier.
const DeviceHost = "cpu"

// A ResidentRequest is the body of a load, unload, attach, publish or declare.
type ResidentRequest struct {
	Model    string `json:"model"`
	Device   string `json:"device,omitempty"`  // cpu, cuda:N as the daemon counts, or a UUID.
	Variant  string `json:"variant,omitempty"` // The name of published tensors.
	Priority *int   `json:"priority,omitempty"`

	Rank  int         `json:"rank,omitempty"` // Load and attach: only this rank's slices,
	Ranks int         `json:"ranks,omitempty"`
	Rules []SliceRule `json:"rules,omitzero"` // cut by these rules. Default: Llama's.

	Tensors []Tensor `json:"tensors,omitempty"` // Publish: names, dtypes and shapes.

	PID   int   `json:"pid,omitempty"`   // Declare: until this process ends, not until the connection does.
	Bytes int64 `json:"bytes,omitempty"` // Declare: default the checkpoint's size.
}

// A SliceRule cuts the tensors whose names match evenly along one dimension.
type SliceRule struct {
	Match string `json:"match"`
	Dim   int    `json:"dim"`
}

// A Tensor is one array in an arena.
type Tensor struct {
	Name   string  `json:"name"`
	DType  string  `json:"dtype"`
	Shape  []int64 `json:"shape"`
	Offset int64   `json:"offset"`
	Bytes  int64   `json:"bytes"`

	// Component is the folder of the tensor's file, such as "unet"; empty at the top of
	// the model. If any two components share a name, every Name starts with its
	// Component and a slash, except at the top. Otherwise each Name is its file's.
	Component string `json:"component,omitempty"`
}

// A Resident is one arena of weights in RAM or on a GPU.
type Resident struct {
	Model    string    `json:"model"`
	Revision string    `json:"revision"`
	Variant  string    `json:"variant,omitempty"`
	Tenant   string    `json:"tenant,omitempty"`
	Device   string    `json:"device"`
	Bytes    int64     `json:"bytes"`
	Leases   int       `json:"leases"`
	Priority int       `json:"priority"`
	LastUsed time.Time `json:"last_used"`
	Loading  bool      `json:"loading,omitempty"`
	External bool      `json:"external,omitempty"` // Another process holds the memory.
	// Condemned says that it came from a damaged file. It goes when its leases do.
	Condemned bool `json:"condemned,omitempty"`
	// Namespace is set if it belongs to the pods of one.
	Namespace string `json:"namespace,omitempty"`
}

// Residents answers GET /v1/gpu and POST /v1/gpu/unload.
type Residents struct {
	GPUs      []GPU      `json:"gpus"`
	Residents []Resident `json:"residents"`
	NoGPUs    string     `json:"no_gpus,omitempty"` // Why there are none, if that is known.
}

// An Arena answers POST /v1/attach and /v1/publish, along with its descriptor. The
// lease lasts as long as the connection.
type Arena struct {
	Resident
	MapBytes int64    `json:"map_bytes"`
	Tensors  []Tensor `json:"tensors"`
}
