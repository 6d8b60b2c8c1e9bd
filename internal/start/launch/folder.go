package launch

// Engines write absolute paths into their caches, so a start cache is always unpacked at the same path:
//
//	TEMP/stoke-UID/ID/              what the engine sees
//	TEMP/stoke-UID/ID.state/        locked to set that folder up, or to remove it
//	              .../users         each replica has a shared lock on it
//	              .../starting-*    one for each replica that has not been ready yet
//	              .../kept          what the daemon has of the folder
//
// Replicas that run side by side on one filesystem therefore share the folder, as they would share
// ~/.cache. The first restores it, and the last removes it. While a replica is starting, or has died
// in its start, a file may be half written, so nobody saves.

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"stoke.dev/stoke/internal/util/backoff"
)

const (
	stateSuffix = ".state"
	idDigits    = 20 // Enough, and it leaves room for the paths of sockets in TMPDIR.
	lockPoll    = 5 * time.Millisecond
	leaveLimit  = 2 * time.Second
)

// A folder is one replica's part in an unpacked start cache.
type folder struct {
	path   string
	users  *os.File
	marker string
}

// kept describes the saving that a folder last equalled.
type kept struct {
	Fingerprint uint64 `json:"fingerprint"`
	Generation  int    `json:"generation"`
}

func (f *folder) state(name string) string { return filepath.Join(f.path+stateSuffix, name) }

// joinFolder takes part in the folder of a start cache. If nobody else does, it empties the folder and calls fill.
func joinFolder(ctx context.Context, tempDir, id string, fill func(*folder) error) (*folder, error) {
	base, err := privateFolder(tempDir)
	if err != nil {
		return nil, err
	}
	f := &folder{path: filepath.Join(base, id[:min(len(id), idDigits)])}
	gate, err := f.lockGate(ctx)
	if err != nil {
		return nil, err
	}
	defer gate.Close()
	if err := f.enter(fill); err != nil {
		f.users.Close()
		f.removeIfUnused()
		return nil, err
	}
	return f, nil
}

