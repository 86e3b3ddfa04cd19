"""Engines over models that are loaded already."""

from specrace import Engine, _native
from specrace.backends.model import Model
from specrace.backends.native.native_loader import NativeLoader
from specrace.engine.loading import Pair
from specrace.speculation.speculative_config import Strategy


def load(name, weights="stored", threads=1):
    return NativeLoader(name, weights).load(_native.ThreadPool(threads))


def engine_of(target, draft=None, rule="race", tree="auto", *, lookup=False, acceptance=None):
    """`draft` is a Drafter, a Model or a back end."""
    pair = Pair(target, draft.backend if isinstance(draft, Model) else draft, "test", lookup)
    return Engine._from_pair(pair, Strategy(rule, tree, acceptance))


def engine_with(verifier, target, draft, tree):
    """For planting a fault below the public `Rule`."""
    strategy = Strategy(tree=tree)
    strategy.verifier = verifier
    return Engine._from_pair(Pair(target, draft.backend if isinstance(draft, Model) else draft, "test"), strategy)


def visible(completion):
    """All of a result but its speed."""
    stats = completion.stats
    return completion.text, completion.token_ids, completion.finish_reason, completion.logprobs, stats.new_tokens
