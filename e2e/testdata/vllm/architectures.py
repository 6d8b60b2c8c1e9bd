"""Hold attached models against those of real vLLM's own loader, for several architectures, with no server.

The arguments are the daemon's source folder, its mount and its socket. Any others go to unittest.
"""

import os
import sys
import tempfile
import unittest
from pathlib import Path
from unittest import mock

import torch
import transformers as tf
from safetensors.torch import load_file, save_file
from vllm import distributed
from vllm.attention import Attention
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers import linear, rotary_embedding
from vllm.model_executor.layers.fused_moe import cpu_fused_moe
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.models import registry

SOURCE, MOUNT = map(Path, sys.argv[1:3])
SMALL = {"vocab_size": 128, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
DECODER = SMALL | {"intermediate_size": 64, "num_key_value_heads": 2, "max_position_embeddings": 64, "pad_token_id": 0}
YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 32}
CONFIGS = {
    "gpt2": tf.GPT2Config(**SMALL, n_positions=64, activation_function="gelu"),
    "opt": tf.OPTConfig(**SMALL, ffn_dim=64, word_embed_proj_dim=64, max_position_embeddings=64),
    "bloom": tf.BloomConfig(**SMALL),
    "olmo2": tf.Olmo2Config(**DECODER),
    "qwen3": tf.Qwen3Config(**DECODER, head_dim=32, rope_scaling=YARN),
    "mixtral": tf.MixtralConfig(**DECODER, head_dim=32, num_local_experts=2),
    "phi3": tf.Phi3Config(**DECODER),
}


class ScaledKV(BaseKVCacheMethod):
    def create_weights(self, layer):
        super().create_weights(layer)
        layer.kv_cache_dtype = "fp8"  # Set any earlier, the CPU's attention would refuse it.


class Int8(linear.UnquantizedLinearMethod):
    def process_weights_after_loading(self, layer):
        layer.scale = layer.weight.abs().max().item() / 127
        layer.weight = torch.nn.Parameter((layer.weight / layer.scale).to(torch.int8).t(), requires_grad=False)


class Quantisation(QuantizationConfig):
    """vLLM's own methods need a GPU, except for the one that reads the KV cache's scales."""

    def get_name(self):
        return "int8"

    def get_quant_method(self, layer, prefix):
        if isinstance(layer, Attention):
            return ScaledKV(self)
        return Int8() if isinstance(layer, linear.LinearBase) else None


Quantisation.__abstractmethods__ = frozenset()


def save(name, config):
    tf.AutoModelForCausalLM.from_config(config).save_pretrained(SOURCE / name)


def load(name, load_format, quantised=False):
    rotary_embedding._ROPE_DICT.clear()  # As in a new process.
    options = {"dtype": "bfloat16", "enforce_eager": True, "skip_tokenizer_init": True, "max_model_len": 64}
    config = EngineArgs(str(MOUNT / name), load_format=load_format, **options).create_engine_config()
    if quantised:
        config.quant_config = Quantisation()
        config.model_config.quantization = "int8"
    with set_current_vllm_config(config):
        return get_model(vllm_config=config)


def contents(model):
    """The tensors and numbers of each module and its attention back end, found without Stoke's walk."""
    found = {}
    for path, module in model.named_modules(remove_duplicate=False):
        inside = vars(module.impl) if isinstance(module, Attention) else {}
        for name, value in (inside | vars(module) | module._parameters | module._buffers).items():
            if isinstance(value, torch.Tensor):
                found[f"{path}.{name}"] = (type(value), value.dtype, value.stride(), value.tolist())
            elif isinstance(value, int | float):
                found[f"{path}.{name}"] = value
    return found


class Architectures(unittest.TestCase):
    def load_with_stoke(self, name, words, **options):
        with self.assertLogs("vllm.stoke", "INFO") as logs:
            model = load(name, "stoke", **options)
        self.assertEqual(len(logs.output), 1)
        self.assertIn(words, logs.output[0])
        return model

    def assert_same(self, got, want):
        got, want = contents(got), contents(want)
        self.assertEqual([path for path in got | want if got.get(path) != want.get(path)], [])

    def publish_and_attach(self, name, **options):
        want = load(name, "auto", **options)
        self.assert_same(self.load_with_stoke(name, "Stoke published", **options), want)
        attached = self.load_with_stoke(name, "Stoke attached", **options)
        self.assert_same(attached, want)
        return attached

    def test_architectures(self):
        for name, config in CONFIGS.items():
            with self.subTest(name):
                save(name, config)
                self.publish_and_attach(name)

    def test_scales_that_processing_reads(self):
        save("scaled", tf.LlamaConfig(**DECODER))
        file = SOURCE / "scaled/model.safetensors"
        scales = {f"model.layers.1.self_attn.{which}_scale": torch.tensor(0.375) for which in "kv"}
        save_file(load_file(file) | scales, file)
        layers = self.publish_and_attach("scaled", quantised=True).model.layers
        self.assertEqual([layer.self_attn.attn._k_scale_float for layer in layers], [1.0, 0.375])
        self.assertFalse(layers[0].mlp.down_proj.weight.is_contiguous())

    def test_a_fallback_after_a_model_was_built_on_the_meta_device(self):
        save("llama", tf.LlamaConfig(**DECODER))
        want = self.load_with_stoke("llama", "Stoke published")

        def process(layer, dtype):
            layer.unpublished = [torch.ones(1)]

        with mock.patch.object(Attention, "process_weights_after_loading", process):
            self.assert_same(self.load_with_stoke("llama", "attn.unpublished"), want)


def main():
    os.environ["STOKE_SOCKET"] = sys.argv[3]
    cpu_fused_moe.IPEXFusedMOE = cpu_fused_moe.CPUFusedMOE  # On x86, vLLM would choose Intel's extension.
    with tempfile.TemporaryDirectory() as folder:
        distributed.init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
        distributed.initialize_model_parallel()
        # vLLM would start a process to inspect each architecture.
        with mock.patch.object(registry, "_run_in_subprocess", lambda function: function()):
            unittest.main(argv=sys.argv[:1] + sys.argv[4:])


main()
