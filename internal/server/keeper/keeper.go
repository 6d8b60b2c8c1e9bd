package keeper

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"maps"
	"net"
	"os"
	"slices"
	"sync"
	"time"
	"unicode/utf8"

	"golang.org/x/sync/errgroup"

	"stoke.dev/stoke/fusefs"
	"stoke.dev/stoke/internal/util/backoff"
)

const (
	helloLimit = 10 * time.Second
	// dyingFor is how long a new daemon waits for the last one's connection to end.
	dyingFor = 2 * time.Second

	// Each daemon's epochs get a range of their own, so that a new reader never gets pages
	// that the kernel read under an earlier daemon. A crash can lose a damaged copy of a
	// file before its check, and then no daemon knows that those pages are wrong.
	epochsPerDaemon = 1 << 40
)

var acceptRetry = backoff.Policy{First: 10 * time.Millisecond, Most: time.Second}

// A Keeper is the Backend of a mount, served by whichever daemon is connected.
type Keeper struct {
	patience time.Duration
	log      *slog.Logger
	copying  chan struct{} // Has a value for each copy of cached bytes that is in memory.

	mu          sync.Mutex    // Guards the fields below.
	last        *session      // The one welcomed last.
	serving     *session      // The same while it is ready, and otherwise nil.
	arrived     chan struct{} // Closed when one begins to serve.
	away        time.Time     // Since when none has.
	files       map[*file]bool
	total, free int64
	daemons     int // How many have served.
}

// New returns a keeper whose calls fail once the daemon has been away, or hung, for patience.
func New(patience time.Duration, log *slog.Logger) *Keeper {
	return &Keeper{
		patience: patience, log: log, copying: make(chan struct{}, copiesAtOnce),
		arrived: make(chan struct{}), away: time.Now(), files: map[*file]bool{},
	}
}

// A Mount is what the Keeper is the Backend of.
type Mount interface {
	Dir() string
	Configure(fusefs.Settings)
	Features() fusefs.Features
	OpenView(ctx context.Context, path, version string) (*os.File, error)
}

// Serve takes daemons, one at a time, until the listener is closed.
func (k *Keeper) Serve(listener *net.UnixListener, mount Mount) {
	failures := 0
	for {
		conn, err := listener.AcceptUnix()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil {
			k.log.Error("cannot accept a daemon", "cause", err)
			failures++
			time.Sleep(acceptRetry.Pause(failures))
			continue
		}
		failures = 0
		go k.serve(newSession(newWire(conn), k.patience), mount)
	}
}

func (k *Keeper) serve(s *session, mount Mount) {
	defer close(s.closed)
	defer s.close()
	_ = s.conn.SetReadDeadline(time.Now().Add(helloLimit))
	hello, err := s.receive()
	if err != nil {
		return // A probe of whether the socket is live.
	}
	_ = s.conn.SetReadDeadline(time.Time{})
	if err := k.admit(s, hello); err != nil {
		k.log.Warn("refused a daemon", "cause", err)
		s.post(failure(err))
		return
	}
	s.post(&message{Op: opWelcome, Versions: []int{sharedWith(hello)}, Mount: mount.Dir()})
	err = s.run(func(m *message) error { return k.obey(s, mount, m) })
	k.finish(s, err)
	s.holds.Wait()
	s.unmapMemory()
}

// obey acts on a message of the daemon's that is no answer. It never waits for the daemon.
func (k *Keeper) obey(s *session, mount Mount, m *message) error {
	switch m.Op {
	case opMemory:
		return s.mapMemory(m.files)
	case opView:
		go s.answerView(mount, m.Call, m.Path, m.Version)
	case opReady:
		settings := fusefs.Settings{FolderTTL: m.TTL}
		if len(m.files) > 0 {
			settings.Sample = m.files[0]
		}
		mount.Configure(settings)
		go k.report(s, mount)
		k.begin(s)
	}
	return nil
}

// sharedWith gives the highest version of the protocol that a daemon has too, or 0.
func sharedWith(hello *message) (highest int) {
	for _, version := range versions {
		if slices.Contains(hello.Versions, version) {
			highest = max(highest, version)
		}
	}
	return highest
}

// finish makes calls wait for the next daemon.
func (k *Keeper) finish(s *session, cause error) {
	away := s.silentSince()
	k.mu.Lock()
	if k.serving != s {
		k.mu.Unlock()
		return
	}
	k.serving = nil
	k.arrived = make(chan struct{})
	k.away = away
	open := len(k.files)
	k.mu.Unlock()
	k.log.Warn("the daemon has gone; open files keep their cached bytes, and other calls wait for it", "open_files", open, "cause", cause)
}

