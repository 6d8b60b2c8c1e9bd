package model

// What a file's or a folder's name says of it.

import (
	"path"
	"regexp"
	"slices"
	"strings"
)

// The formats that rules name.
const (
	safetensors = "safetensors"
	gguf        = "gguf"
	pickle      = "bin"
	onnx        = "onnx"
)

// formats maps each extension that holds weights to its format.
var formats = map[string]string{
	".safetensors": safetensors, ".gguf": gguf, ".bin": pickle, ".pt": "pt", ".pth": "pt", ".ckpt": "pt",
	".h5": "h5", ".keras": "h5", ".msgpack": "msgpack", ".onnx": onnx, ".ot": "ot", ".tflite": "tflite", ".nemo": "nemo",
	".plan": "tensorrt", ".engine": "tensorrt",
}

// smallFile is the size up to which a file may be a config, a tokenizer or the like.
const smallFile = 64 << 20

// precisions are the words that tell copies of the same weights apart.
const precisions = `(b?f|fp|float)(8|16|32)(_e\dm\d[a-z]*)?|half|q?u?int[48](_[a-z0-9]+)*|quant(ized)?|bnb4|[48]-?bit|` +
	`(ud-)?[it]?q\d(f16|(_[a-z0-9]{1,3})*)|(mx|nv)fp4(_moe)?|o[1-4]|(non_)?ema`

var (
	// Much else ends in .bin or .pt: training_args.bin, scheduler.pt.
	weightsStem = regexp.MustCompile(`(?i)model|weights|consolidated|ggml|^shard|-\d+-of-\d+`)
	shardOfN    = regexp.MustCompile(`[-_.](\d+)-of-(\d+)`)
	shardNumber = regexp.MustCompile(`^((?:pytorch_)?model|consolidated|weights|shard|part)[-_.]\d+(\.\w+)$`)
	indexName   = regexp.MustCompile(`^(.+)(\.\w+)\.index(\.\w+)?\.json$`)
	onnxData    = regexp.MustCompile(`\.onnx[_.]data(_\d+)?$`)

	precisionSuffix = regexp.MustCompile(`([-_.](` + precisions + `))+$`)
	dottedVariant   = regexp.MustCompile(`\.[a-z]\w*$`) // As diffusers writes any variant.
	// mainStem matches what each library calls a folder's main weights.
	mainStem = regexp.MustCompile(`^((diffusion_)?(pytorch_|tf_|flax_|rust_|openvino_)?model|ggml-model|consolidated)$`)
	// torchStem matches the .bin files that no ONNX graph is likely to name as its data.
	torchStem    = regexp.MustCompile(`^(diffusion_)?pytorch_model|^(adapter|openvino)_model`)
	formatFolder = regexp.MustCompile(`(?i)^(onnx|openvino|coreml|gguf|tflite|original|metal|` + precisions + `)$`)
	// quantFolder also matches a model's name with a precision after it.
	quantFolder = regexp.MustCompile(`(?i)[-_.](` + precisions + `)$`)

	adapterName  = regexp.MustCompile(`^(adapter_model|pytorch_adapter|pytorch_lora_weights)\.`)
	trainingName = regexp.MustCompile(`^((optimizer|rng_state|random_states)(_\d+)?\.(pt|pth|bin|pkl|safetensors)|` +
		`trainer_state\.json|events\.out\.tfevents\..*|.*_optim_states\.pt)$`)
	// besideTraining matches files that count as training state only in a folder that surely has some.
	besideTraining = regexp.MustCompile(`^(scheduler|scaler)(_\d+)?\.(pt|pth|bin|pkl)$`)
	trainingFolder = regexp.MustCompile(`^((tmp-)?checkpoint-\d+|global_step\d+)$`)
	sidecarName    = regexp.MustCompile(`^(\._.*|\.DS_Store|Thumbs\.db|desktop\.ini|\..+\.crc|.*_\$folder\$|.*:Zone\.Identifier)$`)
	sidecarFolder  = regexp.MustCompile(`(^|/)(\.git|\.cache/huggingface|__MACOSX|lost\+found|__pycache__|\.ipynb_checkpoints)$`)
	documentName   = regexp.MustCompile(`(?i)^(readme|licen[cs]e|notice|\.git)|\.md$`)
)

