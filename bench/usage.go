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

	"github.com/prometheus/procfs"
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
		process, err := procfs.NewProc(pid)
		if err != nil { // It has ended.
			continue
		}
		stat, _ := process.Stat() // Likewise, and then it is zero.
		own := float64(stat.UTime + stat.STime)
		ofEndedChildren := float64(stat.CUTime + stat.CSTime)
		seconds += (own + ofEndedChildren) / ticksPerSecond
	}
	return seconds
}

// anonymousBytes counts shared memory too, once. It leaves out the page cache, which the kernel takes back when it needs to.
func anonymousBytes(pids []int) (n int64) {
	var shared int64
	for _, pid := range pids {
		process, err := procfs.NewProc(pid)
		if err != nil { // It has ended.
			continue
		}
		status, _ := process.NewStatus() // Likewise, and then it is zero.
		n += int64(status.RssAnon)
		shared = max(shared, int64(status.RssShmem))
	}
	return n + shared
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
			peak = max(peak, anonymousBytes(pids))
			if n%10 == 0 {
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
		f, err = os.Open(path)
		if err != nil {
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
