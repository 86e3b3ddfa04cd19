"""The tokens that a head or a draft model scores. With a large vocabulary, scoring them all is much of a draft step.

As in FR-Spec (Zhao et al. 2025), it scores the commonest tokens, which a BPE tokenizer numbers first. It also scores
those of the recent text. Tokens are chosen in whole panels, so that an output layer serves as it is. The others get no
chance at all, which can only cost a guess.
"""

import itertools
import math
import string
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from specrace.backends.head_ops import PANEL_SIZE
from specrace.backends.model import Model
from specrace.speculation.drafters.source import Frontier

NUM_COMMON_TOKENS = 24_576
# A vocabulary of up to this many times the common tokens is scored whole. A draft model's layers take more of its time.
WHOLE_FOR_HEADS, WHOLE_FOR_MODELS = 1.35, 2.5
_RECENT_TOKENS = 1024


class VocabularySubset:
    def __init__(self, target: Model) -> None:
        size = target.backend.vocab_size
        self._is_common = np.arange(math.ceil(size / PANEL_SIZE)) < NUM_COMMON_TOKENS // PANEL_SIZE
        # Some tokenizers number their single characters last.
        characters = itertools.chain.from_iterable(map(target.tokenizer.encode_fragment, string.printable))
        others = [token for token in (*characters, *target.chat_eos_token_ids) if token < size]
        self._is_common[np.array(others, int) // PANEL_SIZE] = True

    def panels_for(self, frontiers: Sequence[Frontier]) -> NDArray[np.int32]:
        is_wanted = self._is_common.copy()
        for frontier in frontiers:
            is_wanted[np.array(frontier.text[-_RECENT_TOKENS:]) // PANEL_SIZE] = True
        return np.flatnonzero(is_wanted).astype(np.int32)


def subset_for(target: Model, whole_up_to: float) -> VocabularySubset | None:
    """Return None if the vocabulary is too small to be worth a subset."""
    return VocabularySubset(target) if target.backend.vocab_size > whole_up_to * NUM_COMMON_TOKENS else None
