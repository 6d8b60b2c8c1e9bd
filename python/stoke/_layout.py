"""Turns a state into an arena's table and back, with its strides, shared storage, aliases and metadata.

The daemon's table holds only contiguous tensors. One that is contiguous and alone in its storage
is an entry under its own name. If the state has nothing else, that is the whole table. Otherwise
there are more entries, all of bytes:

    .stoke/storage/N   the span of one storage that its views cover
    .stoke/layout      JSON: {"version": 1, "metadata": ..., "tensors": {NAME: PLACE}}

where a PLACE is one of:

    null               the entry NAME
    {"alias": OTHER}   the same object as OTHER, which comes earlier
    {"entry": ENTRY, "dtype": "float16", "offset": 0, "shape": [2, 3], "stride": [1, 2]}
                       a view of that entry, counted in elements

A client that knows no layouts finds a strided tensor's name absent, and never its bytes in the wrong order.
"""

import collections
import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ._lease import StokeError

_RESERVED = ".stoke/"
_LAYOUT = f"{_RESERVED}layout"
_VERSION = 1
_ALIGNMENT = 256  # That of each entry in an arena.

_TORCH_NAMES = {
    "BOOL": "bool", "U8": "uint8", "I8": "int8", "I16": "int16", "U16": "uint16", "I32": "int32", "U32": "uint32",
    "I64": "int64", "U64": "uint64", "F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64",
    "C64": "complex64", "F8_E5M2": "float8_e5m2", "F8_E4M3": "float8_e4m3fn", "F8_E8M0": "float8_e8m0fnu",
    "F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz",
}  # fmt: skip
_DTYPES = {name: getattr(torch, theirs) for name, theirs in _TORCH_NAMES.items() if hasattr(torch, theirs)}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


class State(dict[str, torch.Tensor]):
    """A state dict. `metadata` is what was published with it, or None."""

    metadata: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        # By default torch.load refuses a class that it does not know.
        return collections.OrderedDict, (), None, None, iter(self.items())


@dataclasses.dataclass
class Entry:
    """A row of the table that is to be published, with its bytes."""

    dtype: str
    shape: list[int]
    data: torch.Tensor


def view_of(
    storage: torch.UntypedStorage, dtype: torch.dtype, offset: int, shape: Sequence[int], stride: Sequence[int]
) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, stride)


def bytes_of(storage: torch.UntypedStorage, start: int, end: int) -> torch.Tensor:
    return view_of(storage, torch.uint8, start, [end - start], [1])


def span_of(tensor: torch.Tensor) -> tuple[int, int]:
    """Gives the first byte of its storage that a tensor reaches, and the one after its last."""
    if tensor.numel() == 0:
        return 0, 0
    first = int(tensor.storage_offset())
    end = first + _extent(tensor.shape, tensor.stride())
    return first * tensor.element_size(), end * tensor.element_size()


def own_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return bytes_of(tensor.untyped_storage(), *span_of(tensor))


def by_storage(tensors: Mapping[str, torch.Tensor]) -> list[list[str]]:
    """Groups the names of tensors that share a storage. An empty tensor shares none."""
    groups: dict[object, list[str]] = {}
    for name, tensor in tensors.items():
        key = (tensor.device, tensor.untyped_storage().data_ptr()) if tensor.numel() else name
        groups.setdefault(key, []).append(name)
    return list(groups.values())


def _extent(shape: Sequence[int], stride: Sequence[int]) -> int:
    if 0 in shape:
        return 0
    return 1 + sum((size - 1) * step for size, step in zip(shape, stride, strict=True))


def _dense_stride(shape: Sequence[int]) -> tuple[int, ...]:
    stride = []
    step = 1
    for size in reversed(shape):
        stride.append(step)
        step *= max(size, 1)
    return tuple(reversed(stride))


def pack(tensors: Mapping[str, torch.Tensor], metadata: Any) -> dict[str, Entry]:
    """Gives the table for a state. It copies no tensor, and raises ValueError for what it cannot keep exactly."""
    _check_metadata(metadata)
    places: dict[str, Any] = dict.fromkeys(tensors)
    distinct: dict[str, torch.Tensor] = {}
    first_names: dict[int, str] = {}
    for name, tensor in tensors.items():
        check_tensor(name, tensor)
        if id(tensor) in first_names:
            places[name] = {"alias": first_names[id(tensor)]}
        else:
            first_names[id(tensor)] = name
            distinct[name] = tensor

    entries: dict[str, Entry] = {}
    for names in by_storage(distinct):
        name = names[0]
        tensor = distinct[name]
        if len(names) == 1 and tensor.is_contiguous() and tensor.dtype in _DTYPE_NAMES:
            entries[name] = Entry(_DTYPE_NAMES[tensor.dtype], list(tensor.shape), own_bytes(tensor))
            if tensor.stride() != _dense_stride(tensor.shape):  # A dimension of size 1 may have any stride.
                places[name] = _place(tensor, name, span_of(tensor)[0])
            continue
        entry = f"{_RESERVED}storage/{len(entries)}"
        start, data = _covered_bytes([distinct[name] for name in names])
        entries[entry] = Entry("U8", [len(data)], data)
        for name in names:
            places[name] = _place(distinct[name], entry, start)

    if metadata is not None or any(places.values()):
        text = json.dumps({"version": _VERSION, "metadata": metadata, "tensors": places}, separators=(",", ":"))
        data = torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
        entries[_LAYOUT] = Entry("U8", [len(data)], data)
    return entries


