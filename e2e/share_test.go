package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"

	"stoke.dev/stoke/internal/sim/s3stub"
)

// A share is a real filesystem that can be hung: another daemon's mount of an origin.
type share struct {
	server *node
	URL    string // For --source.
}

func newShare(t testing.TB, origin *s3stub.Server) *share {
	t.Helper()
	server := serve(t, origin)
	return &share{server, "file://" + server.mount}
}

// hang stops the share's server until resume is called, or the test ends. Opens and lookups
// then hang, as do reads of a file that the share had not cached when it was opened.
// Start the share's readers first, so that it is resumed before they are stopped.
func (s *share) hang() (resume func()) {
	t, pid := s.server.t, s.server.process.PID()
	t.Helper()
	s.server.quiet() // A caller whose request the server has taken cannot even be killed.
	resume = sync.OnceFunc(func() { check(t, syscall.Kill(pid, syscall.SIGCONT)) })
	t.Cleanup(resume)
	check(t, syscall.Kill(pid, syscall.SIGSTOP))
	eventually(t, "the share has stopped", func() bool {
		threads, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/status", pid))
		return !slices.ContainsFunc(threads, func(thread string) bool { // One that still runs could take a request.
			status, _ := os.ReadFile(thread)
			return !strings.Contains(string(status), "(stopped)")
		})
	})
	return resume
}

// isOpenIn reports whether a daemon has a file or a folder of the share open. The kernel
// does not let such a process exit while the share hangs.
func (s *share) isOpenIn(n *node) bool {
	descriptors, _ := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", n.process.PID()))
	return slices.ContainsFunc(descriptors, func(descriptor string) bool {
		target, _ := os.Readlink(descriptor)
		return strings.HasPrefix(target, s.server.mount)
	})
}
