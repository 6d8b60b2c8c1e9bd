// Package loader reads a model as real loaders do. It runs in a process of its
// own, because a page fault that waits on a mount stops Go's collector, and with
// it any origin in the same process.
package loader

import (
	"bufio"
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"stoke.dev/stoke/internal/engine/weights"
)

// A Job is one process's part in one load.
type Job struct {
	Pattern string
	Rank    int
	Dir     string
	Index   string // Read first, if there is one.
	Shards  []Shard
}

// A Shard is a weights file. Its size is known beforehand only to size buffers.
type Shard struct {
	Name string
	Size int64
}

// A Result is what one process saw.
type Result struct {
	FirstByte   time.Time // The first byte of a shard was in hand,
	FirstTensor time.Time // the first bytes of a tensor,
	LastByte    time.Time // and everything.
	CPU         time.Duration
	Sum         uint64 // Of all that was read.
	Reads       []Read
}

// A Read is one stretch of a shard, from asking for it to having it.
type Read struct {
	Shard         int
	Offset, Bytes int64
	Start, End    time.Time
}

// Serve reads a Job from in, prepares, writes a line, waits for one, loads, and
// writes the Result. So starting the process is not timed.
func Serve(in io.Reader, out io.Writer) error {
	lines := bufio.NewReader(in)
	line, err := lines.ReadBytes('\n')
	l := &load{}
	if err := cmp.Or(err, json.Unmarshal(line, &l.Job)); err != nil {
		return err
	}
	pattern, ok := Find(l.Pattern)
	if !ok {
		return fmt.Errorf("no pattern %q", l.Pattern)
	}
	debug.SetGCPercent(-1)
	runtime.GOMAXPROCS(max(runtime.NumCPU(), 2*threadsPerRank)) // A thread in a page fault keeps its processor.
	if pattern.buffer != nil {
		const flags = unix.MAP_ANON | unix.MAP_PRIVATE | unix.MAP_POPULATE
		l.buffer, err = unix.Mmap(-1, 0, int(pattern.buffer(l.Shards)), unix.PROT_READ|unix.PROT_WRITE, flags)
		if err != nil {
			return fmt.Errorf("make the read buffer: %w", err)
		}
	}
	fmt.Fprintln(out, "ready")
	if _, err := lines.ReadBytes('\n'); err != nil {
		return err
	}

	before := cpuTime()
	if l.Index != "" {
		if _, err := os.ReadFile(filepath.Join(l.Dir, l.Index)); err != nil {
			return err
		}
	}
	if err := guarded(func() error { return pattern.run(l) }); err != nil {
		return err
	}
	l.CPU = cpuTime() - before
	return json.NewEncoder(out).Encode(l.Result)
}

func cpuTime() time.Duration {
	var usage unix.Rusage
	_ = unix.Getrusage(unix.RUSAGE_SELF, &usage) // It fails only for a bad argument.
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}

// guarded turns a SIGBUS in f into an error.
func guarded(f func() error) (err error) {
	debug.SetPanicOnFault(true)
	defer func() {
		if r := recover(); r != nil {
			if _, fault := r.(interface{ Addr() uintptr }); !fault {
				panic(r)
			}
			err = fmt.Errorf("a mapped read got SIGBUS: the mount could not supply the bytes")
		}
	}()
	return f()
}

// A load is one process's run of a pattern.
type load struct {
	Job
	buffer []byte

	mu sync.Mutex // Guards Result.
	Result
}

func (l *load) path(shard int) string { return filepath.Join(l.Dir, l.Shards[shard].Name) }

// threads runs work(0) to work(n-1) side by side.
func threads(n int, work func(thread int) error) error {
	var group errgroup.Group
	for i := range n {
		group.Go(func() error { return guarded(func() error { return work(i) }) })
	}
	return group.Wait()
}

func (l *load) mark(first *time.Time) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if first.IsZero() {
		*first = time.Now()
	}
}

// got records bytes that were asked for at start.
func (l *load) got(shard int, off, n int64, sum uint64, start time.Time) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.Sum, l.LastByte = l.Sum+sum, time.Now()
	l.Reads = append(l.Reads, Read{shard, off, n, start, l.LastByte})
}

// read takes one span with read(), into buf. With O_DIRECT, buf may run past the end.
func (l *load) read(f *os.File, shard int, off int64, buf []byte) error {
	start, want := time.Now(), min(int64(len(buf)), l.Shards[shard].Size-off)
	for n := 0; int64(n) < want; {
		got, err := unix.Pread(int(f.Fd()), buf[n:], off+int64(n))
		if err == unix.EINTR {
			continue
		} else if got <= 0 {
			return fmt.Errorf("read %s at %d: %w", f.Name(), off+int64(n), cmp.Or(err, io.ErrUnexpectedEOF))
		}
		n += got
	}
	l.mark(&l.FirstByte)
	l.mark(&l.FirstTensor)
	l.got(shard, off, want, Sum(shard, off, buf[:want]), start)
	return nil
}

// mmap maps a shard and closes its descriptor.
func (l *load) mmap(shard, prot, flags int) ([]byte, error) {
	f, err := os.Open(l.path(shard))
	if err != nil {
		return nil, err
	}
	defer f.Close()
	if info, err := f.Stat(); err != nil || info.Size() != l.Shards[shard].Size {
		return nil, cmp.Or(err, fmt.Errorf("%s has the wrong size", f.Name()))
	}
	data, err := unix.Mmap(int(f.Fd()), 0, int(l.Shards[shard].Size), prot, flags)
	if err != nil {
		return nil, fmt.Errorf("map %s: %w", f.Name(), err)
	}
	return data, nil
}

// A tensor is a span of a mapped shard, with any padding that follows it.
type tensor struct {
	weights.Tensor
	shard int
	data  []byte // The whole shard.
}

const stretch = 4 << 20 // The most that is timed as one read.

// header parses a mapped shard. A format that Stoke cannot parse is cut evenly.
func (l *load) header(shard int, data []byte) []tensor {
	start, size := time.Now(), int64(len(data))
	first := Sum(shard, 0, data[:1])
	l.mark(&l.FirstByte)
	h, err := weights.Parse(weights.FormatOf(l.path(shard)), bytes.NewReader(data), size)
	if err != nil {
		h = &weights.Header{}
		for off := int64(1); off < size; off += 4 * stretch {
			h.Tensors = append(h.Tensors, weights.Tensor{Name: fmt.Sprint(shard, ".", off), Offset: off})
		}
	}
	list, end := make([]tensor, len(h.Tensors)), size
	for i := len(list) - 1; i >= 0; i-- {
		list[i] = tensor{h.Tensors[i], shard, data}
		list[i].Size, end = end-list[i].Offset, list[i].Offset
	}
	if l.Rank == 0 {
		l.got(shard, 0, end, first+Sum(shard, 1, data[1:end]), start)
	}
	return list
}

// touch faults in and reads bytes [from, to) of a tensor.
func (l *load) touch(t tensor, from, to int64) {
	for off, end := t.Offset+from, t.Offset+to; off < end; off += stretch {
		start, piece := time.Now(), t.data[off:min(off+stretch, end)]
		sum := Sum(t.shard, off, piece[:1])
		l.mark(&l.FirstTensor)
		l.got(t.shard, off, int64(len(piece)), sum+Sum(t.shard, off+1, piece[1:]), start)
	}
}
