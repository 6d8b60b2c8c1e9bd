package e2e

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/client"
	"stoke.dev/stoke/internal/sim/s3stub"
	"stoke.dev/stoke/internal/sim/synth"
	"stoke.dev/stoke/internal/util/child"
)

const MiB = 1 << 20

func newOrigin(t testing.TB) *s3stub.Server {
	t.Helper()
	origin, err := s3stub.Start()
	check(t, err)
	t.Cleanup(origin.Close)
	return origin
}

// A node is a daemon under test, with its own folders.
type node struct {
	t                    testing.TB
	mount, cache, socket string
	binary               string // What the next daemon, keeper or command runs. Empty means today's.
	netns                string // A network namespace to run in, if any.
	flags, env           []string
	process              *child.Process
	*client.Node
}

// newNode prepares a daemon. Its environment holds the defaults, so flags beat them.
func newNode(t testing.TB, endpoint string, flags ...string) *node {
	t.Helper()
	if mountErr != nil {
		lacks(t, "%v", mountErr)
	}
	dir := scratch(t)
	n := &node{t: t, mount: dir + "/models", cache: dir + "/cache", socket: dir + "/sock", flags: flags}
	n.env = append(slices.Clone(s3stub.Env), "STOKE_SOURCE=s3://"+s3stub.Bucket, "STOKE_S3_ENDPOINT="+endpoint)
	n.Node = client.NewNode(n.socket)
	t.Cleanup(func() {
		if n.process != nil {
			if t.Failed() {
				t.Logf("the daemon's log:\n%s", tail(n.process.Log()))
			}
			n.stop()
		}
		_ = syscall.Unmount(n.mount, syscall.MNT_DETACH) // Left by a kill, if at all.
	})
	return n
}

func serve(t testing.TB, origin *s3stub.Server, flags ...string) *node {
	t.Helper()
	return newNode(t, origin.URL, flags...).start()
}

func (n *node) command(ctx context.Context, args ...string) *exec.Cmd {
	binary := cmp.Or(n.binary, stoke)
	cmd := exec.CommandContext(ctx, binary, args...)
	if n.netns != "" {
		cmd = exec.CommandContext(ctx, "nsenter", slices.Concat([]string{"--net=/run/netns/" + n.netns, binary}, args)...)
	}
	env := append(slices.Clone(n.env), "STOKE_MOUNT="+n.mount, "STOKE_CACHE_DIR="+n.cache, "STOKE_SOCKET="+n.socket)
	if hasDriver := func(v string) bool { return strings.HasPrefix(v, "LD_LIBRARY_PATH=") }; !slices.ContainsFunc(env, hasDriver) {
		env = slices.Insert(env, 0, "STOKE_GPUS=off") // Each look for a driver starts a process.
	}
	cmd.Env = child.Environ(env...)
	return cmd
}

func (n *node) start(flags ...string) *node {
	n.t.Helper()
	n.spawn(flags...)
	ctx, cancel := context.WithTimeout(n.t.Context(), time.Minute)
	defer cancel()
	check(n.t, n.process.Ready(ctx, func() bool { _, err := n.Status(ctx); return err == nil }))
	return n
}

// spawn is start without the wait.
func (n *node) spawn(flags ...string) {
	n.t.Helper()
	var err error
	n.process, err = child.Start(n.command(context.Background(), slices.Concat([]string{"serve"}, n.flags, flags)...))
	check(n.t, err)
}

// stop fails the test unless the daemon exits with 0, as it does not after a race.
func (n *node) stop() {
	n.t.Helper()
	if err := n.process.Stop(); err != nil {
		n.t.Errorf("the daemon did not stop cleanly: %v\n%s", err, n.process.Log())
	}
	n.process = nil
}

func (n *node) kill() {
	n.process.Kill()
	if strings.Contains(n.process.Log(), "DATA RACE") || strings.Contains(n.process.Log(), "panic") {
		n.t.Errorf("the daemon's log:\n%s", n.process.Log())
	}
	n.process = nil
}

func (n *node) path(name string) string { return filepath.Join(n.mount, name) }

// try runs a command against the node.
func (n *node) try(args ...string) (stdout, stderr string, code int) {
	ctx, cancel := context.WithTimeout(n.t.Context(), time.Minute)
	defer cancel()
	var out, errOut bytes.Buffer
	cmd := n.command(ctx, args...)
	cmd.Stdout, cmd.Stderr = &out, &errOut
	_ = cmd.Run() // The exit code tells.
	return out.String(), errOut.String(), cmd.ProcessState.ExitCode()
}

func (n *node) run(args ...string) string {
	n.t.Helper()
	out, errOut, code := n.try(args...)
	if code != 0 {
		n.t.Fatalf("stoke %q exited with %d: %s%s", args, code, out, errOut)
	}
	return out
}

func (n *node) runJSON(into any, args ...string) {
	n.t.Helper()
	check(n.t, json.Unmarshal([]byte(n.run(append(args, "--json")...)), into))
}

