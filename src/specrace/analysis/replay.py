"""A model's logits along a text that is already known. This is a prefill, so it is far faster than decoding was."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from specrace.backends.base import Backend, Logits
from specrace.backends.token_cache import TokenCache
from specrace.engine.prefix_cache import PrefixCache
from specrace.errors import SpecraceError
from specrace.sampling.logit_rules import NO_RULES, LogitRules
from specrace.sampling.params import SamplingParams
from specrace.sampling.state import SamplingSettings, SamplingState
from specrace.speculation.rules.rule import Weights, normalized

_ROWS_PER_CALL = 120


class Step(NamedTuple):
    """One model's view of the next token. It is valid until the next step is taken."""

    logits: Logits
    row: int
    state: SamplingState

    def probabilities(self, vocab_size: int) -> Weights:
        """Return the token's distribution, with zeros for the tokens that a narrower vocabulary lacks."""
        weights = self.logits.probabilities(self.row, self.state)
        return normalized(np.pad(weights, (0, vocab_size - len(weights))))


def check_replayable(params: SamplingParams, command: str) -> None:
    """Refuse the settings that a replay does not apply, for which it would give the wrong probabilities."""
    if params.tools or (params.response_format or {}).get("type", "text") != "text":
        name = "tools" if params.tools else "response_format"
        raise SpecraceError(f"{name} is not supported by {command}, which replays texts without a grammar; drop it")
    if params.thinking_budget is not None:
        raise SpecraceError(f"thinking_budget is not supported by {command}, whose replays close no thought; drop it")
    if params.min_tokens:
        raise SpecraceError(f"min_tokens is not supported by {command}; use ignore_eos to get long texts")


def prefill(backend: Backend, text: Sequence[int], prefix_cache: PrefixCache | None = None) -> TokenCache:
    """Return a new cache that holds all of the text but its last token."""
    kv_cache = TokenCache(backend) if prefix_cache is None else prefix_cache.fork_for(text)[0]
    while len(kv_cache.computed) < len(text) - 1:
        backend.forward([kv_cache.prefill_input(text[:-1])._replace(logits_indices=[])])
        kv_cache.commit(text)
    return kv_cache


def replay(
    backend: Backend,
    prompt: Sequence[int],
    output: Sequence[int],
    params: SamplingParams,
    vocab_size: int,
    prefix_cache: PrefixCache | None = None,
    rules: LogitRules = NO_RULES,
) -> Iterator[Step]:
    """Yield the step before each token of `output`, and one after the last. `output` may grow between steps.

    `params` are the request's, with their defaults filled in, and `rules` are its target's. `prefix_cache` may hold the
    prompt already.
    """
    settings, kv_cache = SamplingSettings(params, prompt, rules=rules), prefill(backend, prompt, prefix_cache)
    num_steps = 0
    while num_steps <= len(output):
        chunk = kv_cache.prefill_input([*prompt, *output], _ROWS_PER_CALL)
        ((logits, _),) = backend.forward([chunk._replace(logits_indices=range(len(chunk.tokens)))], vocab_size)
        for row in range(len(chunk.tokens)):
            yield Step(logits, row, settings.state_after(output[:num_steps]))
            settings.noise.forget_before(len(prompt) + num_steps)
            num_steps += 1
        kv_cache.commit([*prompt, *output, 0][: len(prompt) + num_steps])  # A commit ignores the last token.
