package kube

// A volume with attach or startCache is a small tmpfs:
//
//	..data        the revision, as a plain volume shows it
//	NAME          a link to ..data/NAME, for each of its entries
//	.hf-cache     a link to ..data/.hf-cache, which is there though it is not listed
//	.stoke.sock   the socket
//	.stoke        with startCache, the program that has `stoke run`
//
// A container keeps the mounts that it started with, so only in a folder that it has already can a
// new daemon make a new socket.

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

const (
	dataFolder   = "..data"
	socketName   = ".stoke.sock"
	launcherName = ".stoke"
	hubCacheName = ".hf-cache"

	// attachSource is how the Python client and `stoke run` find these volumes among a pod's mounts.
	attachSource = "stoke-attach"
)

// extras are what a volume has besides its model.
type extras struct{ attach, startCache bool }

func (e extras) hasSocket() bool { return e.attach || e.startCache }

// extrasOf reads a volume's attributes.
func extrasOf(attributes map[string]string) (extras, error) {
	attach, attachErr := isOn("attach", attributes["attach"])
	startCache, startCacheErr := isOn("startCache", attributes["startCache"])
	return extras{attach, startCache}, cmp.Or(attachErr, startCacheErr)
}

func isOn(attribute, text string) (bool, error) {
	text = strings.TrimSpace(text)
	if text == "" {
		return false, nil
	}
	on, err := strconv.ParseBool(text)
	if err != nil {
		return false, fmt.Errorf(`the attribute %s is %.40q; write "true" or "false"`, attribute, text)
	}
	return on, nil
}

// mountLinks mounts the tmpfs on target, with a link to each entry of the source. A pod's root user can
// write there, so it has room for little else.
func mountLinks(source, target string, isFile, withLauncher bool) (err error) {
	var entries []string
	if !isFile {
		entries, err = entriesOf(source)
		if err != nil {
			return err
		}
	}
	const spare = 8
	inodes := len(entries) + spare
	blocks := int64(inodes)
	var flags uintptr = unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOEXEC
	var launcher *os.File
	if withLauncher {
		var size int64
		launcher, size, err = openLauncher()
		if err != nil {
			return fmt.Errorf("find the program for the volume: %w", err)
		}
		defer launcher.Close()
		blocks += size/int64(os.Getpagesize()) + 1
		flags &^= unix.MS_NOEXEC
	}
	options := fmt.Sprintf("mode=755,nr_inodes=%d,nr_blocks=%d", inodes, blocks)
	if err := unix.Mount(attachSource, target, "tmpfs", flags, options); err != nil {
		return fmt.Errorf("mount %s: %w; the driver must be privileged", target, err)
	}
	for _, name := range entries {
		if name == dataFolder || name == socketName || withLauncher && name == launcherName {
			continue
		}
		if err := os.Symlink(filepath.Join(dataFolder, name), filepath.Join(target, name)); err != nil {
			return err
		}
	}
	if !withLauncher {
		return nil
	}
	return copyProgram(launcher, filepath.Join(target, launcherName))
}

// entriesOf gives the names in a revision's folder.
func entriesOf(revision string) ([]string, error) {
	listed, err := os.ReadDir(revision)
	names := []string{hubCacheName}
	for _, entry := range listed {
		if entry.Name() != hubCacheName {
			names = append(names, entry.Name())
		}
	}
	return names, err
}

// openLauncher gives the small, static program that is installed beside the daemon. Without
// that, it gives the daemon itself, which runs only in an image that has a recent glibc.
func openLauncher() (program *os.File, size int64, err error) {
	self, err := os.Executable()
	if err != nil {
		return nil, 0, err
	}
	program, err = os.Open(filepath.Join(filepath.Dir(self), "stoke-launcher"))
	if err != nil {
		program, err = os.Open("/proc/self/exe")
	}
	if err != nil {
		return nil, 0, err
	}
	info, err := program.Stat()
	if err != nil {
		program.Close()
		return nil, 0, err
	}
	return program, info.Size(), nil
}

// copyProgram gives each pod a copy, since its root user could change a shared one.
func copyProgram(program *os.File, to string) error {
	out, err := os.OpenFile(to, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o755)
	if err != nil {
		return err
	}
	_, err = io.Copy(out, program)
	return errors.Join(err, out.Chmod(0o755), out.Close())
}

// listenIn replaces the socket in a folder with one that any user can connect to. It follows no
// link that a pod has put there.
func listenIn(target string) (net.Listener, error) {
	folder, err := unix.Open(target, unix.O_PATH|unix.O_DIRECTORY|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("open %s: %w", target, err)
	}
	defer unix.Close(folder)
	_ = unix.Unlinkat(folder, socketName, 0)                        // If one is left, the listen says so.
	short := fmt.Sprintf("/proc/self/fd/%d/%s", folder, socketName) // The kubelet's paths are too long for a socket.
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: short})
	if err != nil {
		return nil, fmt.Errorf("make the socket in %s: %w", target, err)
	}
	listener.SetUnlinkOnClose(false) // By then the short path is another folder's.
	if err := openToAll(folder); err != nil {
		listener.Close()
		return nil, fmt.Errorf("open the socket in %s to the pod: %w", target, err)
	}
	return listener, nil
}

func openToAll(folder int) error {
	socket, err := unix.Openat(folder, socketName, unix.O_PATH|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(socket)
	var st unix.Stat_t
	if err := unix.Fstat(socket, &st); err != nil {
		return err
	}
	if st.Mode&unix.S_IFMT != unix.S_IFSOCK {
		return errors.New("the pod has replaced it")
	}
	return unix.Chmod(fmt.Sprint("/proc/self/fd/", socket), 0o666)
}
