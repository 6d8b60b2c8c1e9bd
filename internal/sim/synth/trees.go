package synth

import (
	"encoding/json"
	"fmt"
	"maps"
	"math/rand/v2"
	"path"
	"slices"
)

// A treeMaker adds files to a random model folder.
type treeMaker struct {
	*rand.Rand
	files Model
}

// RandomTree gives a small model folder of the kinds that people keep, with alternatives,
// nested models and rubbish. Each file of weights holds one tensor that is named for its
// path, whatever its format claims to be. Some trees are broken or ambiguous.
func RandomTree(rng *rand.Rand) Model {
	m := &treeMaker{rng, Model{}}
	switch m.IntN(8) {
	case 0:
		m.text("model_index.json")
		m.some(func() { m.folder("unet", 0) }, func() { m.folder("vae", 0) }, func() { m.weights("sd.safetensors") })
		m.folder("text_encoder", 0)
	case 1:
		m.text("modules.json", "1_Pooling/config.json")
		m.folder("", 1)
		m.folder("2_Dense", 0)
	case 2:
		m.files["refs/main"] = Bytes([]byte(m.pick("aaa", "bbb")))
		m.folder("snapshots/aaa", 1)
		m.folder("snapshots/bbb", 0)
	case 3:
		m.text(m.pick("config.pbtxt", "MLmodel"))
		m.folder("1", 1)
	default:
		m.folder("", 2)
	}
	return m.files
}

func (m *treeMaker) pick(options ...string) string { return options[m.IntN(len(options))] }

// some does each step one time in three.
func (m *treeMaker) some(steps ...func()) {
	for _, step := range steps {
		if m.IntN(3) == 0 {
			step()
		}
	}
}

func (m *treeMaker) text(names ...string) {
	for _, name := range names {
		m.files[name] = Bytes([]byte("{}"))
	}
}

func (m *treeMaker) weights(name string) {
	tensors := []Tensor{{Name: name[max(0, len(name)-60):], Shape: []int64{2, 4}}}
	if path.Ext(name) == ".gguf" {
		m.files[name] = GGUF(tensors, 1, 0, 1, m.Uint64())
	} else {
		m.files[name] = Safetensors(tensors, m.Uint64())
	}
}

// shards adds a set with an index. Its shards may have odd names, or be absent.
func (m *treeMaker) shards(dir, stem, ext string) {
	names := []string{stem + "-00001-of-00002" + ext, stem + "-00002-of-00002" + ext}
	if m.IntN(3) == 0 {
		names = []string{"left-" + stem + ext, "right-" + stem + ext}
	}
	shardOf := map[string]string{}
	for i, name := range names {
		shardOf[fmt.Sprint("t", i)] = name
		if m.IntN(12) > 0 {
			m.weights(path.Join(dir, name))
		}
	}
	index, _ := json.Marshal(map[string]any{"weight_map": shardOf}) // Strings always encode.
	m.files[path.Join(dir, stem+ext+".index.json")] = Bytes(index)
}

func (m *treeMaker) folder(dir string, depth int) {
	in := func(name string) string { return path.Join(dir, name) }
	one := func(names ...string) func() { return func() { m.weights(in(m.pick(names...))) } }
	if m.IntN(5) > 0 {
		m.text(in("config.json"))
	}
	m.text(in("tokenizer.json"))
	m.some(
		one("model.safetensors"),
		func() { m.shards(dir, m.pick("model", "model", "consolidated"), ".safetensors") },
		func() { m.shards(dir, "pytorch_model", ".bin") },
		one("pytorch_model.bin", "model.fp16.safetensors", "consolidated.safetensors", "tf_model.h5", "heads.safetensors"),
		one("m-Q4_K_M.gguf", "m-00001-of-00002.gguf", "Q8_0/m-Q8_0.gguf"),
		one("m-Q8_0.gguf", "mmproj-F16.gguf", "optimizer.safetensors", "adapter_model.safetensors"),
		one("model.onnx", "onnx/model.onnx", "original/consolidated.00.pth", "weights.bin"),
		func() {
			m.text(in(m.pick("README.md", ".DS_Store", "._model.safetensors", "data/x.csv", "trainer_state.json")))
		},
	)
	if depth == 0 {
		return
	}
	m.some(
		func() { m.folder(in(m.pick("checkpoint-10", "draft", "vision")), depth-1) },
		func() {
			m.text(in("adapters/a/adapter_config.json"))
			m.weights(in("adapters/a/adapter_model.safetensors"))
		},
	)
}

// Names gives the paths of a model's files, sorted.
func (m Model) Names() []string { return slices.Sorted(maps.Keys(m)) }
