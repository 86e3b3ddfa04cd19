"""Everything that decides a token besides the logits. It is held in arrays, so that any device can apply it."""

import copy
import functools
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from specrace.sampling.grammar import Grammar, GrammarError
from specrace.sampling.logit_rules import NO_RULES, Cutoffs, LogitRules, Tokens
from specrace.sampling.noise import Noise
from specrace.sampling.params import SamplingParams


class SamplingSettings:
    """One request's `SamplingParams`, as samplers use them. `params` must have been through `with_defaults`."""

    def __init__(
        self,
        params: SamplingParams,
        prompt: Sequence[int],
        choice: int = 0,
        stop_tokens: Collection[int] = (),
        rules: LogitRules = NO_RULES,
    ) -> None:
        assert params.temperature is not None and params.seed is not None
        self.greedy = params.temperature == 0
        # Logits are multiplied by this. Its limits keep 0 * infinity out of the kernels.
        self.scale = 1.0 if self.greedy else min(max(1 / params.temperature, 1e-30), 1e30)
        self.top_k = params.top_k or 0
        self.top_p = params.top_p or 1.0
        self.min_p = params.min_p or 0.0
        self.repetition_penalty = params.repetition_penalty or 1.0
        self.presence_penalty = params.presence_penalty or 0.0
        self.frequency_penalty = params.frequency_penalty or 0.0
        bias = params.logit_bias or {}
        self.biased_tokens = np.array(list(bias), np.intp)
        self.biases = np.array(list(bias.values()), np.float32)
        self.min_tokens = params.min_tokens
        self.stop_tokens = np.array(list(stop_tokens), np.intp)
        self.max_tokens = params.max_tokens
        self.prompt = np.array(prompt, np.intp)
        self.prompt_tokens = np.unique(self.prompt)
        self.num_prompt_tokens = len(prompt)
        self.noise = Noise.for_request(params.seed, prompt, choice)
        # What the caller says about a reply's length replaces what the model says.
        rules = rules.without_min_length() if params.min_tokens else rules
        self.rules = rules.without_ending() if params.ignore_eos else rules

        self.penalizes = self.repetition_penalty != 1 or self.presence_penalty != 0 or self.frequency_penalty != 0
        self.truncates = not self.greedy and (self.top_k > 0 or self.top_p < 1 or self.min_p > 0 or any(rules.cutoffs))

    @property
    def adjusts_logits(self) -> bool:
        return self.penalizes or len(self.biases) > 0 or self.rules.changes_logits

    @functools.cached_property
    def for_drafting(self) -> "SamplingSettings":
        """A copy with a min-p in place of top-p, which usually cuts a little less, at a fraction of the cost."""
        cheaper = copy.copy(self)
        cheaper.top_p, cheaper.min_p = 1.0, max(self.min_p, (1 - self.top_p) ** 2)
        cheaper.rules = self.rules._replace(cutoffs=Cutoffs())  # They sort the whole vocabulary.
        return cheaper

    def state_after(self, output: Sequence[int], grammar: Grammar | None = None) -> "SamplingState":
        """Return the state at the start of a round, for the token that follows the prompt and `output`."""
        return SamplingState(self, self.noise, output, (), grammar)


class Adjustments(NamedTuple):
    """Changes to the logits of some tokens, none of which is listed twice. `amounts` has four rows, applied in order.

    A bias is added. A positive logit is divided by the divisor, and a negative one multiplied. A deduction is
    subtracted. Then the logit grows by a multiple of its own size.
    """

    tokens: Tokens
    amounts: NDArray[np.float32]


