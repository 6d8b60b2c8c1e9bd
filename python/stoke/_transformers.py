"""Builds a transformers model on a state.

`from_pretrained` takes a state or a folder, never both. It is given the state, and this
module supplies what it would have read from the folder.
"""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator
from typing import Any

import transformers
from transformers import dynamic_module_utils, modeling_utils

from . import _fit

_FOLDER_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
_warmup_lock = threading.Lock()  # Held while transformers' warm-up is replaced.


def build(config: Any, state: _fit.State, options: dict[str, Any]) -> Any:
    if isinstance(config, str):
        folder = config
        settings = _settings(folder, options)
        kind = _class_in_folder(folder, settings, options)
        has_generation_config = kind.can_generate()
    else:
        folder = config.name_or_path
        settings = config.to_dict()
        kind = _builtin_class(_architecture(options.pop("architectures", config.architectures)))
        has_generation_config = bool(folder) and os.path.isfile(os.path.join(folder, "generation_config.json"))
    generates_as_folder_says = has_generation_config and options.get("generation_config") is None
    if generates_as_folder_says:
        options["generation_config"] = _generation_config(folder, settings, options)

    wants_report = options.pop("output_loading_info", False)
    allows_other_shapes = options.pop("ignore_mismatched_sizes", False)
    model, report = _load(kind, config, state, options)
    _fit.refuse_missing(model, report["missing_keys"], state)
    if not allows_other_shapes:
        _fit.refuse_mismatched(model, report["mismatched_keys"])
        if _is_quantised(settings, options):  # Then transformers compares no shapes.
            _fit.refuse_mismatched(model, _fit.mismatched_layers(model))
    if options.get("dtype") is None and options.get("torch_dtype") is None:
        _fit.warn_if_cast(model.config.dtype, state)

    if generates_as_folder_says and options.get("trust_remote_code"):
        _use_custom_generate(model, folder, options)
    model.name_or_path = folder
    model.config.name_or_path = folder
    return (model, report) if wants_report else model


def _folder_options(options: dict[str, Any]) -> dict[str, Any]:
    return {name: options[name] for name in _FOLDER_OPTIONS if name in options}


def _architecture(architectures: list[str] | None) -> str:
    if not architectures:
        raise ValueError('the config names no architecture; pass one, as in architectures=["LlamaForCausalLM"]')
    return architectures[0]


def _builtin_class(name: str) -> Any:
    kind = getattr(transformers, name, None)
    if kind is None:
        raise ValueError(
            f"transformers has no architecture {name}; upgrade it, pass another as architectures=, "
            "or pass the model's folder and trust_remote_code=True to run its own code"
        )
    return kind


def _settings(folder: str, options: dict[str, Any]) -> dict[str, Any]:
    """Reads config.json."""
    settings: dict[str, Any]
    where = _folder_options(options)
    if transformers.utils.find_adapter_config_file(folder, **where):
        raise ValueError(
            f"{folder} holds an adapter; build the base model from its own folder or a config object, "
            "and load the adapter on that"
        )
    settings, _ = transformers.PreTrainedConfig.get_config_dict(folder, **where)
    if not settings:
        raise ValueError(f"{folder} has no config.json; name the model's folder, or a pipeline's part with subfolder=")
    return settings


def _is_quantised(settings: dict[str, Any], options: dict[str, Any]) -> bool:
    places = (options, settings, settings.get("text_config") or {})
    return any(place.get("quantization_config") is not None for place in places)


def _class_in_folder(folder: str, settings: dict[str, Any], options: dict[str, Any]) -> Any:
    name = _architecture(options.get("architectures", settings.get("architectures")))
    if options.get("trust_remote_code"):
        where = _folder_options(options)
        for reference in settings.get("auto_map", {}).values():
            if isinstance(reference, str) and reference.endswith(f".{name}"):
                return dynamic_module_utils.get_class_from_dynamic_module(reference, folder, **where)
    return _builtin_class(name)


def _generation_config(folder: str, settings: dict[str, Any], options: dict[str, Any]) -> Any:
    defaults = transformers.GenerationConfig()
    overrides = {name: value for name, value in options.items() if hasattr(defaults, name)}
    where = _folder_options(options)
    try:
        return transformers.GenerationConfig.from_pretrained(folder, **where, **overrides)
    except OSError as error:
        if _is_read_failure(error):
            raise
    # Older models keep these settings in their config.
    return transformers.GenerationConfig.from_model_config(dict(settings))


def _use_custom_generate(model: Any, folder: str, options: dict[str, Any]) -> None:
    try:
        generate = model.load_custom_generate(folder, trust_remote_code=True, **_folder_options(options))
    except OSError as error:
        if _is_read_failure(error):
            raise
        return
    model.generate = functools.partial(generate, model=model)


def _is_read_failure(error: OSError) -> bool:
    """transformers reports an absent file as an OSError too, but with no number."""
    return error.errno is not None


def _load(kind: Any, config: Any, state: _fit.State, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    device = _fit.largest(state).device
    with contextlib.ExitStack() as undo:
        if device.type != "cpu":
            # Without a device map, transformers would copy the tensors to the CPU.
            options = options | {"device_map": options.get("device_map") or {"": device}}
            undo.enter_context(_without_warmup())
        model, report = kind.from_pretrained(
            None,
            config=config,
            state_dict=dict(sorted(state.items())),  # A config with no dtype gets the first tensor's, by name.
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # Its own error would not name them.
            **options,
        )
    return model, report


@contextlib.contextmanager
def _without_warmup() -> Iterator[None]:
    """Keeps transformers from reserving the model's size on a GPU that already has the model.

    It does so for any device map, and has no option against it. Another thread's load goes
    without the reservation meanwhile, which only slows it.
    """
    with _warmup_lock:
        warmup = modeling_utils.caching_allocator_warmup
        modeling_utils.caching_allocator_warmup = lambda *args, **kwargs: None
        try:
            yield
        finally:
            modeling_utils.caching_allocator_warmup = warmup
