package main

import (
	"context"
	"runtime/debug"
	"runtime/metrics"
	"time"
)

// heapLimit makes the collector work harder as the heap nears it. The daemon's live
// data is usually far smaller: bytes stream through it into the cache's files.
const heapLimit = 176 << 20

// limitFor gives the collector's soft limit for a heap that has this much in use. A
// limit that a large cache's records do not fit under would save no memory, and keep
// the collector running without a pause.
func limitFor(liveBytes int64) int64 { return max(heapLimit, liveBytes*4/3) }

// limitHeap keeps the limit at that until ctx ends.
func limitHeap(ctx context.Context) {
	live := []metrics.Sample{{Name: "/gc/heap/live:bytes"}}
	for tick := time.Tick(500 * time.Millisecond); ; {
		metrics.Read(live)
		debug.SetMemoryLimit(limitFor(int64(live[0].Value.Uint64())))
		select {
		case <-tick:
		case <-ctx.Done():
			return
		}
	}
}
