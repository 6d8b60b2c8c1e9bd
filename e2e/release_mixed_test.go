package e2e

// During a rolling upgrade, a release's programs and today's talk to each other.

import (
	"fmt"
	"os/exec"
	"strings"
	"testing"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/client"
	"stoke.dev/stoke/internal/util/child"
)

// says runs a command, and checks that it prints some words.
func (n *node) says(words string, args ...string) {
	n.t.Helper()
	out := n.run(args...)
	if !strings.Contains(out, words) {
		n.t.Errorf("stoke %q printed %q, without %q", args, out, words)
	}
}

func TestAReleasedCommandLineDrivesTodaysDaemon(t *testing.T) {
	eachRelease(t, func(t *testing.T, commit string) {
		origin, files := newOrigin(t), twoShards(2*MiB, 1)
		origin.PutModel("org/m", files)
		n := serve(t, origin)
		n.binary = releasedStoke(t, commit)
		n.says(commit, "version")

		var pulled api.Model
		n.runJSON(&pulled, "pull", "org/m", "--pin")
		if pulled.Tier != api.TierDisk || !pulled.Pinned || pulled.CachedBytes != files.Size() {
			t.Errorf("pulled %+v", pulled)
		}
		n.says("pinned", "ls")
		n.says("1 model, 1 pinned", "status")
		n.says(`"sound": true`, "verify", "org/m", "--json")
		n.says("org/m", "gpu", "load", "org/m", "--device", "cpu")
		n.says("org/m", "gpu", "ls")
		n.run("gpu", "unload", "org/m")
		n.fails(1, []string{"evict", "org/m"}, "pinned")
		n.fails(1, []string{"pull", "org/missing"}, "org/missing")
		used := n.usage()
		if used.FetchedBytes != files.Size() {
			t.Errorf("the usage is %+v, after a pull of %d bytes", used, files.Size())
		}
		n.says(`"pinned": false`, "unpin", "org/m", "--json")
		n.says(`"pinned": true`, "pin", "org/m@"+pulled.Revision, "--json")
		n.run("unpin", "org/m")
		n.run("evict", "org/m")
		n.says("Nothing is cached", "ls")
	})
}

// startHintsOf is startHints for any binary.
func startHintsOf(t *testing.T, binary string) *service {
	address := fmt.Sprint("127.0.0.1:", freePort(t))
	s := &service{t: t, url: "http://" + address, tokenFile: tokenFile(t, token)}
	s.Hints = client.NewHints(s.url, client.HintsOptions{Token: token})
	cmd := exec.Command(binary, "hints", "--listen", address, "--token-file", s.tokenFile)
	cmd.Env = child.Environ()
	process, err := child.Start(cmd)
	check(t, err)
	t.Cleanup(func() {
		err := process.Stop()
		if err != nil || t.Failed() {
			t.Errorf("the hint service ended with %v:\n%s", err, tail(process.Log()))
		}
	})
	eventually(t, "the hint service answers", func() bool {
		_, err := s.Locality(t.Context(), "m", 1)
		return err == nil
	})
	return s
}

func TestAReleaseAndTodayFormOneCluster(t *testing.T) {
	eachRelease(t, func(t *testing.T, commit string) {
		t.Run("today's hint service", func(t *testing.T) { checkMixedCluster(t, commit, stoke) })
		t.Run("the release's hint service", func(t *testing.T) { checkMixedCluster(t, commit, releasedStoke(t, commit)) })
	})
}

// checkMixedCluster has a release's node and today's each fill from the other, on the service's order.
func checkMixedCluster(t *testing.T, commit, hintsBinary string) {
	origin, hints := newOrigin(t), startHintsOf(t, hintsBinary)
	files := twoShards(16*MiB, 1)
	origin.PutModel("org/released", files)
	origin.PutModel("org/today", files)
	released := newNode(t, origin.URL, "--node", "released", "--listen", "127.0.0.1:0")
	released.env = append(released.env, "STOKE_HINTS="+hints.url, "STOKE_TOKEN_FILE="+hints.tokenFile)
	released.startAs(commit)
	released.binary = releasedStoke(t, commit)
	eventually(t, "the release has reported", released.reporting)
	today := hints.join(origin, "today")[0]

	for _, turn := range []struct {
		from, to    *node
		name, tiers string
	}{
		{released, today, "released", "released=disk today=none"},
		{today, released, "today", "released=none today=disk"},
	} {
		model := "org/" + turn.name
		turn.from.run("pull", model)
		hints.await(model, turn.tiers)
		holders := turn.to.run("where", model, "--nodelist", "--cached")
		if holders != turn.name+"\n" {
			t.Errorf("%s is said to be on %q", model, holders)
		}

		turn.to.run("prewarm", model, "--count", "2")
		hints.await(model, "released=disk today=disk")
		turn.to.mustReadModel(model, files)
		peers := turn.to.status().Peers
		if peers.Bytes == 0 {
			t.Errorf("nothing of %s came from the peer that has it: %+v", model, peers)
		}
	}
}