// admit returns once the last daemon's holds have ended, and s has taken its place.
func (k *Keeper) admit(s *session, hello *message) error {
	if hello.Op != opHello || sharedWith(hello) == 0 {
		return fmt.Errorf("the keeper speaks protocols %v, and the daemon %v; upgrade the older of the two", versions, hello.Versions)
	}
	for {
		k.mu.Lock()
		last := k.last
		k.mu.Unlock()
		if last != nil {
			select {
			case <-last.gone:
				<-last.closed
			case <-time.After(dyingFor):
				return errors.New("another daemon is serving this keeper; stop that one first")
			}
		}
		k.mu.Lock()
		won := k.last == last
		if won {
			k.last = s
		}
		k.mu.Unlock()
		if won {
			return nil
		}
	}
}

// report tells the daemon the mount's mode, which can change at any open.
func (k *Keeper) report(s *session, mount Mount) {
	ticker := time.NewTicker(time.Second)
	defer ticker.Stop()
	reported := mount.Features().NoPassthrough
	s.post(&message{Op: opMounted, NoPassthrough: reported})
	for {
		select {
		case <-ticker.C:
		case <-s.gone:
			return
		}
		if now := mount.Features().NoPassthrough; now != reported {
			reported = now
			s.post(&message{Op: opMounted, NoPassthrough: now})
		}
	}
}

// begin lets calls through to a daemon that is ready.
func (k *Keeper) begin(s *session) {
	k.mu.Lock()
	if k.serving != nil {
		k.mu.Unlock()
		return
	}
	k.serving = s
	s.firstEpoch = k.daemons * epochsPerDaemon
	k.daemons++
	close(k.arrived)
	waited := time.Since(k.away)
	files := slices.Collect(maps.Keys(k.files))
	k.mu.Unlock()

	k.log.Info("a daemon is serving", "waited", waited.Round(time.Millisecond), "open_files", len(files))
	go reopen(files, s)
}

// reopen tells a new daemon of the open files, so that it does not evict them.
func reopen(files []*file, s *session) {
	var group errgroup.Group
	group.SetLimit(16)
	for _, f := range files {
		group.Go(func() error {
			_, _ = f.openUnder(context.Background(), s) // A read tries again, and reports the error.
			return nil
		})
	}
}

func (k *Keeper) current() *session {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.serving
}

// withDaemon repeats try until a daemon has lived to answer it.
func (k *Keeper) withDaemon(ctx context.Context, try func(*session) error) error {
	for {
		k.mu.Lock()
		s, arrived, deadline := k.serving, k.arrived, k.away.Add(k.patience)
		k.mu.Unlock()
		var next <-chan struct{} = arrived
		if s != nil {
			if err := try(s); !errors.Is(err, errGone) {
				return err
			}
			next = s.closed
			deadline = time.Now().Add(k.patience)
		}
		select {
		case <-next:
		case <-time.After(time.Until(deadline)):
			return fmt.Errorf("there has been no daemon for %v; start `stoke serve --keeper`", k.patience)
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

// Lookup implements fusefs.Backend.
func (k *Keeper) Lookup(ctx context.Context, path string) (fusefs.Attr, error) {
	if !utf8.ValidString(path) { // No name is like that, and JSON would make it another.
		return fusefs.Attr{}, fs.ErrNotExist
	}
	var found fusefs.Attr
	err := k.withDaemon(ctx, func(s *session) error {
		answer, err := s.call(ctx, message{Op: opLookup, Path: path})
		if err != nil {
			return err
		}
		if len(answer.Attrs) != 1 {
			return errBadAnswer
		}
		found = fusefs.Attr(answer.Attrs[0])
		found.Epoch += s.firstEpoch
		return nil
	})
	return found, err
}

var errBadAnswer = errors.New("the daemon's answer is incomplete; please report it")

// List implements fusefs.Backend.
func (k *Keeper) List(ctx context.Context, dir string) ([]fusefs.Attr, error) {
	var answer *message
	err := k.withDaemon(ctx, func(s *session) (err error) {
		answer, err = s.call(ctx, message{Op: opList, Path: dir})
		return err
	})
	if err != nil {
		return nil, err
	}
	list := make([]fusefs.Attr, len(answer.Attrs))
	for i, a := range answer.Attrs {
		list[i] = fusefs.Attr(a)
	}
	return list, nil
}

// Space implements fusefs.Backend. It never waits for a daemon, or df would hang.
func (k *Keeper) Space() (total, free int64) {
	ctx, cancel := context.WithTimeout(context.Background(), lateAfter)
	defer cancel()
	var answer *message
	if s := k.current(); s != nil && !s.late.Load() {
		answer, _ = s.call(ctx, message{Op: opSpace}) // Without an answer, the last one stands.
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	if answer != nil {
		k.total, k.free = answer.Size, answer.Free
	}
	return k.total, k.free
}
