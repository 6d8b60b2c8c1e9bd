package fusefs

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"
)

const (
	// maxRead is the largest READ: a block of the cache, and the most that the kernel allows by default.
	maxRead = 1 << 20

	// readAhead is the kernel's window. A page fault reads this much around it, so
	// a larger one makes the read of a header look like the read of a tensor.
	readAhead = 2 << 20

	// maxBackground bounds the kernel's read-ahead for the whole mount, first come first served.
	// It is high so that READs which wait for a source cannot keep those of cached bytes out.
	maxBackground = 4096
)

// Options configure a Mount.
type Options struct {
	// CacheDir is where the Backend's local files will be, or empty if that is not
	// known yet. Unless it is a plain disk, the mount cannot be a layer of an overlay.
	CacheDir string
	Log      *slog.Logger
}

// Settings are what may change while a mount lives.
type Settings struct {
	// Sample is a file on the same filesystem as the Backend's local files, for a
	// trial of passthrough. Nil switches passthrough off.
	Sample *os.File
	// FolderTTL is how long the kernel may remember a folder's name.
	FolderTTL time.Duration
}

// A connection is what the handlers ask of the kernel. It is a *fuse.Server, except in tests.
type connection interface {
	KernelSettings() *fuse.InitIn
	RegisterBackingFd(*fuse.BackingMap) (int32, unix.Errno)
	UnregisterBackingFd(id int32) unix.Errno
	InodeRetrieveCache(node uint64, offset int64, dest []byte) (int, fuse.Status)
}

// A Mount is a mounted Backend.
type Mount struct {
	dir       string
	backend   Backend
	opts      Options
	log       *slog.Logger
	conn      connection
	handlers  *kernel
	openApart opener
	isDying   func(pid uint32) bool
	began     time.Time
	ctx       context.Context
	cancel    context.CancelFunc
	done      chan struct{}

	lastID        atomic.Uint64 // Of nodes and handles.
	handles       sync.Map      // By ID. Every READ needs it, so it has no lock.
	views         sync.Map      // The viewOpenings, by thread.
	features      Features
	folderTTL     atomic.Int64
	noPassthrough atomic.Pointer[string] // Why there is none, or nil.

	// mu guards the fields below, each node's lookups and each handle's entries. Every
	// file needs it, so no system call and no call of the Backend is made under it.
	mu     sync.Mutex
	nodes  map[uint64]*node
	byKey  map[nodeKey]*node
	logged map[string]time.Time // When each path's last EIO was.
}

// New mounts backend on dir, which is made if it is missing.
func New(dir string, backend Backend, opts Options) (*Mount, error) {
	dir, err := Prepare(dir)
	if err != nil {
		return nil, err
	}
	m := newMount(dir, backend, opts)
	server, err := m.mount()
	if err != nil {
		return nil, fmt.Errorf("mount %s: %w", dir, explainMount(err))
	}
	m.conn = server
	m.openApart = newOpener()
	go func() {
		defer close(m.done)
		server.Serve()
	}()
	if err := server.WaitMount(); err != nil {
		return nil, errors.Join(fmt.Errorf("mount %s: %w", dir, err), m.Unmount())
	}
	m.features.ReadAhead = m.raiseReadAhead()
	return m, nil
}

// newMount gives a Mount that has no connection yet.
func newMount(dir string, backend Backend, opts Options) *Mount {
	root := &node{id: fuse.FUSE_ROOT_ID, nodeKey: nodeKey{dir: true}, lookups: 1}
	m := &Mount{
		dir:     dir,
		backend: backend,
		opts:    opts,
		log:     cmp.Or(opts.Log, slog.Default()),
		isDying: isDying,
		began:   time.Now(),
		done:    make(chan struct{}),
		nodes:   map[uint64]*node{root.id: root},
		byKey:   map[nodeKey]*node{root.nodeKey: root},
		logged:  map[string]time.Time{},
	}
	m.handlers = &kernel{fuse.NewDefaultRawFileSystem(), m}
	m.lastID.Store(root.id)
	m.ctx, m.cancel = context.WithCancel(context.Background())
	m.noPassthrough.Store(new("the mount is starting"))
	return m
}

// Configure applies settings to what is looked up from now on.
func (m *Mount) Configure(s Settings) {
	m.folderTTL.Store(int64(s.FolderTTL))
	m.noPassthrough.Store(m.tryPassthrough(s.Sample))
}

