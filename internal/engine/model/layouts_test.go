package model

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
)

// A realTree has the names and rough sizes of a folder that people keep. A file that a
// plain pull leaves out has the reason before its name. One that a pull takes, but a read
// of the weights does not prefetch, has "pull>".
type realTree struct {
	layout, files string
	checkpoint    string // What the bare name attaches.
	facts         Facts
}

var realTrees = map[string]realTree{
	"Llama with its original weights": {layout: "transformers", checkpoint: "model.safetensors", files: `
		.gitattributes LICENSE README.md:44K config.json generation_config.json tokenizer.json:9M tokenizer_config.json:55K
		model-00001-of-00002.safetensors:5G model-00002-of-00002.safetensors:1G model.safetensors.index.json:24K
		format>original/consolidated.00.pth:6G format>original/params.json format>original/tokenizer.model:2M
		sidecar>.DS_Store:6K sidecar>._model-00001-of-00002.safetensors:4K sidecar>.cache/huggingface/download/config.json.metadata`},
	"BERT in every format": {layout: "transformers", checkpoint: "model.safetensors", files: `
		config.json vocab.txt:226K model.safetensors:420M format>pytorch_model.bin:420M format>tf_model.h5:511M
		format>flax_model.msgpack:417M format>rust_model.ot:509M format>model.onnx:507M
		format>coreml/fill-mask/float32_model.mlpackage/Manifest.json
		format>coreml/fill-mask/float32_model.mlpackage/Data/com.apple.CoreML/weights/weight.bin:507M`},
	"Whisper in two precisions": {layout: "transformers", checkpoint: "model.safetensors", files: `
		config.json model.safetensors:3G precision>model.fp32-00001-of-00002.safetensors:5G precision>model.fp32-00002-of-00002.safetensors:1G
		precision>model.safetensors.index.fp32.json format>pytorch_model.bin:3G format>pytorch_model.fp32-00001-of-00001.bin:6G`},
	"a trainer's output": {layout: "transformers", checkpoint: "model.safetensors", files: `
		config.json model.safetensors:2G training_args.bin:5K training>trainer_state.json training>optimizer.pt:4G training>scheduler.pt:1K
		training>rng_state_0.pth:14K training>runs/May01/events.out.tfevents.1714.host.0:9K
		training>checkpoint-500/config.json training>checkpoint-500/model.safetensors:2G training>checkpoint-500/optimizer.pt:4G
		training>global_step10/mp_rank_00_model_states.pt:2G
			adapter>adapters/a/adapter_config.json adapter>adapters/a/adapter_model.safetensors:80M`},
	"a speech model with a codec of its own": {layout: "transformers", checkpoint: "model.safetensors", files: `
		config.json model.safetensors:2G speakers.pt:250K pull>vocoder.pth:300M pull>voices.tar:900M
		pull>speech_tokenizer/config.json pull>speech_tokenizer/model.safetensors:650M format>speech_tokenizer/pytorch_model.bin:650M`},
	"a model with its adapter beside it": {layout: "transformers", checkpoint: "pytorch_model.bin", files: `
		config.json pytorch_model.bin:2G adapter_config.json adapter_model.safetensors:20M`},
	"shards beside a single file": {layout: "transformers", checkpoint: "model.safetensors (unindexed)", files: `
		config.json model.safetensors:2G pull>model-00001-of-00002.safetensors:1G pull>model-00002-of-00002.safetensors:1G
		pull>model.safetensors.index.json version>model-00001-of-00003.safetensors:1G`,
		facts: Facts{
			Indexes: map[string][]string{"model.safetensors.index.json": {"model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"}},
		}},
	"shards that count from zero": {layout: "transformers", checkpoint: "model.safetensors", files: `
		config.json model-00000-of-00002.safetensors:4G model-00001-of-00002.safetensors:4G model-00002-of-00002.safetensors:4G
		format>metal/model.bin:13G precision>original/config.json precision>original/model.safetensors:13G`},
	"Stable Diffusion XL": {layout: "diffusers", checkpoint: "pipeline.safetensors", files: `
		model_index.json 01.png:4M scheduler/scheduler_config.json tokenizer/merges.txt:500K format>sd_xl_base_1.0.safetensors:7G
		text_encoder/config.json text_encoder/model.safetensors:490M precision>text_encoder/model.fp16.safetensors:245M
		format>text_encoder/model.onnx:490M format>text_encoder/openvino_model.bin:490M text_encoder/openvino_model.xml:1M
		text_encoder_2/config.json text_encoder_2/model.safetensors:3G
			format>text_encoder_2/model.onnx:1M format>text_encoder_2/model.onnx_data:3G
		unet/config.json unet/diffusion_pytorch_model.safetensors:10G precision>unet/diffusion_pytorch_model.fp16.safetensors:5G
		precision>unet/diffusion_pytorch_model.non_ema.safetensors:10G format>unet/diffusion_flax_model.msgpack:10G
		safety_checker/config.json safety_checker/pytorch_model.bin:1G vae_decoder/config.json vae_decoder/model.onnx:190M
		face/detector.onnx:16M vocoder/model.pt:50M learned_embeds.safetensors:4K`},
	"a multilingual embedding model": {layout: "sentence-transformers", checkpoint: "model.safetensors", files: `
		modules.json config.json sentence_bert_config.json tokenizer.json:9M model.safetensors:2G format>pytorch_model.bin:2G
		1_Pooling/config.json 2_Dense/config.json 2_Dense/model.safetensors:90M format>2_Dense/pytorch_model.bin:90M
		3_Dense/config.json 3_Dense/pytorch_model.bin:2M colbert_linear.pt:2M
		format>onnx/config.json format>onnx/model.onnx:700K format>onnx/model.onnx_data:2G format>onnx/model_qint8_avx512.onnx:500M
		format>onnx/Constant_7_attr__value:64K format>openvino/openvino_model.bin:2G format>openvino/openvino_model.xml`},
	"an embedding model with its transformer in a folder": {layout: "sentence-transformers", files: `
		modules.json config.json 0_Transformer/config.json 0_Transformer/pytorch_model.bin:400M 1_Pooling/config.json
		2_Dense/config.json 2_Dense/model.safetensors:2M`},
	"a LoRA adapter": {layout: "PEFT", checkpoint: "adapter_model.safetensors", files: `
		README.md adapter_config.json adapter_model.safetensors:160M format>adapter_model.bin:160M tokenizer.json:9M
		training>checkpoint-100/adapter_config.json training>checkpoint-100/adapter_model.safetensors:160M
		adapter>other/adapter_config.json adapter>other/adapter_model.safetensors:160M`},
	"an adapter with weights of its own": {layout: "transformers", checkpoint: "adapter_model.safetensors", files: `
		config.json adapter_config.json adapter_model.safetensors:600M new_embeddings.safetensors:1M pull>non_lora_trainables.bin:70M`},
	"a quantised diffusion model and its encoders": {layout: "GGUF", files: `
		flux1-dev-Q4_0.gguf:6G ae.safetensors:300M clip_l.safetensors:240M t5xxl_fp16.safetensors:9G`},
	"a vision GGUF": {layout: "GGUF", checkpoint: "gemma-Q4_K_M.gguf", files: `README.md gemma-Q4_K_M.gguf:2G mmproj-F16.gguf:800M`},
	"a GGUF in a folder, with two projectors": {layout: "GGUF", checkpoint: "gemma-Q8_0/gemma-Q8_0.gguf", files: `
		README.md gemma-Q8_0/gemma-Q8_0-00001-of-00002.gguf:40G gemma-Q8_0/gemma-Q8_0-00002-of-00002.gguf:9G
		pull>mmproj-F16.gguf:800M pull>gemma.mmproj-f32.gguf:2G`},
	"ONNX with external data": {layout: "ONNX", checkpoint: "model.onnx", files: `
		model.onnx:1M weights.bin:2G model.bin:1G onnx__MatMul_8132:200M pull>datasets/train.tar:500M scaler.pkl
		precision>model_quantized.onnx:600M precision>model_fp16.onnx:1M precision>model_fp16.onnx.data:1G`},
	"ONNX in two graphs": {layout: "ONNX", files: `
		config.json onnx/encoder_model.onnx:80M onnx/decoder_model.onnx:200M precision>onnx/decoder_model_quantized.onnx:50M`},
	"a Triton model": {layout: "Triton", checkpoint: "1/model.onnx", files: `config.pbtxt labels.txt 1/model.onnx:100M`},
	"a Triton model whose code picks": {layout: "Triton", files: `
		config.pbtxt 1/model.plan:2G 1/model.onnx:1G 2/model.py 2/model.safetensors:1G 2/pytorch_model.bin:1G
		2/checkpoint-9/model.safetensors:1G sidecar>2/__pycache__/model.cpython-312.pyc`},
	"an MLflow model": {layout: "MLflow", checkpoint: "data/model.pth", files: `
		MLmodel conda.yaml requirements.txt data/model.pth:400M data/pickle_module_info.txt extra_files/table.parquet:300M`},
	"a SavedModel": {layout: "TensorFlow", files: `saved_model.pb:3M variables/variables.index variables/variables.data-00000-of-00001:400M`},
	"a synced cache": {layout: "Hugging Face cache", checkpoint: "snapshots/bbb/model.safetensors", files: `
		refs/main .no_exist/bbb/added_tokens.json duplicate>blobs/5e1f:3G pull>blobs/77aa.incomplete:1G
		version>snapshots/aaa/config.json version>snapshots/aaa/model.safetensors:2G
		snapshots/bbb/config.json snapshots/bbb/model.safetensors:3G format>snapshots/bbb/pytorch_model.bin:3G
		snapshots/bbb/2_Dense/model.safetensors:2M`, facts: Facts{Refs: map[string]string{"refs/main": "bbb\r\n"}}},
	"a synced cache of an adapter": {layout: "Hugging Face cache of one commit",
		checkpoint: "snapshots/aaa/adapter_model.safetensors", files: `
		duplicate>blobs/5e1f:30M snapshots/aaa/adapter_config.json snapshots/aaa/adapter_model.safetensors:30M`},
}

