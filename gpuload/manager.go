// Package gpuload keeps weights resident in GPU memory or RAM, where replicas
// attach to them without a copy.
//
// A checkpoint's tensors, or one rank's slices of them, are laid out in one arena. It
// is copied from another tier, or filled by a scan of the cache's files, which reads
// them once for all the ranks that are loading. A client gets the arena's descriptor
// and a Lease. When a device runs short, idle arenas go down to RAM, and from RAM
// they are dropped, since the cache still has the files.
//
// With no NVIDIA driver, or in a build without cgo, there is only the RAM tier. The driver is
// loaded by a child process, which is this program run again: the package's init takes it over.
package gpuload

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"
)

// Host is the device that is RAM.
const Host = "cpu"

// A Kind says how a request was at fault.
type Kind int

// The kinds.
const (
	Invalid Kind = iota + 1
	NotFound
	Conflict
	NoRoom
)

// An Error is one that the caller can put right.
type Error struct {
	Kind Kind
	Text string
}

func (e *Error) Error() string { return e.Text }

func errorf(kind Kind, format string, args ...any) error {
	return &Error{kind, fmt.Sprintf(format, args...)}
}

// A Checkpoint is one revision's weights files.
type Checkpoint struct {
	Model, Revision, Name string
	Files                 []string
	Bytes                 int64

	// Open opens one of Files. Loads of a checkpoint that overlap in time share the files that the first has opened.
	Open func(ctx context.Context, file string) (File, error)

	// Content, if set, is the same in each revision that has these very weights. Such
	// revisions share an arena, which goes by the one that asked for it last.
	Content string
}

// A File gives its bytes as they arrive, so a cold model streams to the device.
type File interface {
	Size() int64
	ReadAt(ctx context.Context, p []byte, off int64) error // It fills p, or fails.
	Close()
}

// Options configure a Manager.
type Options struct {
	HostBudget int64
	GPUBudget  func(deviceBytes int64) int64
	GPUQuota   func(tenant string) int64 // A cap over all GPUs, or 0. Other tenants do not evict within it. May be nil.
	Changed    func()                    // Called when Residents would differ. It must not block.
	NoGPUs     error                     // If set, CUDA is never opened, and this is why.
	Log        *slog.Logger
}

// A Key names what an arena holds.
type Key struct {
	Model, Revision string
	Checkpoint      string // Empty for what a client published.
	Variant         string // Empty for the whole checkpoint.
	Tenant          string // No two share an arena.
	Namespace       string // Set if pods made it, and could have changed it. Only that namespace gets it.
}

// A Resident is one arena.
type Resident struct {
	Key
	Device    string
	Bytes     int64
	Leases    int
	Priority  int
	LastUsed  time.Time
	Loading   bool
	External  bool   // Another process holds the memory, and it cannot be attached to.
	Content   string // Of the checkpoint that it was loaded from.
	Condemned bool   // See Manager.Condemn.
}

type resident struct {
	Resident
	tier   *tier
	arena  arena
	table  *table
	files  []string      // Those that it was loaded from. They name its components.
	loaded chan struct{} // Closed when Loading ends.

	reading   *reading // Set while it loads from files.
	published bool     // Publish made it.
}

type tier struct {
	name          string
	total, budget int64
	alloc         func(size int64) (arena, error)
	staging       *staging
	reads         *semaphore.Weighted // Bounds the reads of its arenas for copies to other tiers.
}

func hostTier(budget int64) *tier {
	return &tier{name: Host, budget: budget, alloc: allocHost, staging: newStaging(hostStages), reads: semaphore.NewWeighted(math.MaxInt64)}
}

func gpuTier(name string, total int64, alloc func(size int64) (arena, error)) *tier {
	return &tier{name: name, total: total, alloc: alloc, staging: newStaging(gpuStages), reads: semaphore.NewWeighted(gpuReads)}
}

// A Manager is safe for concurrent use.
type Manager struct {
	opts  Options
	host  *tier
	gpus  func() ([]*tier, error)
	turns turns

	room sync.Mutex // Held to evict and to take a budget, and before mu.

	mu        sync.Mutex // Guards residents and their state.
	residents []*resident
	leaving   map[*resident]bool // Unlisted, and not yet copied to RAM.
}

// New returns a manager. CUDA is open only while a GPU is asked for, or has an arena.
func New(opts Options) *Manager {
	m := &Manager{opts: opts, host: hostTier(opts.HostBudget)}
	m.turns.taken = make(chan struct{}, maxScans)
	m.leaving = map[*resident]bool{}
	m.gpus = cudaTiers(opts.GPUBudget)
	if opts.NoGPUs != nil {
		m.gpus = func() ([]*tier, error) { return nil, opts.NoGPUs }
	}
	return m
}

