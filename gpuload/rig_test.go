package gpuload

// Devices and files whose timing and faults a test chooses, and the reference for a rank's bytes.

import (
	"bytes"
	"context"
	"fmt"
	"regexp"
	"slices"
	"sync"
	"testing"
	"time"

	"stoke.dev/stoke/internal/engine/weights"
	"stoke.dev/stoke/internal/sim/synth"
)

// A testDevice is a GPU whose arenas are in RAM. Its hooks run before the calls that they name, and may be nil.
type testDevice struct {
	onAlloc func()
	onStore func() error
	onRead  func()
}

type testArena struct {
	arena
	device *testDevice
}

func (d *testDevice) alloc(size int64) (arena, error) {
	if d.onAlloc != nil {
		d.onAlloc()
	}
	a, err := allocHost(size)
	return testArena{a, d}, err
}

func (a testArena) store(from stage, off, n int64) error {
	if a.device.onStore != nil {
		if err := a.device.onStore(); err != nil {
			return err
		}
	}
	return a.arena.store(from, off, n)
}

func (a testArena) readAt(p []byte, off int64) error {
	if a.device.onRead != nil {
		a.device.onRead()
	}
	return a.arena.readAt(p, off)
}

// A rig is a manager with eight GPUs, and one checkpoint whose reads it records.
type rig struct {
	*Manager
	t       *testing.T
	files   synth.Model
	devices [8]testDevice
	onRead  func(ctx context.Context) error // Runs before each read past a file's header. May be nil.

	mu    sync.Mutex // Guards the fields below.
	reads map[string][]extent
	opens int
	open  int
}

func newRig(t *testing.T, files synth.Model) *rig {
	g := &rig{Manager: newManager(t, 1<<30), t: t, files: files, reads: map[string][]extent{}}
	var gpus []*tier
	for i := range g.devices {
		gpu := gpuTier(fmt.Sprint("GPU-", i), 1<<30, g.devices[i].alloc)
		gpu.budget = gpu.total
		gpus = append(gpus, gpu)
	}
	g.gpus = func() ([]*tier, error) { return gpus, nil }
	t.Cleanup(func() {
		if g.open != 0 {
			t.Errorf("%d files are still open", g.open)
		}
	})
	return g
}

type rigFile struct {
	testFile
	rig  *rig
	name string
}

func (f rigFile) ReadAt(ctx context.Context, p []byte, off int64) error {
	if off == 0 && len(p) <= headerReadAhead {
		return f.testFile.ReadAt(ctx, p, off)
	}
	if f.rig.onRead != nil {
		if err := f.rig.onRead(ctx); err != nil {
			return err
		}
	}
	f.rig.mu.Lock()
	f.rig.reads[f.name] = append(f.rig.reads[f.name], extent{off, off + int64(len(p))})
	f.rig.mu.Unlock()
	return f.testFile.ReadAt(ctx, p, off)
}

// headerReadAhead is the one read that the parser makes of a short header.
const headerReadAhead = 64 << 10

func (f rigFile) Close() {
	f.rig.mu.Lock()
	defer f.rig.mu.Unlock()
	f.rig.open--
}

func (g *rig) request(device string, slicing Slicing) Request {
	req := request("m", device, g.files)
	req.Slicing = slicing
	req.Checkpoint.Open = func(_ context.Context, name string) (File, error) {
		g.mu.Lock()
		defer g.mu.Unlock()
		g.opens++
		g.open++
		return rigFile{testFile{g.files[name]}, g, name}, nil
	}
	return req
}

// rankOnItsGPU asks for one of eight ranks, on the GPU of that number.
func (g *rig) rankOnItsGPU(rank int) Request {
	return g.request(fmt.Sprint("cuda:", rank), Slicing{Rank: rank, Ranks: 8})
}

// load attaches, and fails the test if an arena comes with a wrong byte.
func (g *rig) load(ctx context.Context, req Request) error {
	lease, err := g.Attach(ctx, req)
	if err != nil {
		return err
	}
	defer lease.Release()
	got := contents(lease)
	eachTensor(g.files, func(tensor weights.Tensor, whole []byte) {
		if !bytes.Equal(got[tensor.Name], referenceSlice(tensor, whole, req.Slicing)) {
			g.t.Errorf("rank %d of %d on %s has wrong bytes in %+v", req.Slicing.Rank, req.Slicing.Ranks, req.Device, tensor)
		}
	})
	return nil
}

func (g *rig) mustLoad(req Request) {
	if err := g.load(g.t.Context(), req); err != nil {
		g.t.Errorf("rank %d on %s: %v", req.Slicing.Rank, req.Device, err)
	}
}

func (g *rig) bytesRead() (total int64) {
	for _, reads := range g.reads {
		for _, e := range reads {
			total += e.end - e.off
		}
	}
	return total
}

func (g *rig) expectEachByteReadOnce() {
	g.t.Helper()
	for name, reads := range g.reads {
		slices.SortFunc(reads, func(a, b extent) int { return int(a.off - b.off) })
		for i := 1; i < len(reads); i++ {
			if reads[i].off < reads[i-1].end {
				g.t.Errorf("byte %d of %s was read twice; %d bytes were read of %d", reads[i].off, name, g.bytesRead(), g.files.Size())
				return
			}
		}
	}
	if g.opens != len(g.reads) {
		g.t.Errorf("%d files were opened %d times", len(g.reads), g.opens)
	}
}

// referenceSlice cuts a tensor the plain way: it splits each row into equal runs, and keeps the rank's.
func referenceSlice(tensor weights.Tensor, whole []byte, s Slicing) []byte {
	rules := s.Rules
	if rules == nil {
		rules = llamaRules
	}
	i := slices.IndexFunc(rules, func(r Rule) bool { return regexp.MustCompile(r.Match).MatchString(tensor.Name) })
	if s.Ranks < 2 || i < 0 || rules[i].Dim >= len(tensor.Shape) || len(whole) == 0 {
		return whole
	}
	rows := 1
	for _, n := range tensor.Shape[:rules[i].Dim] {
		rows *= int(n)
	}
	var kept []byte
	for row := range slices.Chunk(whole, len(whole)/rows) {
		run := len(row) / s.Ranks
		kept = append(kept, row[s.Rank*run:][:run]...)
	}
	return kept
}

// eachRank runs f for ranks 0 to 7 at once, and waits for them.
func eachRank(f func(rank int)) {
	var ranks sync.WaitGroup
	for rank := range 8 {
		ranks.Go(func() { f(rank) })
	}
	ranks.Wait()
}

func sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// twoShards is a checkpoint of 20 MiB, which is more than a scan reads at once. It has tensors that are cut
// by rows, cut within short rows, cut within long rows, and kept whole.
func twoShards() synth.Model {
	return synth.Model{
		"a.safetensors": synth.Safetensors([]synth.Tensor{
			{Name: "q_proj", Shape: []int64{2048, 1024}},
			{Name: "o_proj", Shape: []int64{5000, 1024}},
		}, 1),
		"b.safetensors": synth.Safetensors([]synth.Tensor{
			{Name: "down_proj", Shape: []int64{3, mib}},
			{Name: "norm", Shape: []int64{1001}},
		}, 2),
	}
}
