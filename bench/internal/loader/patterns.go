package loader

import (
	"cmp"
	"os"
	"regexp"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"stoke.dev/stoke/internal/engine/model"
)

// A Pattern is how one loader reads.
type Pattern struct {
	Name, Does string
	Ranks      int // Processes.
	Passes     int // How many times it reads each byte.
	run        func(*load) error
	buffer     func([]Shard) int64
}

const (
	ranks          = 8
	threadsPerRank = 4
	streams        = 64
	streamRead     = 16 << 20
	directDepth    = 32
	directRead     = 4 << 20
	largestRead    = 1 << 30
)

// Patterns are all of them.
var Patterns = []Pattern{
	{"vllm-eager", "one read() of each whole shard", 1, 1, eager, func(shards []Shard) int64 {
		return min(largestRead, slices.MaxFunc(shards, func(a, b Shard) int { return cmp.Compare(a.Size, b.Size) }).Size)
	}},
	{"safetensors", "two opens and a private mapping of each shard, then faults in file order", 1, 1, inOrder, nil},
	{"transformers", "all headers first, then 4 threads fault tensors in name order", 1, 1, byName, nil},
	{"tensor-parallel", "8 processes of 4 threads each take contiguous and strided slices of every tensor", ranks, 1, sliced, nil},
	{"vllm-prefetch", "64 streams of 16 MiB reads beside the safetensors pattern", 1, 2, prefetching, func([]Shard) int64 {
		return streams * streamRead
	}},
	{"llama.cpp", "a shared mapping with MAP_POPULATE", 1, 1, populated, nil},
	{"llama.cpp-numa", "a shared mapping with MADV_RANDOM, then faults in file order", 1, 1, unadvised, nil},
	{"direct-io", "O_DIRECT, 32 reads of 4 MiB in flight", 1, 1, direct, func([]Shard) int64 { return directDepth * directRead }},
}

// Find looks a pattern up by name.
func Find(name string) (Pattern, bool) {
	i := slices.IndexFunc(Patterns, func(p Pattern) bool { return p.Name == name })
	if i < 0 {
		return Pattern{}, false
	}
	return Patterns[i], true
}

func eager(l *load) error {
	for shard, s := range l.Shards {
		f, err := os.Open(l.path(shard))
		for off := int64(0); off < s.Size && err == nil; off += int64(len(l.buffer)) {
			err = l.read(f, shard, off, l.buffer[:min(int64(len(l.buffer)), s.Size-off)])
		}
		f.Close()
		if err != nil {
			return err
		}
	}
	return nil
}

// safeOpen opens a shard as safetensors does for PyTorch: one private mapping for
// the header and, from a second open, a writable one for the tensors.
func (l *load) safeOpen(shard int) ([]tensor, error) {
	first, err := os.Open(l.path(shard))
	if err != nil {
		return nil, err
	}
	defer first.Close()
	head, err := unix.Mmap(int(first.Fd()), 0, int(l.Shards[shard].Size), unix.PROT_READ, unix.MAP_PRIVATE)
	if err != nil {
		return nil, err
	}
	tensors := l.header(shard, head)
	data, err := l.mmap(shard, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_NORESERVE)
	for i := range tensors {
		tensors[i].data = data
	}
	return tensors, cmp.Or(err, unix.Munmap(head))
}

