"""Takes from an ordinary load all that another process needs to have the same model."""

import contextlib
import dataclasses
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from stoke import _layout

from . import _graph, _replay
from ._errors import Unshareable, reason

_SCRATCH = re.compile(r"(workspace|scratch)[^.]*$")  # Some kernels register theirs as a parameter.


@dataclasses.dataclass
class Manifest:
    """The metadata of a variant. Its tensors have their first paths as names."""

    slots: _graph.Description  # The finished model.
    tensors: dict[str, dict[str, Any]]  # For each: its class, device, requires_grad, and whether it is shared.
    loaded: dict[str, str]  # The values that reading the checkpoint set.
    initial: dict[str, list[str] | None]  # For each value that has changed since the model was built, its slot then.
    building_calls: list[_replay.Call]
    processing_calls: list[_replay.Call]


class Capture:
    """Watches one load, which builds a model, reads its weights and processes them. It never disturbs the load."""

    def __init__(self) -> None:
        self._built: _graph.Description = {}
        self._loaded: _graph.Description = {}
        self._building = _replay.Recorder()
        self._processing = _replay.Recorder()
        self._recording = contextlib.ExitStack()  # Holds the recorder that is on.
        self._problem = "this vLLM did not read the weights through load_weights"

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """Goes around the whole load."""
        with self._recording:
            self._recording.enter_context(self._building)
            yield

    @contextlib.contextmanager
    def reading_weights(self, model: torch.nn.Module) -> Iterator[None]:
        """Goes around the reading of the checkpoint. What follows it is taken to be processing."""
        self._recording.close()
        self._problem = ""
        if getattr(model, "secondary_weights", None):
            self._problem = "the model also has weights outside its folder"
        self._built = self._describe(model)
        yield
        self._loaded = self._describe(model)
        self._recording.enter_context(self._processing)

    def _describe(self, model: torch.nn.Module) -> _graph.Description:
        try:
            return _graph.Graph(model).describe()
        except Exception as error:
            self._problem = reason(error)
            return {}

    def finish(self, model: torch.nn.Module, device: torch.device) -> tuple[dict[str, torch.Tensor], Manifest]:
        """Gives the finished model's tensors and manifest."""
        problem = self._problem or self._building.problem or self._processing.problem
        if problem:
            raise Unshareable(problem)
        graph = _graph.Graph(model)
        for path, tensor in graph.tensors.items():
            _layout.check_tensor(path, tensor)
        _refuse_addresses(graph)
        shared = _shared_tensors(graph, device)
        tensors = {
            path: {
                "class": _graph.name_of(tensor),
                "device": tensor.device.type,
                "requires_grad": tensor.requires_grad,
                "shared": path in shared,
            }
            for path, tensor in graph.tensors.items()
        }
        slots = graph.describe()
        loaded = _changed_values(self._built, self._loaded)
        initial = {path: self._built.get(path) for path in _changed_values(self._built, slots)}
        return graph.tensors, Manifest(slots, tensors, loaded, initial, self._building.calls, self._processing.calls)


def _changed_values(before: _graph.Description, after: _graph.Description) -> dict[str, str]:
    return {path: slot[1] for path, slot in after.items() if slot[0] == _graph.VALUE and before.get(path) != slot}


def _shared_tensors(graph: _graph.Graph, device: torch.device) -> set[str]:
    """Chooses the parameters, with their views. Anything else may be written to at run time."""
    written = set()
    for path, slot in graph.slots.items():
        if slot.kind == _graph.BUFFER or (slot.kind in _graph.TENSOR_KINDS and _SCRATCH.search(path)):
            written.add(slot.detail)
    shared = set()
    for paths in _layout.by_storage(graph.tensors):
        has_parameter = any(isinstance(graph.tensors[path], torch.nn.Parameter) for path in paths)
        is_on_device = graph.tensors[paths[0]].device.type == device.type
        if has_parameter and is_on_device and written.isdisjoint(paths):
            shared.update(paths)
    return shared


def _refuse_addresses(graph: _graph.Graph) -> None:
    """Some kernels take a table of pointers. It would be wrong in any other process, and after a move in this one."""
    addresses = {tensor.data_ptr() for tensor in graph.tensors.values() if tensor.numel()}
    texts = {str(address) for address in addresses}
    for path, slot in graph.slots.items():
        if slot.kind == _graph.VALUE and not texts.isdisjoint(re.findall(r"\d{7,}", slot.detail)):
            raise Unshareable(f"{path} holds the address of a tensor")
    wanted = torch.tensor(sorted(addresses), dtype=torch.int64)
    for path, tensor in graph.tensors.items():
        could_hold_addresses = tensor.dtype in (torch.int64, torch.uint64)
        if could_hold_addresses and torch.isin(tensor.detach().view(torch.int64).cpu(), wanted).any():
            raise Unshareable(f"{path} holds the address of a tensor")


def check_equal(own: Mapping[str, torch.Tensor], published: Mapping[str, torch.Tensor]) -> None:
    """For a variant that another process published while this one loaded."""
    for path, tensor in own.items():
        other = published.get(path)
        if other is None or not _is_equal(tensor, other):
            raise Unshareable(f"another server published other bytes for {path}")


def _is_equal(a: torch.Tensor, b: torch.Tensor) -> bool:
    if (a.dtype, a.shape, a.stride()) != (b.dtype, b.shape, b.stride()):
        return False
    return bool(torch.equal(_layout.own_bytes(a), _layout.own_bytes(b)))
