"""Predicts how long a round of a fixed shape takes on this machine, from timed calls of a few sizes."""

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from specrace.analysis.replay import prefill
from specrace.backends.base import Backend, Logits
from specrace.sampling.params import SamplingParams
from specrace.sampling.state import SamplingSettings
from specrace.speculation.rules.verifier import verifier_for
from specrace.speculation.tree import DraftTree, Sample
from specrace.speculation.trees.fixed import FixedShape

RULES = ("race", "rejection")
_ROWS = (2, 4, 8, 12, 16, 24, 32, 48, 64, 128)
_REPEATS = 5


class DraftingTimes(NamedTuple):
    """The seconds that a drafter other than a single model took in real rounds."""

    call: dict[int, float]  # The time for one depth, by rows.
    round: float  # The time that comes on top, whatever the tree.


@dataclass(frozen=True)
class Times:
    """The seconds for each part of a round with one drafter. Calls are keyed by rows, and the rest by rule."""

    target_call: dict[int, float]
    draft_call: dict[int, float]
    guessing: dict[str, float]  # The time to sample one node's children.
    verifying: dict[str, float]  # The time to decide one token.
    draft_round: float = 0.0  # The part of drafting that does not depend on the tree.

    def speed_up(self, shape: FixedShape, rule: str, tokens_per_call: float) -> float:
        """The draft is called once per depth, with a row for each node there that has children."""
        rows_by_depth = Counter(len(node) for node in shape.num_children)
        round_s = _between(self.target_call, shape.size + 1) + self.draft_round + tokens_per_call * self.verifying[rule]
        round_s += sum(_between(self.draft_call, rows) + rows * self.guessing[rule] for rows in rows_by_depth.values())
        return tokens_per_call * (self.target_call[1] + self.verifying["race"]) / round_s


def measure(
    target: Backend,
    drafts: Mapping[str, Backend],
    others: Mapping[str, DraftingTimes],
    text: Sequence[int],
    params: SamplingParams,
    max_size: int,
) -> dict[str, Times]:
    """Time calls that continue `text`, for each draft. Models and sizes take turns, since a machine's speed drifts."""
    sizes = [1, *(rows for rows in _ROWS if rows < max_size), max_size + 1]
    timers = [_Timer(backend, text) for backend in (target, *drafts.values())]
    rounds = [[[timer.time_call(rows) for rows in sizes] for timer in timers] for _ in range(_REPEATS)]
    # A further row never saves time, so a dip is noise.
    medians = np.maximum.accumulate(np.median(rounds, axis=0), axis=1).tolist()
    target_s, *drafts_s = (dict(zip(sizes, times_s, strict=True)) for times_s in medians)

    found, settings = {}, SamplingSettings(params, text)
    for name, timer, draft_s in zip(drafts, timers[1:], drafts_s, strict=True):
        logits = timers[0].call(1, target.vocab_size), timer.call(1, target.vocab_size)
        by_part = zip(*(_time_rule(rule, *logits, settings) for rule in RULES), strict=True)
        guessing, verifying = (dict(zip(RULES, part_s, strict=True)) for part_s in by_part)
        found[name] = Times(target_s, draft_s, guessing, verifying)
    for name, (call_s, round_s) in others.items():
        own = timers[0].call(1, target.vocab_size)
        found[name] = Times(
            target_s, call_s, {"race": 0.0}, {"race": _time_rule("race", own, own, settings)[1]}, round_s
        )
    return found


class _Timer:
    def __init__(self, backend: Backend, text: Sequence[int]) -> None:
        self._backend = backend
        self._text = text[:-1]  # Dropping a token leaves room for guesses, however long the text is.
        self._kv_cache = prefill(backend, self._text)

    def call(self, rows: int, vocab_size: int | None = None) -> Logits:
        root = len(self._text) - 1
        self._kv_cache.cache.trim(root)
        guesses = self._kv_cache.input_for([self._text[-1]] * rows, [root - 1] + [root] * (rows - 1), range(rows))
        return self._backend.forward([guesses], vocab_size)[0].logits

    def time_call(self, rows: int) -> float:
        started = time.perf_counter()
        self.call(rows)
        return time.perf_counter() - started


def _time_rule(rule: str, target: Logits, draft: Logits, settings: SamplingSettings) -> tuple[float, float]:
    verifier, times_s = verifier_for(rule), []
    for repeat in range(4 * _REPEATS):
        state, tree, started = settings.state_after([0] * repeat), DraftTree(0), time.perf_counter()
        guesses, _, distribution = verifier.candidates(draft, 0, state, 0, 2, with_chances=False)
        for guess in guesses:
            tree.add(0, guess)
        if distribution is not None:
            tree.samples[0] = Sample(guesses, distribution)
        guessed = time.perf_counter()
        next(verifier.verify(tree, target, state))
        times_s.append((guessed - started, time.perf_counter() - guessed))
    guessing_s, verifying_s = np.median(times_s, axis=0).tolist()
    return guessing_s, verifying_s


def _between(times_s: Mapping[int, float], rows: int) -> float:
    return float(np.interp(rows, list(times_s), list(times_s.values())))