// eachShard opens, reads and unmaps one shard after another.
func (l *load) eachShard(open func(shard int) ([]tensor, error), read func([]tensor) error) error {
	for shard := range l.Shards {
		tensors, err := open(shard)
		if err == nil && len(tensors) > 0 {
			err = cmp.Or(read(tensors), unix.Munmap(tensors[0].data))
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// shareOut gives each tensor to the next free thread.
func shareOut(tensors []tensor, n int, read func(tensor)) error {
	var next atomic.Int64
	return threads(n, func(int) error {
		for i := next.Add(1) - 1; i < int64(len(tensors)); i = next.Add(1) - 1 {
			read(tensors[i])
		}
		return nil
	})
}

func (l *load) whole(t tensor) { l.touch(t, 0, t.Size) }

func (l *load) oneByOne(tensors []tensor) error { return shareOut(tensors, 1, l.whole) }

func inOrder(l *load) error { return l.eachShard(l.safeOpen, l.oneByOne) }

func sortByName(tensors []tensor) []tensor {
	slices.SortStableFunc(tensors, func(a, b tensor) int { return model.CompareNatural(a.Name, b.Name) })
	return tensors
}

func byName(l *load) error {
	var all []tensor
	for shard := range l.Shards {
		tensors, err := l.safeOpen(shard)
		if err != nil {
			return err
		}
		all = append(all, tensors...)
	}
	return shareOut(sortByName(all), 4, l.whole)
}

// byColumn matches the tensors of which a rank takes a piece of every row.
var byColumn = regexp.MustCompile(`o_proj|down_proj|attn_output|ffn_down`)

func sliced(l *load) error {
	part := func(n int64) (from, to int64) { return n * int64(l.Rank) / ranks, n * int64(l.Rank+1) / ranks }
	slice := func(t tensor) {
		if len(t.Shape) != 2 || t.Size == 0 || t.Size%t.Shape[0] != 0 || !byColumn.MatchString(t.Name) {
			from, to := part(t.Size)
			l.touch(t, from, to)
			return
		}
		start, row := time.Now(), t.Size/t.Shape[0]
		from, to := part(row)
		var sum uint64
		for off := t.Offset; off < t.Offset+t.Size; off += row {
			sum += Sum(t.shard, off+from, t.data[off+from:off+to])
			if off == t.Offset {
				l.mark(&l.FirstTensor)
			}
		}
		l.got(t.shard, t.Offset, t.Size, sum, start)
	}
	return l.eachShard(l.safeOpen, func(tensors []tensor) error { return shareOut(sortByName(tensors), threadsPerRank, slice) })
}

type chunk struct {
	shard int
	off   int64
}

// chunks opens every shard, and cuts the model into reads.
func (l *load) chunks(flags int, size int64) (files []*os.File, list []chunk, err error) {
	for shard, s := range l.Shards {
		f, err := os.OpenFile(l.path(shard), flags, 0)
		if err != nil {
			return nil, nil, err
		}
		files = append(files, f)
		for off := int64(0); off < s.Size; off += size {
			list = append(list, chunk{shard, off})
		}
	}
	return files, list, nil
}

func prefetching(l *load) error {
	files, list, err := l.chunks(os.O_RDONLY, streamRead)
	if err != nil {
		return err
	}
	return threads(streams+1, func(i int) (err error) {
		if i == streams {
			return inOrder(l)
		}
		for _, c := range list[len(list)*i/streams : len(list)*(i+1)/streams] {
			if err := l.read(files[c.shard], c.shard, c.off, l.buffer[i*streamRead:][:streamRead]); err != nil {
				return err
			}
		}
		return nil
	})
}

func populated(l *load) error {
	return l.eachShard(func(shard int) ([]tensor, error) {
		start := time.Now()
		data, err := l.mmap(shard, unix.PROT_READ, unix.MAP_SHARED|unix.MAP_POPULATE)
		if err != nil {
			return nil, err
		}
		l.got(shard, 0, int64(len(data)), 0, start)
		return l.header(shard, data), nil
	}, l.oneByOne)
}

func unadvised(l *load) error {
	return l.eachShard(func(shard int) ([]tensor, error) {
		data, err := l.mmap(shard, unix.PROT_READ, unix.MAP_SHARED)
		if err != nil {
			return nil, err
		}
		if err := unix.Madvise(data, unix.MADV_RANDOM); err != nil {
			return nil, err
		}
		return l.header(shard, data), nil
	}, l.oneByOne)
}

func direct(l *load) error {
	files, list, err := l.chunks(os.O_RDONLY|unix.O_DIRECT, directRead)
	if err != nil {
		return err
	}
	var next atomic.Int64
	return threads(directDepth, func(thread int) error {
		for i := next.Add(1) - 1; i < int64(len(list)); i = next.Add(1) - 1 {
			if err := l.read(files[list[i].shard], list[i].shard, list[i].off, l.buffer[thread*directRead:][:directRead]); err != nil {
				return err
			}
		}
		return nil
	})
}
