"""Maps a daemon's GPU memory into this process, through the CUDA driver API."""

import contextlib
import ctypes
import functools
import os
import uuid
import weakref
from collections.abc import Callable, Iterator
from ctypes import byref, c_int, c_size_t, c_ulonglong, c_void_p

from ._lease import StokeError

_FILE_DESCRIPTOR, _ON_DEVICE, _READ, _READ_WRITE = 1, 1, 1, 3


@functools.cache
def _driver() -> ctypes.CDLL:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise StokeError('this process has no NVIDIA driver; install it, or attach with device="cpu"') from error
    if code := driver.cuInit(0):
        raise StokeError(f"CUDA could not start (error {code}); check nvidia-smi")
    return driver


def _call(symbol: str, *args: object) -> None:
    if code := getattr(_driver(), symbol)(*args):
        raise StokeError(f"{symbol} failed with CUDA error {code}")


def _device(ordinal: int) -> c_int:
    device = c_int()
    _call("cuDeviceGet", byref(device), ordinal)
    return device


def device_uuid(ordinal: int) -> str:
    """Ordinals differ between processes, so the daemon is told the UUID."""
    raw = ctypes.create_string_buffer(16)
    _call("cuDeviceGetUuid_v2", raw, _device(ordinal))
    return f"GPU-{uuid.UUID(bytes=raw.raw)}"


@contextlib.contextmanager
def _current(context: c_void_p) -> Iterator[None]:
    _call("cuCtxPushCurrent_v2", context)
    try:
        yield
    finally:
        _call("cuCtxPopCurrent_v2", byref(c_void_p()))


def _release(undo: contextlib.ExitStack, pid: int) -> None:
    if os.getpid() == pid:  # A forked child cannot use its parent's CUDA context.
        undo.close()


class Mapping:
    """Device memory that PyTorch can wrap.

    When its last tensor goes, it waits for the device, unmaps the memory and calls `after_unmap`.
    """

    def __init__(
        self, fd: int, size: int, ordinal: int, writable: bool, after_unmap: Callable[[], None] = lambda: None
    ) -> None:
        device = _device(ordinal)
        context, handle, base = c_void_p(), c_ulonglong(), c_ulonglong()
        length, zero = c_size_t(size), c_ulonglong(0)
        access = (c_int * 3)(_ON_DEVICE, device.value, _READ_WRITE if writable else _READ)

        def call(symbol: str, *args: object) -> None:
            with _current(context):
                _call(symbol, *args)

        # The steps are undone last first, and one that fails does not stop the rest.
        with contextlib.ExitStack() as undo:
            undo.callback(after_unmap)
            _call("cuDevicePrimaryCtxRetain", byref(context), device)
            undo.callback(_call, "cuDevicePrimaryCtxRelease_v2", device)
            call("cuMemImportFromShareableHandle", byref(handle), c_void_p(fd), _FILE_DESCRIPTOR)
            undo.callback(call, "cuMemRelease", handle)
            call("cuMemAddressReserve", byref(base), length, zero, zero, zero)
            undo.callback(call, "cuMemAddressFree", base, length)
            call("cuMemMap", base, length, zero, handle, zero)
            undo.callback(call, "cuMemUnmap", base, length)
            call("cuMemSetAccess", base, length, access, c_size_t(1))
            # Kernels outlive the tensors that they were given, on any stream, and an unmap does not wait for them.
            undo.callback(call, "cuCtxSynchronize")
            finalizer = weakref.finalize(self, _release, undo.pop_all(), os.getpid())
        finalizer.atexit = False  # type: ignore[misc]  # Tensors may still be in use then.
        # PyTorch refuses memory that says it is read-only.
        self.__cuda_array_interface__ = {"version": 2, "typestr": "|u1", "shape": (size,), "data": (base.value, False)}
