"""Fail unless a report of `stoke inspect --json` agrees with the formats' own readers."""

import json
import sys
from pathlib import Path

import gguf
from safetensors import safe_open

files = json.loads(Path(sys.argv[1]).read_text())["files"]
assert files
for file in files:
    got = {t["name"]: t for t in file["tensors"]}
    if file["format"] == "gguf":
        tensors = gguf.GGUFReader(file["file"]).tensors
        want = {t.name: (t.tensor_type.name, t.shape.tolist()[::-1], t.data.tobytes()) for t in tensors}
    else:
        with safe_open(file["file"], "np") as f:
            tensors = {name: f.get_tensor(name) for name in f.offset_keys()}
            want = {name: (f.get_slice(name).get_dtype(), list(t.shape), t.tobytes()) for name, t in tensors.items()}
    assert got.keys() == want.keys()
    data = Path(file["file"]).read_bytes()
    for name, t in got.items():
        assert (t["dtype"], t["shape"], data[t["offset"] :][: t["bytes"]]) == want[name], name
