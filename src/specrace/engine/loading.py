"""Loads a target, together with the drafters that the user's `draft` names or implies."""

import functools
import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from specrace import _native
from specrace.backends.load_config import load_configs
from specrace.backends.loader import ModelLoader, downloaded, open_loader
from specrace.backends.model import Model, Progress, is_loaded
from specrace.backends.native.disk_cache import DiskCache
from specrace.backends.native.native_backend import NativeBackend
from specrace.backends.native.native_loader import NativeLoader
from specrace.config import EngineConfig
from specrace.engine.draft_loading import DraftLoader
from specrace.errors import SpecraceError
from specrace.sampling.logit_rules import unapplied_settings
from specrace.speculation.drafters.registry import Keyword, Pretrained, parse_draft
from specrace.speculation.speculative_config import LoadedModels
from specrace.tokenizer.own_template import read_template
from specrace.utils.machine import usable_cores

_log = logging.getLogger("specrace")
_CACHE_DIR_GB = 10


def load_models(config: EngineConfig, drafts: Sequence[object], progress: Progress | None = None) -> list[LoadedModels]:
    """Load the target once, with each of the drafts. Whatever can be refused is refused before any weights are read."""
    target_config, draft_config = load_configs(config)
    if is_loaded(config.model) and (
        target_config.device or target_config.dtype or config.device_map or config.tensor_parallel
    ):
        raise SpecraceError(
            "a loaded model stays where and as it is; drop device, dtype, device_map and tensor_parallel"
        )
    runner, all_parts = _Runner(config.threads, progress), [parse_draft(draft) for draft in drafts]
    draft_models = [part.model for parts in all_parts for part in parts if isinstance(part, Pretrained)]
    if config.draft_device is not None and any(map(is_loaded, draft_models)):
        raise SpecraceError("a loaded draft stays where it is; drop draft_device, and move it yourself")
    template = None if config.chat_template is None else read_template(config.chat_template)
    loader = open_loader(config.model, target_config, config.tokenizer)
    if template is not None:
        loader.tokenizer.use_template(template)
    if isinstance(loader, NativeLoader):
        loader.check_fits()
    elif target_config.insists_on_weights:
        raise _needs_native(f"weights {config.weights}", loader.name)
    elif config.cache_dir is not None:
        raise _needs_native("cache_dir", loader.name)
    else:
        draft_config = replace(draft_config, device=loader.device_for(draft_config))
        if loader.is_follower:
            return [LoadedModels(runner.load(loader)) for _ in drafts]
    draft_loaders = [DraftLoader(parts, loader, config, draft_config, runner.load) for parts in all_parts]

    target = runner.load(loader)
    if template is not None and target.tokenizer is not loader.tokenizer:  # Another back end has taken over.
        target.tokenizer.use_template(template)
    _limit_context(target, config.max_model_len)
    _check_generation_config(target, warns=not is_loaded(config.model))  # model.generate refuses or applies the rest.
    if target.backend.drafts == "none" and any(parts != [Keyword.NONE] for parts in all_parts):
        _log.warning("Decoding %s plainly: %s", target.name, target.limitation)
        return [LoadedModels(target) for _ in drafts]
    return [each.load(target) for each in draft_loaders]


def open_disk_cache(config: EngineConfig, target: Model) -> DiskCache | None:
    if config.cache_dir is None:
        return None
    if not isinstance(backend := target.backend, NativeBackend):
        raise _needs_native("cache_dir", target.name)
    if backend.identity is None:
        _log.warning("The files of %s changed while it was loading, so %s is not used", target.name, config.cache_dir)
        return None
    path = Path(config.cache_dir).expanduser().absolute()
    return DiskCache(backend, backend.identity, path, (config.cache_dir_gb or _CACHE_DIR_GB) * 1e9)


def _needs_native(option: str, model_name: str) -> SpecraceError:
    return SpecraceError(f"{option} needs the native back end, which is not running {model_name}; omit it")


class _Runner:
    """Runs loaders. All native models share one thread pool."""

    def __init__(self, threads: int | None, progress: Progress | None) -> None:
        self._threads = threads
        self._progress = progress

    def load(self, loader: ModelLoader) -> Model:
        if isinstance(loader, NativeLoader) and isinstance(loader := downloaded(loader), NativeLoader):
            return loader.load(self._pool, self._progress)
        return loader.load(self._threads, self._progress)

    @functools.cached_property
    def _pool(self) -> _native.ThreadPool:
        num_threads = self._threads or usable_cores()
        try:
            return _native.ThreadPool(num_threads)
        except RuntimeError as error:
            raise SpecraceError(f"cannot start {num_threads} threads ({error}); ask for fewer") from None


def _limit_context(model: Model, max_model_len: int | None) -> None:
    if max_model_len is not None and max_model_len > model.backend.max_positions:
        _log.warning(
            "%s has a context of only %d tokens, so that is the limit", model.name, model.backend.max_positions
        )
    model.backend.max_positions = min(model.backend.max_positions, max_model_len or model.backend.max_positions)


def _check_generation_config(model: Model, *, warns: bool) -> None:
    _ = model.logit_rules  # Reading the rules refuses a bad value now, and not in every request.
    if warns and (names := unapplied_settings(model.generation_config)):
        _log.warning("The files of %s set %s, which is not applied", model.name, ", ".join(names))