// SameDevice compares UUIDs, which come with a prefix of GPU- or MIG-, or none.
func SameDevice(a, b string) bool {
	const digits = 36
	return strings.EqualFold(a[max(0, len(a)-digits):], b[max(0, len(b)-digits):])
}

// tier finds "cpu", "cuda:N" in this process's order, or a UUID.
func (m *Manager) tier(device string) (*tier, error) {
	if device == Host {
		return m.host, nil
	}
	gpus, err := m.gpus()
	for i, gpu := range gpus {
		if SameDevice(gpu.name, device) || device == "cuda:"+strconv.Itoa(i) || device == "cuda" {
			return gpu, nil
		}
	}
	if err != nil {
		return nil, errorf(NotFound, "this node has no usable GPU: %v", err)
	}
	return nil, errorf(NotFound, "the daemon has no device %q among its %d GPUs; name cpu, cuda:N or a UUID from `stoke gpu ls`",
		device, len(gpus))
}

// CheckDevice says whether there is such a device.
func (m *Manager) CheckDevice(device string) error {
	_, err := m.tier(device)
	return err
}

// Residents lists every arena.
func (m *Manager) Residents() (list []Resident) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, r := range m.residents {
		list = append(list, r.Resident)
	}
	return list
}

// A Request asks for a checkpoint, a rank's slices of it, or a published variant.
type Request struct {
	Checkpoint Checkpoint
	Device     string
	Variant    string
	Slicing    Slicing
	Priority   *int // Higher is evicted later. Nil leaves an arena's as it is.

	DefaultPriority int // Of a new arena, if Priority is nil.
	Tenant          string
	Namespace       string // Of a caller that others do not trust. It gets variants and GPU arenas of its own.
}

func (req Request) priority() int { return *cmp.Or(req.Priority, &req.DefaultPriority) }

func (req Request) key() Key {
	c := req.Checkpoint
	key := Key{Model: c.Model, Revision: c.Revision, Variant: req.Variant, Tenant: req.Tenant, Namespace: req.Namespace}
	if req.Variant != "" {
		return key
	}
	key.Checkpoint = c.Name
	key.Variant = req.Slicing.variant()
	if req.Device == Host { // The kernel keeps it from being changed, so all can share it.
		key.Namespace = ""
	}
	return key
}

// A Lease keeps an arena from eviction.
type Lease struct {
	Resident
	Tensors  []Tensor
	File     *os.File // The manager's own; valid until Release.
	MapBytes int64
	Warm     bool // It came from memory, and no file was read.
	m        *Manager
	r        *resident
}

// leaseLocked gives a lease that r.Leases already counts.
func (m *Manager) leaseLocked(r *resident) *Lease {
	l := &Lease{Resident: r.Resident, m: m, r: r}
	if r.arena != nil {
		l.Tensors = r.table.tensors
		l.File, l.MapBytes = r.arena.share()
	}
	m.opts.Changed()
	return l
}

// Release ends the lease. What was never committed, or is external, ends with it.
func (l *Lease) Release() { l.m.release(l.r) }

func (m *Manager) release(r *resident) {
	m.mu.Lock()
	r.Leases--
	r.LastUsed = time.Now()
	lastOfCondemned := r.Condemned && r.Leases == 0
	gone := r.Loading || r.External || lastOfCondemned
	if gone {
		m.unlistLocked(r)
	}
	m.mu.Unlock()
	if gone {
		r.free()
	}
	m.opts.Changed()
}

// unlistLocked removes an arena from the list. Attaches that waited for it then load their own.
func (m *Manager) unlistLocked(r *resident) {
	m.residents = slices.DeleteFunc(m.residents, func(other *resident) bool { return other == r })
	r.endLoadingLocked()
}

func (r *resident) endLoadingLocked() {
	if r.Loading {
		r.Loading = false
		close(r.loaded)
	}
}

func (r *resident) free() {
	if r.arena != nil {
		r.arena.free()
	}
}

// carryOverLocked gives the request's revision to the arenas of other revisions with the same
// weights, as when a file has been added to the model's folder.
func (m *Manager) carryOverLocked(req Request) {
	if req.Checkpoint.Content == "" || req.Variant != "" {
		return
	}
	for _, r := range m.residents {
		key := r.Key
		key.Revision = req.Checkpoint.Revision
		sameWeights := r.Content == req.Checkpoint.Content && slices.Equal(r.files, req.Checkpoint.Files)
		if key == req.key() && sameWeights && !r.Loading && !r.External {
			r.Key = key
		}
	}
}

// adoptLocked gives a namespace the idle arena that the node's own callers have loaded on a GPU.
func (m *Manager) adoptLocked(req Request, device string) {
	key := req.key()
	if key.Namespace == "" || req.Variant != "" || m.findLocked(key, device) != nil {
		return
	}
	key.Namespace = ""
	if r := m.findLocked(key, device); r != nil && r.Leases == 0 {
		r.Key = req.key()
	}
}

