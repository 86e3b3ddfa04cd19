"""Engines over models that are loaded already."""

from specrace import Drafter, Engine, _native
from specrace.drafters.model import ModelDrafter
from specrace.models import Model, ModelSource
from specrace.pairing import Pair


def load(name, weights="stored", threads=1):
    return ModelSource(name, weights).load(_native.ThreadPool(threads))


def engine_of(target, draft=None, rule="race", tree="auto"):
    """`draft` is a Drafter, a Model or a back end."""
    if isinstance(draft, Model):
        draft = draft.backend
    if draft is not None and not isinstance(draft, Drafter):
        draft = ModelDrafter(draft, target.backend.vocab_size)
    return Engine._from_pair(Pair(target, draft, "test"), rule, tree)


def visible(completion):
    """All of a result but its speed."""
    stats = completion.stats
    return completion.text, completion.token_ids, completion.finish_reason, completion.logprobs, stats.new_tokens
