package gpuload

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"stoke.dev/stoke/internal/sim/synth"
)

// slowReads has each read take a tenth of a second.
func slowReads(ctx context.Context) error { return sleep(ctx, 100*time.Millisecond) }

func TestRanksThatAskTogetherReadEachByteOnce(t *testing.T) {
	for _, device := range []string{"a GPU each", "cuda:0", Host} {
		t.Run(device, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				g := newRig(t, twoShards())
				eachRank(func(rank int) {
					req := g.rankOnItsGPU(rank)
					if device != "a GPU each" {
						req.Device = device
					}
					time.Sleep(time.Duration(rank) * 200 * time.Millisecond)
					g.mustLoad(req)
				})
				g.expectEachByteReadOnce()
			})
		})
	}
}

func TestRanksStoreSideBySide(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g := newRig(t, twoShards())
		var storing [8]atomic.Bool
		released := make(chan struct{})
		for i := range g.devices {
			g.devices[i].onStore = func() error {
				storing[i].Store(true)
				<-released
				return nil
			}
		}
		var loads sync.WaitGroup
		loads.Go(func() { eachRank(func(rank int) { g.mustLoad(g.rankOnItsGPU(rank)) }) })
		synctest.Wait()
		for i := range storing {
			if !storing[i].Load() {
				t.Errorf("GPU %d is waiting for another's store, or for the clock", i)
			}
		}
		close(released)
		loads.Wait()
	})
}

func TestRanksWaitForOneWhoseArenaIsSlowToMake(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g := newRig(t, twoShards())
		for i := 1; i < 8; i++ {
			g.devices[i].onAlloc = func() { time.Sleep(3 * time.Second) }
		}
		eachRank(func(rank int) { g.mustLoad(g.rankOnItsGPU(rank)) })
		g.expectEachByteReadOnce()
	})
}

func TestALoneRankWaitsBrieflyAndSkipsWhatItCan(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g := newRig(t, twoShards())
		began := time.Now()
		g.mustLoad(g.rankOnItsGPU(3))
		if waited := time.Since(began); waited > nextRankWithin {
			t.Errorf("it waited %v", waited)
		}
		const mostBytes = 12 * mib // The tensor with short rows, and an eighth of the rest.
		if g.bytesRead() > mostBytes {
			t.Errorf("it read %d bytes", g.bytesRead())
		}
	})
}

func TestALateRankGetsEveryByteAndDelaysNoOther(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g := newRig(t, twoShards())
		g.onRead = func(ctx context.Context) error { return sleep(ctx, time.Second) }
		var ended [2]time.Time
		var loads sync.WaitGroup
		for rank := range ended {
			loads.Go(func() {
				time.Sleep(time.Duration(rank) * time.Second)
				g.mustLoad(g.request(Host, Slicing{Rank: rank, Ranks: 2}))
				ended[rank] = time.Now()
			})
		}
		loads.Wait()
		if !ended[0].Before(ended[1]) || g.opens != len(g.files) {
			t.Errorf("the late rank ended %v after the first, and the files were opened %d times", ended[1].Sub(ended[0]), g.opens)
		}
	})
}

func TestTheRankThatOpenedTheFilesCanBeCancelled(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g := newRig(t, twoShards())
		g.onRead = slowReads
		eachRank(func(rank int) {
			if rank > 0 {
				time.Sleep(time.Millisecond)
				g.mustLoad(g.rankOnItsGPU(rank))
				return
			}
			const patience = 50 * time.Millisecond
			ctx, cancel := context.WithTimeout(t.Context(), patience)
			defer cancel()
			began := time.Now()
			err := g.load(ctx, g.rankOnItsGPU(rank))
			if !errors.Is(err, context.DeadlineExceeded) || time.Since(began) > patience {
				t.Errorf("the cancelled rank gave %v after %v", err, time.Since(began))
			}
		})
		g.expectEachByteReadOnce()
	})
}

