//go:build real

package e2e

import (
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"stoke.dev/stoke/internal/sim/hubstub"
	"stoke.dev/stoke/internal/sim/synth"
)

// folderAsModel reads all the files under a folder.
func folderAsModel(t *testing.T, dir string) synth.Model {
	files := synth.Model{}
	check(t, fs.WalkDir(os.DirFS(dir), ".", func(name string, d fs.DirEntry, err error) error {
		if err != nil || d.IsDir() {
			return err
		}
		data, err := os.ReadFile(filepath.Join(dir, name))
		files[name] = text(string(data))
		return err
	}))
	return files
}

// useHubForLlama points llama.cpp, with an empty cache, at a server of the test's.
func useHubForLlama(t *testing.T, endpoint, token string) (cache string) {
	cache = scratch(t)
	useHub(t, endpoint, token)
	t.Setenv("MODEL_ENDPOINT", endpoint)
	t.Setenv("LLAMA_CACHE", cache)
	return cache
}

// llamaCompletes runs llama.cpp again when it exits before all is printed, as it can on a busy machine.
func llamaCompletes(t *testing.T, flags ...string) (out string) {
	flags = append(strings.Fields("-p hello -n 8 --temp 0 -no-cnv -t 2"), flags...)
	for try := 0; try < 5 && !strings.HasSuffix(out, "\n\n"); try++ {
		out = program(t, "llama-completion", flags...)
	}
	return out
}

func TestRealLlamaCppDownloadsFromTheDaemon(t *testing.T) {
	local, repo := scratch(t), scratch(t)
	program(t, "python", "testdata/make_models.py", local)
	program(t, "llama-quantize", local+"/gguf/tiny.gguf", repo+"/tiny-Q8_0.gguf", "Q8_0")
	program(t, "llama-gguf-split", "--split-max-tensors", "20", local+"/gguf/tiny.gguf", repo+"/tiny-F16")
	wants := map[string]string{
		"Q8_0": llamaCompletes(t, "--offline", "-m", repo+"/tiny-Q8_0.gguf"),
		"F16":  llamaCompletes(t, "--offline", "-m", local+"/gguf/tiny.gguf"),
	}
	files := folderAsModel(t, repo)
	origin, hub := newOrigin(t), hubstub.Start(t)
	origin.PutModel("org/name", files)
	hub.Commit("org/name", "main", files)

	reader := "hf_" + strings.Repeat("0a", 32)
	flags := []string{"--no-mount", "--reader-token-file", tokenFile(t, reader)}
	for source, n := range map[string]*node{"s3": newNode(t, origin.URL, flags...), "hf": hubNode(t, hub, flags...)} {
		url := n.listen()
		n.start()
		for quantisation, want := range wants {
			t.Run(quantisation+" from "+source, func(t *testing.T) {
				useHubForLlama(t, url, reader)
				got := llamaCompletes(t, "-hf", "org/name:"+quantisation)
				if got != want || len(strings.TrimSpace(want)) <= len("hello") {
					t.Errorf("got %q; want %q", got, want)
				}
			})
		}
	}

	t.Run("a projector", func(t *testing.T) {
		projector := synth.Noise(MiB, 1)
		origin.PutModel("org/vision", synth.Model{"tiny-Q8_0.gguf": files["tiny-Q8_0.gguf"], "mmproj-F16.gguf": projector})
		_, url := hubOverS3(t, origin)
		cache := useHubForLlama(t, url, "")
		llamaCompletes(t, "-hf", "org/vision:Q8_0")
		found, _ := filepath.Glob(cache + "/models--org--vision/snapshots/*/mmproj-F16.gguf")
		if len(found) != 1 {
			t.Fatalf("the client has the projectors %q", found)
		}
		check(t, compareFile(found[0], projector))
	})

	t.Run("a token that it will not send", func(t *testing.T) {
		_, url := hubOverS3(t, origin, "--reader-token-file", tokenFile(t, "reader"))
		useHubForLlama(t, url, "reader")
		out, err := exec.CommandContext(t.Context(), "llama-completion", "-hf", "org/name:Q8_0", "-n", "1").CombinedOutput()
		if err == nil || !strings.Contains(string(out), "hf_$(openssl rand -hex 32)") {
			t.Errorf("got %v, and no fix in:\n%s", err, out)
		}
	})
}

func TestRealHubCallsAndCacheVerify(t *testing.T) {
	local, origin := scratch(t), newOrigin(t)
	program(t, "python", "testdata/make_hub_models.py", local)
	files := folderAsModel(t, local+"/text")
	origin.PutModel("org/text", files)
	origin.SetFault(statingSHA256(synth.Model{"model.safetensors": files["model.safetensors"]}, nil))
	for i := range 1500 {
		origin.Put(fmt.Sprint("org/many/", i), text(""))
	}
	_, url := hubOverS3(t, origin, "--reader-token-file", tokenFile(t, "reader"))
	useHub(t, url, "reader")
	t.Setenv("HF_HUB_DISABLE_UPDATE_CHECK", "1")

	t.Run("calls", func(t *testing.T) { program(t, "python", "testdata/hub_calls.py", local) })
	t.Run("verify", func(t *testing.T) {
		program(t, "hf", "download", "org/text")
		program(t, "hf", "cache", "verify", "org/text", "--fail-on-missing-files")
	})
}

// The client resumes a body that was cut, by which time the daemon has a right copy.
func TestRealHubClientKeepsNoDamagedFile(t *testing.T) {
	file, dir := synth.Noise(24*MiB, 1), scratch(t)
	var fetches atomic.Int64
	_, url := hubOverChecksums(t, "s3", file, damagingFirstByte(func() bool { return fetches.Add(1) == 1 }))
	useHub(t, strings.TrimSuffix(url, "/org/m/resolve/main/w"), "")
	t.Setenv("HF_HUB_DISABLE_UPDATE_CHECK", "1")
	t.Setenv("HF_HUB_DISABLE_TELEMETRY", "1")
	t.Setenv("HF_HUB_OFFLINE", "0")
	args := []string{"download", "org/m", "w", "--local-dir", dir}
	out, err := exec.CommandContext(t.Context(), needProgram(t, "hf", fromTools), args...).CombinedOutput()
	if err == nil || !strings.Contains(string(out), "from its start") {
		t.Fatalf("got %v, and no fix in:\n%s", err, out)
	}
	program(t, "hf", args...)
	check(t, compareFile(dir+"/w", file))
}
