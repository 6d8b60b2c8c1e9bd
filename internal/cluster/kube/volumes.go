package kube

// A volume's life at its target, also across restarts of the daemon and the node.

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/moby/sys/mountinfo"
)

const reconcileEvery = 30 * time.Second

func (d *Driver) show(holder, source, target string, with extras) error {
	isNew, err := bind(source, target, with)
	if err != nil {
		return err
	}
	if isNew {
		d.stopSocket(target)
	}
	if !with.hasSocket() {
		return nil
	}
	return d.startSocket(holder, target)
}

func (d *Driver) remove(holder, target string) error {
	d.stopSocket(target)
	return errors.Join(unbind(target), d.Volumes.Release(holder))
}

func (d *Driver) startSocket(holder, target string) error {
	if _, isServed := d.sockets.Load(target); isServed {
		return nil
	}
	listener, err := listenIn(target)
	if err != nil {
		return err
	}
	d.sockets.Store(target, d.Volumes.Serve(holder, listener))
	return nil
}

func (d *Driver) stopSocket(target string) {
	if stop, isServed := d.sockets.LoadAndDelete(target); isServed {
		_ = stop.(func() error)() // It only closes connections.
	}
}

func (d *Driver) stopSockets() {
	for target := range d.sockets.Range {
		d.stopSocket(target.(string))
	}
}

// reconcile gives running pods their sockets back, and ends the holds that the kubelet has lost track of.
func (d *Driver) reconcile() {
	for holder, attach := range d.Volumes.Held() {
		if err := d.reconcileVolume(holder, attach); err != nil {
			d.Log.Warn("cannot restore or release a volume", "volume", holder, "cause", err)
		}
	}
}

func (d *Driver) reconcileVolume(holder string, attach bool) error {
	volume, rest, _ := strings.Cut(holder, holderAt+"/")
	target := "/" + rest
	_, isServed := d.sockets.Load(target)
	if (isServed || !attach) && !isGone(target) { // To take the target would fail a call of the kubelet's.
		return nil
	}
	_, end, err := d.begin(volume, target)
	if err != nil {
		return nil // The kubelet is at it.
	}
	defer end()
	if isGone(target) {
		d.Log.Info("released a volume whose pod has gone", "volume", holder)
		return d.remove(holder, target)
	}
	if mounted, _ := mountinfo.Mounted(target); attach && mounted { // After a reboot, the kubelet publishes it again.
		return d.startSocket(holder, target)
	}
	return nil
}

// isGone lists the folder above the target, since a look at the target itself would go to the mount.
func isGone(target string) bool {
	entries, err := os.ReadDir(filepath.Dir(target))
	if err != nil {
		return errors.Is(err, fs.ErrNotExist)
	}
	return !slices.ContainsFunc(entries, func(e fs.DirEntry) bool { return e.Name() == filepath.Base(target) })
}
