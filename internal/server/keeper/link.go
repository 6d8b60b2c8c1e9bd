package keeper

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"slices"
	"sync"
	"time"

	"stoke.dev/stoke/fusefs"
	"stoke.dev/stoke/internal/util/backoff"
)

// dialRetry is short, since readers wait meanwhile and a try costs little.
var dialRetry = backoff.Policy{First: 5 * time.Millisecond, Most: 100 * time.Millisecond}

// A Backend is the daemon, as a keeper needs it. Its files are Files.
type Backend interface {
	fusefs.Backend
	// Reopen is Open of a file that an earlier daemon opened. That version need not be current.
	Reopen(ctx context.Context, req fusefs.OpenRequest) (fusefs.File, error)
}

// A Daemon is what a Link offers its keepers.
type Daemon struct {
	// Settings is called for each connection. The Link closes the Sample.
	Settings func() fusefs.Settings
	// Plain serves a keeper of protocol 1, which reads only cache files.
	Plain Backend
	// Shared serves later ones, unless it is nil. Its holds are SharedHolds, whose bytes may be in Memory.
	Shared Backend
	Memory *os.File
}

// A SharedHold was intact when it was given, so bytes that are in memory need no second look.
type SharedHold interface {
	fusefs.Hold
	Places() []Place
}

// A File can also be read while the daemon is away.
type File interface {
	fusefs.File
	Size() int64
	// Sums is cache.Blob.Sums.
	Sums() (sums *os.File, blockSize int64, err error)
}

// A Link is a daemon's connection to its keeper. It follows a keeper that is replaced.
type Link struct {
	socket string
	log    *slog.Logger
	ctx    context.Context
	stop   context.CancelFunc
	done   sync.WaitGroup

	mu       sync.Mutex // Guards the fields below.
	wire     *wire
	version  int
	status   Status
	lastCall uint64
	calls    map[uint64]chan *message // Those that await the keeper's answer. Nil unless it takes calls.
}

// Status is the keeper's mount.
type Status struct {
	Mount         string
	Connected     bool
	NoPassthrough string
}

// Dial returns once the keeper has finished with the last daemon's holds. Call it
// before the cache is opened. It waits for as long as patience for a keeper that is starting.
func Dial(ctx context.Context, socket string, patience time.Duration, log *slog.Logger) (*Link, error) {
	l := &Link{socket: socket, log: log}
	deadline := time.Now().Add(patience)
	slow := time.AfterFunc(5*time.Second, func() { log.Info("waiting for the keeper", "socket", socket) })
	defer slow.Stop()
	for failures := 1; ; failures++ {
		err := l.connect()
		if err == nil {
			break
		}
		mayBeStarting := errors.Is(err, errNoKeeper) && time.Now().Before(deadline)
		if !mayBeStarting || !backoff.Sleep(ctx, dialRetry.Pause(failures)) {
			return nil, err
		}
	}
	l.ctx, l.stop = context.WithCancel(context.Background())
	return l, nil
}

var errNoKeeper = errors.New("no keeper answers")

func (l *Link) connect() error {
	conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Name: l.socket})
	if err != nil {
		return fmt.Errorf("%w at %s (%w); start `stoke keep --keeper %[2]s` as the same user, or drop --keeper",
			errNoKeeper, l.socket, errors.Unwrap(err))
	}
	w := newWire(conn)
	welcome, err := greet(w)
	if err != nil {
		w.close()
		return fmt.Errorf("join the keeper at %s: %w", l.socket, err)
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.wire = w
	l.status.Mount = welcome.Mount
	l.version = slices.Max(append(welcome.Versions, firstVersion))
	return nil
}

// greet says hello, and waits for the keeper's welcome.
func greet(w *wire) (welcome *message, err error) {
	_ = w.conn.SetReadDeadline(time.Now().Add(helloLimit))
	err = w.send(&message{Op: opHello, Versions: versions})
	if err == nil {
		welcome, err = w.receive()
	}
	if err != nil {
		return nil, fmt.Errorf("%w; check that --keeper names the socket of `stoke keep`", err)
	}
	_ = w.conn.SetReadDeadline(time.Time{})
	return welcome, welcome.err()
}

// Status describes the mount now.
func (l *Link) Status() Status {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.status
}

// Serve answers the keeper in the background until Close. It returns once the
// keeper has said which mode the mount has.
func (l *Link) Serve(daemon Daemon) {
	mounted := make(chan struct{})
	heard := sync.OnceFunc(func() { close(mounted) })
	l.done.Go(func() {
		for {
			err := l.serve(daemon, heard)
			heard()
			if l.ctx.Err() != nil {
				return
			}
			if err != nil {
				l.log.Error("lost the keeper; if it has gone, so has the mount; waiting to join one again", "cause", err)
			}
			for failures := 1; l.connect() != nil; failures++ {
				if !backoff.Sleep(l.ctx, dialRetry.Pause(failures)) {
					return
				}
			}
			l.log.Info("joined a keeper again", "mount", l.Status().Mount)
		}
	})
	select {
	case <-mounted:
	case <-time.After(helloLimit):
	}
}

// serve gives why the connection ended, or nil if that was the daemon's wish.
func (l *Link) serve(daemon Daemon, heard func()) (err error) {
	l.mu.Lock()
	w := l.wire
	shares := l.version >= sharedVersion && daemon.Shared != nil
	l.mu.Unlock()
	a := &answerer{wire: w, backend: daemon.Plain, tasks: map[uint64]*task{}}
	defer func() {
		a.close(err)
		if a.renewing.Load() {
			err = nil
		}
	}()
	if shares {
		a.backend = daemon.Shared
		a.reply(0, &message{Op: opMemory, files: []*os.File{daemon.Memory}})
		l.beginCalls()
		defer l.endCalls()
	}
	// The keeper takes this for a daemon that has gone, and closes its end when it has
	// finished with its holds. Calls that the stop is about to fail are never answered.
	defer context.AfterFunc(l.ctx, func() {
		_ = w.conn.CloseWrite()
		_ = w.conn.SetReadDeadline(time.Now().Add(writeLimit))
	})()
	settings := daemon.Settings()
	ready := &message{Op: opReady, TTL: settings.FolderTTL}
	if settings.Sample != nil {
		ready.files = []*os.File{settings.Sample}
	}
	a.reply(0, ready)
	ready.closeFiles()
	for {
		m, err := w.receive()
		switch {
		case err != nil:
			l.mu.Lock()
			l.status.Connected = false
			l.mu.Unlock()
			return err
		case m.Op == opMounted:
			l.mu.Lock()
			l.status.Connected = true
			l.status.NoPassthrough = m.NoPassthrough
			l.mu.Unlock()
			heard()
		case m.Op == opViewed:
			l.deliver(m)
		default:
			a.take(m)
		}
	}
}

// Close leaves the keeper, and its mount, waiting for the next daemon.
func (l *Link) Close() error {
	l.stop()
	l.done.Wait()
	l.wire.close()
	return nil
}
