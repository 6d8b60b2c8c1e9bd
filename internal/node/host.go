package node

// What a daemon asks of its host, and tells it.

import (
	"context"
	"fmt"
	"math"
	"os/user"
	"slices"
	"strconv"
	"time"

	"github.com/KimMachineGun/automemlimit/memlimit"
	systemd "github.com/coreos/go-systemd/v22/daemon"
	"golang.org/x/sys/unix"

	"stoke.dev/stoke/fusefs"
	"stoke.dev/stoke/internal/util/backoff"
	"stoke.dev/stoke/internal/util/folders"
	"stoke.dev/stoke/internal/util/units"
)

const (
	diskWait  = 30 * time.Second
	ownMemory = 256 << 20 // What the daemon needs of its cgroup, besides the RAM tier. A small cgroup is split in half.
)

// notify tells systemd of a state, if that started this process.
func notify(state string) { _, _ = systemd.SdNotify(false, state) } // systemd's own timeout reports a failure.

func notifyReady(status string) { notify(systemd.SdNotifyReady + "\nSTATUS=" + status) }

// awaitDisks keeps the cache off the root disk: systemd does not wait for a mount that is marked nofail.
func (d *daemon) awaitDisks(ctx context.Context) error {
	unmounted := func(dir string) string { return folders.Unmounted("/etc/fstab", fusefs.Resolve(dir)) }
	isLate := func(dir string) bool { return unmounted(dir) != "" }
	all := append([]string{d.CacheDir}, d.CacheDisks...)
	if i := slices.IndexFunc(all, isLate); i >= 0 {
		d.Log.Info("waiting for a disk that /etc/fstab lists", "mount", unmounted(all[i]))
	}
	for deadline := time.Now().Add(diskWait); slices.ContainsFunc(all, isLate) && time.Now().Before(deadline); {
		if !backoff.Sleep(ctx, 100*time.Millisecond) {
			return ctx.Err()
		}
	}

	problem := func(dir string) error {
		return fmt.Errorf("%s would be on the wrong disk, since %s is in /etc/fstab and not mounted; mount it, or choose another folder",
			dir, unmounted(dir))
	}
	if isLate(d.CacheDir) {
		return problem(d.CacheDir)
	}
	var present []string
	for _, disk := range d.CacheDisks {
		if isLate(disk) {
			d.Log.Error("a cache disk is left out until the next start", "cause", problem(disk))
		} else {
			present = append(present, disk)
		}
	}
	if len(present) == 0 && len(d.CacheDisks) > 0 {
		return problem(d.CacheDisks[0])
	}
	d.CacheDisks = present
	return nil
}

// hostBudget keeps the RAM tier within the cgroup. Its pages cannot be reclaimed, so more would get the daemon killed.
func (d *daemon) hostBudget() int64 {
	var system unix.Sysinfo_t
	_ = unix.Sysinfo(&system) // It fails only for a bad pointer.
	total := int64(system.Totalram) * int64(system.Unit)
	if limit, err := memlimit.FromCgroup(); err == nil {
		total = min(total, int64(min(limit, math.MaxInt64)))
	}
	asked, most := d.MemorySize.Of(total), max(total/2, total-ownMemory)
	if asked > most {
		d.Log.Warn("--memory-size is more than this process may use, and is lowered; raise its memory limit",
			"memory-size", units.Size(most), "limit", units.Size(total))
	}
	return min(asked, most)
}

// ParseGroup gives the id of a group's name or number.
func ParseGroup(name string) (*int, error) {
	number := name
	if group, err := user.LookupGroup(name); err == nil {
		number = group.Gid
	}
	id, err := strconv.ParseUint(number, 10, 31)
	if err != nil {
		return nil, fmt.Errorf("there is no group %q; make it with `groupadd --system`, or give a number", name)
	}
	return new(int(id)), nil
}
