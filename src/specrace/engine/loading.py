"""Loading a target together with the drafter that the user asked for."""

import functools
import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from specrace import _native
from specrace.backends.base import Backend
from specrace.backends.load_config import LoadConfig, load_configs
from specrace.backends.loader import ModelLoader, is_loaded, open_loader
from specrace.backends.model import Model, Progress
from specrace.backends.native.native_loader import NativeLoader
from specrace.backends.translated import TranslatedBackend
from specrace.errors import SpecraceError
from specrace.speculation.drafters.drafter import Drafter
from specrace.speculation.drafters.siblings import small_sibling
from specrace.utils.checks import check_int, invalid_value
from specrace.utils.machine import usable_cores

_log = logging.getLogger("specrace")
_KEYWORDS = ("auto", "none", "lookup", "self")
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


class Pair(NamedTuple):
    target: Model
    draft: Backend | Drafter | None = None
    draft_name: str = "none"
    wants_lookup: bool = False

    @property
    def backends(self) -> list[Backend]:
        return [self.target.backend] if isinstance(self.draft, Drafter | None) else [self.target.backend, self.draft]


def load_pairs(
    model: object,
    drafts: Sequence[object],
    *,
    tokenizer: object = None,
    threads: int | None = None,
    progress: Progress | None = None,
    **placing: Any,
) -> list[Pair]:
    """The pairs share one target. Whatever can be refused is refused before any weights are loaded."""
    load_config, draft_load_config = load_configs(**placing)
    if is_loaded(model) and (
        load_config.device or load_config.dtype or load_config.device_map or load_config.tensor_parallel
    ):
        raise SpecraceError(
            "a loaded model stays where and as it is; drop device, dtype, device_map and tensor_parallel"
        )
    loader = _Loader(None if threads is None else check_int("threads", threads, 1, 1024), progress)
    choices = [_checked_draft(draft) for draft in drafts]
    if placing.get("draft_device") is not None and any(map(is_loaded, choices)):
        raise SpecraceError("a loaded draft stays where it is; drop draft_device, and move it yourself")
    source = open_loader(model, load_config, tokenizer)
    if isinstance(source, NativeLoader):
        source.check_fits()
    elif load_config.insists_on_weights:
        raise invalid_value("weights", load_config.weights, f"stored, since {source.name} runs on transformers")
    else:
        draft_load_config = replace(draft_load_config, device=source.device_for(draft_load_config))
        if source.is_follower:
            return [Pair(loader.load(source)) for _ in choices]
    draft_sources = [_draft_source(source, model, each, draft_load_config, tokenizer) for each in choices]

    target, pairs = loader.load(source), []
    if not is_loaded(model):  # inside model.generate, they do apply
        _warn_of_unapplied_settings(target)
    if target.backend.drafts == "none" and any(choice not in (None, "none") for choice in choices):
        _log.warning("Decoding %s plainly: %s", target.name, target.limitation)
        return [Pair(target) for _ in choices]
    for draft, draft_source in zip(choices, draft_sources, strict=True):
        if draft == "auto":
            pairs.append(_with_sibling(source, target, draft_load_config, loader))
        elif draft_source is not None:
            pairs.append(_with_model(target, loader.load(draft_source), "self" if draft == "self" else None))
        elif isinstance(draft, Drafter):
            pairs.append(Pair(target, draft, type(draft).__name__))
        else:
            pairs.append(Pair(target, None, "lookup", wants_lookup=True) if draft == "lookup" else Pair(target))
    return pairs


class _Loader:
    def __init__(self, threads: int | None, progress: Progress | None) -> None:
        self._threads = threads
        self._progress = progress

    def load(self, source: ModelLoader) -> Model:
        if isinstance(source, NativeLoader):
            return source.load(self._pool, self._progress)
        return source.load(self._threads, self._progress)

    @functools.cached_property
    def _pool(self) -> _native.ThreadPool:
        num_threads = self._threads or usable_cores()
        try:
            return _native.ThreadPool(num_threads)
        except RuntimeError as error:
            raise SpecraceError(f"cannot start {num_threads} threads ({error}); ask for fewer") from None


def _warn_of_unapplied_settings(model: Model) -> None:
    config = model.generation_config
    if names := [name for name, off in _UNAPPLIED_SETTINGS.items() if config.get(name) and config[name] != off]:
        _log.warning("The generation_config.json of %s sets %s, which is not applied", model.name, ", ".join(names))


def _checked_draft(draft: object) -> object:
    if not isinstance(draft, str | os.PathLike | Drafter | None) and not is_loaded(draft):
        raise invalid_value("draft", draft, "auto, none, lookup, self, a model or a Drafter")
    if isinstance(draft, str) and draft.strip().lower() in _KEYWORDS:
        return draft.strip().lower()  # or "None" would be looked for on the hub
    return draft


def _draft_source(
    target: ModelLoader, model: object, draft: object, draft_load_config: LoadConfig, tokenizer: object
) -> "ModelLoader | None":
    if draft == "self":
        if not isinstance(target, NativeLoader):
            raise SpecraceError("draft self is a q4 copy of the target, which only the native back end can make")
        source = open_loader(model, LoadConfig(backend="native", weights="q4"), tokenizer)
        if isinstance(source, NativeLoader) and source.num_bytes > 0.95 * target.num_bytes:
            raise SpecraceError("draft self is a q4 copy of the target, which is q4 already; use draft lookup")
    elif isinstance(draft, Drafter | None) or draft in _KEYWORDS:
        return None
    else:
        source = open_loader(draft, draft_load_config)
    if isinstance(source, NativeLoader):
        source.check_fits(target.num_bytes if isinstance(target, NativeLoader) else 0)
    return source


def _with_model(target: Model, draft: Model, name: str | None = None) -> Pair:
    backend = draft.backend
    if backend.drafts == "none":
        raise SpecraceError(f"{draft.name} cannot draft: {draft.limitation}; use another draft, or lookup")
    if mismatch := target.tokenizer.mismatch(draft.tokenizer):
        backend = TranslatedBackend(backend, draft.tokenizer, target.tokenizer, target.backend.vocab_size)
        _log.info("Translating the guesses of %s, whose tokenizer differs: %s", draft.name, mismatch)
    return Pair(target, backend, name or draft.name)


def _with_sibling(source: ModelLoader, target: Model, load_config: LoadConfig, loader: _Loader) -> Pair:
    """Nobody asked for this model by name, so whatever is wrong with it costs only speed."""
    family = source.config["model_type"] if isinstance(source, NativeLoader) else source.model_type
    name = small_sibling(
        family, target.backend.vocab_size, source.num_weights, chats=target.tokenizer.has_chat_template
    )
    if name is None:
        _log.warning("No smaller sibling of %s is known, so only lookup drafts; %s", target.name, _HOW_TO_NAME_ONE)
    else:
        try:
            sibling = open_loader(name, load_config)
            if mismatch := target.tokenizer.mismatch(sibling.tokenizer):
                raise SpecraceError(f"{name} is no sibling of {target.name}: {mismatch}")
            pair = _with_model(target, loader.load(sibling))
        except SpecraceError as error:
            _log.warning("Going on without a draft model: %s. Or %s", error, _HOW_TO_NAME_ONE)
        else:
            _log.info("Drafting with %s", name)
            return pair._replace(wants_lookup=True)
    return Pair(target, None, "lookup", wants_lookup=True)
