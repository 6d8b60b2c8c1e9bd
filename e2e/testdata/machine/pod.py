"""What the pods of the real node do. They have the client's lease module, and no PyTorch."""

import hashlib
import mmap
import os
import sys
import urllib.request

import _lease


def attach(model, variant="", device="cpu"):
    lease = _lease.Lease(None, "/v1/attach", {"model": model, "device": device, "variant": variant})
    with mmap.mmap(lease.fd, lease.arena["map_bytes"], mmap.MAP_PRIVATE) as memory:
        last = lease.arena["tensors"][-1]
        return hashlib.sha256(memory[last["offset"] : last["offset"] + last["bytes"]]).hexdigest()


def publish(model, variant, text):
    table = [{"name": "t", "dtype": "U8", "shape": [len(text)]}]
    lease = _lease.Lease(None, "/v1/publish", {"model": model, "device": "cpu", "variant": variant, "tensors": table})
    os.pwrite(lease.fd, text.encode(), 0)
    lease.commit()
    return "published"


def get(url):
    return urllib.request.urlopen(url, timeout=10).status


try:
    print(globals()[sys.argv[1]](*sys.argv[2:]))
except _lease.StokeError as error:
    print(error.status, error)
