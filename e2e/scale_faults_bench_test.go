package e2e

// The crowded cache's reads while something else on the node is stuck.

import (
	"fmt"
	"net/http"
	"os"
	"strings"
	"time"

	"stoke.dev/stoke/internal/sim/synth"
)

const warmModels = 500

var stuckFile = synth.Noise(MiB, 1)

// compareFaults times a cold load and warm reads with no fault and with each, in turn.
func (c *crowd) compareFaults() {
	quota := c.refill() + 2*loadBytes
	c.stop()
	gate := c.startBehindSyncGate(c.quotaFlags(quota)...)
	faults := []struct {
		name  string
		begin func() (end func())
	}{
		{"usual", func() func() { return func() {} }},
		{"silent", c.silenceSource},
		{"hung", c.hangShare},
		{"stalled", func() func() { return c.stallSync(gate) }},
	}
	c.timeWarmReads()
	cold, warm := map[string][]time.Duration{}, map[string][]time.Duration{}
	for range scaleRuns {
		for _, fault := range faults {
			name, files := c.uploadLoad()
			end := fault.begin()
			time.Sleep(4 * time.Second)
			warm[fault.name] = append(warm[fault.name], c.timeWarmReads())
			cold[fault.name] = append(cold[fault.name], c.timeLoad(name, files))
			end()
			c.run("evict", name)
		}
	}
	for _, fault := range faults[1:] {
		c.b.ReportMetric(medianSeconds(cold[fault.name])/medianSeconds(cold["usual"]), "cold-"+fault.name+"/usual")
		c.b.ReportMetric(medianSeconds(warm[fault.name])/medianSeconds(warm["usual"]), "warm-"+fault.name+"/usual")
	}
}

func (c *crowd) timeWarmReads() time.Duration {
	began := time.Now()
	for i := range warmModels {
		_, err := os.ReadFile(c.path(crowdModel(i) + "/config.json"))
		check(c.b, err)
		check(c.b, compareFile(c.path(crowdModel(i)+"/model.bin"), crowdWeights(i)))
	}
	return time.Since(began)
}

// blockOn has readers wait on a source's cold files, once stick has made it stop.
func (c *crowd) blockOn(source string, stick func() (unstick func())) (end func()) {
	files := c.openNumbered(source+"/m%d/w", stuckReaders)
	unstick := stick()
	wait := blockReaders(files, stuckFile)
	eventually(c.b, "the readers wait", func() bool { return c.status().Origin.InFlight >= stuckReaders })
	return func() {
		unstick()
		check(c.b, wait())
		for i, f := range files {
			f.Close()
			c.run("evict", fmt.Sprintf("%s/m%d", source, i))
		}
	}
}

func (c *crowd) silenceSource() (end func()) {
	return c.blockOn("silent", func() func() {
		returns := make(chan struct{})
		c.origin.SetFault(func(_ http.ResponseWriter, r *http.Request, _ http.Handler) bool {
			if strings.Contains(r.URL.Path, "/silent/") {
				select {
				case <-returns:
				case <-r.Context().Done():
				}
			}
			return false
		})
		return func() { close(returns) }
	})
}

func (c *crowd) hangShare() (end func()) { return c.blockOn("share", c.share.hang) }

func (c *crowd) stallSync(gate *syncGate) (end func()) {
	finish := c.pinWhileStalled(gate, crowdModel(1))
	return func() {
		finish()
		c.run("unpin", crowdModel(1))
	}
}
