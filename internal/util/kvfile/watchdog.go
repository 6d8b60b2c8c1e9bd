package kvfile

import (
	"runtime/metrics"
	"sync/atomic"
	"time"

	bolt "go.etcd.io/bbolt"
	"golang.org/x/sys/unix"
)

const (
	// stepLimit is how much the process may allocate during one step. A sound step allocates a few bytes.
	stepLimit  = 16 << 20
	watchEvery = 2 * time.Millisecond
)

// A watchdog stops a step of bbolt's that will never end.
//
// One wrong byte can make a page lead back to itself. A cursor then descends until memory
// runs out, and calls nothing that could stop it. Tx.Check would see the loop, but it runs
// in a goroutine of its own, where any other bad link is a fatal fault. So the watchdog
// makes bbolt's mapping unreadable, and the cursor's next read is a panic that can be recovered.
type watchdog struct {
	steps   int64        // How many have begun.
	current atomic.Int64 // The step under way, counted from 1, or 0.
	quit    chan struct{}
	stopped chan int64
}

// startWatchdog watches a read-only database, whose file has this size, until end.
func startWatchdog(db *bolt.DB, size int64) *watchdog {
	w := &watchdog{quit: make(chan struct{}), stopped: make(chan int64, 1)}
	mapping := db.Info().Data
	go func() {
		step := w.awaitRunaway()
		if step != 0 {
			_, _, _ = unix.Syscall(unix.SYS_MPROTECT, mapping, uintptr(size), unix.PROT_NONE) // The range is mapped until end returns.
		}
		w.stopped <- step
	}()
	return w
}

// step makes one call into bbolt.
func (w *watchdog) step(call func()) {
	w.steps++
	w.current.Store(w.steps)
	call()
	w.current.Store(0)
}

// end gives the step that was stopped, or 0. Call it before the database is closed.
func (w *watchdog) end() int64 {
	close(w.quit)
	return <-w.stopped
}

// awaitRunaway gives the first step that passes stepLimit, or 0 at the end.
func (w *watchdog) awaitRunaway() int64 {
	ticker := time.NewTicker(watchEvery)
	defer ticker.Stop()
	var watched int64
	var allocatedBefore uint64
	for {
		select {
		case <-ticker.C:
		case <-w.quit:
			return 0
		}
		step := w.current.Load()
		if step == 0 || step != watched {
			watched = step
			allocatedBefore = allocated()
			continue
		}
		if allocated()-allocatedBefore > stepLimit && w.current.Load() == step {
			return step
		}
	}
}

func allocated() uint64 {
	sample := []metrics.Sample{{Name: "/gc/heap/allocs:bytes"}}
	metrics.Read(sample)
	return sample[0].Value.Uint64()
}
