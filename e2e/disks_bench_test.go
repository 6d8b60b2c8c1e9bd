package e2e

// The cases that `stoke bench compare` cannot set up by itself. Disks are loop devices, and cgroups limit them.

import (
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"stoke.dev/stoke/bench"
	"stoke.dev/stoke/internal/sim/s3stub"
	"stoke.dev/stoke/internal/sim/synth"
)

// limitedDisk gives an ext4 filesystem that the processes of a cgroup can read and write at only this speed.
func limitedDisk(b testing.TB, cgroup string, isV2 bool, speed int64) string {
	dir, image := scratch(b), scratch(b)+"/image"
	device := strings.TrimSpace(shell(b, `fallocate -l 3G "$1"; losetup --find --show --direct-io=on "$1"`, image))
	b.Cleanup(func() { _ = exec.Command("losetup", "--detach", device).Run() })
	shell(b, `mkfs.ext4 -q -E nodiscard,lazy_itable_init=0 "$1"; mount "$1" "$2"`, device, dir)
	b.Cleanup(func() { _ = syscall.Unmount(dir, syscall.MNT_DETACH) })

	var st unix.Stat_t
	check(b, unix.Stat(device, &st))
	number := fmt.Sprintf("%d:%d", unix.Major(st.Rdev), unix.Minor(st.Rdev))
	if isV2 {
		check(b, os.WriteFile(cgroup+"/io.max", fmt.Appendf(nil, "%s rbps=%d wbps=%[2]d", number, speed), 0))
		return dir
	}
	for _, way := range []string{"read", "write"} {
		check(b, os.WriteFile(cgroup+"/blkio.throttle."+way+"_bps_device", fmt.Appendf(nil, "%s %d", number, speed), 0))
	}
	return dir
}

// compareIn runs `stoke bench compare` in a cgroup, and gives Stoke's results.
func compareIn(b *testing.B, cgroup string, flags ...string) []*bench.Result {
	const script = `echo $$ >"$1/cgroup.procs"; shift; exec "$@" --peers none --runs 5 --json 2>/dev/null`
	var report bench.Report
	check(b, json.Unmarshal([]byte(shell(b, script, append([]string{cgroup, stoke, "bench", "compare"}, flags...)...)), &report))
	return slices.DeleteFunc(report.Results, func(r *bench.Result) bool {
		if r.Error != "" {
			b.Fatal(r.Error)
		}
		return r.Subject != "stoke"
	})
}

func BenchmarkDisksAtHalfTheWiresSpeed(b *testing.B) {
	cgroup, isV2 := newCgroup(b, "blkio")
	disk := limitedDisk(b, cgroup, isV2, s3stub.Typical.Total/2)
	for _, r := range compareIn(b, cgroup, "--state", "cold", "--pattern", "safetensors,transformers", "--stoke-flags", "--cache-disk "+disk) {
		b.ReportMetric(r.Ratio, r.Pattern+"-times-the-wire")
		b.ReportMetric(r.PageCacheCopies, r.Pattern+"-copies")
		b.ReportMetric(float64(r.OriginBytes)/MiB, r.Pattern+"-MiB-fetched")
	}
}

func BenchmarkDisksSideBySide(b *testing.B) {
	cgroup, isV2 := newCgroup(b, "blkio")
	const speed = 150e6
	one := "--cache-disk " + limitedDisk(b, cgroup, isV2, speed)
	two := one + " --cache-disk " + limitedDisk(b, cgroup, isV2, speed)
	measure := func(disks string) float64 {
		return compareIn(b, cgroup, "--state", "disk", "--pattern", "safetensors", "--size", "1GiB", "--stoke-flags", disks)[0].Seconds.Median
	}
	alone, together := measure(one), measure(two)
	b.ReportMetric(alone, "s-one")
	b.ReportMetric(together, "s-two")
	b.ReportMetric(alone/together, "times-one")
}

// loadSideBySide has so many replicas load a model with the safetensors pattern, each in the cgroup if there is one.
func loadSideBySide(b *testing.B, dir string, files synth.Model, replicas int, cgroup string) time.Duration {
	var shards []map[string]any
	for _, name := range slices.Sorted(maps.Keys(files)) {
		if strings.HasSuffix(name, ".safetensors") {
			shards = append(shards, map[string]any{"Name": name, "Size": files[name].Size})
		}
	}
	var workers []*worker
	for range replicas {
		w, err := startWorker(map[string]any{"Pattern": "safetensors", "Dir": dir, "Shards": shards})
		check(b, err)
		defer w.close()
		if cgroup != "" {
			check(b, os.WriteFile(cgroup+"/cgroup.procs", fmt.Append(nil, w.PID()), 0))
		}
		workers = append(workers, w)
	}
	began := time.Now()
	for _, w := range workers {
		fmt.Fprintln(w.in, "go")
	}
	for _, w := range workers {
		if err := json.NewDecoder(w.out).Decode(&struct{}{}); err != nil {
			b.Fatalf("%v: %s", err, w.Log())
		}
	}
	return time.Since(began)
}

func pageCache(b *testing.B) int64 {
	proc, err := procfs.NewDefaultFS()
	check(b, err)
	info, err := proc.Meminfo()
	check(b, err)
	return int64(*info.CachedBytes)
}

// Nothing is dropped meanwhile, so the page cache is at its peak at the end.
func BenchmarkDisksSparedByASecondReplica(b *testing.B) {
	origin, files := newOrigin(b), synth.Llama(synth.Spec{Size: 2 << 30, Shards: 4})
	origin.PutModel("m", files)
	origin.SetShape(s3stub.Typical)
	n := serve(b, origin)
	before := pageCache(b)
	copies := func() float64 { return float64(pageCache(b)-before) / float64(files.Size()) }
	loadSideBySide(b, n.path("m"), files, 2, "")
	b.ReportMetric(copies(), "copies-for-two-at-once")
	loadSideBySide(b, n.path("m"), files, 1, "")
	b.ReportMetric(copies(), "copies-after-a-third")
}

func BenchmarkDisksUnderAReadersMemoryCap(b *testing.B) {
	origin, files := newOrigin(b), synth.Llama(synth.Spec{Size: 20 << 30, Shards: 8})
	origin.PutModel("m", files)
	origin.SetShape(s3stub.Typical)
	n, cgroup := serve(b, origin), cappedCgroup(b, 4<<30)
	time.Sleep(6 * time.Second)
	took := loadSideBySide(b, n.path("m"), files, 1, cgroup)
	n.awaitWritten("m")
	_, sent := origin.Sent("")
	b.ReportMetric(took.Seconds()*float64(s3stub.Typical.Total)/float64(files.Size()), "times-the-wire")
	b.ReportMetric(float64(sent-files.Size())/MiB, "MiB-fetched-twice")
	b.ReportMetric(float64(n.status().Origin.Hedges), "hedges")
	b.ReportMetric(float64(procField(b, n.process.PID(), "RssAnon")+procField(b, n.process.PID(), "RssShmem"))/1024, "daemon-MiB")
}
