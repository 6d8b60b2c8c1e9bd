package bench

// What a run costs the whole machine. A tool's own figures leave out the kernel's threads and the page cache.

import (
	"context"
	"sync"
	"time"

	"github.com/prometheus/procfs"

	"stoke.dev/stoke/internal/util/backoff"
)

const sampleEvery = 25 * time.Millisecond

// busySeconds is the CPU time of all cores since the boot, or 0 if /proc does not say.
func busySeconds(proc procfs.FS) float64 {
	stat, _ := proc.Stat()
	cpu := stat.CPUTotal
	return cpu.User + cpu.Nice + cpu.System + cpu.IRQ + cpu.SoftIRQ
}

// pageCacheBytes counts shared memory too, so that a tool cannot hide a copy there.
func pageCacheBytes(proc procfs.FS) int64 {
	info, err := proc.Meminfo()
	if err != nil || info.CachedBytes == nil {
		return 0
	}
	return int64(*info.CachedBytes)
}

// A machineUse is the machine's between two moments.
type machineUse struct {
	cpuSeconds     float64
	pageCacheBytes int64 // The most that it grew by.
}

// watchMachine follows the machine until the result is first called.
func watchMachine() (stop func() machineUse) {
	proc, _ := procfs.NewDefaultFS() // Without one, every figure is 0.
	cpuBefore, cacheBefore := busySeconds(proc), pageCacheBytes(proc)
	peak := cacheBefore
	ctx, cancel := context.WithCancel(context.Background())
	var sampler sync.WaitGroup
	sampler.Go(func() {
		for backoff.Sleep(ctx, sampleEvery) {
			peak = max(peak, pageCacheBytes(proc))
		}
	})
	return sync.OnceValue(func() machineUse {
		cancel()
		sampler.Wait()
		return machineUse{busySeconds(proc) - cpuBefore, max(peak, pageCacheBytes(proc)) - cacheBefore}
	})
}

// rest lets the machine settle before a cold run. Pages that were freed a moment ago are far
// cheaper to use again than fresh ones, and a node that has just booted has only fresh ones.
func (o Options) rest(ctx context.Context) { backoff.Sleep(ctx, o.Rest) }
