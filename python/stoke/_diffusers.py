"""Builds a diffusers model, such as a pipeline's UNet or VAE, on a state.

Its `from_pretrained` reads only files, so this module makes an empty model and assigns the tensors.
"""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from . import _fit


def is_model(folder: Path) -> bool:
    config = folder / "config.json"
    if not config.is_file():
        return False
    settings = json.loads(config.read_bytes())
    return "_class_name" in settings and not settings.get("architectures")


def build(folder: Path, state: _fit.State, options: dict[str, Any]) -> Any:
    torch_dtype = options.pop("torch_dtype", None)
    chosen = options.pop("dtype", None) or torch_dtype
    dtype = chosen or torch.get_default_dtype()
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"a diffusers model cannot have the dtype {dtype!r}; pass a torch.dtype")
    model = _empty_model(folder, dtype, options)

    tensors = dict(state)
    model._fix_state_dict_keys_on_load(tensors)  # Older VAEs name their attention differently.
    empty = model.state_dict()
    _fit.refuse_missing(model, empty.keys() - tensors.keys(), state)
    shapes = [(name, tensors[name].shape, empty[name].shape) for name in empty]
    _fit.refuse_mismatched(model, [(name, got, want) for name, got, want in shapes if got != want])
    if chosen is None:
        _fit.warn_if_cast(dtype, state)

    kept_in_fp32 = set(model._keep_in_fp32_modules or ())
    for name in empty:
        if chosen is None:
            tensors[name] = tensors[name].to(empty[name].dtype)
        elif tensors[name].is_floating_point():
            is_kept = not kept_in_fp32.isdisjoint(name.split("."))
            tensors[name] = tensors[name].to(torch.float32 if is_kept else chosen)
    model.load_state_dict({name: tensors[name] for name in empty}, assign=True)
    model.register_to_config(_name_or_path=str(folder))
    # Buffers that no checkpoint holds were computed on the CPU.
    return model.to(_fit.largest(state).device).eval()


def _empty_model(folder: Path, dtype: torch.dtype, overrides: dict[str, Any]) -> Any:
    import accelerate
    import diffusers

    settings = json.loads((folder / "config.json").read_bytes())
    kind = getattr(diffusers, settings["_class_name"], None)
    if kind is None:
        raise ValueError(f"diffusers has no model {settings['_class_name']}; upgrade it")
    if settings.get("quantization_config"):
        raise ValueError(f"{folder} is a quantised diffusers model; load it through the mount with from_pretrained")
    with _default_dtype(dtype), accelerate.init_empty_weights(include_buffers=False):
        model, unused = kind.from_config(settings, return_unused_kwargs=True, **overrides)
    unknown = sorted(overrides.keys() & unused.keys())
    if unknown:
        raise ValueError(f"a diffusers model takes only dtype, subfolder and its config's fields; leave out {unknown}")
    return model


@contextlib.contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)
