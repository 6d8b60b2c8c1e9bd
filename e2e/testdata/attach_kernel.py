"""Drop the last tensor of a GPU arena while the fake driver's kernel still reads it.

The fake's device addresses are host memory, so a CPU tensor stands in for PyTorch's CUDA tensor.
"""

import ctypes
import os
import sys
from pathlib import Path
from unittest import mock

import stoke
import torch
from stoke._lease import Lease

driver = ctypes.CDLL("libcuda.so.1")
live_when_lease_ended = []
close = Lease.close


def as_tensor(mapping, device):
    interface = mapping.__cuda_array_interface__
    memory = (ctypes.c_char * interface["shape"][0]).from_address(interface["data"][0])
    memory.owner = mapping
    return torch.frombuffer(memory, dtype=torch.uint8)


def observed_close(lease):
    live_when_lease_ended.append(Path(os.environ["FAKE_CUDA_LIVE"]).read_text())
    close(lease)


def attach_one_tensor():
    with mock.patch("torch.as_tensor", as_tensor):
        return stoke.attach("m", "cuda:1")["layers.0.weight"]


Lease.close = observed_close

tensor = attach_one_tensor()
want = ctypes.string_at(tensor.data_ptr(), tensor.nbytes)
result = ctypes.create_string_buffer(tensor.nbytes)
driver.fakeLaunch(result, ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(tensor.nbytes))
del tensor
assert any(want) and result.raw == want
assert live_when_lease_ended == ["0"], live_when_lease_ended

# A forked child leaves the memory to its parent.
tensor = attach_one_tensor()
live = Path(os.environ["FAKE_CUDA_LIVE"]).read_text()
if os.fork() == 0:
    del tensor
    os._exit(0)
assert os.wait()[1] == 0
assert Path(os.environ["FAKE_CUDA_LIVE"]).read_text() == live != "0"

# A kernel that failed does not keep the memory, or the lease.
os.environ["FAKE_CUDA_FAIL"] = "cuCtxSynchronize"
reported = []
sys.unraisablehook = reported.append
del tensor
assert live_when_lease_ended == ["0", "0"], live_when_lease_ended
assert "cuCtxSynchronize" in str(reported[0].exc_value)

# Nor does an attach that fails half way.
os.environ["FAKE_CUDA_FAIL"] = "cuMemSetAccess"
try:
    attach_one_tensor()
    sys.exit("the attach did not fail")
except stoke.StokeError as error:
    assert "cuMemSetAccess" in str(error)
assert Path(os.environ["FAKE_CUDA_LIVE"]).read_text() == "0"
