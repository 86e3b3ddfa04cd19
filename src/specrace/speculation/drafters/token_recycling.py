"""Token recycling (Luo et al. 2024): guess what the target itself last rated highly after the same one or two tokens.

Every verified row yields such a list, accepted or not, so the table fills far faster than the text grows. When
sampling, the noise of the coming race is known, and a token with high noise is a better guess.
"""

from collections import OrderedDict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from specrace.errors import NonFiniteLogitsError
from specrace.speculation.drafters.source import DraftNode, LookupSource, RequestView, SourceSetup, TargetStep
from specrace.speculation.planner.acceptance_model import Evidence, Feature, log_odds

_TOP_K = 6
_CAPACITY = 30_000
_MAX_SCALE = 1.5  # The table is too rough for a low temperature to make it sure.
_IS_LISTED, _LOG_ODDS, _NOISE = Feature(-0.7, 0.5, 0.4), Feature(0.3, 0.3, 0.25), Feature(0, 0, 0.3)


class _Entry(NamedTuple):
    tokens: list[int]
    probabilities: list[float]
    request_id: int | None  # The row lay in this request's text. The row of a rejected guess has None.


_Table = OrderedDict[tuple[object, ...], _Entry]  # A key is a scope, and one or two tokens.


class TokenRecycling(LookupSource):
    """A request's state is the table that it uses, which is the shared one unless it may not reuse anything."""

    name = "recycling"
    features = _IS_LISTED, _LOG_ODDS, _NOISE

    def __init__(self, setup: SourceSetup) -> None:
        super().__init__(setup)
        self._table = _Table()

    def clear(self) -> None:
        self._table.clear()

    def open(self, request: RequestView, prefix: None) -> _Table | None:
        if not self.setup.may_remember:
            return None
        return _Table() if request.scope is None else self._table

    def is_private(self, state: _Table, node: DraftNode, features: Mapping[Feature, float]) -> bool:
        entry = _entry_for(state, node)
        return entry is None or entry.request_id != node.request.id

    def observe(self, state: _Table, step: TargetStep) -> None:
        if step.tree is None or not step.was_drafted:  # In plain rounds, this would cost more than it could gain.
            return
        scope, kept_rows = step.request.scope, step.kept_rows
        for node in reversed(range(len(step.tree))):  # The likelier nodes come last, so that theirs are kept.
            previous = step.tokens[step.tree.parents[node]] if node else step.request.tokens[step.start - 1]
            try:
                entry = _Entry(*step.output.logits.top_k(node, _TOP_K), step.request.id if node in kept_rows else None)
            except NonFiniteLogitsError:
                continue  # If the text got to this row, verification has said so.
            for key in ((scope, step.tokens[node]), (scope, previous, step.tokens[node])):
                state[key] = entry
                state.move_to_end(key)
                if len(state) > _CAPACITY:
                    state.popitem(last=False)

    def suggest(self, state: _Table, node: DraftNode, evidence: Evidence) -> None:
        if (entry := _entry_for(state, node)) is None:
            return
        tokens, scale = entry.tokens, min(node.request.sampling_state.settings.scale, _MAX_SCALE)
        noise = node.request.centred_noise(node.tree.depths[node.id], tokens)
        for token, score in zip(tokens, log_odds(entry.probabilities), strict=True):
            features = evidence.setdefault(token, [])
            if noise:
                score = score * scale + noise[token] + np.euler_gamma
                features.append((_NOISE, noise[token]))
            features += (_IS_LISTED, 1), (_LOG_ODDS, score)


def _entry_for(table: _Table, node: DraftNode) -> _Entry | None:
    scope = node.request.scope
    return table.get((scope, *node.suffix[-2:])) or table.get((scope, node.suffix[-1]))