def _covered_bytes(views: list[torch.Tensor]) -> tuple[int, torch.Tensor]:
    """Gives where the bytes of some views of one storage start, and those bytes. Each view keeps its alignment."""
    start = min(span_of(view)[0] for view in views) // _ALIGNMENT * _ALIGNMENT
    last = max(views, key=lambda view: span_of(view)[1])
    return start, bytes_of(last.untyped_storage(), start, span_of(last)[1])


def _place(tensor: torch.Tensor, entry: str, entry_start: int) -> dict[str, Any]:
    return {
        "entry": entry,
        "dtype": str(tensor.dtype).removeprefix("torch."),
        "offset": (span_of(tensor)[0] - entry_start) // tensor.element_size(),
        "shape": list(tensor.shape),
        "stride": list(tensor.stride()),
    }


def _check_metadata(metadata: Any) -> None:
    advice = "use only None, booleans, finite numbers, strings, lists, and dicts with string keys"
    try:
        read_back = json.loads(json.dumps(metadata, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise ValueError(f"the metadata is not JSON ({error}); {advice}") from None
    if read_back != metadata:
        raise ValueError(f"JSON would change the metadata; {advice}")


def check_tensor(name: object, tensor: object) -> None:
    """Raises ValueError unless a name, a dtype, strides and bytes say all that there is to a tensor."""
    if not isinstance(name, str) or name.startswith(_RESERVED):
        raise ValueError(f"cannot publish under the name {name!r}; use a string that does not start with {_RESERVED}")
    problem = _problem(tensor)
    if problem:
        raise ValueError(f"cannot publish {name}, which {problem}")


def _problem(tensor: object) -> str:
    if not isinstance(tensor, torch.Tensor):
        return f"is a {type(tensor).__name__}; pass what is not a tensor as metadata="
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return f"is a {type(tensor).__name__} with operators of its own; publish the plain tensors inside it"
    if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
        return "has no data, as on the meta device; load it first"
    if tensor.is_nested:
        return "is nested; publish its parts"
    if tensor.layout != torch.strided:
        return f"has the layout {tensor.layout}; call to_dense(), or publish its parts"
    if tensor.is_quantized:
        return "keeps its scale outside its bytes; publish int_repr() and the scale"
    if tensor.is_conj() or tensor.is_neg():
        return "is lazily conjugated or negated; call resolve_conj() and resolve_neg()"
    if span_of(tensor)[1] > tensor.untyped_storage().nbytes():
        return "reaches past its storage, which was freed or shrunk; load it again"
    return ""


def wrap(arena: torch.UntypedStorage, table: list[dict[str, Any]]) -> State:
    """Gives each row of a table a storage of its own, which keeps the arena's alive."""
    state = State()
    for row in table:
        storage: Any = arena[row["offset"] : row["offset"] + row["bytes"]]
        if row["dtype"] in _DTYPES:
            state[row["name"]] = view_of(storage, _DTYPES[row["dtype"]], 0, row["shape"], _dense_stride(row["shape"]))
        else:  # What PyTorch has no type for, such as a GGUF quantisation, stays bytes.
            state[row["name"]] = bytes_of(storage, 0, row["bytes"])
    return state


def unpack(entries: State) -> State:
    """Gives the state that a published table stands for. Any program may have written the layout."""
    if _LAYOUT not in entries:
        return entries
    state = State()
    try:
        layout = json.loads(entries[_LAYOUT].cpu().numpy().tobytes())
        if layout["version"] != _VERSION:
            raise StokeError(f"the variant has a layout of version {layout['version']!r}; upgrade stoke-client")
        state.metadata = layout["metadata"]
        for name, place in layout["tensors"].items():
            if place is None:
                state[name] = entries[name]
            elif "alias" in place:
                state[name] = state[place["alias"]]
            else:
                state[name] = _checked_view(entries[place["entry"]].untyped_storage(), place)
    except StokeError:
        raise
    except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise StokeError(f"the variant's layout is damaged ({error!r}); unload it, and publish it again") from None
    return state


def _checked_view(storage: torch.UntypedStorage, place: dict[str, Any]) -> torch.Tensor:
    dtype = vars(torch).get(place["dtype"])
    if not isinstance(dtype, torch.dtype) or "qint" in str(dtype) or "quint" in str(dtype):
        raise ValueError(f"this PyTorch has no plain dtype {place['dtype']!r}")
    offset, shape, stride = place["offset"], place["shape"], place["stride"]
    if not all(type(number) is int and 0 <= number < 2**63 for number in [offset, *shape, *stride]):
        raise ValueError("an offset, a size or a stride is not a count")
    if len(shape) != len(stride) or (offset + _extent(shape, stride)) * dtype.itemsize > storage.nbytes():
        raise ValueError(f"a view does not fit in {place['entry']}")
    return view_of(storage, dtype, offset, shape, stride)