func (m *Mount) mount() (*fuse.Server, error) {
	options := &fuse.MountOptions{
		FsName: "stoke", Name: "stoke", Options: []string{"ro", "default_permissions"},
		AllowOther:  os.Geteuid() == 0 || othersAllowed(),
		DirectMount: true, DirectMountFlags: unix.MS_RDONLY | unix.MS_NOSUID | unix.MS_NODEV,
		MaxWrite: maxRead, MaxBackground: maxBackground, CongestionThreshold: maxBackground,
		ExplicitDataCacheControl: true, DisableReadDirPlus: true, MaxStackDepth: stackDepth(m.opts.CacheDir),
		Logger: slog.NewLogLogger(m.log.Handler(), slog.LevelDebug),
		PanicHandler: func(cause any) fuse.Status {
			m.log.Error("answered EIO after a panic; please report it", "cause", cause)
			return fuse.EIO
		},
	}
	m.features.Shared = options.AllowOther
	if !m.features.Shared {
		m.log.Info("only this user can read the mount; to share it, add user_allow_other to /etc/fuse.conf")
	}
	return fuse.NewServer(m.handlers, m.dir, options)
}

// stackDepth is 2 only if the cache may itself be on a stacked filesystem, as a
// container's root is.
func stackDepth(cacheDir string) int {
	var st unix.Statfs_t
	err := unix.Statfs(cacheDir, &st)
	if errors.Is(err, unix.ENOENT) && cacheDir != "" { // A daemon has yet to make it.
		err = unix.Statfs(filepath.Dir(filepath.Clean(cacheDir)), &st)
	}
	if err != nil {
		return 2
	}
	switch st.Type {
	case unix.OVERLAYFS_SUPER_MAGIC, unix.ECRYPTFS_SUPER_MAGIC, unix.FUSE_SUPER_MAGIC:
		return 2
	}
	return 1
}

// raiseReadAhead goes through sysfs, since INIT can only lower the window.
func (m *Mount) raiseReadAhead() bool {
	var st unix.Stat_t
	err := unix.Stat(m.dir, &st)
	if err == nil {
		bdi := fmt.Sprintf("%d:%d", unix.Major(st.Dev), unix.Minor(st.Dev))
		err = os.WriteFile(filepath.Join("/sys/class/bdi", bdi, "read_ahead_kb"), fmt.Append(nil, readAhead>>10), 0)
	}
	if err != nil {
		m.log.Info("the kernel's read-ahead stays at 128 KiB, which slows first reads; raising it takes root and a writable /sys")
	}
	return err == nil
}

// tryPassthrough registers a real file: INIT can agree to passthrough that the
// daemon then lacks the privilege to use. It returns why that failed, or nil.
func (m *Mount) tryPassthrough(sample *os.File) *string {
	if sample == nil {
		return new("it is switched off")
	}
	if m.conn.KernelSettings().Flags64()&fuse.CAP_PASSTHROUGH == 0 {
		return new("the kernel lacks it; it needs Linux 6.9 or later with CONFIG_FUSE_PASSTHROUGH")
	}
	id, errno := m.conn.RegisterBackingFd(&fuse.BackingMap{Fd: int32(sample.Fd())})
	if errno != 0 {
		return new(explainBacking(errno))
	}
	_ = m.conn.UnregisterBackingFd(id) // It fails only once the mount has gone.
	return nil
}

func (m *Mount) hasPassthrough() bool { return m.noPassthrough.Load() == nil }

func explainBacking(errno unix.Errno) string {
	switch errno {
	case unix.EPERM:
		return "it needs CAP_SYS_ADMIN on the host; run as root, or in a privileged container"
	case unix.ELOOP:
		return "the cache is under too many stacked filesystems; put --cache-dir on a disk"
	}
	return fmt.Sprintf("the kernel refused a cache file (%v); put --cache-dir on ext4 or XFS", errno)
}

// Dir is the mount point, absolute and without links.
func (m *Mount) Dir() string { return m.dir }

// Features are what the kernel and the process's privileges allow a mount.
type Features struct {
	NoPassthrough string // Why complete files are read through the daemon, or empty.
	ReadAhead     bool   // The kernel's window was raised.
	Shared        bool   // Other users can read it.
}

// Features reports what the mount has now.
func (m *Mount) Features() Features {
	features := m.features
	if why := m.noPassthrough.Load(); why != nil {
		features.NoPassthrough = *why
	}
	return features
}

// Done is closed when the mount has ended, as when someone unmounts it.
func (m *Mount) Done() <-chan struct{} { return m.done }

// Unmount removes the mount even while it is in use. Files opened by passthrough
// stay readable; other reads fail from then on.
func (m *Mount) Unmount() error {
	defer m.cancel()
	select {
	case <-m.done:
		return nil
	default:
		return detach(m.dir)
	}
}
