"""Loads a target, together with the draft models that the user's `draft` names or implies."""

import functools
import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from specrace import _native
from specrace.backends.base import Backend
from specrace.backends.load_config import LoadConfig, load_configs
from specrace.backends.loader import ModelLoader, downloaded, is_loaded, open_loader
from specrace.backends.model import Model, Progress
from specrace.backends.native.native_loader import NativeLoader
from specrace.backends.translated import TranslatedBackend
from specrace.config import EngineConfig
from specrace.errors import SpecraceError
from specrace.speculation.drafters.registry import NAMED_SOURCES, draft_keywords, small_sibling, split_draft
from specrace.speculation.drafters.user_drafter import Drafter
from specrace.speculation.speculative_config import LoadedModels
from specrace.utils.checks import invalid_value
from specrace.utils.machine import usable_cores

_log = logging.getLogger("specrace")
_HOW_TO_NAME_ONE = "name a small model in --draft (draft= in Python) to go faster"
# Settings in generation_config.json that change what transformers generates, each with the value that turns it off.
_UNAPPLIED_SETTINGS = dict.fromkeys(["guidance_scale", "num_beams", "typical_p"], 1) | dict.fromkeys(
    [
        "bad_words_ids",
        "begin_suppress_tokens",
        "epsilon_cutoff",
        "eta_cutoff",
        "exponential_decay_length_penalty",
        "forced_bos_token_id",
        "forced_eos_token_id",
        "min_length",
        "min_new_tokens",
        "no_repeat_ngram_size",
        "penalty_alpha",
        "sequence_bias",
        "suppress_tokens",
    ],
    0,
)


def load_models(config: EngineConfig, drafts: Sequence[object], progress: Progress | None = None) -> list[LoadedModels]:
    """Load the target once, with each of the drafts. Whatever can be refused is refused before any weights are read."""
    target_config, draft_config = load_configs(config)
    if is_loaded(config.model) and (
        target_config.device or target_config.dtype or config.device_map or config.tensor_parallel
    ):
        raise SpecraceError(
            "a loaded model stays where and as it is; drop device, dtype, device_map and tensor_parallel"
        )
    runner, all_parts = _Runner(config.threads, progress), [_checked_parts(draft) for draft in drafts]
    if config.draft_device is not None and any(is_loaded(parts[0]) for parts in all_parts):
        raise SpecraceError("a loaded draft stays where it is; drop draft_device, and move it yourself")
    loader = open_loader(config.model, target_config, config.tokenizer)
    if isinstance(loader, NativeLoader):
        loader.check_fits()
    elif target_config.insists_on_weights:
        raise SpecraceError(
            f"weights {config.weights} needs the native back end, which is not running {loader.name}; omit it"
        )
    else:
        draft_config = replace(draft_config, device=loader.device_for(draft_config))
        if loader.is_follower:
            return [LoadedModels(runner.load(loader)) for _ in drafts]
    all_loaders = [_draft_loaders(loader, config, parts, draft_config) for parts in all_parts]

    target, loaded = runner.load(loader), []
    _limit_context(target, config.max_model_len)
    if not is_loaded(config.model):  # Inside model.generate, those settings do apply.
        _warn_of_unapplied_settings(target)
    if target.backend.drafts == "none" and any(parts != ["none"] for parts in all_parts):
        _log.warning("Decoding %s plainly: %s", target.name, target.limitation)
        return [LoadedModels(target) for _ in drafts]
    for parts, loaders in zip(all_parts, all_loaders, strict=True):
        if parts == ["auto"]:
            loaded.append(_with_sibling(loader, target, draft_config, runner))
        elif isinstance(parts[0], Drafter):
            loaded.append(LoadedModels(target, type(parts[0]).__name__, user_drafter=parts[0]))
        else:
            name = "+".join(part if part in draft_keywords() else loaders[part].name for part in parts)
            backends = tuple(_draft_backend(target, runner.load(each)) for each in loaders.values())
            loaded.append(LoadedModels(target, name, backends, tuple(part for part in parts if part in NAMED_SOURCES)))
    return loaded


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


