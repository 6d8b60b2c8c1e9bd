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
func bind(source, target string) error {
	var want, have unix.Stat_t
	if err := unix.Stat(source, &want); err != nil {
		return fmt.Errorf("find %s: %w", source, err)
	}
	isFile := want.Mode&unix.S_IFMT == unix.S_IFREG
	point := target
	if isFile {
		point = filepath.Join(target, filepath.Base(source[:strings.LastIndexByte(source, '@')]))
	}
	// A dead mount's device number can be reused, and only statfs tells it from a live one.
	bound := unix.Stat(point, &have) == nil && have.Dev == want.Dev && have.Ino == want.Ino
	if bound && unix.Statfs(point, new(unix.Statfs_t)) == nil {
		return nil
	}
	if err := unbind(target); err != nil {
		return err
	}
	if err := os.MkdirAll(target, 0o755); err != nil {
		return err
	}
	if isFile {
		if err := os.WriteFile(point, nil, 0o644); err != nil {
			return err
		}
	}
	// The bind takes read-only, nosuid and nodev from the daemon's mount.
	if err := unix.Mount(source, point, "", unix.MS_BIND, ""); err != nil {
		return fmt.Errorf("bind %s: %w; the driver must be privileged", point, err)
	}
	return nil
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
