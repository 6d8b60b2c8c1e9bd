// Package child runs a server as a child process, and makes sure that it ends.
package child

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"stoke.dev/stoke/internal/util/backoff"
)

const (
	stopWait = 20 * time.Second
	maxLog   = 1 << 20
)

// A Process is a running child. What it prints is kept.
type Process struct {
	cmd  *exec.Cmd
	done chan struct{}
	err  error

	mu  sync.Mutex // Guards log.
	log []byte
}

// Environ is this process's environment without Stoke's own settings, plus extra.
func Environ(extra ...string) []string {
	env := slices.DeleteFunc(os.Environ(), func(v string) bool { return strings.HasPrefix(v, "STOKE_") })
	return append(env, extra...)
}

// Start starts cmd in a process group of its own, so that Ctrl-C reaches only the
// parent, which then stops its children in order.
func Start(cmd *exec.Cmd) (*Process, error) {
	p := &Process{cmd: cmd, done: make(chan struct{})}
	cmd.Stderr = (*logWriter)(p)
	if cmd.Stdout == nil {
		cmd.Stdout = cmd.Stderr
	}
	if cmd.SysProcAttr == nil {
		cmd.SysProcAttr = &syscall.SysProcAttr{}
	}
	cmd.SysProcAttr.Setpgid = true
	cmd.SysProcAttr.Pdeathsig = syscall.SIGTERM
	cmd.WaitDelay = time.Second
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	go func() {
		defer close(p.done)
		p.err = cmd.Wait()
		if errors.Is(p.err, exec.ErrWaitDelay) {
			p.err = nil
		}
	}()
	return p, nil
}

type logWriter Process

func (w *logWriter) Write(p []byte) (int, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.log = append(w.log, p...)
	if len(w.log) > 2*maxLog {
		w.log = slices.Clone(w.log[len(w.log)-maxLog:])
	}
	return len(p), nil
}

// Log gives what the child has printed, or its end.
func (p *Process) Log() string {
	p.mu.Lock()
	defer p.mu.Unlock()
	return string(p.log)
}

// PID is the child's process id.
func (p *Process) PID() int { return p.cmd.Process.Pid }

// Done is closed when the child has ended.
func (p *Process) Done() <-chan struct{} { return p.done }

// Wait waits for the child to end, and kills it if ctx ends first. The error has
// the child's last words.
func (p *Process) Wait(ctx context.Context) error {
	select {
	case <-p.done:
	case <-ctx.Done():
		p.Kill()
		return context.Cause(ctx)
	}
	if p.err != nil {
		return fmt.Errorf("%s (%w)", p.lastLine(), p.err)
	}
	return nil
}

func (p *Process) lastLine() string {
	log := strings.TrimSpace(p.Log())
	return strings.TrimPrefix(log[strings.LastIndexByte(log, '\n')+1:], "stoke: ")
}

// Ready polls until ready is true. It fails if the child or ctx ends first.
func (p *Process) Ready(ctx context.Context, ready func() bool) error {
	pauses := backoff.Policy{First: 2 * time.Millisecond, Most: 10 * time.Millisecond}
	for failures := 1; !ready(); failures++ {
		select {
		case <-p.done:
			return fmt.Errorf("it ended before it was ready: %s", p.lastLine())
		case <-ctx.Done():
			return fmt.Errorf("it did not get ready: %w", context.Cause(ctx))
		case <-time.After(pauses.Pause(failures)):
		}
	}
	return nil
}

// Stop sends SIGTERM, and SIGKILL if that is not heeded.
func (p *Process) Stop() error {
	p.signal(syscall.SIGTERM)
	ctx, cancel := context.WithTimeoutCause(context.Background(), stopWait, errors.New("it ignored SIGTERM"))
	defer cancel()
	return p.Wait(ctx)
}

// Kill ends the child and its own children at once. It does not wait for ever,
// since a process stuck in a hung mount cannot die until the mount does.
func (p *Process) Kill() {
	p.signal(syscall.SIGKILL)
	select {
	case <-p.done:
	case <-time.After(stopWait):
	}
}

func (p *Process) signal(sig syscall.Signal) {
	select {
	case <-p.done:
	default:
		_ = syscall.Kill(-p.PID(), sig) // It may have just ended.
	}
}

// CPU is the time that the child and those it waited for used, once it has ended.
func (p *Process) CPU() time.Duration {
	return p.cmd.ProcessState.UserTime() + p.cmd.ProcessState.SystemTime()
}
