// Package doctor finds out what a host supports by trying it.
package doctor

import (
	"cmp"
	"context"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"stoke.dev/stoke/client"
	"stoke.dev/stoke/fusefs"
	"stoke.dev/stoke/gpuload"
	"stoke.dev/stoke/internal/util/folders"
	"stoke.dev/stoke/internal/util/units"
)

// The outcomes of a check.
const (
	OK   = "ok"
	Warn = "warn" // Stoke runs, but slower or with less.
	Fail = "fail"
)

// A Check is one finding.
type Check struct {
	Name   string `json:"name"`
	Status string `json:"status"`
	Detail string `json:"detail"`
	Fix    string `json:"fix,omitempty"`
}

// explained splits a message of the form "cause; fix".
func explained(name, status, message string) Check {
	detail, fix, _ := strings.Cut(message, "; ")
	return Check{name, status, detail, fix}
}

// Run makes every check. It leaves nothing behind.
func Run(ctx context.Context, cacheDir, mount, socket string) []Check {
	var uname unix.Utsname
	_ = unix.Uname(&uname) // It fails only for a bad pointer.
	checks := []Check{{"kernel", OK, "Linux " + unix.ByteSliceToString(uname.Release[:]), ""}}

	sample, err := os.CreateTemp(nearestFolder(cacheDir), ".stoke-doctor-")
	samplePath := os.Args[0]
	if err != nil {
		cause := "cannot write in " + nearestFolder(cacheDir)
		checks = append(checks, Check{"cache folder", Fail, cause, "choose a --cache-dir that this user can write"})
	} else {
		defer os.Remove(sample.Name())
		defer sample.Close()
		samplePath = sample.Name()
		checks = append(checks, checkCache(cacheDir, sample)...)
	}
	checks = append(checks, checkMount(samplePath)...)
	checks = append(checks, checkTimeouts(), checkGPUs())
	return append(checks, checkDaemon(ctx, mount, socket)...)
}

func nearestFolder(dir string) string {
	for dir, _ = filepath.Abs(dir); dir != "/"; dir = filepath.Dir(dir) {
		if _, err := os.Stat(dir); err == nil {
			break
		}
	}
	return dir
}

