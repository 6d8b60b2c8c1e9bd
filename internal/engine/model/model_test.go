package model

import (
	"errors"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
)

// listing makes a tree of names, each 10 bytes unless it ends in a size like :5G.
func listing(names string) []File {
	var files []File
	for name := range strings.FieldsSeq(names) {
		f := File{Path: name, Size: 10, Version: "v"}
		if m := sized.FindStringSubmatch(name); m != nil {
			n, _ := strconv.ParseInt(m[2], 10, 64)
			f.Path, f.Size = m[1], n<<(10*(1+strings.Index("KMG", m[3])))
		}
		files = append(files, f)
	}
	slices.SortFunc(files, func(a, b File) int { return strings.Compare(a.Path, b.Path) })
	return files
}

var sized = regexp.MustCompile(`^(.+):(\d+)([KMG])$`)

func paths(files []File) string {
	var names []string
	for _, f := range files {
		names = append(names, f.Path)
	}
	return strings.Join(names, " ")
}

func TestWhichModelAFolderBelongsTo(t *testing.T) {
	tree := Arrange(listing(`config.json a/config.json a/original/x a/ck/config.json a/ck/x/y a/lora/adapter_config.json
		sd/model_index.json sd/unet/config.json plain/deep/x
		st/modules.json st/config.json st/2_Dense/config.json st/checkpoint-5/config.json st/onnx/model.onnx
		triton/config.pbtxt triton/1/model.onnx triton/notes/x ml/MLmodel ml/model/config.json
		hf/refs/main hf/snapshots/abc/config.json hf/snapshots/abc/1_Pooling/config.json`), Facts{})
	for dir, want := range map[string][2]string{ // As named, and as read.
		"": {"", ""}, "a": {"a", "a"}, "a/original": {"a", "a"}, "a/ck": {"a/ck", "a/ck"}, "a/ck/x": {"a/ck", "a/ck"},
		"a/lora": {"a/lora", "a/lora"}, "sd/unet": {"sd", "sd"}, "plain/deep": {"plain/deep", "plain/deep"},
		"st/2_Dense": {"st/2_Dense", "st"}, "st/checkpoint-5": {"st/checkpoint-5", "st/checkpoint-5"}, "st/onnx": {"st", "st"},
		"triton/1": {"triton/1", "triton"}, "triton/notes": {"triton/notes", "triton/notes"}, "ml/model": {"ml/model", "ml"},
		"hf/refs": {"hf/refs", "hf"}, "hf/snapshots/abc": {"hf/snapshots/abc", "hf"},
		"hf/snapshots/abc/1_Pooling": {"hf/snapshots/abc/1_Pooling", "hf"},
	} {
		if got := [2]string{Named(dir, tree.has), Loaded(dir, tree.has)}; got != want {
			t.Errorf("%q belongs to %q; want %q", dir, got, want)
		}
	}
}

func TestFormatOneFiles(t *testing.T) {
	for tree, want := range map[string]string{
		"config.json w original/x 2_Dense/config.json 2_Dense/deep/w sd/model_index.json": "config.json original/x w",
		"config.pbtxt 1/model.onnx":         "config.pbtxt",
		"model_index.json unet/config.json": "model_index.json unet/config.json",
	} {
		if got := paths(FormatOneFiles(listing(tree))); got != want {
			t.Errorf("of %s it took %s; want %s", tree, got, want)
		}
	}
}

func TestRevision(t *testing.T) {
	base := []File{{Path: "a", Size: 1, Version: "x"}}
	// Nodes compare revisions, so the digest may never change.
	const want = "5d74ac72a49fc0cc7408f3e861376b6d02e5b4a5"
	if got := Revision(base); got != want {
		t.Errorf("got %s; want %s", got, want)
	}
	for _, other := range []File{{Path: "b", Size: 1, Version: "x"}, {Path: "a", Size: 2, Version: "x"}, {Path: "a", Size: 1, Version: "y"}} {
		if Revision([]File{other}) == want {
			t.Errorf("%+v has the same revision", other)
		}
	}
	if name, revision := CutRevision("m@v1@" + want); name != "m@v1" || revision != want {
		t.Errorf("got %q, %q", name, revision)
	}
	if name, revision := CutRevision("m@v1"); name != "m@v1" || revision != "" {
		t.Errorf("got %q, %q", name, revision)
	}
}

