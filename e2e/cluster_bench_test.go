package e2e

// `make bench-cluster` runs these. docs/performance.md has their figures.

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/client"
	"stoke.dev/stoke/internal/sim/s3stub"
	"stoke.dev/stoke/internal/sim/synth"
)

// Each simulated node keeps its own connection and heartbeat, as a daemon does, and
// sends its whole list again about once a minute.
func BenchmarkHintsUnder5000Nodes(b *testing.B) {
	const nodes, each, models = 5000, 200, 2000
	hints := startHints(b)
	reporter := client.NewHints(hints.url, client.HintsOptions{
		Token:      token,
		HTTPClient: &http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: nodes}},
	})
	ctx, cancel := context.WithCancel(b.Context())
	var fleet sync.WaitGroup
	defer fleet.Wait()
	defer cancel()
	catalog := make([]api.Holding, models)
	for i := range catalog {
		catalog[i] = api.Holding{
			Model:       fmt.Sprint("org/model-", i),
			Revision:    fmt.Sprintf("%040x", i),
			Tier:        api.TierDisk,
			TotalBytes:  16e9,
			CachedBytes: 16e9,
			Confirmed:   time.Now(),
		}
		catalog[i].Checkpoint, catalog[i].Weights = "model.safetensors", fmt.Sprintf("%016x", i)
	}
	var reported atomic.Int32
	for i := range nodes {
		time.Sleep(2 * time.Millisecond)
		fleet.Go(func() {
			first := rand.IntN(models - each)
			for beat := 0; ctx.Err() == nil; beat++ {
				report := api.Report{Node: fmt.Sprint("node-", i), Digest: "d", Wait: beat > 0, Speeds: api.Speeds{Disk: 2e9 + float64(i)*1e5}}
				if beat == 0 || rand.IntN(15) == 0 {
					report.Models = catalog[first : first+each]
				}
				if _, err := reporter.Report(ctx, report); beat == 0 && err == nil {
					reported.Add(1)
				}
			}
		})
	}
	eventually(b, "all have reported", func() bool { return reported.Load() == nodes })

	var names []string
	for i := range 500 {
		names = append(names, fmt.Sprint("node-", i*10))
	}
	for name, ask := range map[string]func(model string){
		"locality": func(model string) {
			if found, err := hints.Locality(ctx, model, 20); err != nil || len(found.Nodes) != 20 {
				b.Fatalf("got %+v, %v", found, err)
			}
		},
		"extender": func(model string) {
			body, _ := json.Marshal(map[string]any{
				"Pod":       map[string]any{"metadata": map[string]any{"annotations": map[string]string{"stoke.dev/models": model}}},
				"NodeNames": names,
			})
			resp, err := http.Post(hints.url+"/v1/extender/prioritize", "application/json", bytes.NewReader(body))
			check(b, err)
			defer resp.Body.Close()
			if scores, _ := io.ReadAll(resp.Body); strings.Count(string(scores), "Host") != len(names) {
				b.Fatalf("got %s", scores)
			}
		},
	} {
		times := make([]time.Duration, 2000)
		for i := range times {
			time.Sleep(5 * time.Millisecond)
			began := time.Now()
			ask(catalog[rand.IntN(models)].Model)
			times[i] = time.Since(began)
		}
		slices.Sort(times)
		b.ReportMetric(times[len(times)/2].Seconds()*1000, name+"-p50-ms")
		b.ReportMetric(times[len(times)*99/100].Seconds()*1000, name+"-p99-ms")
	}
	if all, err := hints.Locality(ctx, "m", 0); err != nil || len(all.Nodes) != nodes {
		b.Fatalf("%d nodes are live: %v", len(all.Nodes), err)
	}
	b.ReportMetric(float64(procField(b, hints.process.PID(), "VmHWM"))/1024, "peak-MiB")
}

// The origin is slow enough that one small machine can play all four nodes.
func BenchmarkFourNodesStartTogether(b *testing.B) {
	origin, hints := newOrigin(b), startHints(b)
	origin.SetShape(s3stub.Shape{FirstByte: 30 * time.Millisecond, PerConnection: 80e6, Total: 100e6})
	nodes := hints.join(origin, "a b c d")
	seconds := map[int]float64{}
	for _, count := range []int{1, 4} {
		folder, files := fmt.Sprint("m", count), synth.Llama(synth.Spec{Size: 1 << 30, Shards: 4, Seed: uint64(count)})
		origin.PutModel(folder, files)
		for _, n := range nodes { // It was uploaded after their first listing.
			n.run("ls", folder)
		}
		began := time.Now()
		check(b, loadOn(nodes[:count], folder, files)())
		seconds[count] = time.Since(began).Seconds()
		_, sent := origin.Sent(folder)
		b.ReportMetric(float64(sent)/float64(files.Size()), fmt.Sprintf("origin-copies-for-%d", count))
	}
	b.ReportMetric(seconds[1], "one-node-s")
	b.ReportMetric(seconds[4]/seconds[1], "four-over-one")
}
