package node

// The service, and what it asks of the rest of the daemon.

import (
	"cmp"
	"context"
	"errors"
	"math"
	"os"
	"sync"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/engine/service"
	"stoke.dev/stoke/internal/server/access"
)

// startService takes the mount point as it was given, since a model's name may begin with that too.
func (d *daemon) startService(givenMount string) {
	var noGPUs error
	if !d.GPUs {
		noGPUs = errors.New("the daemon runs with --gpus off")
	}
	var noStartCachePeers string
	if d.Peers && len(d.Hints) > 0 && d.creds.Token == "" {
		noStartCachePeers = " on this node; to get those of other nodes, the cluster needs a --token-file"
	}
	d.service = service.New(service.Options{
		Daemon: surroundings{d}, Store: d.store, Fleet: d.otherNodes(), Ledger: d.ledger, Tenants: d.guard.Tenants, Log: d.Log,
		Mounts:     []string{givenMount, cmp.Or(d.mountStatus().Path, givenMount)},
		HostBudget: d.hostBudget(),
		NoGPUs:     noGPUs, GPUBudget: d.GPUMemory.Of, GPUSlots: d.GPUSlots,
		ReserveWork: access.ReserveWork, ReserveList: access.ReserveList, Process: access.Process,
		NoStartCachePeers: noStartCachePeers,
	})
	d.runUntilStop(d.service.Run)
}

// runUntilStop runs a task in the background. The daemon's stop ends it, and waits for it.
func (d *daemon) runUntilStop(task func(context.Context)) {
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() { task(ctx) })
	d.onStop(func() error {
		cancel()
		running.Wait()
		return nil
	})
}

// surroundings is a service.Daemon.
type surroundings struct{ d *daemon }

func (s surroundings) Mount() api.MountStatus { return s.d.mountStatus() }

func (s surroundings) Registered() error {
	if s.d.driver == nil {
		return nil
	}
	return s.d.driver.Registered()
}

func (s surroundings) Status() api.Status {
	d := s.d
	disk := d.cache.Usage()
	fetched := d.queue.Stats()
	peers := d.router.Status()
	peers.URL = d.peerURL
	peers.ServedBytes = d.peerServer.Served()
	status := api.Status{
		Node: d.Name, Version: d.Version, PID: os.Getpid(), Started: d.started, Peers: peers, Hints: d.reporter.Status(),
		Mount: d.mountStatus(),
		Cache: api.CacheStatus{Dir: d.CacheDir, LimitBytes: disk.Limit, UsedBytes: disk.Used},
		Origin: api.OriginStatus{
			Requests: max(0, fetched.Requests-peers.Requests), Bytes: d.store.OriginBytes(), Retries: fetched.Retries, Hedges: fetched.Hedges,
			InFlight: fetched.InFlight, Connections: fetched.Connections, BytesPerSecond: fetched.Speed,
		},
	}
	for _, disk := range d.cache.Disks() {
		status.Disks = append(status.Disks, api.Disk{
			Dir: disk.Dir, UsedBytes: disk.Used, FreeBytes: disk.Free, Direct: disk.NoDirect == "", Reason: disk.NoDirect, SetAside: disk.SetAside,
		})
	}
	status.Sources = d.sources.Load().status()
	return status
}

func (s surroundings) Report() api.Report {
	d := s.d
	return api.Report{
		Node: d.Name, Mount: d.mountStatus().Path, PeerURL: d.peerURL, FreeBytes: max(0, d.cache.Usage().Free),
		Speeds: api.Speeds{Network: math.Round(d.queue.Stats().WireSpeed)},
	}
}
