"""A plug-in that lets vLLM's CUDA build serve on a CPU, with none of its compiled extensions.

The server, the engine's process, the loaders, the models and torch.compile stay vLLM's own.
"""


def platform_class():
    return "vllm_on_cpu.platform.PlainTorchPlatform"
