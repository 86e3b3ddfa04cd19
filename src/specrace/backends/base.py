"""What a back end must do: score a forest, keep a path, trim.

A *position* is a place in the text; a *slot* is a place in a cache. Tokens fill slots in the order in which they are
fed, and each names the slot of its parent. A token sees its ancestors and itself, so a prompt is just a tree without
forks, and a draft tree can be grown over several calls.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from specrace.sampling.state import SamplingState

Drafts = Literal["trees", "chains", "none"]


class Cache(Protocol):
    """One sequence's keys and values. Dropping the last reference frees them."""

    def __len__(self) -> int:
        """The number of slots in use."""

    def keep(self, slot: int, /) -> None:
        """Drop all but the path that ends at `slot`, and move each of its tokens to the slot of its position."""

    def trim(self, num_slots: int, /) -> None:
        """Drop all but the first slots."""

    def fork(self) -> "Cache":
        """A copy that changes independently."""


class ForwardInput(NamedTuple):
    """New tokens for one cache."""

    cache: Cache
    tokens: Sequence[int]
    parents: Sequence[int]  # slots; the parent of slot 0 is -1
    logits_indices: Sequence[int]  # ascending indexes of the tokens whose logits are needed


class Logits(Protocol):
    """The logits of one feed, a row per wanted token. They are valid until the back end's next `score`.

    Methods that take a draw work on the processed logits. A row that is not finite raises NonFiniteLogitsError, but
    only once it is used: a rejected draft must not be able to fail a request.
    """

    def race(self, row: int, draw: SamplingState) -> int:
        """The token that wins the race."""

    def gumbel_top_k(
        self, row: int, draw: SamplingState, count: int, inverse_temperature: float = 0.0
    ) -> tuple[list[int], list[float]]:
        """Up to `count` tokens in their order of finishing and, if `inverse_temperature` is positive, a chance for each.

        The chances are a softmax of inverse_temperature * (logit / temperature + Gumbel noise) over the whole vocabulary.
        """

    def probabilities(self, row: int, draw: SamplingState) -> NDArray[np.float32]:
        """The distribution that the winner follows."""

    def logprobs(self, row: int, token: int, num_top: int) -> list[tuple[int, float]]:
        """Unprocessed log-probabilities: of `token` first, and then of the likeliest tokens."""

    def top_k(self, row: int, count: int) -> tuple[list[int], list[float]]:
        """Up to `count` tokens with their unprocessed probabilities, likeliest first."""

    def row(self, row: int) -> NDArray[np.float32]:
        """The raw logits. Do not write to them."""

    def from_row(self, row: int) -> "Logits":
        """The same without the earlier rows."""

    def reindexed(self, sources: NDArray[np.intp]) -> "Logits":
        """A lasting copy in another vocabulary: token t has the logit of `sources[t]`, or -inf if that is -1."""


class Backend(Protocol):
    vocab_size: int  # rows of the embedding, padding included
    max_positions: int
    drafts: Drafts  # what it can score in one call, and take back cheaply
    rounding: float  # how far logits vary with the rest of a call, over the size of a row's largest; 0 for not at all
    weight_bytes: int
    cache_bytes_per_token: int

    def new_cache(self) -> Cache: ...

    def score(self, feeds: Sequence[ForwardInput], vocab_size: int | None = None) -> Sequence[Logits]:
        """Run all feeds in one forward pass, and return the logits of each, cut to the first `vocab_size` tokens."""
