"""What differs between versions of vLLM, found by feature, and the state that vLLM keeps outside a model."""

import contextlib
import copy
import importlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ._errors import Unshareable

_LOADER_HELPERS = "vllm.model_executor.model_loader.utils"

# Options under which vLLM writes to its weights, or frees them, with where each is in the config.
_WRITING_OPTIONS = {
    "parallel_config.enable_eplb": "expert balancing",
    "parallel_config.enable_elastic_ep": "elastic expert parallelism",
    "model_config.enable_sleep_mode": "sleep mode",
    "cache_config.cpu_offload_gb": "offloading",
    "offload_config.uva.cpu_offload_gb": "offloading",
    "offload_config.prefetch.offload_group_size": "offloading",
    "weight_transfer_config": "weight transfer",
    "lora_config.lora_extra_vocab_size": "LoRA's extra vocabulary",
}


def _find(name: str, *modules: str) -> Any:
    """Gives a name from the first of the modules that has it, or None."""
    for module in modules:
        with contextlib.suppress(ImportError, AttributeError):
            return getattr(importlib.import_module(module), name)
    return None


def _need(name: str, *modules: str) -> Any:
    found = _find(name, *modules)
    if found is None:
        raise Unshareable(f"this vLLM has no {name}; upgrade stoke-client")
    return found


def prefix_option(function: Callable[..., Any], prefix: str) -> dict[str, str]:
    return {"prefix": prefix} if "prefix" in inspect.signature(function).parameters else {}


def ranks() -> list[int]:
    """This worker's tensor-parallel and pipeline ranks."""
    return [_need(group, "vllm.distributed")().rank_in_group for group in ("get_tp_group", "get_pp_group")]


def target_device(vllm_config: Any) -> torch.device:
    device = torch.device(getattr(vllm_config.load_config, "device", None) or vllm_config.device_config.device)
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return device


def check_options(vllm_config: Any) -> None:
    for path, feature in _WRITING_OPTIONS.items():
        value = vllm_config
        for name in path.split("."):
            value = getattr(value, name, None)
        if value:
            raise Unshareable(f"{feature} changes the weights in place")


def default_dtype(dtype: torch.dtype) -> contextlib.AbstractContextManager[None]:
    context: contextlib.AbstractContextManager[None]
    context = _need("set_default_torch_dtype", "vllm.utils.torch_utils", _LOADER_HELPERS)(dtype)
    return context


def import_model_code(model_config: Any) -> None:
    """Left to the building of the model, the import would put its modules' own tensors on the meta device."""
    _need("get_model_architecture", _LOADER_HELPERS)(model_config)


def create_model(loader: Any, vllm_config: Any, model_config: Any, prefix: str) -> torch.nn.Module:
    create = getattr(loader, "create_model", None) or _need("initialize_model", _LOADER_HELPERS)
    model: torch.nn.Module = create(vllm_config=vllm_config, model_config=model_config, **prefix_option(create, prefix))
    return model


def process_weights(model: torch.nn.Module, model_config: Any, device: torch.device) -> None:
    _need("process_weights_after_loading", _LOADER_HELPERS)(model, model_config, device)


def already_processed(model: torch.nn.Module) -> contextlib.AbstractContextManager[None] | None:
    """Gives the context in which processing leaves tensors alone, if this vLLM and all the model's layers have one."""
    context = _find("weights_already_processed", "vllm.model_executor.utils", _LOADER_HELPERS)
    methods = [getattr(module, "quant_method", None) for module in model.modules()]
    all_opt_in = all(getattr(method, "supports_pre_processed_weights", False) for method in methods if method)
    return context() if context and all_opt_in else None


def _rotary_modules() -> dict[Any, torch.nn.Module]:
    cache = _find("_ROPE_DICT", "vllm.model_executor.layers.rotary_embedding")
    return {} if cache is None else cache


def forget_empty_rotary_modules() -> None:
    """A model may ask for a rotary module and not keep it. A draft model would then be given that one."""
    cache = _rotary_modules()
    for key, module in list(cache.items()):
        if any(buffer.is_meta for buffer in module.buffers()):
            del cache[key]


@contextlib.contextmanager
def undone_on_error(vllm_config: Any, model_config: Any) -> Iterator[None]:
    """After an error, puts back what building and processing a model change, so that another can be built.

    What an earlier model registered stays, as a target's layers must while its draft is loaded.
    """
    compilation = vllm_config.compilation_config
    registries = [_rotary_modules(), compilation.static_forward_context]
    registries.append(getattr(compilation, "static_all_moe_layers", []))
    containers = registries + _containers_in(vllm_config.quant_config, model_config.hf_config)
    saved = [(container, copy.copy(container)) for container in containers]
    dtype = torch.get_default_dtype()
    try:
        yield
    except Exception:
        torch.set_default_dtype(dtype)
        for container, contents in saved:
            container.clear()
            if isinstance(container, list):
                container.extend(contents)
            else:
                container.update(contents)
        raise


def _containers_in(*configs: object) -> list[Any]:
    """Finds the dicts, lists and sets that hold some configs' settings, nested ones too."""
    found = []
    seen = set()
    waiting = list(configs)
    while waiting:
        value = waiting.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, dict | list | set):
            found.append(value)
            waiting.extend(value.values() if isinstance(value, dict) else value)
        elif type(value).__name__.endswith("Config"):
            waiting.append(getattr(value, "__dict__", None))
    return found