// parse gives the tree, and what is written before each file's name.
func (r realTree) parse() (*Tree, map[string]string) {
	var names []string
	notes := map[string]string{}
	for word := range strings.FieldsSeq(r.files) {
		note, name, hasNote := strings.Cut(word, ">")
		if !hasNote {
			note, name = "", word
		}
		names = append(names, name)
		notes[listing(name)[0].Path] = note
	}
	return Arrange(listing(strings.Join(names, " ")), r.facts), notes
}

func reasonsOf(s Selection) map[string]string {
	reasons := map[string]string{}
	for _, f := range s.Omitted {
		reasons[f.Path] = string(f.Reason)
	}
	return reasons
}

func TestRealTrees(t *testing.T) {
	tested := map[string]bool{}
	for name, real := range realTrees {
		tested[real.layout] = true
		t.Run(name, func(t *testing.T) {
			tree, notes := real.parse()
			pull := tree.Select(Choice{})
			if err := pull.Err(); err != nil || pull.Checkpoint.Name != real.checkpoint || tree.IsCollection() {
				t.Fatalf("the bare name means %q, %v", pull.Checkpoint.Name, err)
			}
			if tree.layout != unmarked && tree.layout.name != real.layout && real.layout != "ONNX" {
				t.Errorf("its layout is %s", tree.layout.name)
			}
			pulled := reasonsOf(pull)
			for file, note := range notes {
				if want := strings.TrimPrefix(note, "pull"); pulled[file] != want {
					t.Errorf("a pull leaves %s out as %q; want %q", file, pulled[file], want)
				}
			}
			if real.checkpoint == "" {
				return
			}
			loaded := reasonsOf(tree.Select(Choice{File: tree.FileOf(pull.Checkpoint), Load: true}))
			for file, note := range notes {
				if (loaded[file] == "") != (note == "") {
					t.Errorf("a load leaves %s out as %q, and it is marked %q", file, loaded[file], note)
				}
			}
		})
	}
	for _, l := range layouts {
		if !tested[l.name] {
			t.Errorf("the layout %s has no real tree", l.name)
		}
	}
}

