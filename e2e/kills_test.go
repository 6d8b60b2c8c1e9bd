package e2e

// Daemons that are killed, behind a keeper, under every kind of reader.

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"os/exec"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"stoke.dev/stoke/bench"
	"stoke.dev/stoke/internal/sim/s3stub"
	"stoke.dev/stoke/internal/sim/synth"
	"stoke.dev/stoke/internal/util/backoff"
	"stoke.dev/stoke/internal/util/child"
)

// It makes 100 kills or, if that is more, 50 for each unit of -effort.
func TestKillsFailNoRead(t *testing.T) {
	t.Parallel()
	k := newKillRig(t)
	loaders := startLoaders(k)
	var gaps []time.Duration
	for len(gaps) < max(100, 50**effort) && !t.Failed() {
		if len(gaps)%20 == 19 {
			time.Sleep(1200 * time.Millisecond) // This daemon lives to put partial files in its index.
		}
		gaps = append(gaps, k.killOnce())
	}
	loaders.stop()
	k.checkReaders()
	for _, pattern := range bench.Patterns() {
		if loaders.metAKill[pattern] == 0 {
			t.Errorf("no kill came during a cold load by %s", pattern)
		}
	}
	t.Logf("%d kills; cold loads that met one: %v", len(gaps), loaders.metAKill)
}

func BenchmarkServiceAfterAKill(b *testing.B) {
	k := newKillRig(b)
	var gaps []time.Duration
	for range 100 {
		gaps = append(gaps, k.killOnce())
	}
	k.checkReaders()
	slices.Sort(gaps)
	b.ReportMetric(gaps[len(gaps)/2].Seconds(), "median-s")
	b.ReportMetric(gaps[len(gaps)-1].Seconds(), "worst-s")
}

const churnedSize, coldFiles = 12 * MiB, 400

// A killRig is a node whose readers go through one file after another.
type killRig struct {
	*node
	readers []*reader
	rng     *rand.Rand
	kills   atomic.Int64
}

func newKillRig(t testing.TB) *killRig {
	origin := newOrigin(t)
	origin.SetShape(s3stub.Shape{FirstByte: 5 * time.Millisecond, Total: 60e6})
	origin.Put("warm/0/w", synth.Noise(churnedSize, 0))
	for i := range coldFiles {
		origin.Put(fmt.Sprintf("cold/%d/w", i), synth.Noise(churnedSize, uint64(i)))
	}
	putLoadedModels(origin)
	k := &killRig{node: newNode(t, origin.URL, "--cache-size", "256MiB"), rng: rand.New(rand.NewPCG(1, 1))}
	k.keep()
	k.start().run("pull", "warm/0", "--pin")

	k.readers = []*reader{containedReader(t, k.mount)}
	for range 7 {
		k.readers = append(k.readers, newReader(t))
	}
	for i, way := range []string{"map", "read", "random", "read"} {
		// The cold readers share some files, and evict others.
		k.readers[i].do("churn", way, k.path("cold"), churnedSize, coldFiles, i%3*100)
		k.readers[4+i].do("churn", way, k.path("warm"), churnedSize, 1, 0)
	}
	return k
}

// killOnce gives the time from the kill until a new open had been read.
func (k *killRig) killOnce() time.Duration {
	time.Sleep(time.Duration(k.rng.IntN(250)) * time.Millisecond)
	began := time.Now()
	k.kill()
	k.kills.Add(1)
	for k.rng.IntN(8) == 0 { // Some die while they start.
		k.spawn()
		time.Sleep(time.Duration(k.rng.IntN(80)) * time.Millisecond)
		began = time.Now()
		k.kill()
	}
	k.spawn()
	f, err := os.Open(k.path("warm/0/w"))
	check(k.t, err)
	check(k.t, errors.Join(compare(f, synth.Noise(churnedSize, 0), 0, 4096), f.Close()))
	return time.Since(began)
}

func (k *killRig) checkReaders() {
	for i, r := range k.readers {
		var files int
		r.send("result")
		_, _ = fmt.Sscanf(r.answer(), "read %d files", &files)
		if files == 0 {
			k.t.Errorf("reader %d: %s %s", i, r.out.Text(), r.process.Log())
		}
	}
	if k.mounts() != 1 {
		k.t.Errorf("there are %d mounts", k.mounts())
	}
}

// The loaders' models are loaded/N. Only a few have different weights, since each of those needs a reference.
const (
	loadedModels   = 200
	loadedVariants = 3
	warmModel      = 0
)

func loadedModel(i int) synth.Model { return twoShards(12*MiB, uint64(i%loadedVariants)) }

func putLoadedModels(origin *s3stub.Server) {
	for i := range loadedModels {
		origin.PutModel(fmt.Sprint("loaded/", i), loadedModel(i))
	}
}