func (f *folder) enter(fill func(*folder) error) (err error) {
	if f.isUnused() {
		if err := f.reset(); err != nil {
			return err
		}
		if err := fill(f); err != nil {
			return err
		}
	}
	f.users, err = os.OpenFile(f.state("users"), os.O_RDONLY|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	if err := unix.Flock(int(f.users.Fd()), unix.LOCK_SH); err != nil {
		return err
	}
	// The command inherits the lock, so the folder stays for one that leaves a server running behind it.
	if _, err := unix.FcntlInt(f.users.Fd(), unix.F_SETFD, 0); err != nil {
		return err
	}
	marker, err := os.CreateTemp(f.state(""), "starting-")
	if err != nil {
		return err
	}
	f.marker = marker.Name()
	return marker.Close()
}

func userFolder(tempDir string) string {
	return filepath.Join(tempDir, fmt.Sprint("stoke-", os.Geteuid()))
}

// privateFolder gives this user's folder, which nobody else can have put code in.
func privateFolder(tempDir string) (string, error) {
	const fix = "choose another --temp-dir"
	base := userFolder(tempDir)
	if err := os.Mkdir(base, 0o700); err != nil && !errors.Is(err, fs.ErrExist) {
		return "", fmt.Errorf("%w; %s", err, fix)
	}
	var info unix.Stat_t
	var filesystem unix.Statfs_t
	if err := errors.Join(unix.Lstat(base, &info), unix.Statfs(base, &filesystem)); err != nil {
		return "", fmt.Errorf("look at %s: %w; %s", base, err, fix)
	}
	if info.Mode&unix.S_IFMT != unix.S_IFDIR || int(info.Uid) != os.Geteuid() || info.Mode&0o077 != 0 {
		return "", fmt.Errorf("%s is not a folder of this user alone; remove it, or %s", base, fix)
	}
	if filesystem.Flags&unix.ST_NOEXEC != 0 {
		return "", fmt.Errorf("%s is mounted noexec, so compiled kernels could not be loaded from it; %s", tempDir, fix)
	}
	return base, nil
}

// lockGate tries at least once. Its last holder may have removed the gate, so a lock counts only on the one that is there.
func (f *folder) lockGate(ctx context.Context) (*os.File, error) {
	for {
		gate, err := f.tryGate()
		if gate != nil || err != nil {
			return gate, err
		}
		if !backoff.Sleep(ctx, lockPoll) {
			return nil, context.Cause(ctx)
		}
	}
}

func (f *folder) tryGate() (*os.File, error) {
	path := f.state("")
	if err := os.Mkdir(path, 0o700); err != nil && !errors.Is(err, fs.ErrExist) {
		return nil, err
	}
	gate, err := os.Open(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	err = unix.Flock(int(gate.Fd()), unix.LOCK_EX|unix.LOCK_NB)
	locked, _ := gate.Stat()
	present, _ := os.Stat(path)
	if err == nil && os.SameFile(locked, present) {
		return gate, nil
	}
	gate.Close()
	if err == nil || errors.Is(err, unix.EWOULDBLOCK) {
		return nil, nil
	}
	return nil, fmt.Errorf("lock %s: %w; choose a local --temp-dir", path, err)
}

// isUnused is asked with the gate locked.
func (f *folder) isUnused() bool {
	users, err := os.Open(f.state("users"))
	if err != nil {
		return errors.Is(err, fs.ErrNotExist)
	}
	defer users.Close()
	return unix.Flock(int(users.Fd()), unix.LOCK_EX|unix.LOCK_NB) == nil
}

// reset leaves an empty folder, and no trace of earlier replicas.
func (f *folder) reset() error {
	for _, path := range append(glob(f.state(""), "*"), f.path) {
		if err := removeAll(path); err != nil {
			return err
		}
	}
	return os.Mkdir(f.path, 0o700)
}

// removeAll also removes folders that the engine has made read-only.
func removeAll(path string) error {
	if err := os.RemoveAll(path); !errors.Is(err, syscall.EACCES) {
		return err
	}
	_ = filepath.WalkDir(path, func(each string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() {
			_ = os.Chmod(each, 0o700) // The removal says what is left.
		}
		return nil
	})
	return os.RemoveAll(path)
}

func (f *folder) removeIfUnused() {
	if f.isUnused() && removeAll(f.path) == nil {
		_ = os.RemoveAll(f.state("")) // The next start sweeps up.
	}
}

// markReady says that this replica has left no file half written.
func (f *folder) markReady() { _ = os.Remove(f.marker) } // If it stays, nothing is saved.

func (f *folder) hasUnreadyReplica() bool { return len(glob(f.state(""), "starting-*")) > 0 }

// kept is zero if it cannot be read, which only costs a save.
func (f *folder) kept() (last kept) {
	text, _ := os.ReadFile(f.state("kept"))
	_ = json.Unmarshal(text, &last)
	return last
}

func (f *folder) noteKept(last kept) {
	text, _ := json.Marshal(last)
	_ = os.WriteFile(f.state("kept"), text, 0o600)
}

// leave removes the folder if nobody else has it.
func (f *folder) leave() {
	f.users.Close()
	ctx, cancel := context.WithTimeout(context.Background(), leaveLimit)
	defer cancel()
	if gate, _ := f.lockGate(ctx); gate != nil {
		defer gate.Close()
		f.removeIfUnused()
	}
}

// sweep removes the folders beside this one whose replicas were all killed.
func (f *folder) sweep() {
	for _, state := range glob(filepath.Dir(f.path), "*"+stateSuffix) {
		other := &folder{path: strings.TrimSuffix(state, stateSuffix)}
		if gate, _ := other.tryGate(); gate != nil {
			other.removeIfUnused()
			gate.Close()
		}
	}
}
