package bench

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// family gives a process and its descendants.
func family(pid int) []int {
	pids := []int{pid}
	lists, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/children", pid))
	for _, list := range lists {
		text, _ := os.ReadFile(list)
		for field := range strings.FieldsSeq(string(text)) {
			child, _ := strconv.Atoi(field)
			pids = append(pids, family(child)...)
		}
	}
	return pids
}

func cpuSeconds(pids []int) (seconds float64) {
	const ticksPerSecond = 100 // Fixed in the kernel's interface.
	for _, pid := range pids {
		stat, _ := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
		if fields := strings.Fields(string(stat[strings.LastIndex(string(stat), ")")+1:])); len(fields) > 14 {
			for _, field := range fields[11:15] { // Its own time, and that of children it has waited for.
				ticks, _ := strconv.ParseFloat(field, 64)
				seconds += ticks / ticksPerSecond
			}
		}
	}
	return seconds
}

// anonymousBytes leaves out the page cache, which the kernel takes back when it needs to.
func anonymousBytes(pids []int) (n int64) {
	for _, pid := range pids {
		status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
		_, rest, _ := strings.Cut(string(status), "RssAnon:")
		var kib int64
		_, _ = fmt.Sscan(rest, &kib) // A process that has ended has none.
		n += kib << 10
	}
	return n
}

// watch follows a process until the result is called, which gives its CPU time in
// between and its peak memory.
func watch(pid int) (stop func() (cpu float64, peak int64)) {
	pids, done := family(pid), make(chan struct{})
	before := cpuSeconds(pids)
	var peak int64
	var sampler sync.WaitGroup
	sampler.Go(func() {
		for n := 1; ; n++ {
			if peak = max(peak, anonymousBytes(pids)); n%10 == 0 {
				pids = family(pid)
			}
			select {
			case <-time.After(25 * time.Millisecond):
			case <-done:
				return
			}
		}
	})
	return sync.OnceValues(func() (float64, int64) {
		close(done)
		sampler.Wait()
		return max(0, cpuSeconds(family(pid))-before), max(peak, anonymousBytes(pids))
	})
}

// dropFile takes one file out of the page cache, and nothing else.
func dropFile(path string) error {
	// With O_DIRECT, Stoke does not take the open for the start of a load.
	f, err := os.OpenFile(path, os.O_RDONLY|unix.O_DIRECT, 0)
	if err != nil {
		if f, err = os.Open(path); err != nil {
			return err
		}
	}
	defer f.Close()
	_ = unix.Fdatasync(int(f.Fd())) // Dirty pages would stay. A read-only mount may refuse, and has none.
	return unix.Fadvise(int(f.Fd()), 0, 0, unix.FADV_DONTNEED)
}

func (w workload) drop(dir string) error {
	for _, s := range w.shards {
		if err := dropFile(filepath.Join(dir, s.Name)); err != nil {
			return err
		}
	}
	return nil
}

// dropTree is dropFile for a tool's own cache folder, whose files may come and go.
func dropTree(dir string) {
	_ = filepath.WalkDir(dir, func(path string, d fs.DirEntry, err error) error {
		if err == nil && d.Type().IsRegular() {
			_ = dropFile(path)
		}
		return nil
	})
}
