package launch

import (
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"
)

const (
	packages = "venv/lib/python3.12/site-packages/"
	gpu      = "sys/bus/pci/drivers/nvidia/0000:01:00.0/device"
)

// machine makes the files of one. An empty text removes a file.
func machine(t *testing.T, root string, changes map[string]string) {
	files := map[string]string{
		"etc/os-release": "debian", "var/lib/dpkg/status": "gcc 12", "sys/module/nvidia/version": "570.1", gpu: "0x2330",
		"proc/cpuinfo":    "processor: 0\nmodel\t: 85\ncpu MHz: 2000\nflags\t: avx2\n\nprocessor: 1\n",
		"venv/bin/python": "an interpreter", "venv/bin/vllm": "#!" + root + "/venv/bin/python\n", "serve.py": "pass",
		packages + "torch-2.8.dist-info/RECORD": "a,sha256=1", packages + "torch/__init__.py": "pass",
	}
	maps.Copy(files, changes)
	if err := os.RemoveAll(root); err != nil {
		t.Fatal(err)
	}
	for name, text := range files {
		path := filepath.Join(root, name)
		if text != "" && (os.MkdirAll(filepath.Dir(path), 0o700) != nil || os.WriteFile(path, []byte(text), 0o700) != nil) {
			t.Fatal("cannot write", path)
		}
	}
}

func TestTheKeyFollowsTheSoftwareAndTheHardware(t *testing.T) {
	root := t.TempDir() + "/[root]"
	t.Setenv("PATH", root+"/venv/bin")
	keyOn := func(changes map[string]string) string {
		machine(t, root, changes)
		opts := &Options{Command: []string{"vllm", root + "/serve.py"}}
		return keyOf(opts, inspect(root, opts.Command), nil)
	}
	usual := keyOn(nil)
	for name, changes := range map[string]map[string]string{
		"another GPU":         {gpu: "0x20b2"},
		"no GPU":              {gpu: ""},
		"another driver":      {"sys/module/nvidia/version": "570.2"},
		"another CUDA":        {"usr/lib/x86_64-linux-gnu/libcuda.so.580.1": "x"},
		"another processor":   {"proc/cpuinfo": "model\t: 85\nflags\t: avx2 avx512f\n"},
		"another system":      {"etc/os-release": "ubuntu"},
		"another compiler":    {"var/lib/dpkg/status": "gcc 13"},
		"another Python":      {"venv/bin/python": "an interprete2"},
		"a rebuilt package":   {packages + "torch-2.8.dist-info/RECORD": "a,sha256=2"},
		"one more package":    {packages + "triton-3.dist-info/RECORD": "b"},
		"one more from conda": {"venv/conda-meta/mkl-2025.json": "{}"},
		"another script":      {"serve.py": "fail"},
	} {
		if keyOn(changes) == usual {
			t.Errorf("%s has the same key", name)
		}
	}
	for name, changes := range map[string]map[string]string{
		"a new copy":             nil,
		"more of the same GPU":   {strings.Replace(gpu, ":01:", ":02:", 1): "0x2330"},
		"the GPU in a new slot":  {gpu: "", strings.Replace(gpu, ":01:", ":02:", 1): "0x2330"},
		"a processor that idles": {"proc/cpuinfo": "processor: 0\nmodel\t: 85\ncpu MHz: 800\nflags\t: avx2\n"},
	} {
		if keyOn(changes) != usual {
			t.Errorf("%s has another key", name)
		}
	}
}

func TestTheKeyFollowsTheCommandButNotItsAddress(t *testing.T) {
	key := func(line string) string { return keyOf(&Options{Command: strings.Fields(line)}, software{}, nil) }
	usual := key("vllm serve {} --dtype half")
	if key("vllm serve {} --port 8001 --dtype half --host=10.0.0.2") != usual || key("vllm serve {} --dtype float") == usual {
		t.Error("the key is wrong")
	}
}

func TestBytecodeIsLeftToAnImageThatHasIt(t *testing.T) {
	root := t.TempDir() + "/root"
	t.Setenv("PATH", root+"/venv/bin")
	t.Setenv("PYTHONPYCACHEPREFIX", "")
	t.Setenv("PYTHONDONTWRITEBYTECODE", "")
	keepsBytecode := func(changes map[string]string) bool {
		machine(t, root, changes)
		return slices.ContainsFunc(freeVariables(inspect(root, []string{"vllm"})), func(v variable) bool { return v.folder == bytecodeFolder })
	}
	compiled := map[string]string{packages + "torch/__pycache__/a.pyc": "x"}
	if !keepsBytecode(nil) || keepsBytecode(compiled) {
		t.Error("the image's bytecode is judged wrongly")
	}
	compiled[packages+"vllm/__init__.py"] = "pass"
	if !keepsBytecode(compiled) {
		t.Error("half of the packages have none")
	}
	t.Setenv("PYTHONDONTWRITEBYTECODE", "1")
	if keepsBytecode(nil) {
		t.Error("a folder that stays empty would hide the standard library's")
	}
}

func TestWhatIsWorthKeeping(t *testing.T) {
	app := t.TempDir()
	machine(t, app, map[string]string{"fixed.py": "pass"})
	if err := os.Chtimes(app+"/fixed.py", time.Time{}, time.Unix(1, 0)); err != nil {
		t.Fatal(err)
	}
	for path, want := range map[string]bool{
		"inductor/a/k.so": true, "inductor/locks/k.lock": false, "torch-extensions/op/lock": false,
		"tmp/upload": false, "tmp/torchinductor_root/precompiled_headers/h.gch": true,
		"bytecode/usr/lib/python3.12/os.cpython-312.pyc": true,
		"bytecode" + app + "/serve.cpython-312.pyc":      true,
		"bytecode" + app + "/fixed.cpython-312.pyc":      false,
	} {
		if isWorthKeeping(path, false) != want {
			t.Errorf("%s: want %v", path, want)
		}
	}
}

func TestWithModel(t *testing.T) {
	got := WithModel([]string{"{}", "--model={}/w", "serve {}", `{"a": {}}`}, "/models/m")
	if want := []string{"/models/m", "--model=/models/m/w", "serve /models/m", `{"a": {}}`}; !slices.Equal(got, want) {
		t.Errorf("got %q", got)
	}
	got = WithModel([]string{"--model={}", `--overrides={"a": {}, "b": "c=d"}`, `{"a": "b=", "c": {}}`}, "/models/m")
	if want := []string{"--model=/models/m", `--overrides={"a": {}, "b": "c=d"}`, `{"a": "b=", "c": {}}`}; !slices.Equal(got, want) {
		t.Errorf("got %q", got)
	}
}