// formatOf gives the format of a file that holds weights, or "".
func formatOf(f File) string {
	name := path.Base(f.Path)
	format := formats[strings.ToLower(path.Ext(name))]
	switch {
	case strings.HasPrefix(name, "._"): // What macOS writes beside a file.
		return ""
	case format == "" && onnxData.MatchString(name):
		return onnx
	case (format == pickle || format == "pt") && f.Size <= smallFile && !weightsStem.MatchString(name):
		return ""
	}
	return format
}

// IsWeights reports whether f holds weights, going by its name and size.
func IsWeights(f File) bool { return formatOf(f) != "" }

// isBulk reports whether f holds weights, or is large enough to.
func isBulk(f File) bool { return f.Size > smallFile || IsWeights(f) }

// formatOfSet gives the format of a set by its name.
func formatOfSet(name string) string {
	format := formats[strings.ToLower(path.Ext(name))]
	if format == pickle && strings.HasPrefix(path.Base(name), "openvino_") {
		return "openvino"
	}
	return format
}

// SetName gives the name that all the shards of one set share:
// "model-00001-of-00004.safetensors" is of "model.safetensors".
func SetName(p string) string {
	dir, base := path.Split(p)
	ext := path.Ext(base)
	if at := shardOfN.FindStringIndex(base); at != nil {
		base = base[:at[0]] + base[at[1]:]
		if strings.HasSuffix(base, ext+ext) { // model.safetensors-00001-of-00002.safetensors
			base = strings.TrimSuffix(base, ext)
		}
	} else if m := shardNumber.FindStringSubmatch(base); m != nil {
		base = m[1] + m[2]
	}
	return dir + onnxData.ReplaceAllString(base, ".onnx")
}

// shardCount gives "of-00004" for a shard of four, else "".
func shardCount(p string) string {
	if m := shardOfN.FindStringSubmatch(path.Base(p)); m != nil {
		return "of-" + m[2]
	}
	return ""
}

// indexedSet gives the set that a shard index is named for, or "" if p is no
// index: "model.safetensors.index.fp16.json" is of "model.fp16.safetensors".
func indexedSet(p string) string {
	if !strings.Contains(p, ".index") || strings.HasPrefix(path.Base(p), "._") {
		return ""
	}
	m := indexName.FindStringSubmatch(p)
	if m == nil || formats[m[2]] == "" {
		return ""
	}
	return m[1] + m[3] + m[2]
}

// IsIndex reports whether p is named like a shard index.
func IsIndex(p string) bool { return indexedSet(p) != "" }

// SetOf is SetName for a shard or an index.
func SetOf(p string) string {
	if set := indexedSet(p); set != "" {
		return set
	}
	return SetName(p)
}

// SameSet reports whether two files are named as shards or the index of one set.
func SameSet(a, b string) bool { return SetOf(a) == SetOf(b) }

// mainFamily is the family of a folder's main weights, by any library's name for them.
const mainFamily = "model"

// splitVariant takes a set's name apart. Sets of one family in one folder are the same
// weights: "pytorch_model.fp16.bin" is the variant "fp16" of the main family.
func splitVariant(set string, inPipeline bool) (family, variant string) {
	base := strings.ToLower(path.Base(set))
	stem := strings.TrimSuffix(base, path.Ext(base))
	family = precisionSuffix.ReplaceAllString(stem, "")
	if inPipeline {
		family = dottedVariant.ReplaceAllString(family, "")
	}
	variant = strings.TrimLeft(stem[len(family):], "-_.")
	if mainStem.MatchString(family) {
		family = mainFamily
	}
	return family, variant
}

// isFormatFolder reports whether a folder of weights in this format is named for a format
// or a precision, like onnx or Q4_K_M.
func isFormatFolder(name, format string) bool {
	return formatFolder.MatchString(name) || format == gguf && quantFolder.MatchString(name)
}

// homeOf gives the folder whose weights those in dir are a copy of: dir, up to its first format folder.
func homeOf(dir, format string) string {
	names := strings.Split(dir, "/")
	if at := slices.IndexFunc(names, func(name string) bool { return isFormatFolder(name, format) }); at >= 0 {
		return strings.Join(names[:at], "/")
	}
	return dir
}
