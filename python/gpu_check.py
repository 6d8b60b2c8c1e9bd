"""Loads a model onto a device, attaches from other processes, compares every tensor, and times it all.

It needs bin/stoke, PyTorch and safetensors, and no network or mount. It exits 1 if a byte is
wrong or a lease leaks. Speeds are printed beside their targets.
"""

import argparse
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

BINARY = Path(__file__).parent.parent / "bin" / "stoke"
SHARDS, TENSORS = 4, 16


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
            got = state.pop(name)
            if got.dtype != want.dtype or not torch.equal(got.view(torch.uint8).cpu(), want.view(torch.uint8)):
                sys.exit(f"tensor {name} is wrong")
    if state:
        sys.exit(f"unexpected tensors: {sorted(state)}")
    print(seconds, flush=True)
    signal.pause()


def command(*args: str) -> Any:
    return json.loads(subprocess.run([BINARY, *args, "--json"], check=True, stdout=subprocess.PIPE).stdout)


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
    wait_until(
        "the killed client's lease ends", lambda: [r["leases"] for r in command("gpu", "ls")["residents"]] == [0]
    )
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


def measure(device: str, folder: Path, cache: Path, size: int, daemon: int) -> None:
    command("pull", folder.name)
    blobs = list(cache.glob("blobs/*"))
    drop_pages(blobs)
    disk = timed("cpu", lambda: read_through(blobs))
    source = torch.ones(size, dtype=torch.uint8, pin_memory=device != "cpu")
    copy = timed(device, lambda: source.to(device, copy=True))

    target = "cpu" if device == "cpu" else stoke._resolve(device)[1]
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
    memory = Path(f"/proc/{daemon}/status").read_text().split("VmHWM:")[1].split()[0]

    print(f"{size / 2**30:g} GiB on {device}. Every tensor is right, and killed clients left no lease.")
    print(f"disk read                  {disk:8.3f} s\nbare copy to the device    {copy:8.3f} s")
    for state, limit in (("from disk", max(disk, copy)), ("from the page cache", copy)):
        print(
            f"load {state:21} {loads[state]:8.3f} s  {limit / loads[state]:.2f} of the limit; the target is {0.8 if device == 'cpu' else 0.85}"
        )
    print(f"safetensors load_file      {plain:8.3f} s")
    print(
        f"attach, the slower of two  {attach:8.3f} s  {plain / attach:.0f} times faster; the targets are 20 times, and 0.1 s"
    )
    print(f"the daemon's peak memory   {int(memory) >> 10:8} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--mib", type=int, default=2048, help="the size of the model")
    parser.add_argument("--client", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.device != "cpu" and not torch.cuda.is_available():
        sys.exit("PyTorch sees no GPU; install a CUDA build of it, or check the RAM tier with DEVICE=cpu")
    if args.client:
        client(args.device, args.client)
    with tempfile.TemporaryDirectory(prefix="stoke-", dir="/var/tmp") as scratch:
        folder, cache, socket = Path(scratch, "source", "model"), Path(scratch, "cache"), Path(scratch, "socket")
        write_model(folder, args.mib << 20)
        os.environ["STOKE_SOCKET"] = str(socket)
        flags = [
            "--no-mount",
            "--log-level=warn",
            "--memory-size=80%",
            f"--source=file://{folder.parent}",
            f"--cache-dir={cache}",
        ]
        with subprocess.Popen([str(BINARY), "serve", *flags]) as daemon:
            try:
                wait_until("the daemon starts", socket.exists)
                measure(args.device, folder, cache, args.mib << 20, daemon.pid)
            finally:
                daemon.terminate()


if __name__ == "__main__":
    main()
