package bench

import (
	"bufio"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/bench/internal/loader"
	"stoke.dev/stoke/internal/util/child"
)

// A workload is a checkpoint in some folder.
type workload struct {
	index  string
	shards []loader.Shard
}

func (w workload) bytes() (n int64) {
	for _, s := range w.shards {
		n += s.Size
	}
	return n
}

// position gives where a byte of a shard lies when the shards are laid end to end.
func (w workload) position(shard int, off int64) int64 {
	return workload{shards: w.shards[:shard]}.bytes() + off
}

// sum reads the model in dir with read(), which also brings it into the page cache.
func (w workload) sum(ctx context.Context, dir string) (total uint64, err error) {
	for i, s := range w.shards {
		f, err := os.Open(filepath.Join(dir, s.Name))
		if err != nil {
			return 0, err
		}
		stop := context.AfterFunc(ctx, func() { f.Close() })
		sum, err := loader.SumAll(i, f)
		stop()
		f.Close()
		if err != nil {
			return 0, cmp.Or(context.Cause(ctx), err)
		}
		total += sum
	}
	return total, nil
}

// A sample is one run, with what checks it and draws it.
type sample struct {
	Run
	began    time.Time
	sum      uint64
	passes   int  // Zero if the bytes went to the user's own loader.
	compared bool // Its bytes have been checked in another way.
	reads    []stroke
	fetches  []stroke
}

var errWrongBytes = errors.New("WRONG BYTES: what was read is not what the origin holds")

func (s *sample) check(reference uint64) error {
	if s.sum != reference*uint64(s.passes) {
		return errWrongBytes
	}
	return nil
}

func (s *sample) since(t time.Time) float64 { return t.Sub(s.began).Seconds() }

// addFetches keeps those of the shards in folder that began during the run.
func (s *sample) addFetches(w workload, folder string, fetches []api.Fetch) {
	for _, f := range fetches {
		shard := slices.IndexFunc(w.shards, func(s loader.Shard) bool { return path.Join(folder, s.Name) == f.Path })
		if shard >= 0 && f.Bytes > 0 && f.Start.After(s.began) {
			s.fetches = append(s.fetches, stroke{s.since(f.Start), min(s.Seconds, s.since(f.End)), w.position(shard, f.Offset), f.Bytes})
		}
	}
}

// A rank is a loader process that is ready to go.
type rank struct {
	*child.Process
	in  io.Writer
	out *bufio.Reader
}

func (o Options) startRank(ctx context.Context, job loader.Job) (*rank, func(), error) {
	cmd := exec.Command(o.Stoke, "bench", "worker")
	cmd.Env = child.Environ("GODEBUG=asyncpreemptoff=1") // Real loaders are not signalled every 10 ms.
	in, err := cmd.StdinPipe()
	if err != nil {
		return nil, nil, err
	}
	out, childOut, err := os.Pipe()
	if err != nil {
		return nil, nil, err
	}
	defer childOut.Close()
	cmd.Stdout = childOut
	process, err := child.Start(cmd)
	if err != nil {
		out.Close()
		return nil, nil, err
	}
	unwatch := context.AfterFunc(ctx, func() { out.Close() })
	r := &rank{process, in, bufio.NewReader(out)}
	stop := func() { unwatch(); process.Kill(); out.Close() }
	err = json.NewEncoder(in).Encode(job)
	if err == nil {
		_, err = r.out.ReadString('\n')
	}
	if err != nil {
		defer stop()
		return nil, nil, cmp.Or(process.Wait(ctx), err)
	}
	return r, stop, nil
}

// A stopwatch is told when a load's timed part begins and ends.
type stopwatch struct {
	start func(context.Context) error // It may download the model.
	stop  func()
}

