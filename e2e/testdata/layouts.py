"""Write a small model of each layout with its own library, or run the real loaders.

layouts.py make FOLDER
layouts.py load JOBS    JOBS is a JSON list of [layout, path or Hub id]; prints a digest of each output.
"""

import hashlib
import json
import shutil
import sys
from pathlib import Path

import diffusers
import huggingface_hub
import numpy as np
import onnx
import onnxruntime
import peft
import sentence_transformers
import torch
import transformers
from onnx import TensorProto, helper, numpy_helper

COMMIT = "0123456789abcdef0123456789abcdef01234567"
TOKENS = torch.tensor([[1, 5, 9, 2]])


def llama():
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4, vocab_size=500
    )
    return transformers.LlamaForCausalLM(config)


def write_onnx(path, data_name):
    rng = np.random.default_rng(0)
    weight = numpy_helper.from_array(rng.normal(size=(256, 256)).astype("f4"), "w")
    row = [1, 256]
    graph = helper.make_graph(
        [helper.make_node("MatMul", ["x", "w"], ["y"])],
        "tiny",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, row)],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, row)],
        [weight],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save_model(model, str(path), save_as_external_data=True, location=data_name)


def make_transformers(folder):
    model = llama()
    model.save_pretrained(folder, safe_serialization=False)
    model.save_pretrained(folder, max_shard_size="200KB")
    write_onnx(folder / "onnx" / "model.onnx", "model.onnx_data")


def make_sentence_transformers(folder):
    torch.manual_seed(0)
    scratch = folder.with_name("bert")
    config = transformers.BertConfig(
        hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2, vocab_size=8
    )
    transformers.BertModel(config).save_pretrained(scratch)
    (scratch / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\ncold\nwarm\nstart\n")
    transformers.BertTokenizerFast(scratch / "vocab.txt").save_pretrained(scratch)
    parts = sentence_transformers.models
    modules = [parts.Transformer(str(scratch)), parts.Pooling(32), parts.Dense(32, 16), parts.Normalize()]
    sentence_transformers.SentenceTransformer(modules=modules).save(str(folder), create_model_card=False)
    shutil.rmtree(scratch)


def make_diffusers(folder):
    torch.manual_seed(0)
    blocks = {"block_out_channels": (8, 8), "norm_num_groups": 4, "layers_per_block": 1}
    unet = diffusers.UNet2DModel(
        sample_size=8, down_block_types=("DownBlock2D",) * 2, up_block_types=("UpBlock2D",) * 2, **blocks
    )
    vqvae = diffusers.VQModel(
        down_block_types=("DownEncoderBlock2D",) * 2, up_block_types=("UpDecoderBlock2D",) * 2, **blocks
    )
    pipeline = diffusers.LDMPipeline(vqvae=vqvae, unet=unet, scheduler=diffusers.DDIMScheduler())
    pipeline.save_pretrained(folder, safe_serialization=False)
    pipeline.save_pretrained(folder)
    unet.half().save_pretrained(folder / "unet", variant="fp16")


def make_peft(folder):
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(llama(), config)
    model.save_pretrained(folder)
    model.save_pretrained(folder / "checkpoint-10")


def make_cache(folder):
    llama().save_pretrained(folder / "snapshots" / COMMIT)
    (folder / "refs").mkdir()
    (folder / "refs" / "main").write_text(COMMIT)


def make(root):
    make_transformers(root / "transformers")
    make_sentence_transformers(root / "sentence-transformers")
    make_diffusers(root / "diffusers")
    make_peft(root / "peft")
    write_onnx(root / "onnx" / "model.onnx", "weights.bin")
    make_cache(root / "models--org--name")


def load_transformers(name):
    return transformers.AutoModelForCausalLM.from_pretrained(name)(TOKENS).logits


def load_cache(name):
    folder = Path(name)
    if "@" in folder.name:  # The cache's own lookup knows the folder by its plain name only.
        return load_transformers(folder / "snapshots" / (folder / "refs" / "main").read_text())
    return load_transformers(
        huggingface_hub.snapshot_download("org/name", cache_dir=folder.parent, local_files_only=True)
    )


def load_sentence_transformers(name):
    vectors = sentence_transformers.SentenceTransformer(name).encode(["cold start", "warm"])
    assert vectors.shape == (2, 16), "the dense layer was not loaded"
    return vectors


def load_diffusers(name):
    pipeline = diffusers.DiffusionPipeline.from_pretrained(name)
    return pipeline(generator=torch.manual_seed(1), num_inference_steps=2, output_type="np").images


def load_peft(name):
    plain = llama()(TOKENS).logits
    adapted = peft.PeftModel.from_pretrained(llama(), name)(TOKENS).logits
    assert not torch.equal(plain, adapted), "the adapter changes nothing"
    return adapted


def load_onnx(name):
    session = onnxruntime.InferenceSession(f"{name}/model.onnx", providers=["CPUExecutionProvider"])
    return session.run(None, {"x": np.ones((1, 256), "f4")})[0]


LOADERS = {
    "transformers": load_transformers,
    "sentence-transformers": load_sentence_transformers,
    "diffusers": load_diffusers,
    "peft": load_peft,
    "onnx": load_onnx,
    "models--org--name": load_cache,
}


def digest(layout, name):
    with torch.no_grad():
        output = np.asarray(LOADERS[layout](name))
    assert np.isfinite(output).all() and output.std() > 0
    return hashlib.sha256(output.tobytes()).hexdigest()


if sys.argv[1] == "make":
    make(Path(sys.argv[2]))
else:
    onnxruntime.disable_telemetry_events()
    print(json.dumps([digest(layout, name) for layout, name in json.loads(sys.argv[2])]))
