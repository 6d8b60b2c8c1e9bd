package e2e

// One thing must not stop another.

import (
	"fmt"
	"net/http"
	"os"
	"strings"
	"sync/atomic"
	"testing"

	"stoke.dev/stoke/internal/sim/hubstub"
	"stoke.dev/stoke/internal/sim/synth"
)

func TestAReaderThatMapsAtRandomKeepsNoDaemonOut(t *testing.T) {
	t.Parallel()
	origin, file := newOrigin(t), synth.Noise(64*MiB, 1)
	origin.Put("m/w", file)
	n := newNode(t, origin.URL, "--prefetch", "off")
	n.keep()
	n.start()

	// The start of a block arrives, and the rest of it, which is what gets pushed, does not.
	var stalled atomic.Bool
	origin.SetFault(func(w http.ResponseWriter, r *http.Request, next http.Handler) bool {
		if r.Header.Get("Range") != "" {
			next.ServeHTTP(&stallWriter{w, r, 256 << 10, &stalled}, r)
		}
		return r.Header.Get("Range") != ""
	})
	r := mapFile(t, n.path("m/w"))
	r.do("random")
	r.send("sum", 32*MiB, MiB)
	eventually(t, "the reader waits", func() bool { return stalled.Load() && n.status().Origin.Bytes > 0 })
	eventually(t, "it has stopped", func() bool {
		return strings.Contains(shell(t, `cat /proc/$1/task/*/wchan`, fmt.Sprint(r.process.PID())), "_")
	})
	n.stop()
	origin.SetFault(nil)
	n.start()
	r.answer()
	r.mustTouch(file, 32*MiB, MiB)
}

// A stallWriter sends the start of a body, and then nothing until its request ends.
type stallWriter struct {
	http.ResponseWriter
	r       *http.Request
	left    int
	stalled *atomic.Bool
}

func (w *stallWriter) Write(p []byte) (int, error) {
	n, err := w.ResponseWriter.Write(p[:min(len(p), w.left)])
	w.left -= n
	if err != nil || n == len(p) {
		return n, err
	}
	_ = http.NewResponseController(w.ResponseWriter).Flush() // The reader's wait shows a failure.
	w.stalled.Store(true)
	<-w.r.Context().Done()
	return n, os.ErrClosed
}

func TestARepoThatHasGoneFailsNoReaderOfAnother(t *testing.T) {
	t.Parallel()
	hub, file := hubstub.Start(t), synth.Noise(96*MiB, 1)
	hub.Commit("org/kept", "main", synth.Model{"w": file})
	gone := hub.Commit("org/gone", "main", synth.Model{"w": file})
	n := hubNode(t, hub, "--prefetch", "off", "--metadata-ttl", "1h").start()
	n.names("org/gone")
	hub.Squash(gone)

	f := n.open("org/kept/w")
	n.open("org/gone/w")
	check(t, compare(f, file, 0, file.Size))
}
