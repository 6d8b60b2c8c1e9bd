//go:build real && cgo

package gpuload

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"
)

func TestRealHeaderAgrees(t *testing.T) {
	var include string
	for _, bin := range filepath.SplitList(os.Getenv("PATH")) {
		if found, _ := filepath.Glob(filepath.Dir(bin) + "/targets/*/include/cuda.h"); len(found) > 0 {
			include = filepath.Dir(found[0])
		}
	}
	if include == "" {
		t.Fatal("this test needs NVIDIA's cuda.h, from `make test-real`")
	}
	run := func(flags string) string {
		out, err := exec.Command("sh", "-c", `cc $1 -o "$0" testdata/abi.c && "$0"`, t.TempDir()+"/abi", flags).CombinedOutput()
		if err != nil {
			t.Fatalf("%v\n%s", err, out)
		}
		return string(out)
	}
	if ours, theirs := run(""), run("-DSTOKE_REAL_CUDA_H -I"+include); ours != theirs {
		t.Errorf("Stoke declares\n%s\nand cuda.h\n%s", ours, theirs)
	}
}
