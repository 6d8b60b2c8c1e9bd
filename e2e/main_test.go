// Package e2e tests the stoke binary from outside, through a real mount.
package e2e

import (
	"flag"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"runtime/debug"
	"slices"
	"sync/atomic"
	"testing"
	"time"
)

var (
	stoke     string // The binary under test.
	raceBuild bool   // It has the race detector, and its memory.
	mountErr  error  // Why this machine cannot mount.
)

var effort = flag.Int("effort", 1, "how many times the usual number of random cases to run")

func TestMain(m *testing.M) {
	if os.Getenv(readerEnv) != "" {
		runReader()
		return
	}
	if os.Getenv(serverEnv) != "" {
		runServer()
	}
	os.Exit(testMain(m))
}

func testMain(m *testing.M) int {
	dir, err := os.MkdirTemp("", "stoke-bin-")
	if err != nil {
		panic(err)
	}
	defer os.RemoveAll(dir)
	if err := os.Chmod(dir, 0o755); err != nil {
		panic(err)
	}
	stoke = filepath.Join(dir, "stoke")
	args := []string{"build", "-o", stoke}
	info, _ := debug.ReadBuildInfo()
	raceBuild = slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"})
	if raceBuild {
		args = append(args, "-race")
	}
	if out, err := exec.Command("go", append(args, "../cmd/stoke")...).CombinedOutput(); err != nil {
		fmt.Printf("build stoke: %v\n%s", err, out)
		return 1
	}
	os.Setenv("GORACE", "atexit_sleep_ms=0")
	if out, err := exec.Command(stoke, "doctor", "--cache-dir", dir).CombinedOutput(); err != nil {
		mountErr = fmt.Errorf("this machine cannot mount:\n%s", out)
	}
	return m.Run()
}

// lacks skips a test that cannot run here. In CI it fails it.
func lacks(t testing.TB, format string, args ...any) {
	t.Helper()
	if os.Getenv("CI") != "" {
		t.Fatalf(format, args...)
	}
	t.Skipf(format, args...)
}

func needRoot(t testing.TB) {
	t.Helper()
	if os.Geteuid() != 0 {
		lacks(t, "this test needs root")
	}
}

func needProgram(t testing.TB, name, from string) string {
	t.Helper()
	path, err := exec.LookPath(name)
	if err != nil {
		lacks(t, "this test needs %s, from %s", name, from)
	}
	return path
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// eventually waits for a condition. The limit is generous: it ends a hang, and
// measures nothing.
func eventually(t testing.TB, what string, ok func() bool) {
	t.Helper()
	for deadline := time.Now().Add(60 * time.Second); !ok(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}

// scratch is t.TempDir with a path short enough for a socket, and open to other users.
func scratch(t testing.TB) string {
	t.Helper()
	dir, err := os.MkdirTemp("", "stoke-")
	check(t, err)
	check(t, os.Chmod(dir, 0o755))
	t.Cleanup(func() { os.RemoveAll(dir) })
	return dir
}

func shell(t testing.TB, script string, args ...string) string {
	t.Helper()
	out, err := exec.CommandContext(t.Context(), "sh", append([]string{"-ec", script, "sh"}, args...)...).CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v\n%s", script, err, out)
	}
	return string(out)
}

// freePort gives a port that is free, as is the one 10,000 above it, which
// SeaweedFS also opens. Both are below the range that the kernel hands out.
func freePort(t testing.TB) int {
	t.Helper()
	for range 100 {
		port := 12000 + int(lastPort.Add(1)+int32(os.Getpid()*37))%9000
		low, lowErr := net.Listen("tcp", fmt.Sprint("127.0.0.1:", port))
		high, highErr := net.Listen("tcp", fmt.Sprint("127.0.0.1:", port+10000))
		for _, l := range []net.Listener{low, high} {
			if l != nil {
				l.Close()
			}
		}
		if lowErr == nil && highErr == nil {
			return port
		}
	}
	t.Fatal("no free port")
	return 0
}

var lastPort atomic.Int32
