// Package metrics shows a server's status to Prometheus. No label names a model, so
// the series are bounded, and can be shown without the token.
package metrics

import (
	"net/http"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
)

// Route is where a handler is mounted.
const Route = "GET /metrics"

// An emitter takes one sample. labels are names and values in turn.
type emitter func(kind prometheus.ValueType, name, help string, value float64, labels ...string)

// A collector reads its figures at each scrape.
type collector func(emitter)

// Describe says nothing, since GPUs come and go.
func (collector) Describe(chan<- *prometheus.Desc) {}

func (c collector) Collect(samples chan<- prometheus.Metric) {
	c(func(kind prometheus.ValueType, name, help string, value float64, labels ...string) {
		fixed := prometheus.Labels{}
		for i := 0; i < len(labels); i += 2 {
			fixed[labels[i]] = labels[i+1]
		}
		samples <- prometheus.MustNewConstMetric(prometheus.NewDesc("stoke_"+name, help, nil, fixed), kind, value)
	})
}

func handler(own ...prometheus.Collector) http.Handler {
	registry := prometheus.NewRegistry()
	registry.MustRegister(own...)
	registry.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	return promhttp.HandlerFor(registry, promhttp.HandlerOpts{MaxRequestsInFlight: 4})
}

const (
	gauge   = prometheus.GaugeValue
	counter = prometheus.CounterValue
)

// Hints serves the hint service's figures.
func Hints(liveNodes func() int) http.Handler {
	return handler(collector(func(emit emitter) { emit(gauge, "hints_nodes", "Nodes that are reporting.", float64(liveNodes())) }))
}
