package cache

// A cache may keep its blobs on several disks. Passthrough takes one backing file, so each blob is on
// one. The index does not say which: a start lists them all.

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"os"
	"slices"

	"golang.org/x/sys/unix"
)

// A Disk describes one folder that has blobs' files.
type Disk struct {
	Dir        string
	Used, Free int64  // By blobs, and of its filesystem.
	NoDirect   string // Why it is written through the page cache, or empty.
	SetAside   string // Why it is no longer used, or empty.
}

// Disks describes those that were given for new files, in their order.
func (c *Cache) Disks() (list []Disk) {
	for _, d := range c.given {
		described := Disk{Dir: d.dir, Used: d.used.Load(), NoDirect: d.noDirect}
		if cause := d.failure.Load(); cause != nil {
			described.SetAside = (*cause).Error()
		} else {
			described.Free = d.state().available
		}
		list = append(list, described)
	}
	return list
}

// openDisks takes the cache's own folder and the others. One of those that has failed is set aside, unless all have.
func (c *Cache) openDisks(dirs []string) error {
	c.home = c.newDisk(c.dir, "--cache-dir")
	if err := c.claim(c.home); err != nil {
		return err
	}
	for _, dir := range dirs {
		i := slices.IndexFunc(c.disks, func(d *disk) bool { return isSameFolder(d.dir, dir) })
		if i >= 0 && slices.Contains(c.given, c.disks[i]) {
			return fmt.Errorf("%s is given twice; give each --cache-disk once", dir)
		}
		if i >= 0 {
			c.given = append(c.given, c.home)
			continue
		}
		d := c.newDisk(dir, "--cache-disk")
		d.mayFail = true
		c.given = append(c.given, d)
		if err := c.claim(d); isFault(err) {
			c.setAside(d, cmp.Or(errors.Unwrap(err), err))
		} else if err != nil {
			return err
		}
	}
	if len(dirs) == 0 {
		c.given = []*disk{c.home}
	}
	if len(c.inService()) == 0 {
		return errNoDisk
	}
	return nil
}

func isSameFolder(a, b string) bool {
	first, firstErr := os.Stat(a)
	second, secondErr := os.Stat(b)
	return firstErr == nil && secondErr == nil && os.SameFile(first, second)
}

// isFault tells a broken disk from a wrong setting.
func isFault(err error) bool {
	faults := []error{unix.EIO, unix.EROFS, unix.ENXIO, unix.ENODEV, unix.EUCLEAN, unix.ESTALE}
	return slices.ContainsFunc(faults, func(fault error) bool { return errors.Is(err, fault) })
}

var errNoDisk = errors.New("every --cache-disk has failed or gone; repair one, and restart the daemon")

// inService lists the disks that take new files.
func (c *Cache) inService() []*disk {
	return slices.DeleteFunc(slices.Clone(c.given), (*disk).isSetAside)
}

// place chooses the disk of a new file: the one whose turn it is, or the next with room for all of it, or else
// the emptiest of those that are large enough. It gives nil if there is none in service.
func (c *Cache) place(size int64, turn uint) *disk {
	disks := c.inService()
	if len(disks) == 1 {
		return disks[0]
	}
	var best *disk
	bestRoom := int64(math.MinInt64)
	for i := range uint(len(disks)) {
		d := disks[(turn%uint(len(disks))+i)%uint(len(disks))]
		state := d.state()
		room := d.room(state) - d.expected.Load()
		if room >= size {
			return d
		}
		if state.usable() < size {
			room -= maxSize
		}
		if room > bestRoom {
			best, bestRoom = d, room
		}
	}
	return best
}

// LargestFile is the size above which a file fits on none of several disks, whatever the limit.
func (c *Cache) LargestFile() (size int64) {
	if len(c.given) == 1 {
		return math.MaxInt64
	}
	for _, d := range c.inService() {
		size = max(size, d.state().usable())
	}
	return size
}

// space sums up the filesystems of the disks in service. Two folders on one count once.
func (c *Cache) space() (total, room int64) {
	var seen []uint64
	for _, d := range c.inService() {
		if slices.Contains(seen, d.device) {
			room -= d.unwritten.Load()
			continue
		}
		seen = append(seen, d.device)
		state := d.state()
		total += state.total
		room += d.room(state)
	}
	return total, room
}

// Overfull gives, by Info.Disk, how far each of several disks is below what must stay free. Usage has only their sum.
func (c *Cache) Overfull() map[int]int64 {
	short := map[int]int64{}
	for _, d := range c.disks {
		if len(c.disks) == 1 || d.isSetAside() || d.used.Load() == 0 {
			continue
		}
		if room := d.room(d.state()); room < 0 {
			short[d.number] = -room
		}
	}
	return short
}
