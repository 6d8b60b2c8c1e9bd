package launch

// What a start cache depends on. It is found from files alone, since to ask Python or the driver would take seconds.

import (
	"bufio"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"

	"github.com/cespare/xxhash/v2"
)

// keyOf digests all that this side knows of. The daemon adds the revision and the caller.
func keyOf(opts *Options, found software, variables []variable) string {
	base := userFolder(opts.tempDir) // Engines write it into their caches, and the pods of one namespace may differ in it.
	sum := sha256.Sum256(fmt.Appendf(nil, "%q %q %q %q %q", withoutAddress(opts.Command), opts.key, base, variables, found.facts))
	return hex.EncodeToString(sum[:])
}

// withoutAddress drops a server's host and port, which differ between replicas and change nothing that is compiled.
func withoutAddress(command []string) (rest []string) {
	for i := 0; i < len(command); i++ {
		flag, _, hasValue := strings.Cut(command[i], "=")
		switch {
		case flag != "--port" && flag != "--host":
			rest = append(rest, command[i])
		case !hasValue:
			i++
		}
	}
	return rest
}

// software is what a command would run on.
type software struct {
	facts       []string
	hasBytecode bool // Its Python packages come with theirs.
}

// These tell one image or machine from another. Of some the content counts, and of the others only the name.
var (
	telltaleContents = []string{
		"etc/os-release", "var/lib/dpkg/status", "lib/apk/db/installed",
		"sys/module/nvidia/version", "sys/module/amdgpu/version",
		"sys/bus/pci/drivers/nvidia/*:*/device", "sys/bus/pci/drivers/amdgpu/*:*/device",
	}
	telltaleNames = []string{"usr/lib/*-linux-gnu/libcuda.so.*", "usr/lib64/libcuda.so.*", "usr/local/nvidia/lib64/libcuda.so.*"}
)

// inspect looks at the machine whose files lie under root.
func inspect(root string, command []string) software {
	facts := []string{runtime.GOARCH, processorOf(filepath.Join(root, "proc/cpuinfo"))}
	for _, pattern := range telltaleContents {
		var contents []string // Without their paths: the same GPUs in other slots are no other machine.
		for _, path := range glob(root, pattern) {
			contents = append(contents, digestOf(path))
		}
		slices.Sort(contents)
		facts = append(facts, fmt.Sprint(slices.Compact(contents)))
	}
	for _, pattern := range telltaleNames {
		for _, path := range glob(root, pattern) {
			facts = append(facts, filepath.Base(path))
		}
	}

	program, _ := exec.LookPath(command[0]) // Its start will say so if there is none.
	facts = append(facts, program, digestOf(program))
	for _, arg := range command[1:] {
		if isScript := strings.HasSuffix(arg, ".py") || strings.HasSuffix(arg, ".sh"); isScript {
			facts = append(facts, digestOf(arg))
		}
	}
	python := findPython(program)
	return software{append(facts, python.facts()...), python.hasBytecode()}
}

// glob matches a pattern in a folder whose own name is no pattern.
func glob(dir, pattern string) []string {
	escaped := strings.NewReplacer(`\`, `\\`, "*", `\*`, "?", `\?`, "[", `\[`).Replace(dir)
	paths, _ := filepath.Glob(filepath.Join(escaped, pattern)) // Each pattern is well formed.
	return paths
}

// digestedBytes is how much of a file is read. A larger one is a program, whose start has its build's ID.
const digestedBytes = 4 << 20

// digestOf is empty for what is not a file that can be read.
func digestOf(path string) string {
	info, err := os.Stat(path)
	if err != nil || !info.Mode().IsRegular() {
		return ""
	}
	file, err := os.Open(path)
	if err != nil {
		return ""
	}
	defer file.Close()
	hash := xxhash.New()
	_, _ = io.CopyN(hash, file, digestedBytes) // It is usually shorter.
	return fmt.Sprintf("%d:%x", info.Size(), hash.Sum64())
}

// processorOf gives the first processor's model and instructions. Kernels for a CPU are compiled for exactly those.
func processorOf(cpuinfo string) string {
	file, err := os.Open(cpuinfo)
	if err != nil {
		return ""
	}
	defer file.Close()
	var found []string
	for lines := bufio.NewScanner(file); lines.Scan() && lines.Text() != ""; {
		name, value, _ := strings.Cut(lines.Text(), ":")
		if slices.Contains([]string{"cpu family", "model", "flags", "CPU part", "Features"}, strings.TrimSpace(name)) {
			found = append(found, value)
		}
	}
	return strings.Join(found, ";")
}
