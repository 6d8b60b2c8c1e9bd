package gpuload

import (
	"bytes"
	"path"
	"slices"
	"testing"

	"stoke.dev/stoke/internal/engine/weights"
	"stoke.dev/stoke/internal/sim/synth"
)

// checkpointOf gives each file tensors of these names, with bytes of its own.
func checkpointOf(names map[string][]string) synth.Model {
	files := synth.Model{}
	for file, list := range names {
		var tensors []synth.Tensor
		for _, name := range list {
			tensors = append(tensors, synth.Tensor{Name: name, Shape: []int64{4, 6}})
		}
		files[file] = synth.Safetensors(tensors, uint64(len(files)+1))
	}
	return files
}

func TestNamesCarryTheirComponentWhenTwoShareOne(t *testing.T) {
	for name, test := range map[string]struct {
		files map[string][]string
		want  []string // In the order of the files.
	}{
		"two text encoders": {
			map[string][]string{"text_encoder/m.safetensors": {"w"}, "text_encoder_2/m.safetensors": {"w"}, "unet/m.safetensors": {"u"}},
			[]string{"text_encoder/w", "text_encoder_2/w", "unet/u"},
		},
		"a pipeline that shares no name": {
			map[string][]string{"text_encoder/m.safetensors": {"w"}, "unet/m.safetensors": {"u"}},
			[]string{"w", "u"},
		},
		"two dense layers beside the model": {
			map[string][]string{"2_Dense/m.safetensors": {"linear"}, "3_Dense/m.safetensors": {"linear"}, "m.safetensors": {"w"}},
			[]string{"2_Dense/linear", "3_Dense/linear", "w"},
		},
		"a name of the model's own": {
			map[string][]string{"head/deep/m.safetensors": {"w"}, "m.safetensors": {"w"}},
			[]string{"head/deep/w", "w"},
		},
		"shards in one subfolder": {
			map[string][]string{"fp8/m-1.safetensors": {"a"}, "fp8/m-2.safetensors": {"b"}},
			[]string{"a", "b"},
		},
	} {
		t.Run(name, func(t *testing.T) {
			files := checkpointOf(test.files)
			req := request("m", Host, files)
			lease := attach(t, newManager(t, mib), req)
			defer lease.Release()
			var got []string
			for _, tensor := range lease.Tensors {
				got = append(got, tensor.Name)
			}
			if !slices.Equal(got, test.want) {
				t.Fatalf("got %q; want %q", got, test.want)
			}
			for i, file := range req.Checkpoint.Files {
				tensor := lease.Tensors[i]
				if path.Clean(tensor.Component) != path.Dir(file) || tensor.Component == "." {
					t.Errorf("%s gave the component %q", file, tensor.Component)
				}
				eachTensor(synth.Model{file: files[file]}, func(_ weights.Tensor, want []byte) {
					if !bytes.Equal(contents(lease)[tensor.Name], want) {
						t.Errorf("%s is not the tensor of %s", tensor.Name, file)
					}
				})
			}
		})
	}
}

func TestOneComponentCannotRepeatAName(t *testing.T) {
	files := checkpointOf(map[string][]string{"unet/a.safetensors": {"w"}, "unet/b.safetensors": {"w"}, "vae/a.safetensors": {"w"}})
	_, err := newManager(t, mib).Attach(t.Context(), request("m", Host, files))
	expectError(t, err, `unet/b.safetensors: tensor "unet/w" appears twice`)
}

func TestARuleCanNameAComponent(t *testing.T) {
	req := request("m", Host, checkpointOf(map[string][]string{"unet/m.safetensors": {"w"}, "vae/m.safetensors": {"w"}}))
	req.Slicing = Slicing{Ranks: 2, Rules: []Rule{{Match: "^unet/", Dim: 0}}}
	lease := attach(t, newManager(t, mib), req)
	defer lease.Release()
	unet, vae := lease.Tensors[0], lease.Tensors[1]
	if unet.Shape[0] != 2 || vae.Shape[0] != 4 {
		t.Errorf("got %+v", lease.Tensors)
	}
}
