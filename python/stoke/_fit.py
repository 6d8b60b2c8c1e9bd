"""Says how a state fails to fit a model."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

State = Mapping[str, torch.Tensor]
Mismatch = tuple[str, Sequence[int], Sequence[int]]  # A name, its shape in the state, and the model's.

_MOST_NAMED = 8
_UNQUANTISED = (torch.float16, torch.bfloat16, torch.float32)


def largest(state: State) -> torch.Tensor:
    """The tensor whose device and dtype stand for the state's."""
    return max(state.values(), key=lambda tensor: tensor.numel())


def _listed(items: Collection[str]) -> str:
    text = ", ".join(sorted(items)[:_MOST_NAMED])
    if len(items) > _MOST_NAMED:
        text += f" and {len(items) - _MOST_NAMED} more"
    return text


def refuse_missing(model: object, missing: Collection[str], state: State) -> None:
    if not missing:
        return
    if any("lora_" in name for name in state):
        fix = "it looks like an adapter's, so build the base model from the base's state, and load the adapter on that"
    elif any("/" in name for name in state):
        fix = "it holds several components, so attach one with component="
    else:
        fix = "attach the checkpoint that this config belongs to, or name the class that saved it"
    raise ValueError(f"the state lacks tensors of {type(model).__name__}: {_listed(missing)}; {fix}")


def refuse_mismatched(model: object, mismatched: Collection[Mismatch]) -> None:
    if not mismatched:
        return
    shapes = [f"{name} is {list(got)}, not {list(want)}" for name, got, want in mismatched]
    raise ValueError(
        f"the state's shapes do not fit {type(model).__name__}: {_listed(shapes)}; "
        "attach the whole checkpoint that this config belongs to, without ranks="
    )


def mismatched_layers(model: torch.nn.Module) -> list[Mismatch]:
    """Finds the layers whose weight has another size than they declare. Packed weights cannot be judged."""
    found: list[Mismatch] = []
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Embedding):
            rows, columns = layer.num_embeddings, layer.embedding_dim
        elif isinstance(layer, torch.nn.Linear):
            rows, columns = layer.out_features, layer.in_features
        else:
            continue
        weight: Any = getattr(layer, "weight", None)
        is_plain = type(weight) is torch.nn.Parameter and weight.dtype in (*_UNQUANTISED, torch.float8_e4m3fn)
        if is_plain and weight.numel() != rows * columns:
            found.append((f"{name}.weight", weight.shape, (rows, columns)))
    return found


def warn_if_cast(dtype: torch.dtype, state: State) -> None:
    """For a dtype that the caller did not choose. Quantised tensors keep their own."""
    stored = largest(state).dtype
    if stored != dtype and stored in _UNQUANTISED:
        warnings.warn(
            f"the model is {dtype}, as from_pretrained makes it, so it holds a copy of the attached tensors; "
            f"pass dtype={stored} to share them",
            stacklevel=4,
        )
