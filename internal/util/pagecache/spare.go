package pagecache

import (
	"math"

	"github.com/KimMachineGun/automemlimit/memlimit"
	"github.com/prometheus/procfs"
)

// Spare gives how much may be read ahead before it would push itself out: of the machine's memory,
// and of this process's cgroup, which the pages count against. The first is 0 if the machine does not say.
func Spare() (machine, cgroup int64) {
	cgroup = math.MaxInt64
	if limit, err := memlimit.FromCgroup(); err == nil {
		cgroup = int64(limit / 2)
	}
	proc, err := procfs.NewDefaultFS()
	if err != nil {
		return 0, cgroup
	}
	info, err := proc.Meminfo()
	if err != nil || info.MemAvailableBytes == nil {
		return 0, cgroup
	}
	return int64(*info.MemAvailableBytes / 2), cgroup
}