func globs(t *testing.T, patterns ...string) Globs {
	t.Helper()
	g, err := NewGlobs(patterns)
	if err != nil {
		t.Fatal(err)
	}
	return g
}

func TestChoices(t *testing.T) {
	const base = `config.json tokenizer.json model.safetensors pytorch_model.bin optimizer.pt:1G data/x.json data/big.parquet:1G
		adapters/a/adapter_config.json adapters/a/adapter_model.safetensors adapters/b/adapter_model.safetensors
		checkpoint-5/config.json checkpoint-5/model.safetensors checkpoint-5/optimizer.pt`
	const quants = `README.md Q4_K_M/m-Q4_K_M.gguf Q8_0/m-Q8_0.gguf mmproj-F16.gguf`
	const heap = `notes.txt sd15.safetensors:4G sdxl.safetensors:7G big.tar:9G llama/config.json llama/model.safetensors`
	for _, c := range []struct {
		files  string
		choice Choice
		want   string
	}{
		{base, Choice{File: "pytorch_model.bin"}, "pytorch_model.bin config.json data/big.parquet data/x.json tokenizer.json"},
		{base, Choice{File: "optimizer.pt"}, "optimizer.pt config.json data/x.json tokenizer.json"},
		{base, Choice{File: "adapters/a"}, "adapters/a/adapter_model.safetensors adapters/a/adapter_config.json config.json tokenizer.json"},
		{
			base, Choice{File: "checkpoint-5/model.safetensors"},
			"checkpoint-5/model.safetensors checkpoint-5/config.json config.json tokenizer.json",
		},
		{base, Choice{File: "checkpoint-5", All: true}, "checkpoint-5/config.json checkpoint-5/model.safetensors checkpoint-5/optimizer.pt"},
		{base, Choice{Exclude: globs(t, "data/")}, "model.safetensors config.json tokenizer.json"},
		{
			base, Choice{Include: globs(t, "adapters/*"), Exclude: globs(t, "b")},
			"adapters/a/adapter_model.safetensors adapters/a/adapter_config.json",
		},
		{base, Choice{Include: globs(t, "*.bin", "./tok*")}, "pytorch_model.bin tokenizer.json"},
		{base, Choice{Include: globs(t, "**/{a,data}/*.json")}, "adapters/a/adapter_config.json data/x.json"},
		{quants, Choice{File: "Q8_0"}, "Q8_0/m-Q8_0.gguf README.md mmproj-F16.gguf"},
		{quants, Choice{File: "Q8_0/m-Q8_0.gguf"}, "Q8_0/m-Q8_0.gguf README.md mmproj-F16.gguf"},
		{quants, Choice{Include: globs(t, "*Q4_K_M*")}, "Q4_K_M/m-Q4_K_M.gguf"},
		{quants, Choice{Exclude: globs(t, "Q8_0")}, "Q4_K_M/m-Q4_K_M.gguf README.md mmproj-F16.gguf"},
		{heap, Choice{File: "sd15.safetensors"}, "sd15.safetensors notes.txt"},
		{"config.pbtxt 1/model.onnx 2/model.onnx 2/data:1G", Choice{File: "2/model.onnx", Load: true}, "2/model.onnx 2/data config.pbtxt"},
		// A pin that names a shard follows a revision with another number of them.
		{"config.json model.safetensors q-00001-of-00001.gguf", Choice{File: "q-00001-of-00002.gguf"}, "q-00001-of-00001.gguf config.json"},
	} {
		got := Arrange(listing(c.files), Facts{}).Select(c.choice)
		if paths(got.Files) != c.want || got.Err() != nil {
			t.Errorf("%+v takes %s, %v; want %s", c.choice, paths(got.Files), got.Err(), c.want)
		}
	}
}

