"""A stand-in for the few parts of vLLM that the load format uses, with the names and signatures of two versions.

"old" is 0.10.2. "new" has the hooks of later versions, none of which can be installed here.
"""

import contextlib
import dataclasses
import sys
import types
from pathlib import Path

import torch
from safetensors.torch import load_file

LOADERS = {}
ROTARY_MODULES = {}
RANKS = {"tp": 0, "pp": 0}
flags = types.SimpleNamespace(already_processed=False)


@dataclasses.dataclass
class LoadConfig:
    load_format: str
    device: str | None = None


@contextlib.contextmanager
def set_default_torch_dtype(dtype):
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    yield  # As in 0.10.2, an error leaves the dtype set.
    torch.set_default_dtype(before)


@contextlib.contextmanager
def weights_already_processed():
    flags.already_processed = True
    try:
        yield
    finally:
        flags.already_processed = False


def get_model_architecture(model_config):
    return model_config.architecture, "stand-in"


def initialize_model(vllm_config, *, prefix="", model_config=None):
    return model_config.architecture(vllm_config, prefix)


def process_weights_after_loading(model, model_config, target_device):
    for module in model.modules():
        if hasattr(module, "quant_method"):
            module.quant_method.process_weights_after_loading(module)


class OldLoader:
    def __init__(self, load_config):
        if load_config.load_format != "auto":
            raise ValueError(f"Unknown load_format: {load_config.load_format}")

    def get_all_weights(self, model_config, model):
        return load_file(Path(model_config.model, "model.safetensors"))

    def load_weights(self, model, model_config):
        model.load_weights(self.get_all_weights(model_config, model))

    def load_model(self, vllm_config, model_config):
        return self.load(model_config, lambda: initialize_model(vllm_config, model_config=model_config))

    def load(self, model_config, create):
        with set_default_torch_dtype(model_config.dtype):
            with torch.device("cpu"):
                model = create()
            self.load_weights(model, model_config)
            process_weights_after_loading(model, model_config, torch.device("cpu"))
        return model.eval()


class NewLoader(OldLoader):
    def get_external_weight_memory(self, vllm_config):
        return 0

    def create_model(self, vllm_config, model_config, prefix=""):
        model = initialize_model(vllm_config, prefix=prefix, model_config=model_config)
        model.quant_method = types.SimpleNamespace(
            supports_pre_processed_weights=True, process_weights_after_loading=id
        )
        return model

    def load_model(self, vllm_config, model_config, prefix=""):
        return self.load(model_config, lambda: self.create_model(vllm_config, model_config, prefix))


def register_model_loader(load_format):
    return lambda loader: LOADERS.setdefault(load_format, loader)


def add(module, **names):
    vars(sys.modules.setdefault(module, types.ModuleType(module))).update(names)


def install(version):
    loaders = "vllm.model_executor.model_loader"
    LOADERS["auto"] = {"old": OldLoader, "new": NewLoader}[version]
    add("vllm")
    add(
        "vllm.distributed",
        get_tp_group=lambda: types.SimpleNamespace(rank_in_group=RANKS["tp"]),
        get_pp_group=lambda: types.SimpleNamespace(rank_in_group=RANKS["pp"]),
    )
    add("vllm.model_executor.layers.rotary_embedding", _ROPE_DICT=ROTARY_MODULES)
    add(loaders, register_model_loader=register_model_loader)
    add(f"{loaders}.default_loader", DefaultModelLoader=LOADERS["auto"])
    add(
        f"{loaders}.utils",
        get_model_architecture=get_model_architecture,
        initialize_model=initialize_model,
        process_weights_after_loading=process_weights_after_loading,
    )
    if version == "old":
        add(f"{loaders}.utils", set_default_torch_dtype=set_default_torch_dtype)
    else:
        add("vllm.utils.torch_utils", set_default_torch_dtype=set_default_torch_dtype)
        add("vllm.model_executor.utils", weights_already_processed=weights_already_processed)
