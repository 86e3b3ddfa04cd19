"""The contract of a grammar, which is what sampling and drafting need for constrained decoding.

Each method is asked about one point in a reply: the `output` that has been emitted, and a `path` of guesses after it.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from specrace.errors import SpecraceError


class GrammarError(SpecraceError):
    """No token can follow, or a finished value breaks its schema. That fails a request, or ends a draft's branch."""


class ForcedToken(NamedTuple):
    """The first token of a text that the grammar dictates."""

    token: int
    is_certain: bool  # It is False if other tokens could spell the same text.


class Grammar(Protocol):
    @property
    def for_drafting(self) -> "Grammar":
        """Drafters use this copy. It has its own work limits and caches, so no guess can affect the target."""

    def is_open(self, output: Sequence[int], path: Sequence[int]) -> bool:
        """Return whether the tokens are legal and more can follow."""

    def ends_with(self, output: Sequence[int], token: int) -> bool:
        """Return whether the token being emitted completes the grammar. Raise GrammarError if it is illegal."""

    def allowed(self, output: Sequence[int], path: Sequence[int]) -> NDArray[np.bool_] | None:
        """Return a mask of the tokens that may come next. It is None if all may, and where `is_open` is False."""

    def filter_tokens(
        self, output: Sequence[int], path: Sequence[int], tokens: Iterable[int]
    ) -> tuple[list[int], ForcedToken | None]:
        """Return those of the tokens that may come next, and any forced one. It costs far less than `allowed`."""