func TestCompareNatural(t *testing.T) {
	want := []string{"a", "l.01", "l.1", "l.2", "l.2.w", "l.10", "l.a", "m"}
	got := slices.Clone(want)
	slices.Reverse(got)
	slices.SortFunc(got, CompareNatural)
	if !slices.Equal(got, want) {
		t.Errorf("got %q", got)
	}
}

func TestCheckpoints(t *testing.T) {
	const mixed = `config.json training_args.bin model.safetensors.index.json model-00001-of-00002.safetensors
		model-00002-of-00002.safetensors consolidated.safetensors pytorch_model.bin pytorch_model.bin.index.json
		original/consolidated.00.pth original/consolidated.01.pth original/params.json
		q4-00001-of-00002.gguf q4-00002-of-00002.gguf q8-00001-of-00002.gguf q8-00002-of-00002.gguf`
	const pipeline = `model_index.json sd.safetensors unet/config.json unet/diffusion_pytorch_model.safetensors
		unet/diffusion_pytorch_model.fp16.safetensors unet/diffusion_pytorch_model.bin vae/diffusion_pytorch_model.safetensors`
	for _, c := range []struct {
		name, files, read, want string
		facts                   Facts
	}{
		{name: "safetensors by default", files: mixed,
			want: "model-00001-of-00002.safetensors model-00002-of-00002.safetensors model.safetensors.index.json config.json training_args.bin"},
		{name: "one quantisation", files: mixed, read: "q8-00002-of-00002.gguf",
			want: "q8-00001-of-00002.gguf q8-00002-of-00002.gguf config.json training_args.bin"},
		{name: "the second copy", files: mixed, read: "consolidated.safetensors", want: "consolidated.safetensors config.json training_args.bin"},
		{name: "a subfolder", files: mixed, read: "original/consolidated.01.pth",
			want: "original/consolidated.00.pth original/consolidated.01.pth config.json original/params.json training_args.bin"},
		{name: "the index beats the names", files: "model.safetensors.index.json x.safetensors y.safetensors model-00001-of-00009.safetensors",
			facts: Facts{Indexes: map[string][]string{"model.safetensors.index.json": {"y.safetensors", "./x.safetensors", "../../etc/passwd"}}},
			want:  "x.safetensors y.safetensors model.safetensors.index.json"},
		{name: "shards of an earlier save",
			files: "model-00001-of-00001.safetensors model-00001-of-00002.safetensors model-00002-of-00002.safetensors",
			read:  "model-00002-of-00002.safetensors", want: "model-00001-of-00002.safetensors model-00002-of-00002.safetensors"},
		{name: "a merged GGUF", files: "m-00001-of-00002.gguf m-00002-of-00002.gguf", read: "m-00001-of-00002.gguf",
			facts: Facts{Unsplit: map[string]bool{"m-00001-of-00002.gguf": true}}, want: "m-00001-of-00002.gguf"},
		{name: "a projector is no choice", files: "m.gguf mmproj-f16.gguf", want: "m.gguf mmproj-f16.gguf"},
		{name: "no known weights", files: "a.bin b.dat", want: "a.bin b.dat"},
		{name: "a pipeline", files: pipeline,
			want: "unet/diffusion_pytorch_model.safetensors vae/diffusion_pytorch_model.safetensors model_index.json unet/config.json"},
		{name: "a pipeline's variant", files: pipeline, read: "unet/diffusion_pytorch_model.fp16.safetensors",
			want: "unet/diffusion_pytorch_model.fp16.safetensors vae/diffusion_pytorch_model.safetensors model_index.json unet/config.json"},
	} {
		t.Run(c.name, func(t *testing.T) {
			selection := Arrange(listing(c.files), c.facts).Select(Choice{File: c.read})
			if err := selection.Err(); err != nil {
				t.Fatal(err)
			}
			if got := paths(selection.Files); got != c.want {
				t.Errorf("got  %s\nwant %s", got, c.want)
			}
		})
	}
}

func TestAmbiguousDefaultListsChoices(t *testing.T) {
	err := Arrange(listing("q4-00001-of-00002.gguf q4-00002-of-00002.gguf q8.gguf"), Facts{}).Select(Choice{}).Err()
	ambiguous, ok := errors.AsType[*AmbiguousError](err)
	if !ok || !slices.Equal(ambiguous.Choices, []string{"q4-00001-of-00002.gguf", "q8.gguf"}) {
		t.Errorf("got %v", err)
	}
}
