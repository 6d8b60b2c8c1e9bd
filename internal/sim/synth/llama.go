package synth

import (
	"encoding/json"
	"fmt"
)

// A Model is a folder's files, by name.
type Model map[string]Content

// Size is the sum of the files' sizes.
func (m Model) Size() (n int64) {
	for _, c := range m {
		n += c.Size
	}
	return n
}

// A Spec describes a model with Llama's architecture.
type Spec struct {
	Size   int64 // Of the weights, to within a row of the embeddings. At least 1 MiB.
	Shards int
	GGUF   bool
	Seed   uint64
}

// Llama generates the model. Its values are noise: it loads, and says nothing sensible.
func Llama(spec Spec) Model {
	hidden := int64(64)
	for hidden < 8192 && spec.Size >= 1600*hidden*hidden { // 2 GiB gives 2048, and 16 GiB 4096, as real ones have.
		hidden *= 2
	}
	inner := hidden * 11 / 4
	layer := []Tensor{
		{"input_layernorm", []int64{hidden}},
		{"self_attn.q_proj", []int64{hidden, hidden}}, {"self_attn.k_proj", []int64{hidden / 4, hidden}},
		{"self_attn.v_proj", []int64{hidden / 4, hidden}}, {"self_attn.o_proj", []int64{hidden, hidden}},
		{"post_attention_layernorm", []int64{hidden}},
		{"mlp.gate_proj", []int64{inner, hidden}}, {"mlp.up_proj", []int64{inner, hidden}}, {"mlp.down_proj", []int64{hidden, inner}},
	}
	var layerSize int64
	for _, t := range layer {
		layerSize += t.size()
	}
	layers := max(1, spec.Size*9/10/layerSize)
	vocabulary := max(1, (spec.Size-layers*layerSize-2*hidden)/(4*hidden))
	tensors := []Tensor{{"model.embed_tokens.weight", []int64{vocabulary, hidden}}}
	for i := range layers {
		for _, t := range layer {
			tensors = append(tensors, Tensor{fmt.Sprintf("model.layers.%d.%s.weight", i, t.Name), t.Shape})
		}
	}
	tensors = append(tensors, Tensor{"model.norm.weight", []int64{hidden}}, Tensor{"lm_head.weight", []int64{vocabulary, hidden}})

	m := Model{"config.json": jsonFile(map[string]any{
		"architectures": []string{"LlamaForCausalLM"}, "model_type": "llama", "dtype": "bfloat16",
		"hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": layers, "vocab_size": vocabulary,
		"num_attention_heads": hidden / 16, "num_key_value_heads": hidden / 64,
	})}
	shards := split(tensors, spec.Size, max(1, spec.Shards))
	weightMap := map[string]string{}
	for i, shard := range shards {
		name, seed := "model", spec.Seed<<16+uint64(i)
		if len(shards) > 1 {
			name += fmt.Sprintf("-%05d-of-%05d", i+1, len(shards))
		}
		if spec.GGUF {
			m[name+".gguf"] = GGUF(shard, int(vocabulary)*max(0, 1-i), i, len(shards), seed)
			continue
		}
		m[name+".safetensors"] = Safetensors(shard, seed)
		for _, t := range shard {
			weightMap[t.Name] = name + ".safetensors"
		}
	}
	if len(shards) > 1 && !spec.GGUF {
		m["model.safetensors.index.json"] = jsonFile(map[string]any{"metadata": map[string]any{"total_size": spec.Size}, "weight_map": weightMap})
	}
	return m
}

// split cuts tensors, in order, into at most n shards of about equal size.
func split(tensors []Tensor, total int64, n int) [][]Tensor {
	shards := [][]Tensor{nil}
	var at int64
	for _, t := range tensors {
		if last := len(shards) - 1; len(shards) < n && shards[last] != nil && at+t.size()/2 > total*int64(len(shards))/int64(n) {
			shards = append(shards, nil)
		}
		shards[len(shards)-1] = append(shards[len(shards)-1], t)
		at += t.size()
	}
	return shards
}

func jsonFile(v map[string]any) Content {
	text, _ := json.MarshalIndent(v, "", "  ") // Maps of numbers and strings always encode.
	return Bytes(text)
}
