"""A short measurement of the acceptance distribution R, for `optimal:K` when none is given.

The engine decodes a few prompts with a wide and shallow tree, and the ranks of the accepted guesses are counted. That
suits any rule and drafter. The prompts and the seed are fixed, so the tree repeats, and a seed's text with it.
"""

import functools
import logging
from collections.abc import Callable

from specrace.backends.model import Model
from specrace.engine.request import Request
from specrace.sampling.params import SamplingParams
from specrace.speculation.trees.fixed import FixedShape
from specrace.speculation.trees.optimal import optimal

_log = logging.getLogger("specrace")
_PROMPTS = [
    "Explain how a bicycle stays upright.",
    "Write a Python function that merges two sorted lists.",
    "A train covers 180 km in 2.5 hours. What is its average speed?",
    "Tell a short story about a lighthouse keeper.",
    "What caused the fall of the Western Roman Empire?",
    "Write an email that asks to move a meeting to Friday.",
    "Compare cats and dogs as pets for a small flat.",
    "Give a recipe for tomato soup.",
]
_TOKENS_PER_PROMPT = 40
_SETTINGS = ("temperature", "top_k", "top_p", "min_p")  # R depends on these the most.
_MAX_SHAPES = 64

# The function decodes prompts with a named tree, and returns their finished requests.
Decode = Callable[[str, list[list[int]], SamplingParams], list[Request]]


def calibration(size: int, model: Model, decode: Decode) -> Callable[[SamplingParams], FixedShape]:
    """Return a function that gives a request's shape. It measures once for each setting of the sampler."""
    measured_shape = functools.lru_cache(_MAX_SHAPES)(functools.partial(_measure, size, model, decode))

    def shape_for(params: SamplingParams) -> FixedShape:
        settings = {name: getattr(params, name) for name in _SETTINGS}
        own = SamplingParams(**settings, seed=0, max_tokens=_TOKENS_PER_PROMPT, ignore_eos=True, trace=True)
        return measured_shape(own)

    return shape_for


def _measure(size: int, model: Model, decode: Decode, params: SamplingParams) -> FixedShape:
    _log.info("Measuring how often guesses are accepted, for tree optimal:%d", size)
    num_ranks = min(size, max(8, size // 8))
    requests = decode(f"batch:{num_ranks}", [_encoded(model, text) for text in _PROMPTS], params)
    # A text's last round may have had no room for guesses.
    rounds = [traced for request in requests for traced in (request.trace or [])[:-1]]
    wins = [1 / rank for rank in range(1, num_ranks + 1)]  # The prior keeps any rank from being written off.
    for traced in rounds:
        if traced.output[0] in traced.tokens[1 : 1 + num_ranks]:
            wins[traced.tokens.index(traced.output[0], 1) - 1] += 1
    return optimal(size, [count / (len(rounds) + num_ranks) for count in wins])


def _encoded(model: Model, text: str) -> list[int]:
    tokenizer, chat = model.tokenizer, [{"role": "user", "content": text}]
    tokens = tokenizer.encode_chat(chat) if tokenizer.has_chat_template else tokenizer.encode(text)
    return tokens[-(model.backend.max_positions // 2) :]
