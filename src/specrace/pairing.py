"""Loading a target together with the drafter that the user asked for."""

import logging
import os
from collections.abc import Sequence
from typing import NamedTuple

from specrace import _native
from specrace.backends.contract import Backend
from specrace.backends.native.source import NativeSource
from specrace.backends.native.weights import WEIGHT_CHOICES
from specrace.checks import one_of, refusal, whole_number
from specrace.drafters.drafter import Drafter
from specrace.drafters.siblings import small_sibling
from specrace.errors import SpecraceError
from specrace.machine import usable_cores
from specrace.models import Model, Progress

_log = logging.getLogger("specrace")
_KEYWORDS = ("auto", "none", "lookup", "self")
_HOW_TO_NAME_ONE = "name a small model with the same tokenizer in --draft (draft= in Python) to go faster"
_DraftChoice = str | os.PathLike[str] | Drafter | None


class Pair(NamedTuple):
    target: Model
    draft: Backend | Drafter | None = None
    draft_name: str = "none"
    wants_lookup: bool = False


def load_pairs(
    model: object,
    drafts: Sequence[object],
    weights: str,
    draft_weights: str,
    backend: str,
    threads: int | None,
    progress: Progress | None,
) -> list[Pair]:
    """The pairs share one target. Whatever can be refused is refused before any weights are loaded."""
    one_of("backend", backend, ["auto", "native"])
    one_of("weights", weights, WEIGHT_CHOICES)
    one_of("draft_weights", draft_weights, WEIGHT_CHOICES)
    num_threads = usable_cores() if threads is None else whole_number("threads", threads, 1, 1024)
    if not isinstance(model, str | os.PathLike):
        raise refusal("model", model, "a hub id or a folder")
    choices = [_checked_draft(draft) for draft in drafts]
    source = NativeSource(model, weights)
    source.check_fits()
    draft_sources = [_draft_source(source, model, draft, weights, draft_weights) for draft in choices]

    try:
        pool = _native.ThreadPool(num_threads)
    except RuntimeError as error:
        raise SpecraceError(f"cannot start {num_threads} threads ({error}); ask for fewer") from None
    target, pairs = source.load(pool, progress), []
    for draft, draft_source in zip(choices, draft_sources, strict=True):
        if draft == "auto":
            draft_model = _load_sibling(source, draft_weights, pool, progress)
        else:
            draft_model = None if draft_source is None else draft_source.load(pool, progress)
        pairs.append(_paired(target, draft, draft_model))
    return pairs


def _checked_draft(draft: object) -> _DraftChoice:
    if not isinstance(draft, str | os.PathLike | Drafter | None):
        raise refusal("draft", draft, "auto, none, lookup, self, a hub id, a folder or a Drafter")
    if isinstance(draft, str) and draft.strip().lower() in _KEYWORDS:
        return draft.strip().lower()  # or "None" would be looked for on the hub
    return draft


def _draft_source(
    target: NativeSource, model: str | os.PathLike[str], draft: _DraftChoice, weights: str, draft_weights: str
) -> NativeSource | None:
    if draft == "self":
        if weights == "q4":
            raise SpecraceError("draft self is a q4 copy of the target, which is q4 already; use draft lookup")
        return _open_draft(target, model, "q4")
    if isinstance(draft, str | os.PathLike) and draft not in _KEYWORDS:
        return _open_draft(target, draft, draft_weights)
    return None


def _paired(target: Model, draft: _DraftChoice, draft_model: Model | None) -> Pair:
    if isinstance(draft, Drafter):
        return Pair(target, draft, type(draft).__name__)
    wants_lookup = draft in ("auto", "lookup")
    if draft_model is None:
        return Pair(target, None, "lookup" if wants_lookup else "none", wants_lookup)
    return Pair(target, draft_model.backend, "self" if draft == "self" else draft_model.name, wants_lookup)


def _open_draft(
    target: NativeSource, name: str | os.PathLike[str], weights: str, *, beside: bool = True
) -> NativeSource:
    draft = NativeSource(name, weights)
    if mismatch := target.tokenizer.mismatch(draft.tokenizer):
        raise SpecraceError(
            f"{draft.name} cannot draft for {target.name}: {mismatch}; use a draft with the same tokenizer"
        )
    draft.check_fits(target.num_bytes if beside else 0)
    return draft


def _load_sibling(
    target: NativeSource, weights: str, pool: _native.ThreadPool, progress: Progress | None
) -> Model | None:
    """Nobody asked for this model by name, so whatever is wrong with it costs only speed."""
    family, chats = target.config["model_type"], target.tokenizer.has_chat_template
    name = small_sibling(family, target.architecture.vocab_size, target.num_weights, chats=chats)
    if name is None:
        _log.warning("No smaller sibling of %s is known, so only lookup drafts; %s", target.name, _HOW_TO_NAME_ONE)
        return None
    try:
        sibling = _open_draft(target, name, weights, beside=False).load(pool, progress)
    except SpecraceError as error:
        _log.warning("Going on without a draft model: %s. Or %s", error, _HOW_TO_NAME_ONE)
        return None
    _log.info("Drafting with %s", name)
    return sibling
