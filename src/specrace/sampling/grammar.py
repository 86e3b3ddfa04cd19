"""What sampling and drafting need of a grammar. A point in a reply is its `output` so far and a `path` beyond it."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from specrace.errors import SpecraceError


class GrammarError(SpecraceError):
    """No token can follow. That fails a request, but only ends a branch of its draft."""


class Forced(NamedTuple):
    """The first token of a text that the grammar dictates."""

    token: int
    is_certain: bool  # or else the text may be spelt with other tokens


class Grammar(Protocol):
    @property
    def for_drafting(self) -> "Grammar":
        """A twin for drafters. Its work is limited and cached apart, so no guess can change what the target gets."""

    def is_open(self, output: Sequence[int], path: Sequence[int]) -> bool:
        """Whether the tokens are legal, and more can follow."""

    def ends_with(self, output: Sequence[int], token: int) -> bool:
        """Whether the token that is being emitted completes the grammar. It raises if that token is illegal."""

    def allowed(self, output: Sequence[int], path: Sequence[int]) -> NDArray[np.bool_] | None:
        """By token, whether it may come next. None unless `is_open`: what is drawn there is never emitted."""

    def filter_tokens(
        self, output: Sequence[int], path: Sequence[int], tokens: Iterable[int]
    ) -> tuple[list[int], Forced | None]:
        """Those of the tokens that may come next, and any that is forced. It costs far less than `allowed`."""