func TestBadPatternsAreRefused(t *testing.T) {
	for _, patterns := range [][]string{{""}, {"[a"}, {"/abs"}, {strings.Repeat("x", 300)}, {"{a,b}{c,d}{e,f}"}, make([]string, 65)} {
		if _, err := NewGlobs(patterns); err == nil {
			t.Errorf("%.40q passed", patterns)
		}
	}
}

func TestWhatIsIncomplete(t *testing.T) {
	const index = "model.safetensors.index.json"
	names := func(shards ...string) Facts { return Facts{Indexes: map[string][]string{index: shards}} }
	for _, c := range []struct {
		files   string
		facts   Facts
		missing string
	}{
		{"a.safetensors c.safetensors " + index, names("a.safetensors", "b.safetensors", "c.safetensors"), "b.safetensors"},
		{"model-00001-of-00003.safetensors model-00003-of-00003.safetensors pytorch_model.bin", Facts{}, "model-00002-of-00003.safetensors"},
		{"m-00002-of-00002.gguf", Facts{}, "m-00001-of-00002.gguf"},
		{"model_index.json vae/model.safetensors t5/model-00001-of-00002.safetensors", Facts{}, "t5/model-00002-of-00002.safetensors"},
		{"config.json " + index, names("a.safetensors"), "a.safetensors"},
		{"config.json speaker.pt:70M " + index, names("a.safetensors"), "a.safetensors"},
		{
			"model_index.json vae/model.safetensors t5/" + index, Facts{Indexes: map[string][]string{"t5/" + index: {"a.safetensors"}}},
			"t5/a.safetensors",
		},
		{"refs/main snapshots/aaa/model.safetensors", Facts{Refs: map[string]string{"refs/main": "bbb"}}, "snapshots/bbb/"},

		{"model.safetensors " + index, names("model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"), ""}, // Stale.
		{"gptq-4bit.safetensors " + index, names("a.safetensors"), ""},
		{"rank0.dat:2G " + index, names("a.safetensors"), ""},
		{"pytorch_model.bin " + index, names("model-00001-of-00001.safetensors"), ""},
		{"model.safetensors pytorch_model-00001-of-00002.bin", Facts{}, ""}, // Only an alternative is broken.
		{"model.safetensors data/train-00003-of-00009.bin", Facts{}, ""},
		{"m-00001-of-00002.gguf", Facts{Unsplit: map[string]bool{"m-00001-of-00002.gguf": true}}, ""},
	} {
		tree := Arrange(listing(c.files), c.facts)
		for _, choice := range []Choice{{}, {All: true}} {
			var got string
			if incomplete, ok := errors.AsType[*IncompleteError](tree.Select(choice).Err()); ok {
				got = strings.Join(incomplete.Missing, " ")
			}
			if got != c.missing {
				t.Errorf("%s with %+v lacks %q; want %q", c.files, choice, got, c.missing)
			}
		}
	}
}

