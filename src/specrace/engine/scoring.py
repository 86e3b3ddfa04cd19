"""A prompt's log-probabilities, in the form in which the prefix cache keeps them.

Row i comes from the logits of token i, and scores token i + 1. So a request that shares n tokens with a scored text can
take only n - 1 rows. It computes the last shared token again, to score what follows it in its own prompt.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from specrace.backends.base import Logits
from specrace.backends.model import Model
from specrace.outputs import Logprob

_ENTRY = np.dtype([("token", np.int32), ("logprob", np.float64)])
_NO_ALTERNATIVE = 0, -math.inf  # This fills a row that has too few possible tokens.


class PromptScores:
    """`rows` is [row, 1 + num_top]: the prompt's token, and then the likeliest ones. It is never written in place."""

    def __init__(self, target: Model, num_top: int) -> None:
        self.num_top = min(num_top, target.backend.vocab_size)
        self.rows = np.empty((0, 1 + self.num_top), _ENTRY)
        self.ranks = np.empty(0, np.int32)  # Those of the prompt's own tokens.
        self._tokenizer = target.tokenizer

    def copy_from(self, other: "PromptScores", num_rows: int) -> None:
        self.rows = other.rows[:num_rows, : 1 + self.num_top].copy()
        self.ranks = other.ranks[:num_rows].copy()

    def extend(self, logits: Logits, following: Sequence[int]) -> None:
        """Add a row for each of these tokens, from the logits of the token before it."""
        added = np.full((len(following), 1 + self.num_top), np.array(_NO_ALTERNATIVE, _ENTRY))
        ranks = np.empty(len(following), np.int32)
        for row, token in enumerate(following):
            entries = logits.logprobs(row, token, self.num_top)
            added[row, : len(entries)] = entries
            values = logits.row(row)
            ranks[row] = 1 + np.count_nonzero(values > values[token])
        self.rows, self.ranks = np.concatenate([self.rows, added]), np.concatenate([self.ranks, ranks])

    def logprobs(self) -> list[Logprob]:
        text_of = functools.cache(self._tokenizer.token_text)

        def entry(
            token: int, logprob: float, others: Sequence[tuple[int, float]] = (), rank: int | None = None
        ) -> Logprob:
            top = tuple(entry(*other) for other in others if other != _NO_ALTERNATIVE) if others else ()
            return Logprob(token_id=token, text=text_of(token), logprob=logprob, top=top, rank=rank)

        rows: list[list[Any]] = self.rows.tolist()
        return [
            entry(token, logprob, others, rank)
            for ((token, logprob), *others), rank in zip(rows, self.ranks.tolist(), strict=True)
        ]
