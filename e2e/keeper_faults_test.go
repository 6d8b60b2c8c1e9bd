package e2e

// Daemons that crash or hang behind a keeper.

import (
	"errors"
	"io"
	"os"
	"testing"

	"stoke.dev/stoke/internal/sim/hubstub"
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
