"""Walks all that a model holds, and describes it in a way that another process can compare.

A state dict is not enough. Tensors also lie in bare attributes, containers, helper objects,
closures and partials, and one that is missed gives wrong output with no error.
"""

import collections
import dataclasses
import enum
import functools
import gc
import hashlib
import types
from collections.abc import Iterator
from typing import Any

import numpy
import torch

from ._errors import Unshareable

# The kinds of a slot, and the detail that a description gives with each.
VALUE = "value"  # Python data that ast.literal_eval reads back: its text.
CONSTANT = "constant"  # An enum, a dtype, a class or the like: its name.
DEVICE = "device"  # Its type.
OBJECT = "object"  # Its class. What it holds has slots of its own.
SAME = "same"  # An object that was met before: its first path.
PARAMETER = "parameter"  # A tensor that a module registered as such: its first path.
BUFFER = "buffer"  # Likewise.
TENSOR = "tensor"  # Any other tensor: its first path.
TENSOR_KINDS = (PARAMETER, BUFFER, TENSOR)

Description = dict[str, list[str]]  # A kind and a detail for each path.

# A model points at objects of these packages, which belong to its process and hold none of its weights.
_SURROUNDINGS = (
    "vllm.config", "vllm.compilation", "vllm.distributed", "vllm.logger", "vllm.multimodal", "vllm.platforms",
    "torch._dynamo", "torch._inductor", "torch._library", "torch._ops", "torch.cuda", "torch.distributed", "torch.fx",
    "transformers.configuration_utils", "transformers.processing_utils", "transformers.tokenization_utils",
    "triton", "logging", "threading", "_thread", "concurrent", "weakref",
)  # fmt: skip
_MODULE_INTERNALS = vars(torch.nn.Module()).keys() - {"training"}


@dataclasses.dataclass
class Slot:
    """A place that holds a value: an attribute, an item or a closure's variable."""

    holder: Any  # None if the place cannot be assigned to.
    key: Any
    value: Any
    kind: str = ""
    detail: str = ""


class Graph:
    """A model's slots by path. The paths do not depend on the order in which attributes were set."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.slots: dict[str, Slot] = {}
        self.tensors: dict[str, torch.Tensor] = {}  # By first path.
        self._objects: dict[str, Any] = dict(model.named_modules())  # By first path, tensors too.
        self._first_paths = {id(module): path for path, module in self._objects.items()}
        self._waiting = collections.deque(self._objects)
        while self._waiting:
            owner = self._waiting.popleft()
            for step, slot in _slots_of(self._objects[owner]):
                self._add(f"{owner}{step}".removeprefix("."), slot)

    def _add(self, path: str, slot: Slot) -> None:
        if path in self.slots:
            raise Unshareable(f"two things in the model have the path {path}")
        self.slots[path] = slot
        leaf = _leaf(slot.value)
        if leaf:
            slot.kind, slot.detail = leaf
            return
        if id(slot.value) not in self._first_paths:
            self._first_paths[id(slot.value)] = path
            self._objects[path] = slot.value
            self._waiting.append(path)
        first_path = self._first_paths[id(slot.value)]
        if isinstance(slot.value, torch.Tensor):
            self.tensors[first_path] = slot.value
            slot.kind, slot.detail = slot.kind or TENSOR, first_path
        elif first_path == path:
            slot.kind, slot.detail = OBJECT, name_of(slot.value)
        else:
            slot.kind, slot.detail = SAME, first_path

    def describe(self) -> Description:
        return {path: [slot.kind, slot.detail] for path, slot in self.slots.items()}

    def slot(self, path: str) -> Slot | None:
        """Gives a path's slot, which is a new one for an attribute that its object lacks so far."""
        if path in self.slots:
            return self.slots[path]
        owner, _, name = path.rpartition(".")
        holder = self._objects.get(owner)
        if name.isidentifier() and hasattr(holder, "__dict__"):
            return Slot(holder, name, None)
        return None


def assign(path: str, slot: Slot, value: Any, kind: str) -> None:
    holder = slot.holder
    if holder is None:
        raise Unshareable(f"{path} cannot be assigned to")
    if isinstance(holder, torch.nn.Module):
        remove(path, slot)
        registries: dict[str, Any] = {PARAMETER: holder._parameters, BUFFER: holder._buffers}
        registries.get(kind, vars(holder))[slot.key] = value
    elif isinstance(holder, dict | list):
        holder[slot.key] = value
    else:
        object.__setattr__(holder, slot.key, value)  # A frozen dataclass refuses setattr.
    slot.value = value


def remove(path: str, slot: Slot) -> None:
    holder = slot.holder
    if isinstance(holder, torch.nn.Module):
        for registry in (vars(holder), holder._parameters, holder._buffers, holder._modules):
            registry.pop(slot.key, None)
    elif isinstance(holder, dict):
        del holder[slot.key]
    elif slot.key in getattr(holder, "__dict__", ()):
        del vars(holder)[slot.key]
    else:
        raise Unshareable(f"{path} cannot be removed")
    slot.value = None


def name_of(value: object) -> str:
    """Names an object's class, or a function's code."""
    if isinstance(value, types.FunctionType):
        return f"{value.__module__}.{value.__qualname__}:{value.__code__.co_firstlineno}"
    return f"{type(value).__module__}.{type(value).__qualname__}"


