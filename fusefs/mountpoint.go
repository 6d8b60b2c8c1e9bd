package fusefs

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"stoke.dev/stoke/internal/util/folders"
)

const fsType = "fuse.stoke"

// Prepare makes dir ready to be mounted on, and returns its absolute path without
// links. It clears the dead mount of a Stoke that was killed, and refuses a folder
// that is otherwise in use. Empty folders may be in it: a container runtime makes those that a container asks for.
func Prepare(dir string) (string, error) {
	dir = Resolve(dir)
	for mountedAs(dir) == fsType && isDead(dir) {
		if err := detach(dir); err != nil {
			return "", err
		}
	}
	if kind := mountedAs(dir); strings.HasPrefix(kind, "fuse") {
		return "", fmt.Errorf("the mount point %s is busy: it is already mounted (%s); "+
			"stop what serves it, run `umount %[1]s`, or choose another --mount", dir, kind)
	}
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return "", fmt.Errorf("cannot make the mount point: %w; choose a --mount that this user can write", err)
	}
	hidden, err := folders.FirstFile(dir)
	if err != nil {
		return "", fmt.Errorf("cannot use the mount point: %w; choose another --mount", err)
	}
	if hidden != "" {
		return "", fmt.Errorf("the mount point %s is not empty, and mounting would hide %s; move its files, or choose another --mount",
			dir, hidden)
	}
	return dir, nil
}

// Resolve gives dir's absolute path without links. Its end may be missing, or a dead mount.
func Resolve(dir string) string {
	if abs, err := filepath.Abs(dir); err == nil {
		dir = abs
	}
	for range 40 { // The kernel's own limit on links.
		if parent, err := filepath.EvalSymlinks(filepath.Dir(dir)); err == nil {
			dir = filepath.Join(parent, filepath.Base(dir))
		}
		target, err := os.Readlink(dir)
		if err != nil {
			break
		}
		if !filepath.IsAbs(target) {
			target = filepath.Join(filepath.Dir(dir), target)
		}
		dir = filepath.Clean(target)
	}
	return dir
}

// mountedAs gives the type of the topmost mount on dir, or "".
func mountedAs(dir string) string {
	// Without a table, what follows meets any mount that is there, and says so.
	mounts, _ := mountinfo.GetMounts(func(m *mountinfo.Info) (skip, stop bool) { return m.Mountpoint != dir, false })
	if len(mounts) == 0 {
		return ""
	}
	return mounts[len(mounts)-1].FSType
}

// isDead asks with statfs, which the kernel never answers from its own cache.
func isDead(dir string) bool {
	answer := make(chan error, 1)
	go func() { answer <- unix.Statfs(dir, new(unix.Statfs_t)) }()
	select {
	case err := <-answer:
		return errors.Is(err, unix.ENOTCONN) || errors.Is(err, unix.ECONNABORTED)
	case <-time.After(2 * time.Second):
		return false
	}
}

func detach(dir string) error {
	err := unix.Unmount(dir, unix.MNT_DETACH)
	if helper := fusermount(); errors.Is(err, unix.EPERM) && helper != "" {
		var out []byte
		out, err = exec.Command(helper, "-uz", dir).CombinedOutput()
		if err != nil {
			err = errors.New(string(bytes.TrimSpace(out)))
		}
	}
	if err != nil {
		return fmt.Errorf("unmount %s: %w; run `umount -l %[1]s` as root", dir, err)
	}
	return nil
}

func fusermount() string {
	for _, name := range []string{"fusermount3", "fusermount"} {
		if path, err := exec.LookPath(name); err == nil {
			return path
		}
	}
	return ""
}

func othersAllowed() bool {
	conf, _ := os.ReadFile("/etc/fuse.conf")
	for line := range strings.Lines(string(conf)) {
		if strings.TrimSpace(line) == "user_allow_other" {
			return true
		}
	}
	return false
}

// explainMount adds the likely fix to the failure of a mount.
func explainMount(err error) error {
	device, openErr := os.OpenFile("/dev/fuse", os.O_RDWR, 0)
	device.Close()
	switch {
	case errors.Is(openErr, os.ErrNotExist):
		return errors.New("there is no /dev/fuse; run `modprobe fuse`, or give the container the device (--device /dev/fuse)")
	case openErr != nil:
		return errors.New("this user may not open /dev/fuse; run as root, or `chmod 666 /dev/fuse`")
	case fusermount() == "":
		return errors.New("mounting takes CAP_SYS_ADMIN or fusermount3; " +
			"run as root (in a container, --cap-add SYS_ADMIN), or install the fuse3 package")
	}
	return fmt.Errorf("%s; check that this user owns the folder, and in a container add --cap-add SYS_ADMIN",
		strings.TrimSpace(err.Error()))
}