// load times one load of the model in dir, through a mount that process pid serves, or none if
// it is 0. The clock starts just before first is called, if there is one.
func (o Options) load(ctx context.Context, w workload, dir, pattern string, pid int, first func(context.Context) error) (*sample, error) {
	stopTool := func() (float64, int64) { return 0, 0 }
	stopMachine := func() machineUse { return machineUse{} }
	clock := stopwatch{
		start: func(ctx context.Context) error {
			stopMachine = watchMachine()
			if pid != 0 {
				stopTool = watch(pid)
			}
			if first == nil {
				return nil
			}
			return first(ctx)
		},
		stop: func() {
			stopMachine()
			stopTool()
		},
	}

	var s *sample
	var err error
	switch pattern {
	case execPattern:
		s, err = o.loadByCommand(ctx, dir, clock)
	case realPattern:
		s, err = o.loadWithTransformers(ctx, w, dir, clock)
	default:
		s, err = o.loadByPattern(ctx, w, dir, pattern, clock)
	}
	clock.stop()
	if err != nil {
		return nil, err
	}
	machine := stopMachine()
	s.MachineCPUSeconds = machine.cpuSeconds
	s.PageCacheBytes = machine.pageCacheBytes
	s.CPUSeconds, s.PeakMemoryBytes = stopTool()
	return s, nil
}

func (o Options) loadByPattern(ctx context.Context, w workload, dir, pattern string, clock stopwatch) (*sample, error) {
	p, _ := loader.Find(pattern)
	var ranks []*rank
	for i := range p.Ranks {
		r, stop, err := o.startRank(ctx, loader.Job{Pattern: pattern, Rank: i, Dir: dir, Index: w.index, Shards: w.shards})
		if err != nil {
			return nil, err
		}
		defer stop()
		ranks = append(ranks, r)
	}
	s := &sample{began: time.Now(), passes: p.Passes}
	if err := clock.start(ctx); err != nil {
		return nil, err
	}
	for _, r := range ranks {
		fmt.Fprintln(r.in, "go")
	}
	for _, r := range ranks {
		var result loader.Result
		if err := json.NewDecoder(r.out).Decode(&result); err != nil {
			return nil, cmp.Or(r.Wait(ctx), err)
		}
		s.add(w, result)
	}
	clock.stop() // Before the ranks are ended.
	return s, nil
}

func (s *sample) add(w workload, r loader.Result) {
	earliest := func(have float64, t time.Time) float64 {
		if t.IsZero() || have > 0 && have < s.since(t) {
			return have
		}
		return s.since(t)
	}
	s.FirstByteSeconds, s.FirstTensorSeconds = earliest(s.FirstByteSeconds, r.FirstByte), earliest(s.FirstTensorSeconds, r.FirstTensor)
	s.Seconds, s.LoaderCPUSeconds, s.sum = max(s.Seconds, s.since(r.LastByte)), s.LoaderCPUSeconds+r.CPU.Seconds(), s.sum+r.Sum
	for _, read := range r.Reads {
		s.reads = append(s.reads, stroke{s.since(read.Start), s.since(read.End), w.position(read.Shard, read.Offset), read.Bytes})
	}
}

func (o Options) loadByCommand(ctx context.Context, dir string, clock stopwatch) (*sample, error) {
	s := &sample{began: time.Now()}
	if err := clock.start(ctx); err != nil {
		return nil, err
	}
	// The path goes through the environment, so no name can be read as shell.
	cmd := exec.Command("sh", "-c", strings.NewReplacer(`"{}"`, `"$MODEL_PATH"`, "{}", `"$MODEL_PATH"`).Replace(o.Exec))
	cmd.Env = append(os.Environ(), "MODEL_PATH="+dir)
	process, err := child.Start(cmd)
	if err == nil {
		err = process.Wait(ctx)
	}
	if err != nil {
		return nil, fmt.Errorf("the --exec command failed: %w", err)
	}
	s.Seconds, s.LoaderCPUSeconds = s.since(time.Now()), process.CPU().Seconds()
	return s, nil
}
