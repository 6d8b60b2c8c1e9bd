"""vLLM's CPU platform, less what needs a compiled extension."""

import os

from vllm.platforms.cpu import CpuPlatform


class PlainTorchPlatform(CpuPlatform):
    @classmethod
    def check_and_update_config(cls, vllm_config):
        # Attention over a part of a prompt needs Intel's extension for PyTorch.
        vllm_config.cache_config.enable_prefix_caching = False
        vllm_config.scheduler_config.enable_chunked_prefill = False
        vllm_config.scheduler_config.chunked_prefill_enabled = False

        compilation = vllm_config.compilation_config
        level_on_a_gpu = compilation.level
        super().check_and_update_config(vllm_config)
        compilation.custom_ops = ["none"]

        # On a CPU, vLLM hands the whole model to Inductor. On a GPU, its own back end splits
        # the graph and keeps the pieces in VLLM_CACHE_ROOT.
        if os.environ.get("COMPILE_PIECEWISE") == "1":
            compilation.level = level_on_a_gpu
            compilation.backend = ""
            compilation.compile_sizes = []
