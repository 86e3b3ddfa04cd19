"""A head's logits, over the tokens that it was trained with or over a subset of the target's."""

import itertools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from specrace.backends.base import Logits
from specrace.backends.head_kit import PANEL_SIZE, HeadKit, Linear, Rows
from specrace.speculation.drafters.source import Frontier, SourceSetup
from specrace.speculation.drafters.vocabulary_subset import WHOLE_FOR_HEADS, subset_for


class DraftVocabulary:
    """`token_ids` are those of a head that was trained with a smaller vocabulary, which is then used as it is."""

    def __init__(self, kit: HeadKit, setup: SourceSetup, token_ids: NDArray[np.intp] | None) -> None:
        self._kit, self._token_ids = kit, token_ids
        self._may_mix_requests = setup.may_remember
        self.empty = kit.logits(kit.embedding.look_up([0])[:0, :1], np.zeros(1, np.intp))  # These logits have no rows.
        self._subset = subset_for(setup.target, WHOLE_FOR_HEADS) if token_ids is None else None

    def panels_for(self, frontiers: Sequence[Frontier]) -> NDArray[np.int32] | None:
        """Return the panels to score, or None for all."""
        return None if self._subset is None else self._subset.panels_for(frontiers)

    def logits(self, scores: Rows, panels: NDArray[np.int32] | None) -> Logits:
        """Put scores in the places of the target's tokens, so that the race gives each the target's noise."""
        if panels is None:
            return self._kit.logits(scores, self._token_ids)
        token_ids = (panels[:, None] * PANEL_SIZE + np.arange(PANEL_SIZE)).ravel()
        return self._kit.logits(scores, token_ids[: scores.shape[1]])

    def score(self, lm_head: Linear, frontiers: Sequence[Frontier], states: Sequence[list[Rows]]) -> list[Logits]:
        """Return each frontier's logits from its last states. A batch reads the weights once, if it may."""
        if len(frontiers) > 1 and self._subset is not None and not self._may_mix_requests:
            return [self.score(lm_head, [each], [rows])[0] for each, rows in zip(frontiers, states, strict=True)]
        panels = self.panels_for(frontiers)
        if not (rows := [row for each in states for row in each]):
            return [self.empty] * len(frontiers)
        logits = self.logits(lm_head(self._kit.join(rows), panels), panels)
        return [logits.from_row(first) for first in itertools.accumulate(map(len, states[:-1]), initial=0)]