// The stores fail late, when all of the rank's pieces may be in stages already.
func TestADeviceThatFailsFailsOnlyItsRank(t *testing.T) {
	small := synth.Model{"w.safetensors": synth.Safetensors([]synth.Tensor{{Name: "q_proj", Shape: []int64{8, 8}}}, 1)}
	for _, files := range []synth.Model{small, twoShards()} {
		synctest.Test(t, func(t *testing.T) {
			g := newRig(t, files)
			g.devices[2].onStore = func() error {
				time.Sleep(10 * stalledAfter)
				return errors.New("the device has failed")
			}
			eachRank(func(rank int) {
				if rank == 2 {
					expectError(t, g.load(t.Context(), g.rankOnItsGPU(rank)), "the device has failed")
				} else {
					g.mustLoad(g.rankOnItsGPU(rank))
				}
			})
		})
	}
}

func TestAFailedReadFailsEveryRankThatNeedsIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g := newRig(t, twoShards())
		g.onRead = func(context.Context) error { return errors.New("the source is down") }
		eachRank(func(rank int) { expectError(t, g.load(t.Context(), g.rankOnItsGPU(rank)), "the source is down") })
		g.onRead = nil
		eachRank(func(rank int) { g.mustLoad(g.rankOnItsGPU(rank)) })
	})
}

func TestAHungDeviceHoldsUpOnlyItsRank(t *testing.T) {
	for call, within := range map[string]time.Duration{"store": time.Second, "alloc": 5 * time.Second} {
		t.Run(call, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				g := newRig(t, twoShards())
				began := time.Now()
				hang := func() { time.Sleep(time.Hour - time.Since(began)) }
				g.devices[0].onStore = func() error {
					hang()
					return nil
				}
				if call == "alloc" {
					g.devices[0].onAlloc = hang
				}
				eachRank(func(rank int) {
					g.mustLoad(g.rankOnItsGPU(rank))
					if took := time.Since(began); rank > 0 && took > within {
						t.Errorf("rank %d took %v", rank, took)
					}
				})
			})
		})
	}
}

func TestACopyFromAHungDeviceLeavesItsDestinationUsable(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g := newRig(t, twoShards())
		g.mustLoad(g.request("cuda:0", Slicing{}))
		g.devices[0].onRead = func() { time.Sleep(time.Hour) }
		var copying sync.WaitGroup
		copying.Go(func() { g.mustLoad(g.request("cuda:1", Slicing{})) })
		synctest.Wait()

		began := time.Now()
		g.mustLoad(g.rankOnItsGPU(1))
		if took := time.Since(began); took > time.Second {
			t.Errorf("a load to the destination took %v", took)
		}
		copying.Wait()
	})
}

func TestARankDoesNotJoinTheScanOfCondemnedFiles(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g := newRig(t, twoShards())
		g.onRead = func(ctx context.Context) error { return sleep(ctx, time.Hour) }
		ctx, cancel := context.WithCancel(t.Context())
		var loads sync.WaitGroup
		loads.Go(func() { _ = g.load(ctx, g.rankOnItsGPU(0)) })
		synctest.Wait()
		g.Condemn(func(Resident) bool { return true })
		loads.Go(func() { _ = g.load(ctx, g.rankOnItsGPU(1)) })
		synctest.Wait()
		cancel()
		loads.Wait()
		if g.opens != 2*len(g.files) {
			t.Errorf("%d files were opened %d times; want twice each", len(g.files), g.opens)
		}
	})
}

func liveHeap() int64 {
	runtime.GC()
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return int64(stats.HeapAlloc)
}

func TestStagingIsBoundedHoweverManyRanksLoad(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g := newRig(t, twoShards())
		g.mustLoad(g.request(Host, Slicing{})) // This makes the files' pool of noise, which is not staging.
		g.onRead = slowReads
		before := liveHeap()

		ctx, cancel := context.WithCancel(t.Context())
		var loads sync.WaitGroup
		for model := range 6 {
			for rank := range 8 {
				req := g.rankOnItsGPU(rank)
				req.Checkpoint.Model = fmt.Sprint("m", model)
				if model == 0 {
					req.Device = Host
				}
				loads.Go(func() { expectError(t, g.load(ctx, req), "canceled") })
			}
		}
		synctest.Wait()
		if staged := liveHeap() - before; staged > 64*mib {
			t.Errorf("the loads hold %d MiB", staged/mib)
		}
		cancel()
		loads.Wait()
	})
}
