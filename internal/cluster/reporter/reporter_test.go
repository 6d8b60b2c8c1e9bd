package reporter

import (
	"context"
	"log/slog"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"stoke.dev/stoke/api"
)

// A countingNode has one model, whose cached bytes are its generation.
type countingNode struct {
	Node
	generation   atomic.Uint64
	free, builds atomic.Int64
}

func (n *countingNode) Changed() <-chan struct{} { return nil }
func (n *countingNode) Generation() uint64       { return n.generation.Load() }
func (n *countingNode) Report() api.Report       { return api.Report{FreeBytes: n.free.Load()} }

func (n *countingNode) Holdings() api.Report {
	n.builds.Add(1)
	return api.Report{Models: []api.Holding{{Model: "m", CachedBytes: int64(n.Generation())}}, QueuedBytes: 7}
}

func TestAnIdleNodeListsItsModelsOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, stop := context.WithCancel(t.Context())
		defer stop()
		node := &countingNode{}
		r := New(nil, nil, slog.New(slog.DiscardHandler))
		go r.Run(ctx, node)
		after := func(wait time.Duration) api.Report {
			time.Sleep(wait)
			synctest.Wait()
			r.mu.Lock()
			defer r.mu.Unlock()
			return r.report
		}

		first := after(0)
		node.free.Store(5)
		idle := after(time.Hour)
		if builds := node.builds.Load(); builds != 1 || idle.Digest != first.Digest {
			t.Errorf("it listed the models %d times, and the digest went from %q to %q", builds, first.Digest, idle.Digest)
		}
		if idle.FreeBytes != 5 || len(idle.Models) != 1 || idle.QueuedBytes != 7 {
			t.Errorf("the idle report is %+v", idle)
		}

		node.generation.Add(1)
		changed := after(lookEvery)
		if changed.Digest == first.Digest || changed.Models[0].CachedBytes != 1 {
			t.Errorf("after a change, the report is %+v", changed)
		}
	})
}