func TestAFolderWithoutWeightsOfItsOwn(t *testing.T) {
	for files, isCollection := range map[string]bool{
		"a/w": true, "README.md .DS_Store a/model.safetensors": true, "index.json a/config.json b/config.json": true,
		"a-int8/config.json a-int8/model.safetensors": true, "o1/config.json o1/model.safetensors": true,
		"hyperparams.yaml save/model.ckpt": false, "README.md Q4_K_M/m.gguf": false, "m.gguf a/config.json": false,
	} {
		if got := Arrange(listing(files), Facts{}).IsCollection(); got != isCollection {
			t.Errorf("%s is a collection: %v", files, got)
		}
	}
	for _, files := range []string{
		"config.json checkpoint-5/model.safetensors", "config.json lora/adapter_model.bin", "config.json optimizer.pt:1G",
	} {
		err := Arrange(listing(files), Facts{}).Select(Choice{}).Err()
		if err == nil || !strings.Contains(err.Error(), "no weights of its own") {
			t.Errorf("%s gave %v", files, err)
		}
	}
}

func TestOnlyCopiesOfTheWholeModelAreAlternatives(t *testing.T) {
	for files, want := range map[string]string{
		"config.json model.safetensors pytorch_model.bin heads.safetensors optimizer.pt:1G": "model.safetensors pytorch_model.bin",
		"config.json encoder.safetensors decoder.safetensors":                               "",
		"config.json rank0.safetensors rank1.safetensors":                                   "",
		"m-Q4_0.gguf m-Q8_0.gguf mmproj.gguf ae.safetensors":                                "m-Q4_0.gguf m-Q8_0.gguf",
		"m.safetensors m-Q8_0.gguf":                                                         "m-Q8_0.gguf m.safetensors",
		"config.pbtxt 1/model.onnx 2/model.onnx":                                            "1/model.onnx 2/model.onnx",
	} {
		tree := Arrange(listing(files), Facts{})
		var got []string
		for _, c := range tree.Checkpoints {
			if tree.IsAlternative(c) {
				got = append(got, c.Name)
			}
		}
		if strings.Join(got, " ") != want {
			t.Errorf("in %s they are %q", files, got)
		}
	}
}

// A data set may be thousands of files that look like weights.
func TestManySetsInOneFolder(t *testing.T) {
	names := []string{"config.json", "model.safetensors"}
	for i := range 3000 {
		names = append(names, fmt.Sprintf("latents/%d.safetensors", i))
	}
	tree := Arrange(listing(strings.Join(names, " ")), Facts{})
	if got := tree.Select(Choice{}); len(got.Files) != len(names) {
		t.Errorf("a pull takes %d files", len(got.Files))
	}
	if got := tree.Select(Choice{File: "latents"}); got.Err() != nil || !slices.Contains(got.Files, tree.files[5]) {
		t.Errorf("the folder gives %d files, %v", len(got.Files), got.Err())
	}
}
