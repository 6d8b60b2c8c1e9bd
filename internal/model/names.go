package model

import (
	"path"
	"regexp"
	"strings"
)

// formats maps each extension that holds weights to its format.
var formats = map[string]string{
	".safetensors": "safetensors", ".gguf": "gguf", ".bin": "bin", ".pt": "pt", ".pth": "pt", ".ckpt": "pt",
	".h5": "h5", ".keras": "h5", ".msgpack": "msgpack", ".onnx": "onnx", ".onnx_data": "onnx", ".ot": "ot",
	".tflite": "tflite", ".nemo": "nemo",
}

var (
	// Much else ends in .bin or .pt: training_args.bin, scheduler.pt.
	weightsStem = regexp.MustCompile(`(?i)model|weights|consolidated|ggml|^shard|-\d+-of-\d+`)
	shardOfN    = regexp.MustCompile(`[-_.]\d+-of-\d+`)
	shardNumber = regexp.MustCompile(`^((?:pytorch_)?model|consolidated|weights|shard|part)[-_.]\d+(\.\w+)$`)
	indexName   = regexp.MustCompile(`^(.+)(\.\w+)\.index(\.\w+)?\.json$`)
	variantName = regexp.MustCompile(`\.([a-z]\w*)\.\w+$`)
)

// formatOf gives the format of a file that holds weights, or "".
func formatOf(f File) string {
	format := formats[strings.ToLower(path.Ext(f.Path))]
	if (format == "bin" || format == "pt") && f.Size <= smallFile && !weightsStem.MatchString(path.Base(f.Path)) {
		return ""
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
	return dir + strings.TrimSuffix(base, "_data") // model.onnx_data
}

// indexedSet gives the set that a shard index is named for, or "" if p is no
// index: "model.safetensors.index.fp16.json" is of "model.fp16.safetensors".
func indexedSet(p string) string {
	m := indexName.FindStringSubmatch(p)
	if m == nil || formats[m[2]] == "" {
		return ""
	}
	return m[1] + m[3] + m[2]
}

// IsIndex reports whether p is named like a shard index.
func IsIndex(p string) bool { return indexedSet(p) != "" }

// SameSet reports whether two files are named as shards or the index of one set.
func SameSet(a, b string) bool {
	name := func(p string) string {
		if set := indexedSet(p); set != "" {
			return set
		}
		return SetName(p)
	}
	return name(a) == name(b)
}

// variantOf gives "fp16" for "model.fp16.safetensors", else "".
func variantOf(set string) string {
	if m := variantName.FindStringSubmatch(path.Base(set)); m != nil {
		return m[1]
	}
	return ""
}

// IsWeights reports whether f holds weights, going by its name and size.
func IsWeights(f File) bool { return formatOf(f) != "" }
