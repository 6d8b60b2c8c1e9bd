"""Import a GPU arena from the fake driver, whose device addresses can be read, and hold the lease."""

import ctypes
import hashlib
import sys

from stoke import _cuda
from stoke._lease import Lease

lease = Lease(None, "/v1/attach", {"model": "m", "device": _cuda.device_uuid(1)})
lease.keep()
mapping = _cuda.Mapping(lease.fd, lease.arena["map_bytes"], 1, writable=False)
address = mapping.__cuda_array_interface__["data"][0]
print(hashlib.sha256(ctypes.string_at(address, lease.arena["bytes"])).hexdigest(), flush=True)
del mapping
print("unmapped", flush=True)
sys.stdin.read()
