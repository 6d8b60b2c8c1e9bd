package kube

// A volume with attach is a small tmpfs:
//
//	..data        the revision, as a plain volume shows it
//	NAME          a link to ..data/NAME, for each of its entries
//	.stoke.sock   the socket
//
// A container keeps the mounts that it started with, so only in a folder that it has already can a
// new daemon make a new socket.

import (
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

const (
	dataFolder = "..data"
	socketName = ".stoke.sock"

	// attachSource is how the Python client finds these volumes among a pod's mounts.
	attachSource = "stoke-attach"
)

// wantsAttach reads a volume's attributes.
func wantsAttach(attributes map[string]string) (bool, error) {
	text := strings.TrimSpace(attributes["attach"])
	if text == "" {
		return false, nil
	}
	attach, err := strconv.ParseBool(text)
	if err != nil {
		return false, fmt.Errorf(`the attribute attach is %.40q; write "true" or "false"`, text)
	}
	return attach, nil
}

// mountLinks mounts the tmpfs on target, with a link to each entry of the source. A pod's root user can
// write there, so it has room for little else.
func mountLinks(source, target string, isFile bool) (err error) {
	var entries []os.DirEntry
	if !isFile {
		entries, err = os.ReadDir(source)
		if err != nil {
			return err
		}
	}
	const spare = 8
	inodes := len(entries) + spare
	options := fmt.Sprintf("mode=755,nr_inodes=%d,nr_blocks=%[1]d", inodes)
	if err := unix.Mount(attachSource, target, "tmpfs", unix.MS_NOSUID|unix.MS_NODEV|unix.MS_NOEXEC, options); err != nil {
		return fmt.Errorf("mount %s: %w; the driver must be privileged", target, err)
	}
	for _, entry := range entries {
		name := entry.Name()
		if name == dataFolder || name == socketName {
			continue
		}
		if err := os.Symlink(filepath.Join(dataFolder, name), filepath.Join(target, name)); err != nil {
			return err
		}
	}
	return nil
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
