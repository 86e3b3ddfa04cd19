"""All that decides a token besides the logits. It comes as arrays, so a back end can apply it wherever they lie."""

import copy
import functools
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from specrace.sampling.grammar import Grammar, GrammarError
from specrace.sampling.noise import Noise
from specrace.sampling.params import SamplingParams


class Sampling:
    """One request's settings. `params` must have been through `with_defaults`."""

    def __init__(
        self, params: SamplingParams, prompt: Sequence[int], choice: int = 0, stop_tokens: Collection[int] = ()
    ) -> None:
        assert params.temperature is not None and params.seed is not None
        self.greedy = params.temperature == 0
        # The limits keep 0 * infinity out of the kernels.
        self.scale = 1.0 if self.greedy else min(max(1 / params.temperature, 1e-30), 1e30)
        self.top_k = params.top_k or 0
        self.top_p = params.top_p or 1.0
        self.min_p = params.min_p or 0.0
        self.repetition_penalty = params.repetition_penalty or 1.0
        self.presence_penalty = params.presence_penalty
        self.frequency_penalty = params.frequency_penalty
        bias = params.logit_bias or {}
        self.biased_tokens = np.array(list(bias), np.intp)
        self.biases = np.array(list(bias.values()), np.float32)
        self.min_tokens = params.min_tokens
        self.stop_tokens = np.array(list(stop_tokens), np.intp)
        self.prompt_tokens = np.unique(np.array(prompt, np.intp))
        self.num_prompt_tokens = len(prompt)
        self.noise = Noise.for_request(params.seed, prompt, choice)

        self.penalizes = self.repetition_penalty != 1 or self.presence_penalty != 0 or self.frequency_penalty != 0
        self.truncates = not self.greedy and (self.top_k > 0 or self.top_p < 1 or self.min_p > 0)

    @functools.cached_property
    def rough(self) -> "Sampling":
        """For guessing: top-p is replaced by a min-p that usually cuts a little less, at a fraction of the cost."""
        rough = copy.copy(self)
        rough.top_p, rough.min_p = 1.0, max(self.min_p, (1 - self.top_p) ** 2)
        return rough

    def state_after(self, output: Sequence[int], grammar: Grammar | None = None) -> "SamplingState":
        """The first draw of a round: of the token that follows the prompt and `output`."""
        return SamplingState(self, self.noise, output, (), grammar)


class SamplingState(NamedTuple):
    sampling: Sampling
    noise: Noise
    output: Sequence[int]  # before this round
    path: tuple[int, ...]  # the tokens since, accepted or guessed
    grammar: Grammar | None = None

    @property
    def round_position(self) -> int:
        return self.sampling.num_prompt_tokens + len(self.output)

    @property
    def position(self) -> int:
        return self.round_position + len(self.path)

    def after(self, tokens: Sequence[int]) -> "SamplingState":
        return SamplingState(self.sampling, self.noise, self.output, (*self.path, *tokens), self.grammar)

    def allowed(self, num_tokens: int) -> NDArray[np.bool_] | None:
        """Return a mask of the tokens that the grammar and min_tokens allow, or None if neither applies here."""
        mask, sampling = self._grammar_mask(num_tokens), self.sampling
        if len(self.output) + len(self.path) >= sampling.min_tokens:
            return mask
        without_stops = np.ones(num_tokens, np.bool_) if mask is None else mask.copy()
        without_stops[sampling.stop_tokens[sampling.stop_tokens < num_tokens]] = False
        # If only a stop token can follow, the reply ends early, which is better than failing.
        return without_stops if self._has_unbanned_token(without_stops) else mask

    def _grammar_mask(self, num_tokens: int) -> NDArray[np.bool_] | None:
        if self.grammar is None or (mask := self.grammar.allowed(self.output, self.path)) is None:
            return None
        mask = mask[:num_tokens]
        if not mask.any():
            raise GrammarError("the model has no token for what the grammar needs next; change the schema")
        if not self._has_unbanned_token(mask):
            raise GrammarError("logit_bias bans every token that the grammar allows next; ban fewer")
        return mask

    def _has_unbanned_token(self, mask: NDArray[np.bool_]) -> bool:
        sampling = self.sampling
        banned = sampling.biased_tokens[(sampling.biases == -np.inf) & (sampling.biased_tokens < len(mask))]
        return bool(np.count_nonzero(mask) > np.count_nonzero(mask[banned]))
