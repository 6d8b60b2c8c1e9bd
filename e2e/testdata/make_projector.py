"""Write a small LLaVA projector with random weights for make_models.py's GGUF, and a picture."""

import sys
from pathlib import Path

import gguf
import numpy as np

TEXT_WIDTH, WIDTH, INNER, LAYERS, SIDE, PATCH = 512, 32, 64, 2, 16, 8

out = gguf.GGUFWriter(sys.argv[1], "clip")
out.add_bool("clip.has_vision_encoder", True)
out.add_bool("clip.has_llava_projector", True)
out.add_bool("clip.use_gelu", True)
out.add_string("clip.projector_type", "mlp")
sizes = {
    "image_size": SIDE,
    "patch_size": PATCH,
    "embedding_length": WIDTH,
    "feed_forward_length": INNER,
    "projection_dim": TEXT_WIDTH,
    "block_count": LAYERS,
    "attention.head_count": 2,
}
for key, value in sizes.items():
    out.add_uint32(f"clip.vision.{key}", value)
out.add_float32("clip.vision.attention.layer_norm_epsilon", 1e-5)
out.add_array("clip.vision.image_mean", [0.5] * 3)
out.add_array("clip.vision.image_std", [0.5] * 3)

layers = {"v.pre_ln": (WIDTH,), "mm.0": (TEXT_WIDTH, WIDTH), "mm.2": (TEXT_WIDTH, TEXT_WIDTH)}
for i in range(LAYERS):
    layers |= {f"v.blk.{i}.attn_{name}": (WIDTH, WIDTH) for name in ("q", "k", "v", "out")}
    layers |= {f"v.blk.{i}.{name}": (WIDTH,) for name in ("ln1", "ln2")}
    layers |= {f"v.blk.{i}.ffn_up": (INNER, WIDTH), f"v.blk.{i}.ffn_down": (WIDTH, INNER)}
shapes = {
    "v.class_embd": (WIDTH,),
    "v.patch_embd.weight": (WIDTH, 3, PATCH, PATCH),
    "v.position_embd.weight": ((SIDE // PATCH) ** 2 + 1, WIDTH),
}
for name, shape in layers.items():
    shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
rng = np.random.default_rng(0)
for name, shape in shapes.items():
    out.add_tensor(name, rng.normal(0, 0.5, shape).astype("f2" if len(shape) == 4 else "f4"))
out.write_header_to_file()
out.write_kv_data_to_file()
out.write_tensors_to_file()
out.close()

Path(sys.argv[2]).write_bytes(f"P6 {SIDE} {SIDE} 255\n".encode() + rng.bytes(3 * SIDE * SIDE))
