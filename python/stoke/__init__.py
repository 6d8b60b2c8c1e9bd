"""Attach to model weights that a Stoke daemon keeps in GPU memory or RAM, with no copy."""

import contextlib
import ctypes
import mmap
import os
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from . import _cuda, _diffusers, _layout
from ._layout import State
from ._lease import Lease, StokeError

__all__ = ["StokeError", "attach", "build_model", "publish"]


def _resolve(device: str | torch.device) -> tuple[torch.device, str]:
    """Gives the device with its index, and its name for the daemon."""
    where = torch.device(device)
    if where.type == "cpu":
        return where, "cpu"
    if where.type != "cuda":
        raise ValueError(f"cannot attach on {where}; use cpu or cuda")
    index = where.index if where.index is not None else torch.cuda.current_device()
    return torch.device("cuda", index), _cuda.device_uuid(index)


def _component(arena: dict[str, Any], component: str) -> list[dict[str, Any]]:
    """Gives the part of an arena's table that is one component's, under the names in its files."""
    table = [t for t in arena["tensors"] if t.get("component", "") == component]
    if not table:
        others = sorted({t.get("component", "") for t in arena["tensors"]})
        raise StokeError(f"{arena['model']} has no component {component!r}; name one of {others}", 404)
    prefix = f"{component}/"
    if all(t["name"].startswith(prefix) for t in table):
        return [t | {"name": t["name"].removeprefix(prefix)} for t in table]
    return table


def _map(lease: Lease, device: torch.device, table: list[dict[str, Any]]) -> State:
    """Wraps these tensors of an arena. The lease then ends when the last of them does."""
    size = lease.arena["map_bytes"]
    owner: Any
    if device.type == "cpu":
        # PyTorch has no read-only tensors. In a private mapping a write changes only this process's copy.
        no_reserve = 0x4000
        owner = mmap.mmap(lease.fd, size, mmap.MAP_PRIVATE | no_reserve, mmap.PROT_READ | mmap.PROT_WRITE)
        weakref.finalize(owner, lease.close)
        whole = torch.frombuffer(owner, dtype=torch.uint8)
    else:
        owner = _cuda.Mapping(lease.fd, size, device.index, writable=False, after_unmap=lease.close)
        whole = torch.as_tensor(owner, device=device)
    return _layout.wrap(whole.untyped_storage(), table)


def attach(
    model: str,
    device: str | torch.device = "cuda",
    *,
    component: str | None = None,
    variant: str | None = None,
    rank: int = 0,
    ranks: int = 1,
    rules: Mapping[str, int] | None = None,
    socket: str | None = None,
) -> State:
    """Returns a state dict over the daemon's copy of a model, which it loads first if need be.

    In a pod, `model` may be the path of a volume that has attach: "true".
    `component` gives only the tensors of one subfolder, such as "unet", under the names in its files.
    `variant` names tensors that were published; the state's `metadata` is what came with them.
    With `ranks`, each tensor is this rank's slice: `rules` maps a regular expression on its name
    to the dimension to cut, and defaults to Llama's.
    The model stays resident while any of the tensors lives. On a GPU, never write to them.
    """
    where, name = _resolve(device)
    request: dict[str, Any] = {"model": model, "device": name, "variant": variant or "", "rank": rank, "ranks": ranks}
    if rules is not None:
        request["rules"] = [{"match": match, "dim": dim} for match, dim in rules.items()]
    with contextlib.ExitStack() as undo:
        lease = undo.enter_context(contextlib.closing(Lease(socket, "/v1/attach", request)))
        table = lease.arena["tensors"] if component is None else _component(lease.arena, component)
        state = _map(lease, where, table)
        if variant:
            state = _layout.unpack(state)
        lease.keep()
        undo.pop_all()
    return state


def publish(
    model: str,
    tensors: Mapping[str, torch.Tensor],
    variant: str,
    device: str | torch.device = "cuda",
    *,
    metadata: Any = None,
    socket: str | None = None,
) -> State:
    """Copies tensors into the daemon's memory, as a variant of the model's current revision.

    Others can then `attach` to it, also after this process has ended. Returns it attached, so
    that the originals can be freed. If the variant exists, the StokeError has status 409.

    Strides and shared storage are kept, and names of one tensor give one tensor. `metadata` is
    any JSON data. What cannot be kept exactly, such as a sparse tensor, raises a ValueError.
    """
    where, name = _resolve(device)
    entries = _layout.pack(dict(tensors), metadata)
    table = [{"name": key, "dtype": entry.dtype, "shape": entry.shape} for key, entry in entries.items()]
    request = {"model": model, "device": name, "variant": variant, "tensors": table}
    with contextlib.ExitStack() as undo:
        lease = undo.enter_context(contextlib.closing(Lease(socket, "/v1/publish", request)))
        _write(lease, entries, where)
        lease.commit()
        state = _layout.unpack(_map(lease, where, lease.arena["tensors"]))
        lease.keep()
        undo.pop_all()
    return state


def _write(lease: Lease, entries: Mapping[str, _layout.Entry], device: torch.device) -> None:
    arena = None
    if device.type == "cuda":
        arena = torch.as_tensor(
            _cuda.Mapping(lease.fd, lease.arena["map_bytes"], device.index, writable=True), device=device
        )
    for t in lease.arena["tensors"]:
        if t["bytes"] == 0:
            continue
        raw = entries[t["name"]].data
        if arena is not None:
            arena[t["offset"] : t["offset"] + t["bytes"]].copy_(raw)
            continue
        # Not through a mapping, which would keep the daemon from sealing the memory.
        raw = raw.cpu()
        data, done = memoryview((ctypes.c_char * t["bytes"]).from_address(raw.data_ptr())), 0
        while done < t["bytes"]:
            done += os.pwrite(lease.fd, data[done:], t["offset"] + done)
    if arena is not None:
        torch.cuda.synchronize(device)


def build_model(config: Any, state: Mapping[str, torch.Tensor], **kwargs: Any) -> Any:
    """Builds the model that `from_pretrained` would give, on attached tensors.

    `config` is the folder of a transformers or diffusers model, or a transformers config. The
    other arguments are those of `from_pretrained`. Tensors that have to be cast or converted,
    such as experts that transformers fuses, are copied; the rest are not.

    A state that lacks tensors, or has them in other shapes, raises a ValueError that names them.
    """
    if not state:
        raise ValueError("the state has no tensors; pass what `attach` returned")
    if isinstance(config, str | os.PathLike):
        config = os.fspath(config)
        folder = Path(config, kwargs.get("subfolder") or "")
        if _diffusers.is_model(folder):
            kwargs.pop("subfolder", None)
            return _diffusers.build(folder, state, kwargs)
    from . import _transformers  # It imports transformers, which is optional.

    return _transformers.build(config, state, kwargs)
