package launch

// The command's process. It shares this one's streams and process group.

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"os/signal"
	"runtime"
	"slices"
	"sync/atomic"
	"syscall"

	"golang.org/x/sys/unix"
)

var (
	stopSignals     = []os.Signal{unix.SIGHUP, unix.SIGINT, unix.SIGQUIT, unix.SIGTERM}
	otherSignals    = []os.Signal{unix.SIGUSR1, unix.SIGUSR2, unix.SIGALRM, unix.SIGABRT, unix.SIGWINCH, unix.SIGCONT}
	keyboardSignals = []os.Signal{unix.SIGINT, unix.SIGQUIT}
)

// signals passes those that this process gets on to the command.
type signals struct {
	stopping  context.Context // It ends with the first stop signal,
	abandoned context.Context // and this with one that comes after the command's end.

	stop    atomic.Int32
	command atomic.Pointer[process]
}

func catchSignals() *signals {
	s := &signals{}
	var stop, abandon context.CancelFunc
	s.stopping, stop = context.WithCancel(context.Background())
	s.abandoned, abandon = context.WithCancel(context.Background())
	caught := make(chan os.Signal, 16)
	signal.Notify(caught, slices.DeleteFunc(slices.Concat(stopSignals, otherSignals), signal.Ignored)...) // As under nohup.
	// A closed stderr must not end the command.
	signal.Notify(make(chan os.Signal, 1), unix.SIGPIPE)
	go func() {
		for got := range caught {
			isStop := slices.Contains(stopSignals, got)
			if isStop {
				s.stop.Store(int32(got.(syscall.Signal)))
				stop()
			}
			command := s.command.Load()
			switch {
			case command == nil:
			case command.running.Err() == nil:
				command.pass(got)
			case isStop:
				abandon()
			}
		}
	}()
	return s
}

// stopStatus gives the exit status of a process that the last stop signal would have ended, if there has been one.
func (s *signals) stopStatus() (status int, isStopped bool) {
	number := int(s.stop.Load())
	return 128 + number, number != 0
}

// A process is the command.
type process struct {
	*os.Process
	running context.Context

	// These are set when running ends.
	status  int
	hasDied bool // It has failed or been killed, and was not asked to stop.
}

// pass leaves out what a terminal has sent to both processes, since many servers take a second Ctrl-C as an order to quit at once.
func (p *process) pass(sig os.Signal) {
	if !slices.Contains(keyboardSignals, sig) || !leadsTerminal() {
		_ = p.Signal(sig) // It may have just ended.
	}
}

func leadsTerminal() bool {
	terminal, err := os.Open("/dev/tty")
	if err != nil {
		return false
	}
	defer terminal.Close()
	foreground, err := unix.IoctlGetInt(int(terminal.Fd()), unix.TIOCGPGRP)
	return err == nil && foreground == os.Getpid()
}

func startProcess(line, env []string, signals *signals) (*process, error) {
	cmd := exec.Command(line[0], line[1:]...)
	cmd.Env = env
	cmd.Stdin, cmd.Stdout, cmd.Stderr = os.Stdin, os.Stdout, os.Stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: unix.SIGKILL} // That is the one signal which cannot be passed on.

	running, end := context.WithCancel(context.Background())
	p := &process{running: running}
	started := make(chan error)
	go func() {
		defer end()
		runtime.LockOSThread() // The kernel sends Pdeathsig when this thread ends.
		defer runtime.UnlockOSThread()
		err := cmd.Start()
		started <- err
		if err == nil {
			p.status = awaitExit(cmd.Process.Pid)
			_, wasStopped := signals.stopStatus()
			p.hasDied = p.status != 0 && !wasStopped
		}
	}()
	if err := <-started; err != nil {
		return nil, fmt.Errorf("cannot run the command: %w", err)
	}
	p.Process = cmd.Process
	signals.command.Store(p)
	if status, isStopped := signals.stopStatus(); isStopped { // It came while there was nobody to pass it to.
		_ = p.Signal(syscall.Signal(status - 128))
	}
	return p, nil
}

// awaitExit reaps every child, since as a container's first process this one inherits the orphans.
func awaitExit(pid int) int {
	for {
		var status syscall.WaitStatus
		ended, err := syscall.Wait4(-1, &status, 0, nil)
		switch {
		case err != nil && !errors.Is(err, syscall.EINTR):
			return 1
		case ended != pid:
		case status.Signaled():
			return 128 + int(status.Signal())
		default:
			return status.ExitStatus()
		}
	}
}

func statusOfStartError(err error) int {
	if errors.Is(err, exec.ErrNotFound) || errors.Is(err, fs.ErrNotExist) {
		return 127
	}
	return 126
}
