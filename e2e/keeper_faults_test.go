package e2e

// Daemons that crash or hang behind a keeper.

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"stoke.dev/stoke/internal/sim/hubstub"
	"stoke.dev/stoke/internal/sim/synth"
)

// The damaged copy is lost before its check, so no daemon ever condemns it.
func TestTheKernelsPagesGoWithACopyThatACrashLost(t *testing.T) {
	t.Parallel()
	file := weightsFile(24*MiB, 1)
	hub, n := damagedHub(t, file, "--passthrough", "off")
	n.keep()
	f := n.start().open("org/m/model.safetensors")
	_, err := io.CopyN(io.Discard, f, 12*MiB)
	check(t, err)
	if err := compare(f, file, 0, 12*MiB); !errors.Is(err, errWrongBytes) {
		t.Fatalf("the damaged transfer gave %v", err)
	}
	f.Close()
	n.kill()
	check(t, os.Remove(n.cache+"/index.db")) // As if the crash had come before the first commit.

	hub.Set(hubstub.Settings{})
	n.start().run("pull", "org/m")
	n.mustRead("org/m/model.safetensors", file)
}

// ends gives what a call returns, and fails the test if the call hangs.
func ends(t *testing.T, what string, call func() error) error {
	t.Helper()
	result := make(chan error, 1)
	go func() { result <- call() }()
	select {
	case err := <-result:
		return err
	case <-time.After(40 * time.Second):
		t.Fatalf("%s still waits", what)
		return nil
	}
}

func TestAHungDaemonCountsAsAway(t *testing.T) {
	t.Parallel()
	// The larger crowd fills the socket, so the keeper cannot even send its calls.
	for _, crowd := range []int{1, 600} {
		t.Run(fmt.Sprint(crowd, " readers"), func(t *testing.T) {
			t.Parallel()
			origin, file := newOrigin(t), synth.Noise(64*MiB, 1)
			origin.Put("m/w", file)
			origin.SetFault(func(w http.ResponseWriter, r *http.Request, _ http.Handler) bool {
				var off int64
				_, _ = fmt.Sscanf(r.Header.Get("Range"), "bytes=%d", &off)
				return off >= 32*MiB && hangAll(w, r, nil)
			})
			n := newNode(t, origin.URL)
			keeper := n.keep("--daemon-timeout", "3s")
			f := n.start().open("m/w")
			check(t, compare(f, file, 7*MiB, 1))
			eventually(t, "half is fetched", func() bool { return n.model("m").CachedBytes == 32*MiB })

			pause(t, n.process)
			results := make(chan error, crowd+2)
			go func() { results <- compare(f, file, 48*MiB, 1) }()
			go func() { _, err := os.ReadDir(n.mount); results <- err }()
			for range crowd {
				go func() { _, err := os.Stat(n.path("m/w")); results <- err }()
			}
			for range cap(results) {
				if err := ends(t, "a reader", func() error { return <-results }); !errors.Is(err, syscall.EIO) {
					t.Fatalf("with the daemon hung, a reader got %v", err)
				}
			}
			check(t, ends(t, "a read of cached bytes", func() error { return compare(f, file, 20*MiB, MiB) }))
			if !strings.Contains(keeper.Log(), "daemon for 3s") {
				t.Errorf("the keeper does not give the cause:\n%s", tail(keeper.Log()))
			}

			origin.SetFault(nil)
			origin.Close() // That ends the requests which hang.
			check(t, origin.Restart())
			check(t, syscall.Kill(n.process.PID(), syscall.SIGCONT))
			eventually(t, "the open file reads again", func() bool { return compare(f, file, 0, file.Size) == nil })
			n.mustRead("m/w", file)
		})
	}
}

func TestADaemonThatWaitsForItsSourceIsNotHung(t *testing.T) {
	t.Parallel()
	origin, file := newOrigin(t), synth.Noise(MiB, 1)
	origin.Put("m/w", file)
	n := newNode(t, origin.URL)
	n.keep("--daemon-timeout", "2s")
	f := n.start().open("m/w")
	origin.SetFault(func(_ http.ResponseWriter, r *http.Request, _ http.Handler) bool {
		select {
		case <-time.After(5 * time.Second):
		case <-r.Context().Done():
		}
		return false
	})
	check(t, compare(f, file, 0, file.Size))
}
