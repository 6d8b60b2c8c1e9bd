"""A worker extension that tells a test about the tensors in the engine's process."""

import gc
from pathlib import Path

import torch


def arena_ranges():
    for line in Path("/proc/self/maps").read_text().splitlines():
        if "/memfd:" in line:
            start, end = line.split()[0].split("-")
            yield range(int(start, 16), int(end, 16))


class Probe:
    def count_tensors(self):
        """Looks at every live tensor, so that it does not depend on how Stoke walks a model."""
        gc.unfreeze()  # vLLM hides what it made during its start from the collector.
        gc.collect()
        tensors = [item for item in gc.get_objects() if issubclass(type(item), torch.Tensor)]
        plain = [tensor for tensor in tensors if not isinstance(tensor, torch._subclasses.FakeTensor)]
        arenas = list(arena_ranges())

        def count_in_arena(candidates):
            return sum(any(tensor.data_ptr() in arena for arena in arenas) for tensor in candidates)

        model = self.model_runner.get_model()
        return {
            "meta": sum(tensor.is_meta for tensor in plain),
            "parameters": len(list(model.parameters())),
            "shared_parameters": count_in_arena(model.parameters()),
            "shared_buffers": count_in_arena(model.buffers()),
        }
