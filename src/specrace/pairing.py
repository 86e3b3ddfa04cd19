"""Loading a target together with the drafter that the user asked for."""

import logging
import os
from typing import NamedTuple

from specrace import _native
from specrace.backends.contract import Backend
from specrace.checks import refusal
from specrace.drafters.drafter import Drafter
from specrace.drafters.siblings import small_sibling
from specrace.errors import SpecraceError
from specrace.models import Model, ModelSource, Progress

_log = logging.getLogger("specrace")
_KEYWORDS = ("auto", "none", "lookup", "self")
_HOW_TO_NAME_ONE = "name a small model with the same tokenizer in --draft (draft= in Python) to go faster"


class Pair(NamedTuple):
    target: Model
    draft: Backend | Drafter | None = None
    draft_name: str = "none"
    wants_lookup: bool = False


def load_pair(
    model: object, draft: object, weights: str, draft_weights: str, num_threads: int, progress: Progress | None
) -> Pair:
    if not isinstance(model, str | os.PathLike):
        raise refusal("model", model, "a hub id or a folder")
    if not isinstance(draft, str | os.PathLike | Drafter | None):
        raise refusal("draft", draft, "auto, none, lookup, self, a hub id, a folder or a Drafter")
    if isinstance(draft, str) and draft.strip().lower() in _KEYWORDS:
        draft = draft.strip().lower()  # or "None" would be looked for on the hub
    source = ModelSource(model, weights)
    source.check_fits()
    draft_source = None
    if draft == "self":
        if weights == "q4":
            raise SpecraceError("draft self is a q4 copy of the target, which is q4 already; use draft lookup")
        draft_source = _open_draft(source, model, "q4")
    elif isinstance(draft, str | os.PathLike) and draft not in _KEYWORDS:
        draft_source = _open_draft(source, draft, draft_weights)

    try:
        pool = _native.ThreadPool(num_threads)
    except RuntimeError as error:
        raise SpecraceError(f"cannot start {num_threads} threads ({error}); ask for fewer") from None
    target = source.load(pool, progress)
    if isinstance(draft, Drafter):
        return Pair(target, draft, type(draft).__name__)
    if draft == "auto":
        draft_model = _load_sibling(source, draft_weights, pool, progress)
    else:
        draft_model = None if draft_source is None else draft_source.load(pool, progress)
    wants_lookup = draft in ("auto", "lookup")
    if draft_model is None:
        return Pair(target, None, "lookup" if wants_lookup else "none", wants_lookup)
    return Pair(target, draft_model.backend, "self" if draft == "self" else draft_model.name, wants_lookup)


def _open_draft(target: ModelSource, name: str | os.PathLike[str], weights: str, *, beside: bool = True) -> ModelSource:
    draft = ModelSource(name, weights)
    if mismatch := target.tokenizer.mismatch(draft.tokenizer):
        raise SpecraceError(
            f"{draft.name} cannot draft for {target.name}: {mismatch}; use a draft with the same tokenizer"
        )
    draft.check_fits(target.num_bytes if beside else 0)
    return draft


def _load_sibling(
    target: ModelSource, weights: str, pool: _native.ThreadPool, progress: Progress | None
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
