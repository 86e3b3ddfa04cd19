"""A model's logits along a text that is already known. Reading it in chunks is far faster than writing it was."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from specrace.backends.base import Backend, Logits
from specrace.backends.token_cache import TokenCache
from specrace.engine.prefix_cache import PrefixCache
from specrace.errors import SpecraceError
from specrace.sampling.params import SamplingParams
from specrace.sampling.state import SamplingSettings, SamplingState
from specrace.speculation.rules.rule import Weights, normalized

_ROWS_PER_CALL = 120


class Step(NamedTuple):
    """One model's view of the next token. It is valid until the next step is taken."""

    logits: Logits
    row: int
    draw: SamplingState

    def probabilities(self, vocab_size: int) -> Weights:
        weights = self.logits.probabilities(self.row, self.draw)
        return normalized(np.pad(weights, (0, vocab_size - len(weights))))


def check_replayable(params: SamplingParams, command: str) -> None:
    """Steps know no grammar, so they would give the wrong probabilities for a text that had one."""
    if params.tools or (params.response_format or {}).get("type", "text") != "text":
        name = "tools" if params.tools else "response_format"
        raise SpecraceError(f"{name} is not supported by {command}, which replays texts without a grammar; drop it")
    if params.min_tokens:
        raise SpecraceError(f"min_tokens is not supported by {command}; use ignore_eos to get long texts")


def read_all_but_last(backend: Backend, text: Sequence[int], prefix_cache: PrefixCache | None = None) -> TokenCache:
    kv_cache = TokenCache(backend) if prefix_cache is None else prefix_cache.fork_for(text)[0]
    while len(kv_cache.committed) < len(text) - 1:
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
) -> Iterator[Step]:
    """The step before each token of `output`. If tokens are appended to it between steps, the steps go on.

    `params` are the request's, with their defaults filled in. `prefix_cache` may hold the prompt already.
    """
    sampling, kv_cache = SamplingSettings(params, prompt), read_all_but_last(backend, prompt, prefix_cache)
    done = 0
    while done <= len(output):
        text = [*prompt, *output]
        feed = kv_cache.prefill_input(text, _ROWS_PER_CALL)
        ((logits, _),) = backend.forward([feed._replace(logits_indices=range(len(feed.tokens)))], vocab_size)
        for row in range(len(feed.tokens)):
            yield Step(logits, row, sampling.state_after(output[: done + row]))
            sampling.noise.forget_before(len(prompt) + done + row)
        done += len(feed.tokens)
        kv_cache.commit([*prompt, *output, 0][: len(prompt) + done])