class SamplingState(NamedTuple):
    """What is needed to sample the token at one node of a round's tree."""

    settings: SamplingSettings
    noise: Noise
    output: Sequence[int]  # The tokens that were emitted before this round.
    path: tuple[int, ...]  # The tokens, accepted or only guessed, that lead from there to the node.
    grammar: Grammar | None = None

    @property
    def round_position(self) -> int:
        """The position of the round's first new token."""
        return self.settings.num_prompt_tokens + len(self.output)

    @property
    def position(self) -> int:
        """The position of the token to be sampled."""
        return self.round_position + len(self.path)

    def after(self, tokens: Sequence[int]) -> "SamplingState":
        """Return the state that these further tokens of the same round lead to."""
        return SamplingState(self.settings, self.noise, self.output, (*self.path, *tokens), self.grammar)

    def adjustments(self, num_tokens: int) -> Adjustments:
        """Return the biases and penalties. Tokens that a narrower draft model lacks are left out."""
        settings, rules, output = self.settings, self.settings.rules, np.array([*self.output, *self.path], np.intp)
        biased = [(settings.biased_tokens, settings.biases)] + [
            (np.fromiter(biases, np.intp), np.fromiter(biases.values(), np.float32))
            for biases in rules.biases.after(self._text)
        ]
        none = output[:0]
        written, counts = np.unique(output if settings.penalizes else none, return_counts=True)
        repeated = none if settings.repetition_penalty == 1 else np.concatenate([settings.prompt_tokens, written])
        if len(repeated) and rules.penalty_window:
            repeated = self._text()[-rules.penalty_window :]
        rewarded = none if rules.prompt_reward == 1 else settings.prompt_tokens
        ends = rules.end_tokens if rules.decay else none

        tokens = _distinct(np.concatenate([*(group for group, _ in biased), written, repeated, rewarded, ends]))
        bias, divisor, deduction, growth = amounts = np.zeros((4, len(tokens)), np.float32)
        for group, values in biased:
            bias[tokens.searchsorted(group)] += values
        divisor[:] = 1
        divisor[tokens.searchsorted(repeated)] = settings.repetition_penalty
        divisor[tokens.searchsorted(rewarded)] /= np.float32(rules.prompt_reward)
        deduction[tokens.searchsorted(written)] = settings.presence_penalty + settings.frequency_penalty * counts
        growth[tokens.searchsorted(ends)] = rules.end_growth(len(output))
        num_known = tokens.searchsorted(num_tokens)
        return Adjustments(tokens[:num_known], np.ascontiguousarray(amounts[:, :num_known]))

    def allowed(self, num_tokens: int) -> NDArray[np.bool_] | None:
        """Return a mask of the tokens that the grammar, min_tokens and the model's rules allow, or None for all.

        Only the grammar is absolute. Any other limit is skipped where it would leave no token, which is better than
        failing. So a reply ends early if only a stop token can follow.
        """
        mask, settings = self._grammar_mask(num_tokens), self.settings
        rules, num_new_tokens = settings.rules, self.position - settings.num_prompt_tokens
        if num_new_tokens < settings.min_tokens:
            mask = self._narrowed(mask, settings.stop_tokens, num_tokens)
        if len(forced := rules.forced(self.position, is_last=num_new_tokens + 1 == settings.max_tokens)):
            mask = self._narrowed(mask, np.setdiff1d(np.arange(num_tokens), forced), num_tokens)
        for banned in rules.banned(self._text, settings.num_prompt_tokens, self.position):
            mask = self._narrowed(mask, banned, num_tokens)
        return mask

    def _narrowed(self, mask: NDArray[np.bool_] | None, banned: Tokens, num_tokens: int) -> NDArray[np.bool_] | None:
        narrower = np.ones(num_tokens, np.bool_) if mask is None else mask.copy()
        narrower[banned[banned < num_tokens]] = False
        return narrower if self._has_unbanned_token(narrower) else mask

    def _text(self) -> Tokens:
        return np.concatenate([self.settings.prompt, np.array([*self.output, *self.path], np.intp)])

    def _grammar_mask(self, num_tokens: int) -> NDArray[np.bool_] | None:
        if self.grammar is None or (mask := self.grammar.allowed(self.output, self.path)) is None:
            return None
        mask = mask[:num_tokens]
        if not mask.any():
            raise GrammarError("the model has no token for what the grammar needs next; change the schema")
        if not self._has_unbanned_token(mask):
            raise GrammarError(
                "logit_bias bans every token that the grammar allows, or the end of a thought; ban fewer"
            )
        return mask

    def _has_unbanned_token(self, mask: NDArray[np.bool_]) -> bool:
        settings = self.settings
        banned = settings.biased_tokens[(settings.biases == -np.inf) & (settings.biased_tokens < len(mask))]
        return bool(np.count_nonzero(mask) > np.count_nonzero(mask[banned]))


def _distinct(tokens: Tokens) -> Tokens:
    """Return the tokens in order, each once. `np.unique` takes several times as long."""
    tokens = np.sort(tokens)
    return tokens[np.diff(tokens, prepend=-1) > 0]
