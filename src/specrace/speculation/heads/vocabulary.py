"""The tokens that a head scores. With a large vocabulary, scoring them all would be most of a draft step.

As in FR-Spec (Zhao et al. 2025), a head scores the commonest tokens, which a BPE tokenizer numbers first. It also
scores those of the recent text. Tokens are chosen in whole panels, so that the target's output layer serves as it is.
The others get no chance at all, which can only cost a guess.
"""

import itertools
import math
import string
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from specrace.backends.base import Logits
from specrace.backends.head_kit import PANEL_SIZE, HeadKit, Linear, Rows
from specrace.speculation.drafters.source import Frontier, SourceSetup

NUM_COMMON_TOKENS = 24_576
_WHOLE_UP_TO = 1.35  # A vocabulary of up to this many times the common tokens is scored whole.
_RECENT_TOKENS = 1024


class DraftVocabulary:
    """`token_ids` are those of a head that was trained with a smaller vocabulary, which is then used as it is."""

    def __init__(self, kit: HeadKit, setup: SourceSetup, token_ids: NDArray[np.intp] | None) -> None:
        self._kit, self._token_ids = kit, token_ids
        self._may_mix_requests = setup.may_remember
        self._size = setup.target.backend.vocab_size
        self.empty = kit.logits(kit.embedding.look_up([0])[:0, :1], np.zeros(1, np.intp))  # These logits have no rows.
        self._is_common: NDArray[np.bool_] | None = None
        if token_ids is None and self._size > _WHOLE_UP_TO * NUM_COMMON_TOKENS:
            self._is_common = np.arange(math.ceil(self._size / PANEL_SIZE)) < NUM_COMMON_TOKENS // PANEL_SIZE
            # Some tokenizers number their single characters last.
            characters = itertools.chain.from_iterable(map(setup.target.tokenizer.encode_fragment, string.printable))
            others = [each for each in (*characters, *setup.target.chat_eos_token_ids) if each < self._size]
            self._is_common[np.array(others, int) // PANEL_SIZE] = True

    def panels_for(self, frontiers: Sequence[Frontier]) -> NDArray[np.int32] | None:
        """Return the panels to score, or None for all."""
        if self._is_common is None:
            return None
        is_wanted = self._is_common.copy()
        for frontier in frontiers:
            is_wanted[np.array(frontier.text[-_RECENT_TOKENS:]) // PANEL_SIZE] = True
        return np.flatnonzero(is_wanted).astype(np.int32)

    def logits(self, scores: Rows, panels: NDArray[np.int32] | None) -> Logits:
        """Put scores in the places of the target's tokens, so that the race gives each the target's noise."""
        if panels is None:
            return self._kit.logits(scores, self._token_ids)
        token_ids = (panels[:, None] * PANEL_SIZE + np.arange(PANEL_SIZE)).ravel()
        return self._kit.logits(scores, token_ids[: scores.shape[1]])

    def score(self, lm_head: Linear, frontiers: Sequence[Frontier], states: Sequence[list[Rows]]) -> list[Logits]:
        """Return each frontier's logits from its last states. A batch reads the weights once, if it may."""
        if len(frontiers) > 1 and self._is_common is not None and not self._may_mix_requests:
            return [self.score(lm_head, [each], [rows])[0] for each, rows in zip(frontiers, states, strict=True)]
        panels = self.panels_for(frontiers)
        if not (rows := [row for each in states for row in each]):
            return [self.empty] * len(frontiers)
        logits = self.logits(lm_head(self._kit.join(rows), panels), panels)
        return [logits.from_row(first) for first in itertools.accumulate(map(len, states[:-1]), initial=0)]
