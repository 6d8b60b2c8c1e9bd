package api

// Usage answers GET /v1/usage.
type Usage struct {
	Node    string        `json:"node"`
	Since   string        `json:"since,omitempty"` // The first and last days that have a record, in UTC,
	Until   string        `json:"until,omitempty"` // as YYYY-MM-DD.
	Tenants []TenantUsage `json:"tenants"`
}

// TenantUsage is what one tenant used of one node.
type TenantUsage struct {
	Tenant         string  `json:"tenant"`
	Day            string  `json:"day,omitempty"` // If it was asked for by day.
	FetchedBytes   int64   `json:"fetched_bytes"`
	PeerBytes      int64   `json:"peer_bytes"` // The part of those that came from other nodes.
	Starts         int64   `json:"starts"`
	CacheByteHours float64 `json:"cache_byte_hours"`
	GPUByteHours   float64 `json:"gpu_byte_hours"`
}

// A UsageRequest is the query of GET /v1/usage. Both days are included, and may be empty.
type UsageRequest struct {
	Since, Until string
	Daily        bool
}
