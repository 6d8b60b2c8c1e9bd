//go:build real

package e2e

import (
	"encoding/json"
	"os"
	"strings"
	"testing"
)

// A realLayout is a folder that its own library wrote.
type realLayout struct {
	name    string
	leftOut []string // What a pull must leave out, by the ends of the paths.
	hubID   bool     // Its loader takes one.
}

var realLayouts = []realLayout{
	{"transformers", []string{"pytorch_model.bin", "onnx/model.onnx", "onnx/model.onnx_data"}, true},
	{"sentence-transformers", nil, true},
	{"diffusers", []string{".fp16.safetensors", "unet/diffusion_pytorch_model.bin", "vqvae/diffusion_pytorch_model.bin"}, true},
	{"peft", []string{"checkpoint-10/README.md", "checkpoint-10/adapter_config.json", "checkpoint-10/adapter_model.safetensors"}, true},
	{"onnx", nil, false},
	{"models--org--name", nil, false},
}

// loadLayouts takes pairs of a layout and a path or an id, and gives a digest of each one's output.
func loadLayouts(t *testing.T, jobs [][2]string) (outputs []string) {
	list, err := json.Marshal(jobs)
	check(t, err)
	check(t, json.Unmarshal([]byte(program(t, "python-libraries", "testdata/layouts.py", "load", string(list))), &outputs))
	return outputs
}

func TestRealLoadersOpenEachLayoutWithoutItsSource(t *testing.T) {
	server, local, picture := startSeaweed(t), scratch(t), scratch(t)+"/picture.ppm"
	models := local + "/org"
	program(t, "python-libraries", "testdata/layouts.py", "make", models)
	program(t, "python", "testdata/make_models.py", models)
	program(t, "python", "testdata/make_projector.py", models+"/gguf/mmproj-F16.gguf", picture)
	// No server of theirs can be had, so these two are checked by their files.
	shell(t, `cd "$1"; rm -r llama odd split
		mkdir -p triton/1 mlflow/data; cp onnx/* triton/1; cp transformers/pytorch_model.bin mlflow/data/model.pth
		echo 'backend: "onnxruntime"' >triton/config.pbtxt; echo 'flavors: {pytorch: {model_data: data}}' >mlflow/MLmodel`, models)
	server.upload(local)

	n := newNode(t, server.url, "--read-timeout", "5s")
	useHub(t, n.listen(), "")
	n.start()
	paths := map[string][]string{} // Under the mount: plain, and by revision.
	for _, l := range append(realLayouts, realLayout{name: "gguf"}, realLayout{name: "triton"}, realLayout{name: "mlflow"}) {
		before := n.status().Origin.Bytes
		pulled := n.pull("org/"+l.name, "--pin")
		if n.status().Origin.Bytes-before != pulled.TotalBytes || len(pulled.LeftOut) != len(l.leftOut) {
			t.Errorf("the pull of %s gave %+v", l.name, pulled)
		}
		for _, end := range l.leftOut {
			if !strings.Contains(leftOut(pulled), end+":") {
				t.Errorf("the pull of %s took %s", l.name, end)
			}
		}
		paths[l.name] = []string{n.path("org/" + l.name), n.path("org/" + l.name + "@" + pulled.Revision)}
	}
	server.process.Kill()
	n.stop()
	n.start()

	t.Run("Python loaders", func(t *testing.T) {
		var jobs [][2]string
		for _, l := range realLayouts {
			names := append([]string{models + "/" + l.name}, paths[l.name]...)
			if l.hubID {
				names = append(names, "org/"+l.name)
			}
			for _, name := range names {
				jobs = append(jobs, [2]string{l.name, name})
			}
		}
		outputs := loadLayouts(t, jobs)
		fromLocalFiles := map[string]string{}
		for i, job := range jobs {
			if strings.HasPrefix(job[1], models) {
				fromLocalFiles[job[0]] = outputs[i]
			} else if outputs[i] != fromLocalFiles[job[0]] {
				t.Errorf("%s gives another output than its local files", job[1])
			}
		}
		for name, endpoint := range map[string]string{"offline": "", "with the Hub API": os.Getenv("HF_ENDPOINT")} {
			t.Run("by id from the mount, "+name, func(t *testing.T) { loadEachLayoutByID(t, n, endpoint, fromLocalFiles) })
		}
	})
	t.Run("llama.cpp with a projector", func(t *testing.T) {
		describe := func(model ...string) string {
			flags := strings.Fields("-p hello -n 8 --temp 0 -t 2 --chat-template vicuna --image " + picture)
			return strings.TrimSpace(program(t, "llama-mtmd-cli", append(flags, model...)...))
		}
		inFolder := func(dir string) string {
			return describe("--offline", "-m", dir+"/tiny.gguf", "--mmproj", dir+"/mmproj-F16.gguf")
		}
		want := inFolder(models + "/gguf")
		if want == "" {
			t.Fatal("the model says nothing")
		}
		useHubForLlama(t, os.Getenv("HF_ENDPOINT"), "")
		for i, got := range []string{inFolder(paths["gguf"][0]), inFolder(paths["gguf"][1]), describe("-hf", "org/gguf")} {
			if got != want {
				t.Errorf("way %d gives %q; want %q", i, got, want)
			}
		}
	})
	t.Run("Triton and MLflow", func(t *testing.T) {
		for _, name := range []string{"triton", "mlflow"} {
			for _, path := range paths[name] {
				shell(t, `diff -r "$1" "$2"`, models+"/"+name, path)
			}
		}
	})
}
