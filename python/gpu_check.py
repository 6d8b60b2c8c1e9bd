"""Tries the resident tiers on a device, through a real daemon, and times them.

It needs bin/stoke, PyTorch and safetensors, and no network or mount. With transformers it checks
build_model too. It exits 1 if a check fails. Speeds are printed beside their targets.
"""

import argparse
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import stoke
import torch
from safetensors.torch import load_file, save_file

SHARDS, TENSORS = 4, 16
SMALL = "small"  # A model of a few MiB, for what is not timed.
binary = Path(__file__).parent.parent / "bin" / "stoke"


class NotRun(Exception):
    """A check cannot be made here."""


def require(ok: bool, otherwise: str) -> None:
    if not ok:
        sys.exit(otherwise)


def same(got: torch.Tensor, want: torch.Tensor) -> bool:
    return bool(got.dtype == want.dtype and torch.equal(got.view(torch.uint8).cpu(), want.view(torch.uint8).cpu()))


def timed(device: str, work: Callable[[], Any]) -> float:
    began = time.perf_counter()
    result = work()
    if device != "cpu":
        torch.cuda.synchronize(device)
    took = time.perf_counter() - began
    del result
    return took


def shards(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.safetensors"))


def write_model(folder: Path, size: int) -> None:
    folder.mkdir(parents=True)
    for shard in range(SHARDS):
        words = (size // SHARDS // TENSORS // 8,)
        tensors = {f"{shard}.{i}": torch.randint(1, 2**62, words).view(torch.bfloat16) for i in range(TENSORS)}
        save_file(tensors, folder / f"model-{shard + 1:05}-of-{SHARDS:05}.safetensors")


def client(device: str, folder: Path) -> None:
    """Runs in another process: attaches, compares, prints its time, and waits to be killed."""
    torch.zeros(1, device=device)  # The context is not part of an attach.
    state: dict[str, torch.Tensor] = {}
    seconds = timed(device, lambda: state.update(stoke.attach(folder.name, device)))
    for shard in shards(folder):
        for name, want in load_file(shard).items():
            require(same(state.pop(name), want), f"tensor {name} is wrong")
    require(not state, f"unexpected tensors: {sorted(state)}")
    print(seconds, flush=True)
    signal.pause()


def command(*args: str) -> Any:
    return json.loads(subprocess.run([binary, *args, "--json"], check=True, stdout=subprocess.PIPE).stdout)


def residents(model: str) -> list[dict[str, Any]]:
    return [r for r in command("gpu", "ls")["residents"] if r["model"] == model]


def wait_until(what: str, ok: Callable[[], bool]) -> None:
    deadline = time.monotonic() + 30
    while not ok():
        if time.monotonic() > deadline:
            sys.exit(f"gave up waiting until {what}")
        time.sleep(0.05)


def attach_and_kill(device: str, folder: Path) -> float:
    args = [sys.executable, __file__, "--device", device, "--client", str(folder)]
    with subprocess.Popen(args, stdout=subprocess.PIPE) as child:
        line = child.stdout.readline() if child.stdout else b""
        child.kill()
    if not line:
        sys.exit("the client failed")
    wait_until("the killed client's lease ends", lambda: [r["leases"] for r in residents(folder.name)] == [0])
    return float(line)


def drop_pages(files: list[Path]) -> None:
    for path in files:
        with path.open("rb") as f:
            os.fdatasync(f.fileno())
            os.posix_fadvise(f.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_through(files: list[Path]) -> None:
    buffer = bytearray(16 << 20)
    for path in files:
        with path.open("rb", buffering=0) as f:
            while f.readinto(buffer):
                pass


def peak_memory(daemon: int) -> str:
    for line in Path(f"/proc/{daemon}/status").read_text().splitlines():
        if line.startswith("VmHWM:"):
            return f"{int(line.split()[1]) >> 10:8} MiB, without the process that holds the driver"
    return " unknown, since /proc has no VmHWM here"


def unload(model: str) -> None:
    wait_until(f"the leases on {model} end", lambda: not any(r["leases"] for r in residents(model)))
    command("gpu", "unload", model)


def target_of(device: str) -> str:
    return stoke._resolve(device)[1]


def check_kernel(device: str, source: Path) -> None:
    """The sums are queued, and the tensors dropped, before any result is waited for."""
    state = stoke.attach(SMALL, device)
    sums = {name: tensor.view(torch.int16).sum(dtype=torch.int64) for name, tensor in state.items()}
    del state
    for shard in shards(source / SMALL):
        for name, want in load_file(shard).items():
            require(
                int(sums[name]) == int(want.view(torch.int16).sum(dtype=torch.int64)), f"the sum of {name} is wrong"
            )
    unload(SMALL)


def check_publish(device: str, _: Path) -> None:
    made = {"matrix": torch.randn(512, 257, device=device).t(), "bytes": torch.arange(9, device=device).byte()}
    stoke.publish(SMALL, made, "made", device)
    state = stoke.attach(SMALL, device, variant="made")
    for name, want in made.items():
        require(same(state[name].contiguous(), want.contiguous()), "a published tensor is wrong")
        require(state[name].stride() == want.stride(), "a published tensor lost its strides")
    del state
    unload(SMALL)


def check_build_model(device: str, source: Path) -> None:
    needs = ["transformers"] if device == "cpu" else ["transformers", "accelerate"]
    if not all(importlib.util.find_spec(name) for name in needs):
        raise NotRun("it needs " + " and ".join(needs))
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=256, hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4
    )
    original = LlamaForCausalLM(config).eval()
    original.save_pretrained(source / "llama")
    state = stoke.attach("llama", device)
    model = stoke.build_model(source / "llama", state)
    require(model.lm_head.weight.data_ptr() == state["lm_head.weight"].data_ptr(), "build_model has copied the weights")
    tokens = torch.arange(16, device=device)[None]
    with torch.no_grad():
        require(
            torch.allclose(model(tokens).logits, original.to(device)(tokens).logits, atol=1e-4), "the logits are wrong"
        )


def check_figures(device: str, _: Path) -> None:
    if device == "cpu":
        raise NotRun("it needs a GPU")

    def reading() -> dict[str, Any]:
        listed = command("gpu", "ls")
        gpus: list[dict[str, Any]] = [g for g in listed["gpus"] if g["uuid"][-36:] == target_of(device)[-36:]]
        require(len(gpus) == 1, f"NVML does not list {target_of(device)}: {listed}")
        return gpus[0]

    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    require(
        abs(reading()["total_bytes"] - total) < total / 20, f"NVML gives {reading()}, and CUDA {total} bytes in all"
    )
    taken = torch.ones(free // 2, dtype=torch.uint8, device=device)
    wait_until("NVML sees half of the free memory go", lambda: abs(reading()["free_bytes"] - free / 2) < total / 20)
    del taken
    torch.cuda.empty_cache()


def check_demotion(device: str, source: Path) -> None:
    """This process takes nearly all that is free, as an engine does."""
    if device == "cpu":
        raise NotRun("it needs a GPU")
    command("gpu", "load", SMALL, "--device", target_of(device))
    free, total = torch.cuda.mem_get_info(device)
    taken = torch.empty(free - total // 50, dtype=torch.uint8, device=device)
    in_ram = [("cpu", False)]
    wait_until("it moves to RAM", lambda: [(r["device"], r.get("loading", False)) for r in residents(SMALL)] == in_ram)
    del taken
    torch.cuda.empty_cache()
    state = stoke.attach(SMALL, "cpu")
    for shard in shards(source / SMALL):
        require(all(same(state[name], want) for name, want in load_file(shard).items()), "a demoted tensor is wrong")


CHECKS = {
    "a kernel that reads the mapping": check_kernel,
    "publish": check_publish,
    "NVML's figures": check_figures,
    "demotion to RAM": check_demotion,
    "build_model": check_build_model,
}


def run_checks(device: str, source: Path) -> None:
    for name, check in CHECKS.items():
        try:
            check(device, source)
            print(f"ok  {name}")
        except NotRun as why:
            print(f"not run  {name}: {why}")


def measure(device: str, folder: Path, cache: Path, size: int, daemon: int) -> None:
    command("pull", folder.name)
    blobs = list(cache.glob("blobs/*"))
    drop_pages(blobs)
    disk = timed("cpu", lambda: read_through(blobs))
    own_context = timed(device, lambda: torch.zeros(1, device=device))
    source = torch.ones(size, dtype=torch.uint8, pin_memory=device != "cpu")
    copy = timed(device, lambda: source.to(device, copy=True))

    # While the small model is resident the daemon keeps its context, so the loads below do not include that.
    target = target_of(device)
    command("pull", SMALL)
    context = timed("cpu", lambda: command("gpu", "load", SMALL, "--device", target))
    loads = {}
    for state in ("from disk", "from the page cache"):
        if state == "from disk":
            drop_pages(blobs)
        else:
            command("gpu", "unload", folder.name)
        loads[state] = timed("cpu", lambda: command("gpu", "load", folder.name, "--device", target))
    attach = max(attach_and_kill(device, folder) for _ in range(2))
    read_through(shards(folder))
    # On the CPU, load_file only maps the file, so the copy into the process is asked for.
    plain = timed(
        device,
        lambda: [t.to(device, copy=device == "cpu") for s in shards(folder) for t in load_file(s, device).values()],
    )
    command("gpu", "unload", folder.name)

    print(f"{size / 2**30:g} GiB on {device}")
    if device != "cpu":
        print(f"the daemon's driver and context {context:.3f} s, and PyTorch's {own_context:.3f} s")
    print(f"disk read                  {disk:8.3f} s\nbare copy to the device    {copy:8.3f} s")
    for state, limit in (("from disk", max(disk, copy)), ("from the page cache", copy)):
        print(
            f"load {state:21} {loads[state]:8.3f} s  {limit / loads[state]:.2f} of the limit; the target is {0.8 if device == 'cpu' else 0.85}"
        )
    print(f"safetensors load_file      {plain:8.3f} s")
    print(
        f"attach, the slower of two  {attach:8.3f} s  {plain / attach:.0f} times faster; the targets are 20 times, and 0.1 s"
    )
    print(f"the daemon's peak memory   {peak_memory(daemon)}")
    print("ok  attach: every tensor is right, and killed clients left no lease")


def main() -> None:
    global binary
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--mib", type=int, default=2048, help="the size of the model")
    parser.add_argument("--client", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--binary", type=Path, default=binary, help="the stoke to run")
    args = parser.parse_args()
    binary = args.binary
    if args.device != "cpu" and not torch.cuda.is_available():
        sys.exit("PyTorch sees no GPU; install a CUDA build of it, or check the RAM tier with DEVICE=cpu")
    if args.client:
        client(args.device, args.client)
    with tempfile.TemporaryDirectory(prefix="stoke-", dir="/var/tmp") as scratch:
        folder, cache, socket = Path(scratch, "source", "model"), Path(scratch, "cache"), Path(scratch, "socket")
        write_model(folder, args.mib << 20)
        write_model(folder.parent / SMALL, 4 << 20)
        os.environ["STOKE_SOCKET"] = str(socket)
        flags = [
            "--no-mount",
            "--log-level=warn",
            "--memory-size=80%",
            f"--source=file://{folder.parent}",
            f"--cache-dir={cache}",
        ]
        with subprocess.Popen([str(binary), "serve", *flags]) as daemon:
            try:
                wait_until("the daemon starts", socket.exists)
                measure(args.device, folder, cache, args.mib << 20, daemon.pid)
                run_checks(args.device, folder.parent)
            finally:
                daemon.terminate()


if __name__ == "__main__":
    main()
