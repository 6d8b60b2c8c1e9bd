package launch

// Where engines keep what they compile, and which of that is worth keeping.

import (
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"time"
)

// A variable points one cache at a folder of the start cache.
type variable struct{ name, folder string }

const (
	bytecodeFolder = "bytecode"
	tempFolder     = "tmp"
)

var allVariables = []variable{
	{"VLLM_CACHE_ROOT", "vllm"},
	{"SGLANG_CACHE_DIR", "sglang"},
	{"TORCHINDUCTOR_CACHE_DIR", "inductor"},
	{"TORCH_EXTENSIONS_DIR", "torch-extensions"},
	{"TRITON_CACHE_DIR", "triton"},
	{"FLASHINFER_WORKSPACE_BASE", "flashinfer"},
	{"FLASHINFER_CUBIN_DIR", "flashinfer-cubins"},
	{"DG_JIT_CACHE_DIR", "deepgemm"},
	{"CUDA_CACHE_PATH", "cuda"},
	{"TILELANG_CACHE_DIR", "tilelang"},
	{"CUTE_DSL_CACHE_DIR", "cute"},
	{"STOKE_START_CACHE", "other"}, // For any other engine.
	{"PYTHONPYCACHEPREFIX", bytecodeFolder},
	{"TMPDIR", tempFolder}, // Inductor's precompiled headers go there, whatever its own variable says.
}

// freeVariables gives those that the user has not set. A folder for bytecode hides what the image
// has, so there is none if the image has enough, or if Python is told to write none.
func freeVariables(found software) []variable {
	leavesBytecode := found.hasBytecode || os.Getenv("PYTHONDONTWRITEBYTECODE") != ""
	return slices.DeleteFunc(slices.Clone(allVariables), func(v variable) bool {
		return os.Getenv(v.name) != "" || v.folder == bytecodeFolder && leavesBytecode
	})
}

func settings(variables []variable, dir string) (env []string) {
	for _, v := range variables {
		env = append(env, v.name+"="+filepath.Join(dir, v.folder))
	}
	return env
}

func makeFolders(variables []variable, dir string) error {
	for _, v := range variables {
		if err := os.MkdirAll(filepath.Join(dir, v.folder), 0o700); err != nil {
			return err
		}
	}
	return nil
}

// EmptyCaches gives the settings that put a command's caches in an empty folder, as a new container has them.
func EmptyCaches(command []string, dir string) ([]string, error) {
	variables := freeVariables(inspect("/", command))
	return settings(variables, dir), makeFolders(variables, dir)
}

// isWorthKeeping judges a path in the start cache.
func isWorthKeeping(rel string, isFolder bool) bool {
	top, rest, _ := strings.Cut(rel, "/")
	name := path.Base(rel)
	switch {
	case top == tempFolder && rest != "" && !strings.HasPrefix(rest, "torchinductor_"):
		return false
	case isFolder:
		return true
	case top == bytecodeFolder:
		return isSafeBytecode(rest)
	}
	return name != "lock" && path.Ext(name) != ".lock" // PyTorch waits for ever on one that was left behind.
}

// fixedTimesEnd is later than the times that reproducible images give to all of their files.
var fixedTimesEnd = time.Date(2001, 1, 1, 0, 0, 0, 0, time.UTC)

// isSafeBytecode reports whether stale bytecode would be noticed. The key covers installed packages. For other
// code, Python goes by the source's size and time, which proves nothing if that time never changes.
func isSafeBytecode(rel string) bool {
	if strings.Contains(rel, "-packages/") || strings.Contains(rel, "lib/python3") {
		return true
	}
	module, _, _ := strings.Cut(path.Base(rel), ".")
	source, err := os.Stat(path.Join("/", path.Dir(rel), module+".py"))
	return err == nil && source.ModTime().After(fixedTimesEnd)
}

func isBytecode(rel string) bool { return strings.HasPrefix(rel, bytecodeFolder+"/") }
