package e2e

// `make bench-scale` runs this. docs/performance.md has its figures.

import (
	"context"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/sim/s3stub"
	"stoke.dev/stoke/internal/sim/synth"
)

const (
	scaleRuns = 5
	loadBytes = 256 * MiB
)

// A crowd is a daemon with many small models, a fifth of them pinned, under a tenant's quota.
type crowd struct {
	*node
	b      *testing.B
	origin *s3stub.Server
	url    string
	models int
	loads  int
}

func crowdModel(i int) string { return fmt.Sprintf("team/%d/%d", i/100, i) }

func BenchmarkACrowdedCache(b *testing.B) {
	for _, models := range []int{1000, 10_000} {
		b.Run(fmt.Sprint("models=", models), func(b *testing.B) {
			c := &crowd{b: b, origin: newOrigin(b), models: models}
			c.node = newNode(b, c.origin.URL)
			c.url = c.listen()
			c.fill()
			b.ReportMetric(c.startToFirstRead(2*int64(models)*MiB).Seconds(), "s-to-first-read")
			time.Sleep(10 * time.Second) // For what a start leaves to the background.
			b.ReportMetric(c.idleCPU(), "%-idle-CPU")
			b.ReportMetric(c.warmOpens().Seconds()*1000, "ms-open-p99")
			b.ReportMetric(float64(procField(b, c.process.PID(), "RssAnon"))/1024, "MiB")
			c.compareLoads()
			b.ReportMetric(0, "ns/op")
		})
	}
}

// fill pulls models of ten files, which take 1 MiB each.
func (c *crowd) fill() {
	for i := range c.models {
		files := synth.Model{"model.bin": synth.Noise(MiB-9*4096, uint64(i)), "config.json": text("{}")}
		for n := range 8 {
			files[fmt.Sprint("vocab", n)] = text(fmt.Sprint(i, n))
		}
		c.origin.PutModel(crowdModel(i), files)
	}
	c.start()
	var pulls errgroup.Group
	pulls.SetLimit(32)
	for i := range c.models {
		pulls.Go(func() error {
			_, err := c.Pull(context.Background(), api.ModelRequest{Model: crowdModel(i), Pin: i%5 == 0}, nil)
			return err
		})
	}
	check(c.b, pulls.Wait())
}

// startToFirstRead restarts the daemon with a quota.
func (c *crowd) startToFirstRead(quota int64) time.Duration {
	c.stop()
	tenants := writeFile(c.b, fmt.Sprintf("team: {prefixes: [team], cache-quota: %d}", quota))
	began := time.Now()
	c.start("--tenants", tenants, "--cache-size", fmt.Sprint(quota+1<<30), "--metadata-ttl", "1h")
	c.mustRead(crowdModel(0)+"/config.json", text("{}"))
	return time.Since(began)
}

func (c *crowd) cpu() time.Duration {
	stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", c.process.PID()))
	check(c.b, err)
	var user, system time.Duration
	_, err = fmt.Sscan(strings.Join(strings.Fields(string(stat))[13:15], " "), &user, &system)
	check(c.b, err)
	return (user + system) * 10 * time.Millisecond
}

func (c *crowd) idleCPU() float64 {
	const window = 20 * time.Second
	before := c.cpu()
	time.Sleep(window)
	return 100 * float64(c.cpu()-before) / float64(window)
}

// warmOpens gives the 99th percentile while the daemon is scraped, lists and evicts.
func (c *crowd) warmOpens() time.Duration {
	ctx, stop := context.WithTimeout(c.b.Context(), 10*time.Second)
	defer stop()
	var others sync.WaitGroup
	others.Go(func() {
		for i := 1; ctx.Err() == nil; i += 5 {
			ask(c.b, "GET "+c.url+"/metrics")
			_, _ = c.Models(ctx, "") // They fail only at the end of the time.
			_, _ = c.Evict(ctx, crowdModel(i))
			time.Sleep(100 * time.Millisecond)
		}
	})
	var took []time.Duration
	for ; ctx.Err() == nil; time.Sleep(time.Millisecond) {
		began := time.Now()
		f, err := os.Open(c.path(crowdModel(0) + "/model.bin"))
		check(c.b, err)
		took = append(took, time.Since(began))
		f.Close()
	}
	others.Wait()
	slices.Sort(took)
	return took[len(took)*99/100]
}

// compareLoads times cold loads with room, and into a quota that is full, in turn. Each
// loaded model is evicted again, and small ones are pulled into its place.
func (c *crowd) compareLoads() {
	var times, cpus [2][]time.Duration
	for range scaleRuns {
		for i, spare := range []int64{2 * loadBytes, 0} {
			c.startToFirstRead(c.refill() + spare)
			time.Sleep(6 * time.Second)
			took, cpu := c.coldLoad()
			times[i], cpus[i] = append(times[i], took), append(cpus[i], cpu)
		}
	}
	median := func(list []time.Duration) float64 { return slices.Sorted(slices.Values(list))[len(list)/2].Seconds() }
	c.b.ReportMetric(median(times[0]), "s-with-room")
	c.b.ReportMetric(median(times[1])/median(times[0]), "time-full/room")
	c.b.ReportMetric(median(cpus[1])/median(cpus[0]), "CPU-full/room")
}

// refill pulls the small models that have been evicted, and gives the bytes of them all.
func (c *crowd) refill() int64 {
	listed, err := c.Models(c.b.Context(), "")
	check(c.b, err)
	cached := map[string]bool{}
	for _, m := range listed {
		cached[m.Model] = m.Tier == api.TierDisk
	}
	for i := range c.models {
		if !cached[crowdModel(i)] {
			_, err := c.Pull(c.b.Context(), api.ModelRequest{Model: crowdModel(i)}, nil)
			check(c.b, err)
		}
	}
	return int64(c.models) * MiB
}

func (c *crowd) coldLoad() (took, cpu time.Duration) {
	c.loads++
	name, files := fmt.Sprint("team/0/load-", c.loads), synth.Llama(synth.Spec{Size: loadBytes, Shards: 4, Seed: uint64(c.loads)})
	c.origin.PutModel(name, files)
	c.model(name)
	c.origin.SetShape(s3stub.Typical)
	defer c.origin.SetShape(s3stub.Shape{})

	began, before := time.Now(), c.cpu()
	for _, file := range files.Names() {
		c.mustRead(name+"/"+file, files[file])
	}
	took, cpu = time.Since(began), c.cpu()-before
	c.run("evict", name)
	return took, cpu
}
