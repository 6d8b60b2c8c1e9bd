package startbench

// One start of the server, watched from outside.

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/start/launch"
	"stoke.dev/stoke/internal/util/backoff"
	"stoke.dev/stoke/internal/util/child"
)

const (
	pollEvery  = 100 * time.Millisecond
	probeLimit = 10 * time.Second
)

// A server is the command, with a folder of its own.
type server struct {
	*child.Process
	dir   string
	began time.Time
}

func (s *server) eventsFile() string { return filepath.Join(s.dir, "events") }

// event gives the first of a kind that `stoke run` has written.
func (s *server) event(kind string) (launch.Event, bool) {
	text, _ := os.ReadFile(s.eventsFile()) // It may not be there yet.
	for lines := json.NewDecoder(bytes.NewReader(text)); ; {
		var e launch.Event
		if lines.Decode(&e) != nil {
			return launch.Event{}, false
		}
		if e.Event == kind {
			return e, true
		}
	}
}

func (s *server) awaitEvent(ctx context.Context, kinds ...string) error {
	return s.await(ctx, func() bool {
		return slices.ContainsFunc(kinds, func(kind string) bool {
			_, found := s.event(kind)
			return found
		})
	})
}

// await polls more slowly than Process.Ready, so as not to take the server's CPU.
func (s *server) await(ctx context.Context, isDone func() bool) error {
	for !isDone() {
		select {
		case <-s.Done():
			return fmt.Errorf("the command ended too soon: %w", cmp.Or(s.Wait(ctx), errors.New("it must stay in the foreground")))
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-time.After(pollEvery):
		}
	}
	return nil
}

func (s *server) secondsTo(t time.Time) float64 {
	return t.Sub(s.began).Round(time.Millisecond).Seconds()
}

// stop lets `stoke run` finish a save, and then ends whatever the server has left behind.
func (s *server) stop() {
	_ = s.Stop() // A server that is told to stop may exit with any status.
	_ = syscall.Kill(-s.PID(), syscall.SIGKILL)
	os.RemoveAll(s.dir)
}

func (b *bench) modelPath() string {
	if filepath.IsAbs(b.Model) {
		return b.Model
	}
	return filepath.Join(b.mount, b.Model)
}

// spawn starts the command under `stoke run` with these flags, or with nil alone.
func (b *bench) spawn(runFlags []string) (_ *server, err error) {
	s := &server{}
	s.dir, err = os.MkdirTemp(b.TempDir, "stoke-bench-")
	if err != nil {
		return nil, fmt.Errorf("%w; choose another --temp-dir", err)
	}
	line := launch.WithModel(b.Command, b.modelPath())
	var caches []string
	if runFlags == nil {
		caches, err = launch.EmptyCaches(b.Command, s.dir)
	} else {
		flags := []string{"--mount", b.mount, "--ready", b.Ready.String(), "--temp-dir", b.TempDir, "--events", s.eventsFile()}
		line = slices.Concat([]string{b.Stoke, "run", b.Model}, flags, runFlags, []string{"--"}, b.Command)
	}
	if err == nil {
		cmd := exec.Command(line[0], line[1:]...)
		cmd.Env = append(os.Environ(), caches...)
		s.began = time.Now()
		s.Process, err = child.Start(cmd)
	}
	if err != nil {
		os.RemoveAll(s.dir)
		return nil, err
	}
	return s, nil
}

func (b *bench) limit(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeoutCause(ctx, b.Timeout, fmt.Errorf("no token in %v; check --ready, or raise --start-timeout", b.Timeout))
}

func (b *bench) start(ctx context.Context, state string) (Start, error) {
	ctx, cancel := b.limit(ctx)
	defer cancel()
	if err := b.awaitFreePort(ctx); err != nil {
		return Start{}, err
	}
	runFlags := b.RunFlags
	if state == Plain {
		runFlags = nil
	}
	s, err := b.spawn(runFlags)
	if err != nil {
		return Start{}, err
	}
	defer s.stop()

	start := Start{State: state}
	err = s.await(ctx, func() bool {
		b.watchWeights(ctx, s, &start)
		return launch.Answers(ctx, b.Ready, probeLimit)
	})
	if err != nil {
		return Start{}, err
	}
	start.Ready = s.secondsTo(time.Now())
	if err := b.askForToken(ctx); err != nil {
		return Start{}, err
	}
	start.FirstToken = s.secondsTo(time.Now())
	if state == Plain {
		return start, nil
	}
	return start, b.readEvents(ctx, s, &start)
}

// awaitFreePort gives the last server a moment to go.
func (b *bench) awaitFreePort(ctx context.Context) error {
	const tries = 20
	for range tries {
		if !launch.Answers(ctx, b.Ready, probeLimit) {
			return context.Cause(ctx)
		}
		backoff.Sleep(ctx, pollEvery)
	}
	return fmt.Errorf("another server answers at %s; stop it, or give the command and --ready another port", b.Ready.Redacted())
}

func (b *bench) watchWeights(ctx context.Context, s *server, start *Start) {
	isFetching := start.Fetched == 0 && (start.State == Cold || start.State == StartCache || start.State == Peer)
	if !isFetching && start.WeightsOpened != 0 {
		return
	}
	models, err := b.Node.Models(ctx, b.Model)
	if err != nil || len(models) == 0 {
		return
	}
	m := models[0]
	if isFetching && m.CachedBytes == m.TotalBytes {
		start.Fetched = s.secondsTo(time.Now())
	}
	if start.WeightsOpened == 0 && m.WeightsOpened.After(s.began) {
		start.WeightsOpened = s.secondsTo(m.WeightsOpened)
	}
}

func (b *bench) readEvents(ctx context.Context, s *server, start *Start) error {
	began, _ := s.event(launch.Started)
	start.Command = s.secondsTo(began.Time)
	start.StartCache = began.StartCache
	start.Peer = began.Peer
	start.StartCacheBytes = began.Bytes
	start.said = began.Text
	if began.StartCache == launch.None {
		return errors.New(began.Text)
	}
	if err := s.awaitEvent(ctx, launch.Compiled, launch.NotSaved); err != nil {
		return err
	}
	compiled, _ := s.event(launch.Compiled)
	start.CompiledFiles = compiled.Files
	b.isWarm = true
	return nil
}

// restoreOnPeer runs the command against the peer's daemon, only until that has fetched the start cache.
func (b *bench) restoreOnPeer(ctx context.Context) error {
	ctx, cancel := b.limit(ctx)
	defer cancel()
	s, err := b.spawn(append(slices.Clone(b.RunFlags), "--socket", b.PeerSocket))
	if err != nil {
		return err
	}
	defer s.stop()
	if err := s.awaitEvent(ctx, launch.Started); err != nil {
		return err
	}
	if began, _ := s.event(launch.Started); began.StartCache != launch.Hit {
		return fmt.Errorf("the daemon at --peer-socket got no start cache from this one (%s)", began.Text)
	}
	return nil
}

// readWeights leaves them in the page cache.
func (b *bench) readWeights(ctx context.Context) error {
	if _, err := b.Node.Pull(ctx, api.ModelRequest{Model: b.Model}, nil); err != nil {
		return err
	}
	for _, f := range b.files.Files {
		file, err := os.Open(filepath.Join(b.mount, b.files.Dir, f.Path))
		if err != nil {
			return err
		}
		_, err = io.Copy(io.Discard, file)
		file.Close()
		if err != nil {
			return err
		}
	}
	return nil
}