def _leaf(value: object) -> tuple[str, str] | None:
    """Gives the kind and detail of a value that the walk does not enter."""
    if isinstance(value, torch.Tensor | torch.nn.Module):
        return None
    text = _literal(value)
    if text is not None:
        return VALUE, text
    if isinstance(value, torch.device):
        return DEVICE, value.type
    if isinstance(value, enum.Enum | torch.dtype | type | int | float | complex | str | range | numpy.generic):
        return CONSTANT, repr(value)
    if isinstance(value, types.ModuleType | types.BuiltinFunctionType):
        return CONSTANT, value.__name__
    if isinstance(value, numpy.ndarray):
        return CONSTANT, f"{value.dtype}{value.shape} {hashlib.sha256(value.tobytes()).hexdigest()}"
    if _is_surroundings(value):
        return CONSTANT, name_of(value)
    return None


def _is_surroundings(value: object) -> bool:
    if isinstance(value, types.FunctionType):  # A wrapper takes the __module__ of what it wraps.
        return str(value.__globals__.get("__name__")).startswith(_SURROUNDINGS)
    return any(str(kind.__module__).startswith(_SURROUNDINGS) for kind in type(value).__mro__)


def _literal(value: Any, depth: int = 0) -> str | None:
    kind = type(value)
    if value is None or kind in (bool, int, float, str, bytes):
        return repr(value)
    if kind not in (tuple, list, set, dict) or depth > 8:  # The limit ends a cycle.
        return None
    parts = []
    for item in value:
        texts = [_literal(part, depth + 1) for part in ((item, value[item]) if kind is dict else (item,))]
        if None in texts:
            return None
        parts.append(": ".join(map(str, texts)))
    if kind is tuple:
        return f"({''.join(part + ', ' for part in parts)})"
    if kind is list:
        return f"[{', '.join(parts)}]"
    if kind is set and not parts:
        return "set()"
    return f"{{{', '.join(sorted(parts) if kind is set else parts)}}}"


def _slots_of(value: Any) -> Iterator[tuple[str, Slot]]:
    """Yields an object's slots, each with the step that it adds to the object's path."""
    if isinstance(value, torch.nn.Module):
        yield from _module_slots(value)
    elif isinstance(value, torch.Tensor):
        # The functions on a parameter are its weight loaders, which an attached model never calls.
        yield from ((step, slot) for step, slot in _attributes(value) if not callable(slot.value))
    elif isinstance(value, dict):
        for position, (key, item) in enumerate(value.items()):
            yield f"[{_literal(key) or f'#{position}'}]", Slot(value, key, item)
            if _literal(key) is None:
                yield f"[key #{position}]", Slot(None, None, key)
    elif isinstance(value, list | tuple):
        for position, item in enumerate(value):
            yield f"[{position}]", Slot(value if isinstance(value, list) else None, position, item)
    elif isinstance(value, types.FunctionType):
        yield from _function_slots(value)
    elif isinstance(value, types.MethodType):
        yield from _fixed(value, "__self__", "__func__")
    elif isinstance(value, functools.partial):
        yield from _fixed(value, "func", "args", "keywords")
    elif hasattr(value, "__dict__") or hasattr(type(value), "__slots__"):
        yield from _attributes(value)
    else:  # A set, a deque, or a type written in C.
        held = [item for item in gc.get_referents(value) if not isinstance(item, type)]
        if isinstance(value, set | frozenset):  # Their order differs between processes.
            held.sort(key=lambda item: _leaf(item) or ("", name_of(item)))
        for position, item in enumerate(held):
            yield f"<{position}>", Slot(None, None, item)


def _module_slots(module: torch.nn.Module) -> Iterator[tuple[str, Slot]]:
    slots = {}
    for name, value in vars(module).items():
        if name not in _MODULE_INTERNALS:
            slots[name] = Slot(module, name, value)
        elif name.endswith("_hooks") and value:  # Their keys count the hooks of the whole process.
            slots[name] = Slot(None, None, tuple(value.values()))
    for kind, registry in (("", module._modules), (PARAMETER, module._parameters), (BUFFER, module._buffers)):
        for name, value in registry.items():
            slots[name] = Slot(module, name, value, kind)
    for name in sorted(slots):
        yield f".{name}", slots[name]


def _attributes(value: Any) -> Iterator[tuple[str, Slot]]:
    found = dict(getattr(value, "__dict__", {}))
    for kind in type(value).__mro__:
        if "__slots__" not in vars(kind):
            continue
        for name, member in vars(kind).items():
            if isinstance(member, types.MemberDescriptorType) and hasattr(value, name):
                found[name] = getattr(value, name)
    for name in sorted(found):
        yield f".{name}", Slot(value, name, found[name])


def _function_slots(function: types.FunctionType) -> Iterator[tuple[str, Slot]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            contents = cell.cell_contents
        except ValueError:  # The variable is not bound.
            continue
        yield f"<{name}>", Slot(cell, "cell_contents", contents)
    yield from _fixed(function, "__defaults__", "__kwdefaults__")
    yield from _attributes(function)


def _fixed(value: object, *names: str) -> Iterator[tuple[str, Slot]]:
    for name in names:
        if getattr(value, name) is not None:
            yield f".{name}", Slot(None, None, getattr(value, name))
