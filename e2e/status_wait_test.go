package e2e

import (
	"net/http"
	"os"
	"sync"
	"testing"

	"stoke.dev/stoke/api"
)

func TestStatusWaitsForTheMount(t *testing.T) {
	t.Parallel()
	origin := newOrigin(t)
	origin.Put("m/w", text("w"))
	gaveUp := make(chan struct{})
	letStart := sync.OnceFunc(func() { close(gaveUp) })
	defer letStart()
	origin.SetFault(func(http.ResponseWriter, *http.Request, http.Handler) bool {
		<-gaveUp // A daemon cannot start until a new source has answered.
		return false
	})
	n := newNode(t, origin.URL)
	n.spawn()
	waiting := n.command(t.Context(), "status", "--wait", "1m")
	check(t, waiting.Start())
	n.fails(1, []string{"status", "--wait", "300ms"}, "not ready after 300ms", n.socket)

	letStart()
	check(t, waiting.Wait())
	_, err := os.Stat(n.path("m/w"))
	check(t, err)

	pause(t, n.process)
	n.fails(1, []string{"status", "--wait", "300ms"}, "does not answer")
}

func TestStatusWaitsForAKeeperThatHasGone(t *testing.T) {
	t.Parallel()
	n := newNode(t, newOrigin(t).URL)
	keeper := n.keep()
	n.start()
	keeper.Kill()
	eventually(t, "the daemon notices", func() bool { return n.status().Mount.Mode == api.ModeNone })
	n.fails(1, []string{"status", "--wait", "2s"}, "is not being served", "keeper")

	n.keep()
	var status api.Status
	n.runJSON(&status, "status", "--wait", "1m")
	if status.Mount.Mode == api.ModeNone {
		t.Errorf("the wait ended with %+v", status.Mount)
	}
}

func TestStatusDoesNotWaitInVain(t *testing.T) {
	t.Parallel()
	n := serve(t, newOrigin(t), "--no-mount", "--token-file", tokenFile(t, token))
	n.says("Mode", "status", "--wait", "1h")
	n.fails(1, []string{"status", "--wait", "1h", "--token-file", tokenFile(t, "not-a-known-token")}, "token")
	n.fails(2, []string{"status", "--wait", "soon"}, "--wait")
}
