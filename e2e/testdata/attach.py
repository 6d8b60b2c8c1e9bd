"""Use the RAM tier from real PyTorch. The arguments are the local models, the mount and the binary."""

import gc
import json
import subprocess
import sys
import time
from pathlib import Path

import stoke
import torch
from transformers import AutoModelForCausalLM

local, mount, binary = sys.argv[1:]


def leases():
    residents = json.loads(subprocess.check_output([binary, "gpu", "ls", "--json"]))["residents"]
    return sum(r["leases"] for r in residents)


def other_process(code):
    code = f"import stoke, torch, sys\n{code}\nprint(flush=True)\nsys.stdin.read()"
    return subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def arena_kib(pid, field):
    arena = Path(f"/proc/{pid}/smaps").read_text().split("/memfd:stoke")[1]
    return int(arena.split(f"\n{field}:")[1].split()[0])


# A cold model gives the same logits, on the daemon's memory itself.
state = stoke.attach("llama", device="cpu")
model = stoke.build_model(f"{mount}/llama", state)
prompt = torch.arange(1, 17).unsqueeze(0)
with torch.no_grad():
    assert torch.equal(model(prompt).logits, AutoModelForCausalLM.from_pretrained(f"{local}/llama")(prompt).logits)
assert all(p.data_ptr() == state[name].data_ptr() for name, p in model.named_parameters())

# Four processes hold the weights once, and a write by one is its own.
read_all = "s = stoke.attach('llama', 'cpu'); [t.sum() for t in s.values()]; s['model.norm.weight'].zero_()"
others = [other_process(read_all) for _ in range(3)]
assert all(p.stdout.readline() for p in others)
size = sum(t.nbytes for t in state.values() if t.sum().isfinite()) / 1024
pids = ["self", *(p.pid for p in others)]
assert all(arena_kib(pid, "Rss") >= size for pid in pids)
assert sum(arena_kib(pid, "Pss") for pid in pids) < 1.05 * size
assert state["model.norm.weight"].all() and leases() == 4
for p in others:
    p.kill()

half = stoke.attach("llama", "cpu", rank=1, ranks=2)
for name, dim in (("model.layers.0.self_attn.q_proj.weight", 0), ("model.layers.3.mlp.down_proj.weight", 1)):
    assert torch.equal(half[name], state[name].chunk(2, dim)[1])

odd = stoke.attach("odd", "cpu")
assert odd["bytes"].tolist() == [1, 2, 3] and odd["scalar"].item() == -7 and odd["none"].shape == (0,)
assert (odd["matrix"] @ odd["matrix"]).tolist() == [[7, 10], [15, 22]] and odd["matrix"].data_ptr() % 256 == 0
assert stoke.attach("split", "cpu")["output.weight"].shape == (1000, 512)

# What one process publishes reaches another after the first has gone.
tensors = "{'w': torch.arange(6).view(2, 3).T.bfloat16(), 'scale': torch.tensor(0.5), 'none': torch.ones(0)}"
publisher = other_process(f"stoke.publish('llama', {tensors}, 'bf16', 'cpu')")
publisher.communicate()
assert publisher.returncode == 0
got = stoke.attach("llama", "cpu", variant="bf16")
assert got["w"].tolist() == [[0, 3], [1, 4], [2, 5]] and got["w"].dtype == torch.bfloat16 and got["scale"] == 0.5
try:
    stoke.attach("llama", "cpu", variant="nope")
    sys.exit("an unknown variant was attached")
except stoke.StokeError as error:
    assert error.status == 404 and "publish it first" in str(error)

# A lease lasts as long as any of its tensors.
last = state["lm_head.weight"]
del state, model, half, odd, got
gc.collect()
for want in (1, 0):
    deadline = time.monotonic() + 30
    while leases() != want:
        assert time.monotonic() < deadline, leases()
    last = None
