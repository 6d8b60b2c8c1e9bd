"""Lets vLLM build and process a model on meta tensors, which have no values, and still take the same course.

Both steps make Python state from tensors: they list ALiBi's slopes, test a scale's sign, or keep a
scale as a float. The first start records each answer that a tensor gave to Python, and the form of
what each compiled extension returned. A later start is given those answers, in the same order.
"""

import contextlib
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ._errors import Unshareable

Call = list[str]  # A function's name, and its result as JSON.

_READERS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "equal", "allclose", "is_nonzero"}
_MOVES = {"to", "cpu", "cuda", "pin_memory"}


def _tensors_in(values: Sequence[Any]) -> list[torch.Tensor]:
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += _tensors_in(value)
    return found


def _is_extension(function: object) -> bool:
    is_operator = isinstance(function, torch._ops.OpOverloadPacket | torch._ops.OpOverload)
    return is_operator and not str(function).startswith(("aten.", "prims."))


def _recorded_name(function: object, arguments: Sequence[Any]) -> str | None:
    """Gives a function's name, if this call is of those that are recorded."""
    if _is_extension(function):
        return str(function) if _tensors_in(arguments) else None
    name = getattr(function, "__name__", None)
    return name if name in _READERS else None


def _form(result: object) -> Any:
    if result is None:
        return None
    if isinstance(result, torch.Tensor):
        return {"dtype": str(result.dtype).removeprefix("torch."), "shape": result.shape, "stride": result.stride()}
    if isinstance(result, list | tuple):
        return [_form(item) for item in result]
    raise TypeError("it is a handle to memory that Python cannot see")


def _from_form(form: Any) -> Any:
    if form is None:
        return None
    if isinstance(form, list):
        return tuple(_from_form(item) for item in form)
    return torch.empty_strided(form["shape"], form["stride"], dtype=vars(torch)[form["dtype"]], device="meta")


class Recorder(TorchFunctionMode):  # type: ignore[misc, unused-ignore]
    """Watches a step and changes nothing. `problem` says why it cannot be repeated, if so."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.problem = ""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        if torch.compiler.is_compiling():
            return result
        name = _recorded_name(function, [*args, *kwargs.values()])
        if name:
            try:
                self.calls.append([name, json.dumps(_form(result) if _is_extension(function) else result)])
            except (TypeError, RuntimeError) as error:
                self.problem = f"the result of {name} cannot be kept: {error}"
        return result


class _Player(TorchFunctionMode):  # type: ignore[misc, unused-ignore]
    """Answers for meta tensors as the real ones did."""

    def __init__(self, calls: Iterator[Call]) -> None:
        super().__init__()
        self._calls = calls

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return function(*args, **kwargs)
        arguments = [*args, *kwargs.values()]
        name = _recorded_name(function, arguments)
        if name is None:
            return _call_on_meta(function, args, kwargs)
        recorded_name, text = next(self._calls, ["nothing", ""])
        if recorded_name != name:
            raise Unshareable(f"vLLM calls {name} where the first start called {recorded_name}")
        if not _is_extension(function):
            return json.loads(text)
        if any(tensor.is_meta for tensor in _tensors_in(arguments)):
            return _from_form(json.loads(text))
        return function(*args, **kwargs)


@contextlib.contextmanager
def playing(calls: list[Call]) -> Iterator[None]:
    """Goes around a step, which must make exactly the calls that were recorded."""
    remaining = iter(calls)
    with _Player(remaining):
        yield
    left = next(remaining, None)
    if left:
        raise Unshareable(f"vLLM does not call {left[0]}, as the first start did")


def _call_on_meta(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Leaves out the copies that would need a meta tensor's values. The published tensors replace their results."""
    name = getattr(function, "__name__", None)
    if name in _MOVES and args[0].is_meta:
        options = [*args[1:], *kwargs.values()]
        dtypes = [option.dtype for option in _tensors_in(options)]
        dtypes += [option for option in options if isinstance(option, torch.dtype)]
        return args[0].to(dtypes[0]) if dtypes else args[0]
    if name == "copy_" and any(source.is_meta for source in _tensors_in(args[1:])):
        return args[0]
    return function(*args, **kwargs)
