"""Everything that decides a token besides the logits. It is held in arrays, so that any device can apply it."""

import copy
import functools
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from specrace.sampling.grammar import Grammar, GrammarError
from specrace.sampling.noise import Noise
from specrace.sampling.params import SamplingParams


class SamplingSettings:
    """One request's `SamplingParams`, as samplers use them. `params` must have been through `with_defaults`."""

    def __init__(
        self, params: SamplingParams, prompt: Sequence[int], choice: int = 0, stop_tokens: Collection[int] = ()
    ) -> None:
        assert params.temperature is not None and params.seed is not None
        self.greedy = params.temperature == 0
        # Logits are multiplied by this. Its limits keep 0 * infinity out of the kernels.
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
    def for_drafting(self) -> "SamplingSettings":
        """This copy replaces top-p with a min-p that usually cuts a little less, at a fraction of the cost."""
        cheaper = copy.copy(self)
        cheaper.top_p, cheaper.min_p = 1.0, max(self.min_p, (1 - self.top_p) ** 2)
        return cheaper

    def state_after(self, output: Sequence[int], grammar: Grammar | None = None) -> "SamplingState":
        """Return the state at the start of a round, for the token that follows the prompt and `output`."""
        return SamplingState(self, self.noise, output, (), grammar)


class SamplingState(NamedTuple):
    """What is needed to sample the token at one node of a round's tree."""

    settings: SamplingSettings
    noise: Noise
    output: Sequence[int]  # These tokens were emitted before this round.
    path: tuple[int, ...]  # These tokens, accepted or only guessed, lead from there to the node.
    grammar: Grammar | None = None

    @property
    def round_position(self) -> int:
        """This is the position of the round's first new token."""
        return self.settings.num_prompt_tokens + len(self.output)

    @property
    def position(self) -> int:
        """This is the position of the token to be sampled."""
        return self.round_position + len(self.path)

    def after(self, tokens: Sequence[int]) -> "SamplingState":
        """Return the state that these further tokens of the same round lead to."""
        return SamplingState(self.settings, self.noise, self.output, (*self.path, *tokens), self.grammar)

    def allowed(self, num_tokens: int) -> NDArray[np.bool_] | None:
        """Return a mask of the tokens that the grammar and min_tokens allow, or None if neither applies here."""
        mask, settings = self._grammar_mask(num_tokens), self.settings
        if len(self.output) + len(self.path) >= settings.min_tokens:
            return mask
        without_stops = np.ones(num_tokens, np.bool_) if mask is None else mask.copy()
        without_stops[settings.stop_tokens[settings.stop_tokens < num_tokens]] = False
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
        settings = self.settings
        banned = settings.biased_tokens[(settings.biases == -np.inf) & (settings.biased_tokens < len(mask))]
        return bool(np.count_nonzero(mask) > np.count_nonzero(mask[banned]))
