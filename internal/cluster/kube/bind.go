package kube

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
)

// bind shows source, a revision under the daemon's mount, read-only in the folder
// target. A model that is one file appears in it under its own name.
// It reports whether it had to mount anything.
func bind(source, target string, with extras) (isNew bool, err error) {
	var want unix.Stat_t
	if err := unix.Stat(source, &want); err != nil {
		return false, fmt.Errorf("find %s: %w", source, err)
	}
	isFile := want.Mode&unix.S_IFMT == unix.S_IFREG
	point := target
	if isFile {
		point = filepath.Join(target, filepath.Base(source[:strings.LastIndexByte(source, '@')]))
	} else if with.hasSocket() {
		point = filepath.Join(target, dataFolder)
	}
	if isBound(point, want) {
		return false, nil
	}

	if err := unbind(target); err != nil {
		return false, err
	}
	if err := os.MkdirAll(target, 0o755); err != nil {
		return false, err
	}
	if with.hasSocket() {
		if err := mountLinks(source, target, isFile, with.startCache); err != nil {
			return false, err
		}
	}
	if isFile {
		err = os.WriteFile(point, nil, 0o644)
	} else {
		err = os.MkdirAll(point, 0o755)
	}
	if err != nil {
		return false, err
	}
	// The bind takes read-only, nosuid and nodev from the daemon's mount. It comes last, so it shows that the rest is there.
	if err := unix.Mount(source, point, "", unix.MS_BIND, ""); err != nil {
		return false, fmt.Errorf("bind %s: %w; the driver must be privileged", point, err)
	}
	return true, nil
}

func isBound(point string, source unix.Stat_t) bool {
	var have unix.Stat_t
	if unix.Lstat(point, &have) != nil || have.Dev != source.Dev || have.Ino != source.Ino {
		return false
	}
	// A dead mount's device number can be reused, and only statfs tells it from a live one.
	return unix.Statfs(point, new(unix.Statfs_t)) == nil
}

// unbind removes target, whether it is bound, dead, plain or missing. It deletes
// nothing but the empty files and the folder that bind makes.
func unbind(target string) error {
	detach(target)
	entries, _ := os.ReadDir(target)
	for _, e := range entries {
		point := filepath.Join(target, e.Name())
		detach(point)
		if info, err := os.Lstat(point); err == nil && info.Mode().IsRegular() && info.Size() == 0 {
			os.Remove(point)
		}
	}
	if err := unix.Rmdir(target); err != nil && !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, unix.ENOTEMPTY) {
		return fmt.Errorf("remove %s: %w", target, err)
	}
	return nil
}

// detach removes every mount on point. A failure shows when point cannot be removed.
func detach(point string) {
	for {
		if unix.Unmount(point, unix.MNT_DETACH|unix.UMOUNT_NOFOLLOW) != nil {
			return
		}
	}
}
