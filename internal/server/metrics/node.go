package metrics

import (
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"stoke.dev/stoke/api"
)

// Node is a daemon's figures.
type Node struct{ coldStarts prometheus.Histogram }

// NewNode returns them at zero.
func NewNode() *Node {
	return &Node{prometheus.NewHistogram(prometheus.HistogramOpts{
		Name: "stoke_cold_start_seconds", Help: "From the first open of a model that was not cached to its last byte.",
		Buckets: []float64{0.5, 1, 2, 5, 10, 20, 30, 60, 120, 300, 600, 1800},
	})}
}

// ColdStarted records one cold start.
func (n *Node) ColdStarted(took time.Duration) { n.coldStarts.Observe(took.Seconds()) }

// Handler serves them, along with the status at each scrape.
func (n *Node) Handler(status func() api.Status) http.Handler {
	return handler(n.coldStarts, collector(func(emit emitter) {
		s := status()
		emitReaders(emit, s)
		emitTraffic(emit, s)
		emitMemory(emit, s)
	}))
}

func emitReaders(emit emitter, s api.Status) {
	a := s.Activity
	for tier, n := range a.Opens {
		emit(counter, "opens_total", "Opens of files, and attaches, by where the bytes were.", float64(n), "tier", string(tier))
	}
	emit(counter, "blocked_seconds_total", "For each model, the time that any reader of it waited for bytes.", a.BlockedSeconds)
	emit(counter, "read_errors_total", "Waits for bytes that failed.", float64(a.ReadErrors))
	emit(counter, "evictions_total", "Models evicted to make room.", float64(a.Evictions))
	emit(counter, "evicted_bytes_total", "The disk that they took.", float64(a.EvictedBytes))
	emit(counter, "scrubbed_bytes_total", "Bytes that the scrub has read back.", float64(a.ScrubbedBytes))
	emit(counter, "damaged_bytes_total", "Cached bytes withdrawn as cut, unreadable or wrong.", float64(a.DamagedBytes))
	emit(counter, "checksum_failures_total", "Files that did not match their source's checksum.", float64(a.ChecksumFailures))
	emit(gauge, "cache_used_bytes", "Disk that the cache folder takes.", float64(s.Cache.UsedBytes))
	emit(gauge, "cache_limit_bytes", "The most that it may take.", float64(s.Cache.LimitBytes))
	emit(gauge, "cache_models", "Models that are cached or pinned.", float64(s.Cache.Models))
	var setAside float64
	for _, disk := range s.Disks {
		setAside += oneIf(disk.SetAside != "")
	}
	emit(gauge, "cache_disks_set_aside", "Cache disks that have failed or gone.", setAside)
	if s.Mount.Path != "" {
		emit(gauge, "mount_up", "Whether the mount is being served.", oneIf(s.Mount.Mode != api.ModeNone))
		emit(gauge, "mount_passthrough", "Whether the kernel reads complete files by itself.", oneIf(s.Mount.Mode == api.ModePassthrough))
	}
}

func oneIf(yes bool) float64 {
	if yes {
		return 1
	}
	return 0
}

func emitTraffic(emit emitter, s api.Status) {
	emit(counter, "origin_bytes_total", "Bytes fetched from the sources.", float64(s.Origin.Bytes))
	emit(counter, "origin_requests_total", "Ranges asked of the sources.", float64(s.Origin.Requests))
	emit(counter, "origin_retries_total", "Ranges that failed, and were asked for again.", float64(s.Origin.Retries))
	emit(counter, "peer_received_bytes_total", "Bytes fetched from other nodes.", float64(s.Peers.Bytes))
	emit(counter, "peer_served_bytes_total", "Bytes sent to other nodes.", float64(s.Peers.ServedBytes))
	emit(counter, "peer_failures_total", "Times that a peer was slow, damaged or gone.", float64(s.Peers.Failures))
}

func emitMemory(emit emitter, s api.Status) {
	bytes := map[string]int64{api.DeviceHost: 0}
	leases := map[string]int{}
	for _, r := range s.Residents {
		bytes[r.Device] += r.Bytes
		leases[r.Device] += r.Leases
	}
	for device := range bytes {
		emit(gauge, "resident_bytes", "Memory of the models resident on a device.", float64(bytes[device]), "device", device)
		emit(gauge, "resident_leases", "Attachments to them.", float64(leases[device]), "device", device)
	}
	for _, g := range s.GPUs { // A reading that is unknown has no sample.
		if g.FreeBytes != nil {
			emit(gauge, "gpu_memory_bytes", "A GPU's memory.", float64(g.TotalBytes), "device", g.UUID)
			emit(gauge, "gpu_memory_free_bytes", "The part of it that is free.", float64(*g.FreeBytes), "device", g.UUID)
		}
		if g.Utilization != nil {
			emit(gauge, "gpu_utilization_percent", "How busy a GPU is.", float64(*g.Utilization), "device", g.UUID)
		}
	}
}
