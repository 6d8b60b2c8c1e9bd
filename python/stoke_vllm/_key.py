"""Names the variant after all that can change a model's processed tensors.

The daemon adds the model, its revision and the tenant. A setting that is keyed needlessly costs a
second copy, and one that is missed could give wrong weights, so unknown settings count.
"""

import dataclasses
import enum
import hashlib
import importlib.metadata
import json
import os
from collections.abc import Mapping
from typing import Any

import torch

from . import _engine

_FORMAT = 1  # Raise it with any change to what _capture publishes.
_MAX_DEPTH = 12
_PACKAGES = ("vllm", "transformers", "flashinfer-python", "triton", "compressed-tensors")

# These parts of vLLM's config count whole, as does the model's but for the fields below.
_WHOLE_CONFIGS = ("quant_config", "lora_config", "attention_config", "kernel_config", "additional_config")
_SERVING_FIELDS = {
    "served_model_name", "hf_token", "seed", "tokenizer", "tokenizer_revision", "allowed_local_media_path",
    "allowed_media_domains", "generation_config", "override_generation_config", "max_logprobs", "logprobs_mode",
}  # fmt: skip

# The other parts also hold ports, ids and measurements, so only these fields count.
_CHOSEN_FIELDS = {
    "cache_config": (
        "cache_dtype", "calculate_kv_scales", "block_size", "sliding_window", "mamba_cache_dtype",
        "mamba_ssm_cache_dtype", "kv_sharing_fast_prefill", "kv_cache_dtype_skip_layers",
    ),
    "parallel_config": (
        "tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size", "data_parallel_rank",
        "decode_context_parallel_size", "prefill_context_parallel_size", "enable_expert_parallel",
        "expert_placement_strategy", "all2all_backend", "enable_dbo", "fine_grained_tp_config",
    ),
    "scheduler_config": ("max_num_batched_tokens", "max_num_seqs"),
    "compilation_config": ("level", "mode", "backend", "custom_ops", "cudagraph_mode", "pass_config"),
    "speculative_config": ("method", "num_speculative_tokens", "draft_tensor_parallel_size"),
    "load_config": ("ignore_patterns",),
}  # fmt: skip

# A VLLM_ variable with one of these words in its name says where or how loudly a server runs.
_PLACE_WORDS = {
    "ADDR", "DIR", "HOST", "ID", "IDENT", "IP", "KEY", "KVCACHE", "LOG", "LOGGING", "NAME", "PATH", "PORT", "ROOT",
    "SERVICE", "THREADS", "TIMEOUT", "USAGE",
}  # fmt: skip


def variant(vllm_config: Any, model_config: Any, prefix: str, part: str, device: torch.device) -> str:
    """Call it before the model is built: building and processing change the configs."""
    facts = {
        "format": _FORMAT,
        "software": _versions(),
        "hardware": _hardware(device),
        "variables": _variables(),
        "part": part,
        "prefix": prefix,
        "is_draft": model_config is not vllm_config.model_config,
        "ranks": _engine.ranks(),
        "model": {name: value for name, value in _fields(model_config).items() if name not in _SERVING_FIELDS},
        "hf_config": model_config.hf_config,
    }
    for name in _WHOLE_CONFIGS:
        facts[name] = getattr(vllm_config, name, None)
    for name, fields in _CHOSEN_FIELDS.items():
        config = getattr(vllm_config, name, None)
        facts[name] = {field: getattr(config, field, None) for field in fields}
    text = json.dumps(_as_data(facts, model_config.model), sort_keys=True)
    return f"vllm-{hashlib.sha256(text.encode()).hexdigest()[:32]}"


def _versions() -> dict[str, str]:
    versions = {"torch": str(torch.__version__)}
    for package in _PACKAGES:
        try:
            versions[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            continue
    return versions


def _hardware(device: torch.device) -> list[object]:
    if device.type == "cuda":
        return [torch.cuda.get_device_name(device), torch.cuda.get_device_capability(device)]
    return [device.type, torch.backends.cpu.get_cpu_capability()]


def _variables() -> dict[str, str]:
    chosen = {}
    for name, value in os.environ.items():
        is_vllms = name.startswith("VLLM_") or name.endswith("_SCALE_CONSTANT")
        if is_vllms and _PLACE_WORDS.isdisjoint(name.split("_")):
            chosen[name] = value
    return chosen


def _fields(config: Any) -> dict[str, Any]:
    if dataclasses.is_dataclass(config):
        return {field.name: getattr(config, field.name, None) for field in dataclasses.fields(config)}
    return dict(getattr(config, "__dict__", {}))


def _as_data(value: Any, model_path: str, depth: int = 0) -> Any:
    """Gives JSON data that is the same in each process, wherever the model is mounted."""

    def inner(item: Any) -> Any:
        return _as_data(item, model_path, depth + 1)

    if isinstance(value, enum.Enum | torch.dtype):
        return str(value)
    if isinstance(value, str):
        return "" if value == model_path else value
    if value is None or isinstance(value, int | float):
        return value
    if depth > _MAX_DEPTH:
        return type(value).__qualname__
    if isinstance(value, Mapping):
        return {json.dumps(inner(key)): inner(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [inner(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(json.dumps(inner(item)) for item in value)
    if hasattr(value, "__qualname__"):  # A class or a function.
        return value.__qualname__
    fields = _fields(value)
    if not fields and " at 0x" not in repr(value):  # Such as a pattern or a path.
        return repr(value)
    return [type(value).__qualname__, inner(fields)]
