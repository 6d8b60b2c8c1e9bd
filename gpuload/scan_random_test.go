package gpuload

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"stoke.dev/stoke/internal/sim/synth"
)

var seeds = flag.Uint64("seeds", 12, "how many random scans to try")

var rulesByName = []Rule{{"^dim0", 0}, {"^dim1", 1}, {"^dim2", 2}}

// randomTensor gives up to 4 MiB, in rows from a few bytes to more than a span. It splits over eight ranks.
func randomTensor(rng *rand.Rand, id string) synth.Tensor {
	shape := make([]int64, 1+rng.IntN(3))
	dim := rng.IntN(4) // One that the shape lacks keeps the tensor whole.
	room := int64(1) << (12 + rng.IntN(7))
	for _, i := range rng.Perm(len(shape)) {
		shape[i] = room/2 + 1 + rng.Int64N((room+1)/2)
		if rng.IntN(2) == 0 {
			shape[i] = 1 + rng.Int64N(min(room, 50))
		}
		room = max(1, room/shape[i])
	}
	shape[min(dim, len(shape)-1)] *= 8
	if rng.IntN(20) == 0 {
		shape[0] = 0
	}
	return synth.Tensor{Name: fmt.Sprint("dim", dim, ".", id), Shape: shape}
}

func randomCheckpoint(rng *rand.Rand) synth.Model {
	files := synth.Model{}
	for file := range 1 + rng.IntN(3) {
		var tensors []synth.Tensor
		for i := range 1 + rng.IntN(10) {
			tensors = append(tensors, randomTensor(rng, fmt.Sprint(file, ".", i)))
		}
		files[fmt.Sprint(file, ".safetensors")] = synth.Safetensors(tensors, 1000+rng.Uint64N(1<<32))
	}
	return files
}

// randomDelays gives a source of delays that is safe for concurrent use. One in ten can count as a stall.
func randomDelays(seed uint64) func() time.Duration {
	var mu sync.Mutex
	rng := rand.New(rand.NewPCG(seed, 1))
	return func() time.Duration {
		mu.Lock()
		defer mu.Unlock()
		if rng.IntN(10) == 0 {
			return time.Duration(rng.Int64N(int64(6 * stalledAfter)))
		}
		return time.Duration(rng.Int64N(int64(stalledAfter / 5)))
	}
}

// Whenever ranks join and leave, and however reads and stores stall, a load gives
// exactly the rank's bytes, or fails because it was itself cancelled.
func TestARankGetsItsBytesOrIsCancelled(t *testing.T) {
	for seed := range *seeds {
		t.Run(fmt.Sprint("seed=", seed), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) { loadAtRandom(t, seed) })
		})
	}
}

func loadAtRandom(t *testing.T, seed uint64) {
	rng := rand.New(rand.NewPCG(seed, 0))
	g := newRig(t, randomCheckpoint(rng))
	delay := randomDelays(seed)
	g.onRead = func(ctx context.Context) error { return sleep(ctx, delay()) }
	for i := range g.devices {
		g.devices[i].onStore = func() error { return sleep(context.Background(), delay()) }
	}

	var loads sync.WaitGroup
	for range 12 {
		ranks := 1 << rng.IntN(4)
		device := []string{Host, "cuda:0", "cuda:1", "cuda:2"}[rng.IntN(4)]
		req := g.request(device, Slicing{Rank: rng.IntN(ranks), Ranks: ranks, Rules: rulesByName})
		req.Checkpoint.Model = fmt.Sprint("m", rng.IntN(maxScans+1)) // So that scans compete for turns.
		asksAfter := time.Duration(rng.Int64N(int64(2 * time.Second)))
		impatient := rng.IntN(3) == 0
		patience := time.Hour
		if impatient {
			patience = time.Duration(rng.Int64N(int64(2 * time.Second)))
		}
		loads.Go(func() {
			time.Sleep(asksAfter)
			ctx, cancel := context.WithTimeout(t.Context(), patience)
			defer cancel()
			err := g.load(ctx, req)
			cancelled := impatient && ctx.Err() != nil && errors.Is(err, context.DeadlineExceeded)
			if err != nil && !cancelled {
				t.Errorf("%+v on %s: %v", req.Slicing, device, err)
			}
		})
	}
	loads.Wait()
}
