// Package gpuload keeps weights resident in GPU memory or RAM, where replicas
// attach to them without a copy.
//
// A checkpoint's tensors are laid out in one arena and filled through parallel
// lanes, from the cache or from another tier. A client gets the arena's descriptor
// and a Lease. When a device runs short, idle arenas go down to RAM, and from RAM
// they are dropped, since the cache still has the files.
//
// With no NVIDIA driver, or in a build without cgo, there is only the RAM tier.
package gpuload

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"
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

// A Checkpoint is one revision's weights files.
type Checkpoint struct {
	Model, Revision, Name string
	Files                 []string
	Bytes                 int64
	Open                  func(ctx context.Context, file string) (File, error)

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
	GPUQuota   func(tenant string) int64 // Over all GPUs, or 0. It is a cap, and spared by other tenants. May be nil.
	Changed    func()                    // Called when Residents would differ. It must not block.
	Log        *slog.Logger
}

// A Key names what an arena holds.
type Key struct {
	Model, Revision string
	Checkpoint      string // Empty for what a client published.
	Variant         string // Empty for the whole checkpoint.
	Tenant          string // No two share an arena.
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
	arena  arena
	table  *table
	files  []string      // Those that it was loaded from. They name its components.
	loaded chan struct{} // Closed when Loading ends.
}

type tier struct {
	name          string
	total, budget int64
	alloc         func(size int64) (arena, error)
}

// A Manager is safe for concurrent use.
type Manager struct {
	opts  Options
	host  *tier
	gpus  func() ([]*tier, error)
	loads chan struct{}

	room sync.Mutex // Held to evict and to take a budget, and before mu.

	mu        sync.Mutex // Guards residents and their state.
	residents []*resident
	leaving   map[*resident]bool // Unlisted, and not yet copied to RAM.
}

// New returns a manager. CUDA is opened only when a GPU is first asked for.
func New(opts Options) *Manager {
	m := &Manager{opts: opts, host: &tier{name: Host, budget: opts.HostBudget, alloc: allocHost}, loads: make(chan struct{}, maxLoads)}
	m.leaving = map[*resident]bool{}
	m.gpus = sync.OnceValues(func() ([]*tier, error) {
		gpus, err := openCUDA()
		for _, gpu := range gpus {
			gpu.budget = opts.GPUBudget(gpu.total)
		}
		return gpus, err
	})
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
		return nil, &Error{NotFound, fmt.Sprintf("this node has no usable GPU: %v", err)}
	}
	return nil, &Error{NotFound, fmt.Sprintf("the daemon has no device %q among its %d GPUs; name cpu, cuda:N or a UUID from `stoke gpu ls`", device, len(gpus))}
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
	Priority   *int // Higher is evicted later. Nil leaves it as it is,

	DefaultPriority int // or gives a new arena this.
	Tenant          string
}

func (req Request) priority() int { return *cmp.Or(req.Priority, &req.DefaultPriority) }

