"""Fills a model that was built on the meta device from a variant, and checks it against the variant's manifest."""

import ast
import contextlib
from collections.abc import Callable, Mapping

import torch
from stoke import _layout

from . import _graph, _replay
from ._capture import Manifest
from ._errors import Unshareable

_PLAIN_CLASSES = {"torch.Tensor": torch.Tensor, "torch.nn.parameter.Parameter": torch.nn.Parameter}


class Restorer:
    """Builds a model, and then fills it in one of two ways. Each gives the publisher's model, or raises."""

    def __init__(self, state: Mapping[str, torch.Tensor], manifest: Manifest, device: torch.device) -> None:
        self._state = state
        self._manifest = manifest
        self._device = device

    def build(self, create: Callable[[], torch.nn.Module]) -> torch.nn.Module:
        with torch.device("meta"), _replay.playing(self._manifest.building_calls):
            model = create()
        self._set_loaded_values(model)
        return model

    def process_then_bind(self, model: torch.nn.Module, process: Callable[[], None]) -> None:
        """Repeats processing on meta tensors for the Python state that it builds."""
        with torch.no_grad(), _replay.playing(self._manifest.processing_calls):
            process()
        self._finish(model)

    def bind_then_process(
        self,
        model: torch.nn.Module,
        process: Callable[[], None],
        already_processed: contextlib.AbstractContextManager[None],
    ) -> None:
        """For a vLLM that can build that state from processed tensors."""
        self._bind(_graph.Graph(model))
        with torch.no_grad(), already_processed:
            process()
        self._finish(model)

    def _set_loaded_values(self, model: torch.nn.Module) -> None:
        if not self._manifest.loaded:
            return
        graph = _graph.Graph(model)
        for path, text in self._manifest.loaded.items():
            slot = graph.slot(path)
            if slot is not None:
                _graph.assign(path, slot, ast.literal_eval(text), _graph.VALUE)

    def _finish(self, model: torch.nn.Module) -> None:
        model.eval()
        graph = _graph.Graph(model)
        self._drop_consumed_tensors(graph)
        self._set_untouched_values(graph)
        self._bind(graph)
        self._check(_graph.Graph(model))

    def _drop_consumed_tensors(self, graph: _graph.Graph) -> None:
        """Drops the empty tensors that the publisher's loading or processing deleted."""
        for path, slot in graph.slots.items():
            is_empty = slot.kind in _graph.TENSOR_KINDS and slot.value.is_meta
            if is_empty and path not in self._manifest.slots and slot.holder is not None:
                _graph.remove(path, slot)

    def _set_untouched_values(self, graph: _graph.Graph) -> None:
        """Sets the values that changed for the publisher and not here. One that changed differently is an error."""
        for path, initial in self._manifest.initial.items():
            slot = graph.slot(path)
            if slot is None:
                continue
            now = [slot.kind, slot.detail] if path in graph.slots else None
            if now == initial:
                _graph.assign(path, slot, ast.literal_eval(self._manifest.slots[path][1]), _graph.VALUE)

    def _bind(self, graph: _graph.Graph) -> None:
        """Gives each slot that exists, or can be added, its published tensor or its device."""
        slots_by_tensor: dict[str, dict[str, _graph.Slot]] = {}
        for path, (kind, detail) in self._manifest.slots.items():
            slot = graph.slot(path)
            if slot is None:
                continue
            if kind in _graph.TENSOR_KINDS:
                slots_by_tensor.setdefault(detail, {})[path] = slot
            elif kind == _graph.DEVICE and (slot.kind, slot.detail) == (_graph.DEVICE, "meta"):
                _graph.assign(path, slot, self._device_of_type(detail), kind)

        private = self._private_copies()
        values = {**self._state, **private}
        chosen = _choose_tensors(slots_by_tensor)
        unfilled = chosen.keys() - self._copy_in_place(chosen, private)
        # A tensor cannot be swapped while a view of it lives, so views go first.
        for name in sorted(unfilled, key=lambda name: chosen[name]._base is None):
            self._swap(name, chosen[name], values[name])
        for name, slots in slots_by_tensor.items():
            tensor = chosen[name] if name in chosen else self._new_tensor(name, values[name], None)
            for path, slot in slots.items():
                kind = self._manifest.slots[path][0]
                if slot.value is not tensor or slot.kind != kind:
                    _graph.assign(path, slot, tensor, kind)

    def _device_of_type(self, kind: str) -> torch.device:
        return self._device if kind == self._device.type else torch.device(kind)

    def _private_copies(self) -> dict[str, torch.Tensor]:
        """Copies the tensors that are not shared. Views of one storage stay so."""
        private = {name: self._state[name] for name, facts in self._manifest.tensors.items() if not facts["shared"]}
        copies = {}
        for names in _layout.by_storage(private):
            source = private[names[0]].untyped_storage()
            device = self._device_of_type(self._manifest.tensors[names[0]]["device"])
            storage = _layout.bytes_of(source, 0, source.nbytes()).to(device, copy=True).untyped_storage()
            for name in names:
                view = private[name]
                offset = int(view.storage_offset())
                copies[name] = _layout.view_of(storage, view.dtype, offset, view.shape, view.stride())
        return copies

    def _new_tensor(self, name: str, value: torch.Tensor, old: torch.Tensor | None) -> torch.Tensor:
        facts = self._manifest.tensors[name]
        is_same_class = old is not None and _graph.name_of(old) == facts["class"]
        kind = type(old) if is_same_class else _PLAIN_CLASSES.get(facts["class"])
        if kind is None:
            raise Unshareable(f"{name} should be a {facts['class']}")
        tensor: torch.Tensor = torch.Tensor._make_subclass(kind, value, facts["requires_grad"])
        return tensor

    def _swap(self, name: str, tensor: torch.Tensor, value: torch.Tensor) -> None:
        """Gives a tensor its value. It stays the same object with the same attributes, since others point at it."""
        if self._is_like(name, tensor, value) and tensor.data_ptr() == value.data_ptr():
            return
        new = self._new_tensor(name, value, tensor)
        vars(new).update(vars(tensor))
        torch.utils.swap_tensors(tensor, new)

    def _is_like(self, name: str, tensor: torch.Tensor, value: torch.Tensor) -> bool:
        return _form(tensor) == _form(value) and _graph.name_of(tensor) == self._manifest.tensors[name]["class"]

    def _copy_in_place(self, chosen: dict[str, torch.Tensor], private: dict[str, torch.Tensor]) -> set[str]:
        """Fills the private tensors that have memory already, which may be pinned or in use by another model too."""
        done = set()
        for names in _layout.by_storage(private):
            if not all(name in chosen and self._is_like(name, chosen[name], private[name]) for name in names):
                continue
            distances = {chosen[name].data_ptr() - private[name].data_ptr() for name in names}
            if len(distances) > 1:  # They do not overlap as the published ones do.
                continue
            for name in names:
                _layout.own_bytes(chosen[name]).copy_(_layout.own_bytes(private[name]))
            done.update(names)
        return done

    def _check(self, graph: _graph.Graph) -> None:
        for path, tensor in graph.tensors.items():
            if tensor.is_meta:
                raise Unshareable(f"{path} is left on the meta device")
        here = graph.describe()
        for path, published in self._manifest.slots.items():
            if here.get(path) != published:
                raise Unshareable(f"{path} is {_shown(here.get(path))}, and was {_shown(published)} at the first start")
        for path, slot in graph.slots.items():
            # Processing that replaces a parameter drops the attributes that only loading needed.
            is_loading_hint = isinstance(slot.holder, torch.Tensor) and slot.kind in (_graph.VALUE, _graph.CONSTANT)
            if path not in self._manifest.slots and not is_loading_hint:
                raise Unshareable(f"{path} is {_shown(here[path])}, and was absent at the first start")


def _choose_tensors(slots_by_tensor: dict[str, dict[str, _graph.Slot]]) -> dict[str, torch.Tensor]:
    """Chooses which of the model's tensors becomes each published one. Loading may have tied or untied some."""
    chosen = {}
    taken = set()
    for name, slots in slots_by_tensor.items():
        for slot in sorted(slots.values(), key=lambda slot: slot.holder is not None):  # First those that must stay.
            if isinstance(slot.value, torch.Tensor) and id(slot.value) not in taken:
                chosen[name] = slot.value
                taken.add(id(slot.value))
                break
    return chosen


def _form(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.device, tensor.dtype, tensor.shape, tensor.stride()


def _shown(slot: list[str] | None) -> str:
    return "absent" if slot is None else f"the {slot[0]} {slot[1][:100]}"
