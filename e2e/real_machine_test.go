//go:build real

package e2e

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"stoke.dev/stoke/internal/sim/s3stub"
	"stoke.dev/stoke/internal/util/child"
)

// A machine is a Debian on a disk of its own, in namespaces and cgroups of its own. It sees the
// host's settings read-only, and the origin on its port 9000.
type machine struct {
	t       *testing.T
	origin  *s3stub.Server
	dir     string
	binds   []string
	path    string   // The PATH of its commands.
	cgroups []string // One in each hierarchy.

	process *child.Process
	pid     string // Of its init, as the host sees it.
	server  *http.Server
}

const systemPath = "/usr/sbin:/usr/bin:/sbin:/bin"

// nodeTools gives the folder of the kubelet's group of tools, which also has the Debian.
func nodeTools(t *testing.T) string {
	needRoot(t)
	dir := filepath.Dir(filepath.Dir(needProgram(t, "buildah", "`make test-deploy`")))
	if _, err := os.Stat(dir + "/.debian"); err != nil {
		lacks(t, "this test needs a Debian, which `make test-deploy` installs as root with the mmdebstrap package")
	}
	return dir
}

// makeMachine takes the size of its disk, and the folders to show it, each as FROM:TO.
func makeMachine(t *testing.T, origin *s3stub.Server, diskSize string, binds ...string) *machine {
	harness, _ := filepath.Abs("testdata/machine")
	m := &machine{t: t, origin: origin, dir: scratch(t), binds: append(binds, harness+":/harness"), path: systemPath}
	shell(t, `cd "$1"; mkdir root; truncate -s "$2" disk; mkfs.ext4 -q -m 0 -d "$3" disk`, m.dir, diskSize, nodeTools(t)+"/debian")
	before := hostSettings(t)
	t.Cleanup(func() {
		m.halt()
		eventually(t, "the disk is let go", func() bool { return !hasLoopDevice(m.dir + "/disk") })
		if after := hostSettings(t); after != before {
			t.Errorf("the host's settings were\n%s\nand are\n%s", before, after)
		}
	})
	return m
}

func hasLoopDevice(image string) bool {
	devices, err := exec.Command("losetup", "--associated", image).Output()
	return err != nil || len(devices) > 0
}

// hostSettings gives those that a kubelet, kube-proxy or systemd would change.
func hostSettings(t *testing.T) string {
	const names = `vm/overcommit_memory vm/panic_on_oom kernel/panic kernel/panic_on_oops kernel/keys/root_maxkeys kernel/hostname
		kernel/core_pattern kernel/ctrl-alt-del fs/file-max fs/nr_open net/ipv4/ip_forward net/netfilter/nf_conntrack_max`
	var settings strings.Builder
	for _, name := range strings.Fields(names) {
		value, _ := os.ReadFile("/proc/sys/" + name) // A kernel may lack some.
		fmt.Fprintf(&settings, "%s=%s", name, value)
	}
	hierarchies, err := os.ReadFile("/proc/self/cgroup")
	check(t, err)
	return settings.String() + string(hierarchies)
}

// makeCgroups gives the options of the hierarchies of version 1.
func (m *machine) makeCgroups() (v1 []string) {
	self, err := procfs.Self()
	check(m.t, err)
	groups, err := self.Cgroups()
	check(m.t, err)
	for _, group := range groups {
		options := strings.Join(group.Controllers, ",")
		parent := "/sys/fs/cgroup/" + strings.TrimPrefix(options, "name=") + group.Path
		switch {
		case options != "":
			v1 = append(v1, options)
		case len(groups) > 1:
			parent = "/sys/fs/cgroup/unified" + group.Path
		default:
			parent = "/sys/fs/cgroup" // A group with processes cannot give controllers to children, but the root can.
		}
		dir, err := os.MkdirTemp(parent, "stoke-machine-")
		check(m.t, err)
		m.cgroups = append(m.cgroups, dir)
		if slices.Contains(group.Controllers, "cpuset") {
			shell(m.t, `cd "$1"; cat ../cpuset.cpus >cpuset.cpus; cat ../cpuset.mems >cpuset.mems`, dir)
		}
	}
	return v1
}