// arenaLocked gives the request's arena on a device, or nil. In RAM, that can also be what came down from a GPU of its namespace.
func (m *Manager) arenaLocked(req Request, device string) *resident {
	own := req.key()
	own.Namespace = req.Namespace
	return cmp.Or(m.findLocked(req.key(), device), m.findLocked(own, device))
}

// sourceLocked gives an arena that the request's can be copied from, or nil.
func (m *Manager) sourceLocked(req Request) *resident {
	key := req.key()
	if from := m.findLocked(key, ""); from != nil || req.Variant != "" {
		return from
	}
	key.Namespace = ""
	return m.findLocked(key, "")
}

// findLocked gives the arena with a key on a device, or a loaded one on any if device is empty.
func (m *Manager) findLocked(key Key, device string) *resident {
	for _, r := range m.residents {
		if r.Key != key || r.External || r.Condemned {
			continue
		}
		if r.Device == device || device == "" && !r.Loading {
			return r
		}
	}
	return nil
}

// beginLocked lists a new arena, leased and loading.
func (m *Manager) beginLocked(key Key, t *tier, priority int) *resident {
	r := &resident{
		Resident: Resident{Key: key, Device: t.name, Leases: 1, Priority: priority, LastUsed: time.Now(), Loading: true},
		tier:     t,
		loaded:   make(chan struct{}),
	}
	m.residents = append(m.residents, r)
	return r
}

// Attach leases an arena, and loads it first if need be. Those who ask at once share one load.
func (m *Manager) Attach(ctx context.Context, req Request) (*Lease, error) {
	const tries = 3
	for range tries {
		lease, err := m.attach(ctx, req, true)
		if _, isUnreadable := errors.AsType[unreadableError](err); isUnreadable && req.Variant == "" {
			lease, err = m.attach(ctx, req, false)
		}
		if err != nil || !lease.Condemned {
			return lease, err
		}
		lease.Release() // Its files were found wrong while it was loading.
	}
	return nil, errorf(Conflict, "the files of %s keep being found damaged; check the network path, and the disk under --cache-dir",
		req.Checkpoint.Model)
}

// attach reads the files, or with mayCopy another arena if there is one.
func (m *Manager) attach(ctx context.Context, req Request, mayCopy bool) (*Lease, error) {
	t, err := m.tier(req.Device)
	if err != nil {
		return nil, err
	}
	if req.Variant != "" && req.Slicing.Ranks > 1 {
		return nil, &Error{Invalid, "a published variant cannot be sliced; publish each rank under a variant of its own"}
	}
	if _, err := req.Slicing.compile(); err != nil {
		return nil, err
	}
	m.mu.Lock()
	m.carryOverLocked(req)
	m.adoptLocked(req, t.name)
	r := m.arenaLocked(req, t.name)
	for ; r != nil && r.Loading; r = m.arenaLocked(req, t.name) {
		m.mu.Unlock()
		select {
		case <-r.loaded:
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
		m.mu.Lock()
	}
	if r != nil {
		defer m.mu.Unlock()
		r.Leases++
		r.LastUsed = time.Now()
		if req.Priority != nil {
			r.Priority = *req.Priority
		}
		l := m.leaseLocked(r)
		l.Warm = true
		return l, nil
	}
	var from *resident
	if mayCopy {
		from = m.sourceLocked(req)
	}
	if from != nil {
		from.Leases++
		defer m.release(from)
		req.Priority = cmp.Or(req.Priority, new(from.Priority))
	}
	r = m.beginLocked(req.key(), t, req.priority())
	if req.Variant == "" {
		r.Content = req.Checkpoint.Content
		r.files = req.Checkpoint.Files
	}
	m.mu.Unlock()

	if err := m.load(ctx, r, from, req); err != nil {
		m.release(r)
		return nil, err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	r.endLoadingLocked()
	l := m.leaseLocked(r)
	l.Warm = from != nil
	return l, nil
}

// load fills r from another arena if from is set, and otherwise from the checkpoint's files.
func (m *Manager) load(ctx context.Context, r, from *resident, req Request) error {
	switch c := req.Checkpoint; {
	case from != nil:
		r.table = from.table
		if err := m.allocate(r); err != nil {
			return err
		}
		return copyArena(ctx, from, r)
	case req.Variant != "":
		return errorf(NotFound, "nothing is published as %q for this revision of %s; publish it first", req.Variant, c.Model)
	case len(c.Files) == 0:
		return &Error{Invalid, c.Model + " has no weights; only safetensors and GGUF can be loaded"}
	}
	return m.loadFiles(ctx, r, req)
}
