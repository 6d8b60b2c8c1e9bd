package e2e

// `make bench-scale` runs this. docs/performance.md has its figures.

import (
	"context"
	"fmt"
	"os"
	"slices"
	"sync"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/sim/s3stub"
	"stoke.dev/stoke/internal/sim/synth"
)

const (
	scaleRuns = 5
	loadBytes = 256 * MiB
	// stuckReaders is more than one source has slots for.
	stuckReaders = 18
)

// A crowd is a daemon with many small models, a fifth of them pinned, under a tenant's quota.
type crowd struct {
	*node
	b      *testing.B
	origin *s3stub.Server
	share  *share
	url    string
	models int
	loads  int
}

func crowdModel(i int) string { return fmt.Sprintf("team/%d/%d", i/100, i) }

func crowdWeights(i int) synth.Content { return synth.Noise(MiB-9*4096, uint64(i)) }

func BenchmarkACrowdedCache(b *testing.B) {
	for _, models := range []int{1000, 10_000} {
		b.Run(fmt.Sprint("models=", models), func(b *testing.B) {
			c := newCrowd(b, models)
			c.fill()
			b.ReportMetric(c.startToFirstRead(2*int64(models)*MiB).Seconds(), "s-to-first-read")
			time.Sleep(10 * time.Second) // For what a start leaves to the background.
			b.ReportMetric(c.idleCPU(), "%-idle-CPU")
			b.ReportMetric(c.warmOpens().Seconds()*1000, "ms-open-p99")
			b.ReportMetric(float64(procField(b, c.process.PID(), "RssAnon"))/1024, "MiB")
			b.ReportMetric(float64(procField(b, c.process.PID(), "VmHWM"))/1024, "MiB-peak-with-files")
			c.compareLoads()
			c.compareFaults()
			b.ReportMetric(0, "ns/op")
		})
	}
}

// newCrowd gives a daemon with three sources: team has the models, and the others are for faults.
func newCrowd(b *testing.B, models int) *crowd {
	needRoot(b)
	c := &crowd{b: b, origin: newOrigin(b), models: models}
	shared := newOrigin(b)
	for i := range stuckReaders {
		c.origin.Put(fmt.Sprintf("silent/m%d/w", i), stuckFile)
		shared.Put(fmt.Sprintf("m%d/w", i), stuckFile)
	}
	c.share = newShare(b, shared)
	c.node = newNode(b, c.origin.URL,
		"--source", "team=s3://models/team", "--source", "silent=s3://models/silent", "--source", "share="+c.share.URL)
	c.url = c.listen()
	return c
}

// fill pulls models of ten files, which take 1 MiB each.
func (c *crowd) fill() {
	for i := range c.models {
		files := synth.Model{"model.bin": crowdWeights(i), "config.json": text("{}")}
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

func (c *crowd) quotaFlags(quota int64) []string {
	tenants := writeFile(c.b, fmt.Sprintf("team: {prefixes: [team], cache-quota: %d}", quota))
	return []string{"--tenants", tenants, "--cache-size", fmt.Sprint(quota + 1<<30), "--metadata-ttl", "1h"}
}

// startToFirstRead restarts the daemon with a quota.
func (c *crowd) startToFirstRead(quota int64) time.Duration {
	c.stop()
	flags := c.quotaFlags(quota)
	began := time.Now()
	c.start(flags...)
	c.mustRead(crowdModel(0)+"/config.json", text("{}"))
	return time.Since(began)
}

// cpu reads the daemon's own clock, since /proc counts only in hundredths of a second.
func (c *crowd) cpu() time.Duration {
	const wholeProcess = 2
	var used unix.Timespec
	check(c.b, unix.ClockGettime(int32(^c.process.PID()<<3|wholeProcess), &used))
	return time.Duration(used.Nano())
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
	var times, cpus, sweeps [2][]time.Duration
	for range scaleRuns {
		for i, spare := range []int64{2 * loadBytes, 0} {
			c.startToFirstRead(c.refill() + spare)
			// A daemon's first write to each index copies it, which would add the same to both sides.
			c.run("evict", crowdModel(1))
			c.run("pull", crowdModel(1))
			name, files := c.uploadLoad()
			time.Sleep(6 * time.Second)
			before := c.cpu()
			times[i] = append(times[i], c.timeLoad(name, files))
			cpus[i] = append(cpus[i], c.cpu()-before)
			time.Sleep(8 * time.Second) // For the checksums, the sync, and the sweep of the victims' small files.
			sweeps[i] = append(sweeps[i], c.cpu()-before)
			c.run("evict", name)
		}
	}
	c.b.ReportMetric(medianSeconds(times[0]), "s-with-room")
	c.b.ReportMetric(medianSeconds(times[1])/medianSeconds(times[0]), "time-full/room")
	c.b.ReportMetric(medianSeconds(cpus[0]), "CPU-s-with-room")
	c.b.ReportMetric(medianSeconds(cpus[1])/medianSeconds(cpus[0]), "CPU-full/room")
	c.b.ReportMetric(medianSeconds(sweeps[1])/medianSeconds(sweeps[0]), "CPU-full/room-8s-later")
}

func medianSeconds(list []time.Duration) float64 {
	return slices.Sorted(slices.Values(list))[len(list)/2].Seconds()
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

func (c *crowd) uploadLoad() (name string, files synth.Model) {
	c.loads++
	name = fmt.Sprint("team/0/load-", c.loads)
	files = synth.Llama(synth.Spec{Size: loadBytes, Shards: 4, Seed: uint64(c.loads)})
	c.origin.PutModel(name, files)
	c.model(name)
	return name, files
}

func (c *crowd) timeLoad(name string, files synth.Model) time.Duration {
	c.origin.SetShape(s3stub.Typical)
	defer c.origin.SetShape(s3stub.Shape{})
	began := time.Now()
	for _, file := range files.Names() {
		c.mustRead(name+"/"+file, files[file])
	}
	return time.Since(began)
}
