// Package folders says what a folder holds, and which disk it should be on.
package folders

import (
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/moby/sys/mountinfo"
)

// FirstFile gives something under dir that is not a plain folder, or "" if there is none.
func FirstFile(dir string) (found string, err error) {
	err = filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || path == dir {
			return err
		}
		if mounted, _ := mountinfo.Mounted(path); entry.IsDir() && !mounted { // What cannot be judged is walked.
			return nil
		}
		found = path
		return filepath.SkipAll
	})
	return found, err
}

// Unmounted gives a mount point of the table at fstab that dir lies under, and that is not mounted, or "".
func Unmounted(fstab, dir string) string {
	text, _ := os.ReadFile(fstab) // A container has none.
	for line := range strings.Lines(string(text)) {
		fields := strings.Fields(line)
		if len(fields) < 4 || strings.HasPrefix(fields[0], "#") || slices.Contains(strings.Split(fields[3], ","), "noauto") {
			continue
		}
		point := filepath.Clean(strings.ReplaceAll(fields[1], `\040`, " "))
		if !strings.HasPrefix(dir+"/", point+"/") {
			continue
		}
		if mounted, _ := mountinfo.Mounted(point); !mounted { // It may not exist yet.
			return point
		}
	}
	return ""
}