func removeCgroup(dir string) error {
	entries, err := os.ReadDir(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	for _, entry := range entries {
		if entry.IsDir() {
			_ = removeCgroup(filepath.Join(dir, entry.Name())) // The one above then fails too.
		}
	}
	return os.Remove(dir)
}

// boot runs init as pid 1. Without withV1, the machine has cgroup v2 alone.
func (m *machine) boot(withV1 bool, init ...string) {
	hierarchies := m.makeCgroups()
	if !withV1 {
		hierarchies = nil
	}
	const script = `for group in $0; do echo $$ >"$group/cgroup.procs"; done
		exec unshare --net --mount --pid --uts --ipc --cgroup --fork --kill-child --mount-proc bash testdata/machine/boot.sh "$@"`
	args := []string{
		"-ec", script, strings.Join(m.cgroups, " "), m.dir + "/disk", m.dir + "/root", strings.Join(hierarchies, " "), strings.Join(m.binds, " "),
	}
	var err error
	m.process, err = child.Start(exec.Command("sh", append(args, init...)...))
	check(m.t, err)
	check(m.t, m.process.Ready(m.t.Context(), func() bool {
		children, _ := os.ReadFile(fmt.Sprintf("/proc/%d/task/%[1]d/children", m.process.PID())) // At first there are none.
		m.pid = strings.TrimSpace(string(children))
		_, err := os.Stat(m.file("/run/booted"))
		return err == nil
	}))
	m.server = &http.Server{Handler: m.origin, ReadHeaderTimeout: time.Minute}
	go func(server *http.Server, listener net.Listener) { _ = server.Serve(listener) }(m.server, m.listen(":9000")) // It ends with Close.
}

// listen listens in the machine's network.
func (m *machine) listen(address string) (listener net.Listener) {
	namespace, err := os.Open("/proc/" + m.pid + "/ns/net")
	check(m.t, err)
	defer namespace.Close()
	done := make(chan struct{})
	go func() {
		defer close(done)
		runtime.LockOSThread() // The thread ends with the goroutine.
		err = unix.Setns(int(namespace.Fd()), unix.CLONE_NEWNET)
		if err == nil {
			listener, err = net.Listen("tcp4", address)
		}
	}()
	<-done
	check(m.t, err)
	return listener
}

// halt ends every process, mount and cgroup of the machine.
func (m *machine) halt() {
	if m.process != nil {
		m.process.Kill()
		if m.server != nil {
			m.server.Close()
		}
		eventually(m.t, "the machine has stopped", func() bool {
			tasks, _ := os.ReadFile(m.cgroups[0] + "/cgroup.procs") // Its init ends last.
			_, err := os.Stat(m.file("/"))
			return len(tasks) == 0 && err != nil
		})
		m.process = nil
	}
	for _, group := range m.cgroups {
		eventually(m.t, group+" is removed", func() bool { return removeCgroup(group) == nil })
	}
	m.cgroups = nil
}

// file gives the host's path of one of the machine's files.
func (m *machine) file(path string) string { return "/proc/" + m.pid + "/root" + path }

func (m *machine) write(path, text string) {
	m.t.Helper()
	check(m.t, os.MkdirAll(filepath.Dir(m.file(path)), 0o755))
	check(m.t, os.WriteFile(m.file(path), []byte(text), 0o644))
}

// try runs a shell script in the machine, and gives what it printed.
func (m *machine) try(script string, args ...string) (string, error) {
	ctx, cancel := context.WithTimeout(context.Background(), 3*time.Minute)
	defer cancel()
	enter := []string{"--target", m.pid, "--mount", "--net", "--pid", "--uts", "--ipc", "--root", "--wd", "/bin/bash", "-eo", "pipefail", "-c"}
	cmd := exec.CommandContext(ctx, "nsenter", slices.Concat(enter, []string{script, "bash"}, args)...)
	cmd.Env = []string{"PATH=" + m.path, "HOME=/root", "KUBECONFIG=/harness/kubeconfig.yaml"}
	cmd.WaitDelay = time.Second
	out, err := cmd.CombinedOutput()
	return strings.TrimSpace(string(out)), err
}

func (m *machine) run(script string, args ...string) string {
	m.t.Helper()
	out, err := m.try(script, args...)
	if err != nil {
		m.t.Fatalf("%s %q: %v\n%s", script, args, err, out)
	}
	return out
}

// expect checks that a script prints something that begins with want.
func (m *machine) expect(want, script string, args ...string) {
	m.t.Helper()
	if got := m.run(script, args...); !strings.HasPrefix(got, want) || want == "" && got != "" {
		m.t.Errorf("%s %q printed %q; want %q", script, args, got, want)
	}
}

// await repeats a script until it succeeds. The limit ends a hang, and measures nothing.
func (m *machine) await(what, script string, args ...string) string {
	m.t.Helper()
	for deadline := time.Now().Add(150 * time.Second); ; time.Sleep(500 * time.Millisecond) {
		out, err := m.try(script, args...)
		if err == nil {
			m.t.Log(time.Now().Format(time.TimeOnly), what)
			return out
		}
		if time.Now().After(deadline) {
			m.t.Fatalf("gave up waiting until %s: %v\n%s", what, err, out)
		}
	}
}

// showOnFailure logs what a script prints at the end of a test that has failed.
func (m *machine) showOnFailure(script string) {
	m.t.Cleanup(func() {
		if m.t.Failed() && m.process != nil {
			out, _ := m.try("set +e; " + script) // Whatever it gives may help.
			m.t.Logf("the machine's init printed:\n%s\nand its state is:\n%s", tail(m.process.Log()), out)
		}
	})
}
