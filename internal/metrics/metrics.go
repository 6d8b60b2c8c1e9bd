// Package metrics shows a server's status to Prometheus. No label names a model, so
// the series are bounded, and can be shown without the token.
package metrics

import (
	"net/http"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"stoke.dev/stoke/api"
)

// Route is where a handler is mounted.
const Route = "GET /metrics"

// An emitter takes one sample. labels are names and values in turn.
type emitter func(kind prometheus.ValueType, name, help string, value int64, labels ...string)

// A collector reads its figures at each scrape.
type collector func(emitter)

// Describe says nothing, since GPUs come and go.
func (collector) Describe(chan<- *prometheus.Desc) {}

func (c collector) Collect(samples chan<- prometheus.Metric) {
	c(func(kind prometheus.ValueType, name, help string, value int64, labels ...string) {
		fixed := prometheus.Labels{}
		for i := 0; i < len(labels); i += 2 {
			fixed[labels[i]] = labels[i+1]
		}
		samples <- prometheus.MustNewConstMetric(prometheus.NewDesc("stoke_"+name, help, nil, fixed), kind, float64(value))
	})
}

func handler(c collector) http.Handler {
	registry := prometheus.NewRegistry()
	registry.MustRegister(c, collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	return promhttp.HandlerFor(registry, promhttp.HandlerOpts{MaxRequestsInFlight: 4})
}

const gauge, counter = prometheus.GaugeValue, prometheus.CounterValue

// Hints serves the hint service's figures.
func Hints(liveNodes func() int) http.Handler {
	return handler(func(emit emitter) { emit(gauge, "hints_nodes", "Nodes that are reporting.", int64(liveNodes())) })
}

// Node serves a daemon's figures.
func Node(status func() api.Status) http.Handler {
	return handler(func(emit emitter) {
		s := status()
		emit(gauge, "cache_used_bytes", "Disk that the cache folder takes.", s.Cache.UsedBytes)
		emit(gauge, "cache_limit_bytes", "The most that it may take.", s.Cache.LimitBytes)
		emit(counter, "origin_bytes_total", "Bytes fetched from the sources.", s.Origin.Bytes)
		emit(counter, "origin_requests_total", "Ranges asked of the sources.", s.Origin.Requests)
		emit(counter, "peer_received_bytes_total", "Bytes fetched from other nodes.", s.Peers.Bytes)
		emit(counter, "peer_served_bytes_total", "Bytes sent to other nodes.", s.Peers.ServedBytes)

		bytes, leases := map[string]int64{api.DeviceHost: 0}, map[string]int64{}
		for _, r := range s.Residents {
			bytes[r.Device], leases[r.Device] = bytes[r.Device]+r.Bytes, leases[r.Device]+int64(r.Leases)
		}
		for device := range bytes {
			emit(gauge, "resident_bytes", "Memory of the models resident on a device.", bytes[device], "device", device)
			emit(gauge, "resident_leases", "Attachments to them.", leases[device], "device", device)
		}
		for _, g := range s.GPUs { // A reading that is unknown has no sample.
			if g.FreeBytes != nil {
				emit(gauge, "gpu_memory_bytes", "A GPU's memory.", g.TotalBytes, "device", g.UUID)
				emit(gauge, "gpu_memory_free_bytes", "The part of it that is free.", *g.FreeBytes, "device", g.UUID)
			}
			if g.Utilization != nil {
				emit(gauge, "gpu_utilization_percent", "How busy a GPU is.", int64(*g.Utilization), "device", g.UUID)
			}
		}
	})
}