func (req Request) key() Key {
	c := req.Checkpoint
	if req.Variant != "" {
		return Key{Model: c.Model, Revision: c.Revision, Variant: req.Variant, Tenant: req.Tenant}
	}
	return Key{c.Model, c.Revision, c.Name, req.Slicing.variant(), req.Tenant}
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

// lease is called with m.mu held, for a resident whose Leases count it.
func (m *Manager) lease(r *resident) *Lease {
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
	r.Leases, r.LastUsed = r.Leases-1, time.Now()
	gone := r.Loading || r.External || r.Condemned && r.Leases == 0
	if gone {
		m.unlist(r)
	}
	m.mu.Unlock()
	if gone {
		r.free()
	}
	m.opts.Changed()
}

// unlist is called with m.mu held. Those who waited for r then try for themselves.
func (m *Manager) unlist(r *resident) {
	m.residents = slices.DeleteFunc(m.residents, func(other *resident) bool { return other == r })
	r.endLoading()
}

func (r *resident) endLoading() {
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

// carryOver gives the request's revision to the arenas of other revisions with the same
// weights, as when a file has been added to the model's folder. m.mu is held.
func (m *Manager) carryOver(req Request) {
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

// find gives the arena with a key on a device, or on any if device is empty. m.mu is held.
func (m *Manager) find(key Key, device string) *resident {
	for _, r := range m.residents {
		if r.Key == key && !r.External && !r.Condemned && (r.Device == device || device == "" && !r.Loading) {
			return r
		}
	}
	return nil
}

// begin lists a new arena, leased and loading. m.mu is held.
func (m *Manager) begin(key Key, t *tier, priority int) *resident {
	r := &resident{Resident: Resident{Key: key, Device: t.name, Leases: 1, Priority: priority, LastUsed: time.Now(), Loading: true}, loaded: make(chan struct{})}
	m.residents = append(m.residents, r)
	return r
}

// Attach leases an arena, and loads it first if need be. Those who ask at once share one load.
func (m *Manager) Attach(ctx context.Context, req Request) (*Lease, error) {
	const tries = 3
	for range tries {
		lease, err := m.attach(ctx, req)
		if err != nil || !lease.Condemned {
			return lease, err
		}
		lease.Release() // Its files were found wrong while it was loading.
	}
	return nil, &Error{Conflict, "the files of " + req.Checkpoint.Model + " keep being found damaged; check the network path, and the disk under --cache-dir"}
}

func (m *Manager) attach(ctx context.Context, req Request) (*Lease, error) {
	t, err := m.tier(req.Device)
	if err != nil {
		return nil, err
	}
	if req.Variant != "" && req.Slicing.Ranks > 1 {
		return nil, &Error{Invalid, "a published variant cannot be sliced; publish each rank under a variant of its own"}
	} else if _, err := req.Slicing.compile(); err != nil {
		return nil, err
	}
	m.mu.Lock()
	m.carryOver(req)
	r := m.find(req.key(), t.name)
	for ; r != nil && r.Loading; r = m.find(req.key(), t.name) {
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
		r.Leases, r.LastUsed, r.Priority = r.Leases+1, time.Now(), *cmp.Or(req.Priority, &r.Priority)
		l := m.lease(r)
		l.Warm = true
		return l, nil
	}
	from := m.find(req.key(), "")
	if from != nil {
		from.Leases++
		defer m.release(from)
		req.Priority = cmp.Or(req.Priority, new(from.Priority))
	}
	r = m.begin(req.key(), t, req.priority())
	if req.Variant == "" {
		r.Content = req.Checkpoint.Content
		r.files = req.Checkpoint.Files
	}
	m.mu.Unlock()

	if err := m.load(ctx, r, t, from, req); err != nil {
		m.release(r)
		return nil, err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	r.endLoading()
	l := m.lease(r)
	l.Warm = from != nil
	return l, nil
}

// load reads the headers before it makes room, so that a bad file evicts nothing.
func (m *Manager) load(ctx context.Context, r *resident, t *tier, from *resident, req Request) (err error) {
	var chunks []chunk
	switch c := req.Checkpoint; {
	case from != nil:
		r.table, chunks = from.table, copyOf(from.arena, from.table.size)
	case req.Variant != "":
		return &Error{NotFound, fmt.Sprintf("nothing is published as %q for this revision of %s; publish it first", req.Variant, c.Model)}
	case len(c.Files) == 0:
		return &Error{Invalid, c.Model + " has no weights; only safetensors and GGUF can be loaded"}
	default:
		files := make([]File, len(c.Files))
		for i, name := range c.Files {
			if files[i], err = c.Open(ctx, name); err != nil {
				return err
			}
			defer files[i].Close()
		}
		if r.table, chunks, err = plan(ctx, c.Files, files, req.Slicing); err != nil {
			return err
		}
	}
	if err := m.allocate(r, t); err != nil {
		return err
	}
	select {
	case m.loads <- struct{}{}:
		defer func() { <-m.loads }()
		return fill(ctx, r.arena, chunks)
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}