func checkCache(dir string, sample *os.File) []Check {
	var st unix.Statfs_t
	_ = unix.Fstatfs(int(sample.Fd()), &st) // Zeros give the warning below.
	free := int64(st.Bavail) * st.Bsize
	space := Check{"cache folder", OK, fmt.Sprintf("%s has %s free", dir, units.Size(free)), ""}
	slow := map[int64]string{
		unix.TMPFS_MAGIC: "in RAM, and is lost at a reboot", unix.NFS_SUPER_MAGIC: "on NFS", unix.FUSE_SUPER_MAGIC: "on a FUSE mount",
		unix.OVERLAYFS_SUPER_MAGIC: "on overlayfs, and is lost with its container",
	}
	if where := slow[st.Type]; where != "" {
		space.Status, space.Detail, space.Fix = Warn, space.Detail+", but is "+where, "put --cache-dir on a local NVMe disk"
	} else if free < 10*units.GiB {
		space.Status, space.Fix = Warn, "put --cache-dir on a disk with room for your models"
	}
	holes := Check{"sparse files", OK, "holes can be punched, so models larger than the cache can be read", ""}
	if err := unix.Fallocate(int(sample.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, 0, 4096); err != nil {
		holes = Check{"sparse files", Warn, "holes cannot be punched, so a model must fit in the cache", "put --cache-dir on ext4 or XFS"}
	}
	return []Check{space, holes}
}

// checkMount mounts an empty filesystem, as the daemon would.
func checkMount(sample string) []Check {
	dir, err := os.MkdirTemp("", "stoke-doctor-")
	if err != nil {
		return []Check{{"FUSE", Fail, err.Error(), "set TMPDIR to a folder that this user can write"}}
	}
	defer os.Remove(dir)
	m, err := fusefs.New(dir, empty{}, fusefs.Options{CacheDir: sample, Log: slog.New(slog.DiscardHandler)})
	if err != nil {
		return []Check{explained("FUSE", Fail, strings.TrimPrefix(err.Error(), "mount "+dir+": "))}
	}
	file, _ := os.Open(sample) // If it cannot be opened, the cache's own check has said so.
	defer file.Close()
	m.Configure(fusefs.Settings{Sample: file})
	features := m.Features()
	checks := []Check{
		{"FUSE", OK, "a trial mount works", ""},
		{"passthrough", OK, "the kernel reads complete files by itself", ""},
		{"read-ahead", OK, "the mount's window can be raised", ""},
		{"other users", OK, "other users and containers can read the mount", ""},
	}
	if features.NoPassthrough != "" {
		checks[1] = explained("passthrough", Warn, features.NoPassthrough)
	}
	if !features.ReadAhead {
		checks[2] = Check{"read-ahead", Warn, "the kernel's window stays at 128 KiB, which slows first reads", "run as root, with /sys writable"}
	}
	if !features.Shared {
		checks[3] = Check{"other users", Warn, "only this user can read the mount", "add the line user_allow_other to /etc/fuse.conf"}
	}
	if err := m.Unmount(); err != nil {
		checks[0] = explained("FUSE", Fail, err.Error())
	}
	return checks
}

func checkTimeouts() Check {
	for _, name := range []string{"default_request_timeout", "max_request_timeout"} {
		text, _ := os.ReadFile("/proc/sys/fs/fuse/" + name)
		if seconds := strings.TrimSpace(string(text)); cmp.Or(seconds, "0") != "0" {
			return Check{"FUSE timeouts", Warn, fmt.Sprintf("fs.fuse.%s is %s s, and one late request ends the whole mount", name, seconds),
				fmt.Sprintf("sysctl fs.fuse.%s=0, or keep it well above --read-timeout", name)}
		}
	}
	return Check{"FUSE timeouts", OK, "fs.fuse.default_request_timeout and max_request_timeout are off", ""}
}

func checkGPUs() Check {
	inventory := gpuload.OpenInventory()
	defer inventory.Close()
	if why := inventory.Absent(); strings.Contains(why, "; ") {
		return explained("GPUs", Warn, why)
	} else if why != "" {
		return Check{"GPUs", OK, "none: " + why, ""}
	}
	return Check{"GPUs", OK, fmt.Sprintf("%d whole GPUs and MIG slices", len(inventory.Devices())), ""}
}

func checkDaemon(ctx context.Context, mount, socket string) []Check {
	ctx, cancel := context.WithTimeout(ctx, 2*time.Second)
	defer cancel()
	if s, err := client.NewNode(socket).Status(ctx); err == nil {
		return []Check{{"daemon", OK, fmt.Sprintf("stoke %s serves %s (%s)", s.Version, s.Mount.Path, s.Mount.Mode), ""}}
	}
	point := Check{"mount point", OK, mount + " can be used", ""}
	if file, _ := folders.FirstFile(fusefs.Resolve(mount)); file != "" { // A missing one is made.
		point = Check{"mount point", Warn, mount + " is not empty", "move its files, or choose another --mount"}
	} else if unix.Access(nearestFolder(mount), unix.W_OK) != nil {
		point = Check{"mount point", Warn, "this user cannot write " + nearestFolder(mount), "choose a --mount that it can, or run as root"}
	}
	return []Check{point, {"daemon", OK, "none is running at " + socket, ""}}
}

// empty is a fusefs.Backend with no files.
type empty struct{}

func (empty) Lookup(context.Context, string) (fusefs.Attr, error) {
	return fusefs.Attr{}, fs.ErrNotExist
}
func (empty) List(context.Context, string) ([]fusefs.Attr, error) { return nil, nil }
func (empty) Space() (total, free int64)                          { return 0, 0 }

func (empty) Open(context.Context, fusefs.OpenRequest) (fusefs.File, error) {
	return nil, fs.ErrNotExist
}
