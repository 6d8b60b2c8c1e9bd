// Package service is what a daemon does for its callers, whichever way they ask: the control
// API, the CSI driver and the reporter only translate.
//
// A call checks the model's name and the caller's right to it (names.go), and then goes to the
// store, to the memory tiers, or to both. Those two are joined here and nowhere else (tier.go,
// memory.go). Whatever a caller can put right is an *Error.
package service

import (
	"context"
	"log/slog"
	"sync"
	"sync/atomic"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/gpuload"
	"stoke.dev/stoke/internal/engine/store"
	"stoke.dev/stoke/internal/engine/tenant"
	"stoke.dev/stoke/internal/engine/usage"
)

// A Daemon tells the service about the parts around it.
type Daemon interface {
	Mount() api.MountStatus
	// Status leaves out what concerns models, readers and GPUs.
	Status() api.Status
	// Report leaves out what concerns the store and the GPUs.
	Report() api.Report
}

// Options configure a Service. It does not close what it is given.
type Options struct {
	Daemon  Daemon
	Store   *store.Store
	Ledger  *usage.Ledger
	Tenants func() *tenant.Table
	Mounts  []string // The spellings of the mount point that may begin a model's name. At least one.

	Inventory  *gpuload.Inventory
	HostBudget int64                         // For the weights that are resident in RAM.
	GPUBudget  func(deviceBytes int64) int64 // For those on each GPU.
	GPUSlots   int                           // The replicas that may share one GPU.

	// These bound the memory of the calls under way. Work may wait for a source, and a list does not.
	ReserveWork, ReserveList Reserve

	Log *slog.Logger
}

// A Service is safe for concurrent use.
type Service struct {
	opts   Options
	store  *store.Store
	memory *gpuload.Manager

	hostAttaches, gpuAttaches atomic.Int64 // Those that found their weights resident.
	summaries                 summaries

	publishing sync.Mutex // Held for a whole publish. Guards tables.
	tables     map[gpuload.Key]table
}

// New joins memory tiers to the store.
func New(opts Options) *Service {
	s := &Service{opts: opts, store: opts.Store, tables: map[gpuload.Key]table{}}
	s.memory = gpuload.New(gpuload.Options{
		HostBudget: opts.HostBudget, GPUBudget: opts.GPUBudget, GPUQuota: s.gpuQuota, Changed: s.store.Notify, Log: opts.Log,
	})
	s.store.OnCondemned(s.condemn)
	return s
}

// Run meters each tenant's usage, and keeps headroom on the GPUs, until ctx ends.
func (s *Service) Run(ctx context.Context) {
	var running sync.WaitGroup
	defer running.Wait()
	running.Go(func() { s.keepHeadroom(ctx) })
	holdings := func() (cache, gpu map[string]int64) { return s.store.TenantBytes(), s.memory.GPUBytes() }
	s.opts.Ledger.Meter(ctx, holdings, s.opts.Log)
}