def _warn_of_unapplied_settings(model: Model) -> None:
    config = model.generation_config
    if names := [name for name, off in _UNAPPLIED_SETTINGS.items() if config.get(name) and config[name] != off]:
        _log.warning("The generation_config.json of %s sets %s, which is not applied", model.name, ", ".join(names))


def _checked_parts(draft: object) -> list[Any]:
    """Return the distinct parts of a draft. Keywords come in lower case, or "None" would be looked for on the hub."""
    if not isinstance(draft, str | os.PathLike | Drafter | None) and not is_loaded(draft):
        raise invalid_value("draft", draft, f"{', '.join(draft_keywords())}, a model or a Drafter")
    given = split_draft("none" if draft is None else draft)
    parts = [
        word if isinstance(part, str) and (word := part.strip().lower()) in draft_keywords() else part for part in given
    ]
    if len(parts) == 1:
        return parts
    if {"", "auto", "none"} & set(parts):
        raise invalid_value(
            "draft", draft, 'sources and models joined by "+", as in lookup+MODEL, without auto or none'
        )
    return list(dict.fromkeys(parts))


def _draft_loaders(
    target: ModelLoader, config: EngineConfig, parts: list[Any], draft_config: LoadConfig
) -> dict[object, ModelLoader]:
    """Return a loader for each part that is a model."""
    loaders: dict[object, ModelLoader] = {}
    num_bytes = target.num_bytes if isinstance(target, NativeLoader) else 0
    for part in parts:
        if part == "self":
            if not isinstance(target, NativeLoader):
                raise SpecraceError("draft self is a q4 copy of the target, which only the native back end can make")
            own_config = LoadConfig(backend="native", weights="q4", max_model_len=config.max_model_len)
            loader = open_loader(config.model, own_config, config.tokenizer)
            if isinstance(loader, NativeLoader) and loader.num_bytes > 0.95 * target.num_bytes:
                raise SpecraceError("draft self is a q4 copy of the target, which is q4 already; use draft lookup")
        elif isinstance(part, Drafter) or part in draft_keywords():
            continue
        else:
            loader = open_loader(part, draft_config)
        if isinstance(loader, NativeLoader):
            loader.check_fits(num_bytes)
            num_bytes += loader.num_bytes
        loaders[part] = loader
    return loaders


def _draft_backend(target: Model, draft: Model) -> Backend:
    if draft.backend.drafts == "none":
        raise SpecraceError(f"{draft.name} cannot draft: {draft.limitation}; use another draft, or lookup")
    if not (mismatch := target.tokenizer.mismatch(draft.tokenizer)):
        return draft.backend
    translated = TranslatedBackend(draft.backend, draft.tokenizer, target.tokenizer, target.backend.vocab_size)
    _log.info("Translating the guesses of %s, whose tokenizer differs: %s", draft.name, mismatch)
    return translated


def _with_sibling(loader: ModelLoader, target: Model, load_config: LoadConfig, runner: _Runner) -> LoadedModels:
    """Nobody asked for this model by name, so whatever is wrong with it costs only speed."""
    family = loader.config["model_type"] if isinstance(loader, NativeLoader) else loader.model_type
    name = small_sibling(
        family, target.backend.vocab_size, loader.num_weights, chats=target.tokenizer.has_chat_template
    )
    if name is None:
        _log.warning("No smaller sibling of %s is known, so only lookup drafts; %s", target.name, _HOW_TO_NAME_ONE)
    else:
        try:
            sibling = open_loader(name, load_config)
            if mismatch := target.tokenizer.mismatch(sibling.tokenizer):
                raise SpecraceError(f"{name} does not share the tokenizer of {target.name}: {mismatch}")
            if isinstance(sibling, NativeLoader):
                sibling.check_fits()
            backend = _draft_backend(target, runner.load(sibling))
        except SpecraceError as error:
            _log.warning("Going on without a draft model: %s. Or %s", error, _HOW_TO_NAME_ONE)
        else:
            _log.info("Drafting with %s", name)
            return LoadedModels(target, sibling.name, (backend,), ("lookup",))
    return LoadedModels(target, "lookup", source_names=("lookup",))