// fails checks that a command exits with code, and says all the words on one line.
func (n *node) fails(code int, args []string, words ...string) {
	n.t.Helper()
	out, errOut, got := n.try(args...)
	if got != code || out != "" || strings.Count(errOut, "\n") != 1 {
		n.t.Errorf("stoke %q exited with %d and printed %q, %q; want %d and one line on stderr", args, got, out, errOut, code)
	}
	for _, word := range words {
		if !strings.Contains(errOut, word) {
			n.t.Errorf("stoke %q said %q, without %q", args, errOut, word)
		}
	}
}

func (n *node) model(name string) api.Model {
	n.t.Helper()
	models, err := n.Models(n.t.Context(), name)
	check(n.t, err)
	return models[0]
}

func (n *node) status() api.Status {
	n.t.Helper()
	status, err := n.Status(n.t.Context())
	check(n.t, err)
	return status
}

func (n *node) reporting() bool {
	hints := n.status().Hints
	return len(hints) > 0 && !slices.ContainsFunc(hints, func(h api.HintsStatus) bool { return h.Error != "" })
}

func (n *node) awaitDisk(name string) {
	n.t.Helper()
	eventually(n.t, name+" is on disk", func() bool { return n.model(name).Tier == api.TierDisk })
}

// quiet waits until the daemon has had nothing in flight for a moment.
func (n *node) quiet() {
	n.t.Helper()
	last := int64(-1)
	eventually(n.t, "the daemon is quiet", func() bool {
		time.Sleep(150 * time.Millisecond)
		status, before := n.status(), last
		last = status.Origin.Requests
		return status.Origin.InFlight == 0 && len(status.Transfers) == 0 && last == before
	})
}

func (n *node) logged(text string) int { return strings.Count(n.process.Log(), text) }

func (n *node) names(dir string) string {
	n.t.Helper()
	entries, err := os.ReadDir(n.path(dir))
	check(n.t, err)
	var names []string
	for _, e := range entries {
		names = append(names, strings.TrimPrefix(fs.FormatDirEntry(e)[1:], " "))
	}
	return strings.Join(names, ",")
}

var errWrongBytes = errors.New("wrong bytes")

// compare reads [off, off+n) of f, and fails on any byte that is not want's.
func compare(f io.ReaderAt, want synth.Content, off, n int64) error {
	buf := make([]byte, min(n, MiB))
	for end := off + n; off < end; {
		got, err := f.ReadAt(buf[:min(end-off, MiB)], off)
		if !want.Matches(buf[:got], off) {
			return fmt.Errorf("%w in the MiB after %d", errWrongBytes, off)
		}
		off += int64(got)
		if off < end && err != nil {
			return err
		}
	}
	return nil
}

// compareFile also checks the size, and that the file ends there.
func compareFile(path string, want synth.Content) error {
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	defer f.Close()
	info, err := f.Stat()
	if err != nil || info.Size() != want.Size {
		return cmp.Or(err, fmt.Errorf("%w: %s has another size", errWrongBytes, path))
	}
	if err := compare(f, want, 0, want.Size); err != nil {
		return err
	}
	if got, err := f.ReadAt(make([]byte, 1), want.Size); got != 0 || !errors.Is(err, io.EOF) {
		return errors.Join(fmt.Errorf("%w: %d past the end", errWrongBytes, got), err)
	}
	return nil
}

func (n *node) mustRead(name string, want synth.Content) {
	n.t.Helper()
	if err := compareFile(n.path(name), want); err != nil {
		n.t.Fatalf("read %s: %v", name, err)
	}
}

func (n *node) mustReadModel(folder string, m synth.Model) {
	n.t.Helper()
	for name, c := range m {
		n.mustRead(folder+"/"+name, c)
	}
}

func (n *node) open(name string) *os.File {
	n.t.Helper()
	f, err := os.Open(n.path(name))
	check(n.t, err)
	n.t.Cleanup(func() { f.Close() })
	return f
}

// diskUse is the allocated size of the cache folder.
func (n *node) diskUse() (total int64) {
	_ = filepath.Walk(n.cache, func(_ string, info fs.FileInfo, err error) error { // Files come and go.
		if err == nil {
			total += info.Sys().(*syscall.Stat_t).Blocks * 512
		}
		return nil
	})
	return total
}

// largestBlob is the path of the largest cache file.
func (n *node) largestBlob() string {
	paths, _ := filepath.Glob(n.cache + "/blobs/*")
	size := func(path string) int64 { info, _ := os.Stat(path); return info.Size() }
	return slices.MaxFunc(paths, func(a, b string) int { return cmp.Compare(size(a), size(b)) })
}

// weightsFile is a safetensors file of about size bytes, in tensors of 1 MiB.
func weightsFile(size int64, seed uint64) synth.Content {
	return synth.Safetensors(tensors(size), seed)
}

func tensors(size int64) []synth.Tensor {
	list := make([]synth.Tensor, size/MiB)
	for i := range list {
		list[i] = synth.Tensor{Name: fmt.Sprintf("layers.%d.weight", i), Shape: []int64{512, 1024}}
	}
	return list
}
