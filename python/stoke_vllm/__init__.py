"""`--load-format stoke` for vLLM: the first start publishes its processed tensors, and later ones attach.

_loader has the flow. The first start loads the ordinary way while _capture watches, and publishes
its tensors with a description of the model's whole object graph. A later start builds the model
on the meta device, and _restore fills it in until it matches that description.

This is a package beside `stoke`, since that one imports PyTorch. vLLM imports this one in all its processes.
"""

__all__: list[str] = []


def register() -> None:
    """The entry point that vLLM calls."""
    from vllm.model_executor.model_loader import register_model_loader

    from ._loader import StokeLoader

    register_model_loader("stoke")(StokeLoader)
