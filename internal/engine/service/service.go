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
	// Registered fails while a kubelet should know the CSI driver, and does not.
	Registered() error
	// Status leaves out what concerns models, readers and GPUs.
	Status() api.Status
	// Report leaves out what concerns the store and the GPUs.
	Report() api.Report
}

// Options configure a Service. It does not close what it is given.
type Options struct {
	Daemon  Daemon
	Store   *store.Store
	Fleet   Fleet // Nil without a hint service.
	Ledger  *usage.Ledger
	Tenants func() *tenant.Table
	Mounts  []string // The spellings of the mount point that may begin a model's name. At least one.

	NoGPUs     error                         // If set, the NVIDIA driver is never opened, and this is why.
	HostBudget int64                         // For the weights that are resident in RAM.
	GPUBudget  func(deviceBytes int64) int64 // For those on each GPU.
	GPUSlots   int                           // The replicas that may share one GPU.

	NoStartCachePeers string // Ends the answer to a miss, where a setting keeps start caches from travelling.

	// These bound the memory of the calls under way. Work may wait for a source, and a list does not.
	ReserveWork, ReserveList Reserve
	// Process gives who makes a call on a socket. It may be nil.
	Process func(context.Context) (user uint32, pid int)

	Log *slog.Logger
}

// A Service is safe for concurrent use.
type Service struct {
	opts   Options
	store  *store.Store
	memory *gpuload.Manager

	gpuWatch *gpuWatch

	hostAttaches, gpuAttaches atomic.Int64 // Those that found their weights resident.
	summaries                 summaries
	tasks                     tasks

	publishing sync.Mutex // Held for a whole publish. Guards tables.
	tables     map[gpuload.Key]table
}

// New joins memory tiers to the store.
func New(opts Options) *Service {
	s := &Service{opts: opts, store: opts.Store, tables: map[gpuload.Key]table{}, gpuWatch: newGPUWatch()}
	changed := func() {
		s.store.Notify()
		raise(s.gpuWatch.arenasChanged)
	}
	s.memory = gpuload.New(gpuload.Options{
		HostBudget: opts.HostBudget, GPUBudget: opts.GPUBudget, GPUQuota: s.gpuQuota, NoGPUs: opts.NoGPUs, Changed: changed, Log: opts.Log,
	})
	if opts.NoGPUs != nil {
		s.gpuWatch.record(nil, opts.NoGPUs.Error())
	}
	s.store.OnCondemned(s.condemn)
	return s
}

// Run meters each tenant's usage, and watches the GPUs, until ctx ends.
func (s *Service) Run(ctx context.Context) {
	if s.opts.NoGPUs == nil {
		go s.watchGPUs(ctx) // Not even a stop waits for the driver.
	}
	holdings := func() (cache, gpu map[string]int64) { return s.store.TenantBytes(), s.memory.GPUBytes() }
	s.opts.Ledger.Meter(ctx, holdings, s.opts.Log)
}
