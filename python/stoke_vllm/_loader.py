"""The model loader: attach, or else load and publish, or else only load."""

import copy
import dataclasses
import functools
import logging
import weakref
from http import HTTPStatus
from typing import Any

import stoke
import torch
from stoke import _layout
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

from . import _capture, _engine, _key, _restore, _source
from ._errors import Unshareable, reason

_log = logging.getLogger("vllm.stoke")  # vLLM prints only the loggers under its own.
_REPLACED = "the model changed at its source during the load"

# vLLM makes a new loader for each use, so what outlasts one is here.
_sharing_models: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()
_counted_variants: list[_layout.State] = []  # Kept resident from vLLM's memory plan until its load.


@dataclasses.dataclass(frozen=True)
class _Start:
    """What vLLM asks to load."""

    vllm_config: Any
    model_config: Any
    prefix: str


@dataclasses.dataclass(frozen=True)
class _Variant:
    """Where a start's processed tensors are, or will be."""

    source: _source.Source
    name: str
    device: torch.device

    def attach(self) -> _layout.State | None:
        try:
            return stoke.attach(self.source.path, self.device, variant=self.name)
        except stoke.StokeError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
        return None


def _variant_of(start: _Start) -> _Variant:
    _engine.check_options(start.vllm_config)
    device = _engine.target_device(start.vllm_config)
    source = _source.resolve(start.model_config.model)
    return _Variant(
        source, _key.variant(start.vllm_config, start.model_config, start.prefix, source.part, device), device
    )


class StokeLoader(DefaultModelLoader):  # type: ignore[misc, unused-ignore]
    """vLLM's default loader, which is what it falls back on."""

    def __init__(self, load_config: Any) -> None:
        super().__init__(dataclasses.replace(load_config, load_format="auto"))
        self._publishing: tuple[_source.Source, _capture.Capture] | None = None

    def load_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> torch.nn.Module:
        start = _Start(vllm_config, model_config, prefix)
        variant: _Variant | None
        try:
            variant = _variant_of(start)
            _engine.import_model_code(model_config)
            model = self._attach(start, variant)
        except Exception as error:
            _log_fallback(error)
            variant = None
        finally:
            _counted_variants.clear()
        if variant is None:
            return self._load_ordinarily(start)
        if model is None:
            return self._load_and_publish(start, variant)
        return model

    def get_external_weight_memory(self, vllm_config: Any) -> int:
        """Newer vLLM asks this before it measures free memory, and takes the answer out of its own budget."""
        try:
            state = _variant_of(_Start(vllm_config, vllm_config.model_config, "")).attach()
        except Exception:
            return 0  # load_model meets the same trouble, and logs it.
        if state is None:
            return 0
        _counted_variants.append(state)
        return _bytes_in(state)

    def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
        if self._publishing is None:
            super().load_weights(model, model_config)
            return
        source, capture = self._publishing
        # Building the model took a while, and a mapped file of a revision that has gone gives SIGBUS.
        if _source.is_replaced(model_config.model, source):
            raise Unshareable(_REPLACED)
        at_revision = copy.copy(model_config)
        at_revision.model = source.path
        with capture.reading_weights(model):
            super().load_weights(model, at_revision)

    def get_all_weights(self, model_config: Any, model: torch.nn.Module) -> Any:
        """Each way to reload weights from their files comes through here."""
        if model in _sharing_models:
            raise RuntimeError("weights that Stoke shares cannot be reloaded; start without --load-format stoke")
        return super().get_all_weights(model_config, model)

    def _load_ordinarily(self, start: _Start) -> torch.nn.Module:
        load = super().load_model
        model: torch.nn.Module = load(
            vllm_config=start.vllm_config, model_config=start.model_config, **_engine.prefix_option(load, start.prefix)
        )
        return model

    def _load_and_publish(self, start: _Start, variant: _Variant) -> torch.nn.Module:
        capture = _capture.Capture()
        model = self._load_revision(start, variant.source, capture)
        if model is None:
            _log_fallback(Unshareable(_REPLACED))
            return self._load_ordinarily(start)
        try:
            _share(model, variant, capture)
        except Exception as error:
            _log_fallback(error)
        return model

    def _load_revision(
        self, start: _Start, source: _source.Source, capture: _capture.Capture
    ) -> torch.nn.Module | None:
        """Gives None if the load failed and another revision has taken this one's place."""
        self._publishing = (source, capture)
        try:
            with _engine.undone_on_error(start.vllm_config, start.model_config), capture.loading():
                return self._load_ordinarily(start)
        except Exception:
            if not _source.is_replaced(start.model_config.model, source):
                raise
            return None
        finally:
            self._publishing = None

    def _attach(self, start: _Start, variant: _Variant) -> torch.nn.Module | None:
        """Gives None if nothing is published yet."""
        state = variant.attach()
        if state is None:
            return None
        restorer = _restore.Restorer(state, _capture.Manifest(**state.metadata), variant.device)
        create = functools.partial(_engine.create_model, self, start.vllm_config, start.model_config, start.prefix)
        undo = _engine.undone_on_error(start.vllm_config, start.model_config)
        with undo, _engine.default_dtype(start.model_config.dtype):
            model = restorer.build(create)
            process = functools.partial(_engine.process_weights, model, start.model_config, variant.device)
            already_processed = _engine.already_processed(model)
            if already_processed is None:
                restorer.process_then_bind(model, process)
            else:
                restorer.bind_then_process(model, process, already_processed)
        _engine.forget_empty_rotary_modules()
        _sharing_models.add(model)
        _log_sharing("attached to", variant, state)
        return model


def _share(model: torch.nn.Module, variant: _Variant, capture: _capture.Capture) -> None:
    """Publishes a loaded model, and moves its weights onto the published copy. An error leaves it whole."""
    tensors, manifest = capture.finish(model, variant.device)
    shared = {path: tensor for path, tensor in tensors.items() if manifest.tensors[path]["shared"]}
    try:
        state = stoke.publish(variant.source.path, tensors, variant.name, variant.device, metadata=vars(manifest))
        action = "published"
    except stoke.StokeError as error:
        if error.status != HTTPStatus.CONFLICT:
            raise
        # Another server was first. An attach waits until that one has committed.
        state = stoke.attach(variant.source.path, variant.device, variant=variant.name)
        _capture.check_equal(shared, state)
        action = "attached to"
    _sharing_models.add(model)
    for path, tensor in shared.items():
        tensor.data = state[path]
    if variant.device.type == "cuda":
        torch.cuda.empty_cache()
    _log_sharing(action, variant, state)


def _bytes_in(state: _layout.State) -> int:
    return sum(state[names[0]].untyped_storage().nbytes() for names in _layout.by_storage(state))


def _log_sharing(action: str, variant: _Variant, state: _layout.State) -> None:
    _log.info("Stoke %s %s of %s, %.1f MiB", action, variant.name, variant.source.path, _bytes_in(state) / 2**20)


def _log_fallback(error: Exception) -> None:
    _log.warning("Stoke leaves the weights to vLLM's ordinary loader: %s", reason(error))
    _log.debug("The cause of that:", exc_info=error)