// loaders run each of the benchmark's read patterns on one cold model after another, and all in turn on a warm one.
type loaders struct {
	k    *killRig
	sums [loadedVariants]uint64 // Of each variant, as read from a plain folder.
	stop func()

	mu       sync.Mutex
	metAKill map[string]int // Cold loads, by pattern.
}

func startLoaders(k *killRig) *loaders {
	l := &loaders{k: k, metAKill: map[string]int{}}
	for variant := range l.sums {
		dir, files := k.t.TempDir(), loadedModel(variant)
		for name, content := range files {
			data, err := io.ReadAll(content.Reader())
			check(k.t, errors.Join(err, os.WriteFile(dir+"/"+name, data, 0o600)))
		}
		var err error
		l.sums[variant], err = runPattern("vllm-eager", dir, files, func() {})
		check(k.t, err)
	}
	k.run("pull", fmt.Sprint("loaded/", warmModel), "--pin")

	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	l.stop = func() {
		cancel()
		running.Wait()
	}
	k.t.Cleanup(l.stop)
	repeat := func(load func(turn int)) {
		running.Go(func() {
			for turn := 0; ctx.Err() == nil; turn++ {
				load(turn)
				backoff.Sleep(ctx, time.Second) // Or the loads would take all of the CPU.
			}
		})
	}
	patterns := bench.Patterns()
	repeat(func(turn int) { l.load(patterns[turn%len(patterns)], warmModel) })
	for i, pattern := range patterns {
		repeat(func(turn int) { l.load(pattern, 1+(turn*len(patterns)+i)%(loadedModels-1)) })
	}
	return l
}

func (l *loaders) load(pattern string, model int) {
	var killsBefore int64
	dir := l.k.path(fmt.Sprint("loaded/", model))
	sum, err := runPattern(pattern, dir, loadedModel(model), func() { killsBefore = l.k.kills.Load() })

	want := l.sums[model%loadedVariants]
	if pattern == "vllm-prefetch" { // It reads each byte twice.
		want *= 2
	}
	if err == nil && sum != want {
		err = errWrongBytes
	}
	if err != nil {
		l.k.t.Errorf("%s of %s: %v", pattern, dir, err)
	}
	if model != warmModel && l.k.kills.Load() > killsBefore {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.metAKill[pattern]++
	}
}

// runPattern loads a model of two shards in the benchmark's worker processes, and gives the
// checksum of all that they read. It calls begin just before their first read.
func runPattern(pattern, dir string, files synth.Model, begin func()) (sum uint64, err error) {
	ranks := 1
	if pattern == "tensor-parallel" {
		ranks = 8
	}
	shards := []map[string]any{{"Name": shard1, "Size": files[shard1].Size}, {"Name": shard2, "Size": files[shard2].Size}}
	var workers []*worker
	for rank := range ranks {
		w, err := startWorker(map[string]any{"Pattern": pattern, "Rank": rank, "Dir": dir, "Shards": shards})
		if err != nil {
			return 0, err
		}
		defer w.close()
		workers = append(workers, w)
	}
	begin()
	for _, w := range workers {
		fmt.Fprintln(w.in, "go")
	}
	for _, w := range workers {
		var result struct{ Sum uint64 }
		if err := json.NewDecoder(w.out).Decode(&result); err != nil {
			w.Kill()
			return 0, fmt.Errorf("%w: %s", err, w.Log())
		}
		sum += result.Sum
	}
	return sum, nil
}

// A worker is one `stoke bench worker` that has its job, and waits for a line.
type worker struct {
	*child.Process
	in   io.Writer
	pipe *os.File
	out  *bufio.Reader
}

func startWorker(job map[string]any) (*worker, error) {
	cmd := exec.Command(stoke, "bench", "worker")
	in, err := cmd.StdinPipe()
	if err != nil {
		return nil, err
	}
	pipe, theirs, err := os.Pipe() // StdoutPipe would be closed at the worker's exit, before it is read.
	if err != nil {
		return nil, err
	}
	cmd.Stdout = theirs
	process, err := child.Start(cmd)
	theirs.Close()
	if err != nil {
		return nil, errors.Join(err, pipe.Close())
	}
	w := &worker{Process: process, in: in, pipe: pipe, out: bufio.NewReader(pipe)}
	_ = pipe.SetReadDeadline(time.Now().Add(2 * time.Minute)) // It ends a hang.
	err = json.NewEncoder(in).Encode(job)
	if err == nil {
		_, err = w.out.ReadString('\n')
	}
	if err != nil {
		w.close()
		return nil, fmt.Errorf("start a worker: %w: %s", err, w.Log())
	}
	return w, nil
}

func (w *worker) close() {
	w.Kill()
	w.pipe.Close()
}
