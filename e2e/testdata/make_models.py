"""Write small models with random weights, using the formats' own writers."""

import json
import struct
import sys
from pathlib import Path

import gguf
import numpy as np
import torch
from transformers import LlamaConfig, LlamaForCausalLM

WIDTH, INNER, LAYERS, HEADS = 512, 1408, 4, 8


def write_llama(folder):
    torch.manual_seed(0)
    config = LlamaConfig(
        hidden_size=WIDTH,
        intermediate_size=INNER,
        num_hidden_layers=LAYERS,
        num_attention_heads=HEADS,
        vocab_size=4000,
    )
    model = LlamaForCausalLM(config)
    model.save_pretrained(folder, max_shard_size="20MB")
    # A second copy, which nothing should fetch.
    torch.save(model.state_dict(), folder / "pytorch_model.bin")


def write_gguf(path):
    words = [f"\u2581w{i}" for i in range(741)]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{i:02X}>" for i in range(256)), *words]
    kind = gguf.TokenType
    kinds = [kind.UNKNOWN, kind.CONTROL, kind.CONTROL] + [kind.BYTE] * 256 + [kind.NORMAL] * len(words)
    out = gguf.GGUFWriter(path, "llama")
    out.add_context_length(128)
    out.add_embedding_length(WIDTH)
    out.add_feed_forward_length(INNER)
    out.add_block_count(LAYERS)
    out.add_head_count(HEADS)
    out.add_layer_norm_rms_eps(1e-5)
    out.add_tokenizer_model("llama")
    out.add_token_list(tokens)
    out.add_token_scores([0.0] * len(tokens))
    out.add_token_types(kinds)

    shapes = {"token_embd": (len(tokens), WIDTH), "output_norm": (WIDTH,), "output": (len(tokens), WIDTH)}
    for i in range(LAYERS):
        shapes |= {f"blk.{i}.attn_{name}": (WIDTH, WIDTH) for name in ("q", "k", "v", "output")}
        shapes |= {f"blk.{i}.{name}_norm": (WIDTH,) for name in ("attn", "ffn")}
        shapes |= {f"blk.{i}.ffn_{name}": (INNER, WIDTH) for name in ("gate", "up")}
        shapes[f"blk.{i}.ffn_down"] = (WIDTH, INNER)
    rng = np.random.default_rng(0)
    for name, shape in shapes.items():
        noise = rng.normal(0, 0.05, shape)
        out.add_tensor(f"{name}.weight", (1 + noise).astype("f4") if len(shape) == 1 else noise.astype("f2"))
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


root = Path(sys.argv[1])
for name in ("gguf", "split"):
    (root / name).mkdir()
(root / "odd").mkdir()
odd = json.dumps(
    {
        "bytes": {"dtype": "U8", "shape": [3], "data_offsets": [0, 3]},
        "matrix": {"dtype": "F32", "shape": [2, 2], "data_offsets": [3, 19]},
        "scalar": {"dtype": "I16", "shape": [], "data_offsets": [19, 21]},
        "none": {"dtype": "F16", "shape": [0], "data_offsets": [21, 21]},
    }
)
odd += " " * (1 - len(odd) % 2)
data = struct.pack(f"<Q{len(odd)}s3B4fh", len(odd), odd.encode(), 1, 2, 3, 1, 2, 3, 4, -7)
(root / "odd" / "model.safetensors").write_bytes(data)
write_llama(root / "llama")
write_gguf(root / "gguf" / "tiny.gguf")
