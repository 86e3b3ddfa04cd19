"""The back-end contract: run a forward pass over trees of tokens, keep one path, and roll back the rest.

A *position* is a place in the text, and a *slot* is a place in a cache. Tokens fill slots in the order in which they
are given, and each names the slot of its parent. A token attends to its ancestors and to itself. So a prompt is just a
tree without branches, and a draft tree can be grown over several calls.
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from specrace.sampling.state import SamplingState

DraftSupport = Literal["trees", "chains", "none"]


class Cache(Protocol):
    """The KV cache of one sequence. Dropping the last reference to it frees its memory."""

    def __len__(self) -> int:
        """Return the number of slots in use."""

    @property
    def min_slots(self) -> int:
        """The fewest slots that it can be cut back to, apart from none. Only sliding or recurrent layers raise it."""

    def keep(self, slot: int, /) -> None:
        """Drop all but the path that ends at `slot`, and move each of its tokens to the slot of its position."""

    def trim(self, num_slots: int, /) -> None:
        """Drop all but the first `num_slots` slots."""

    def fork(self) -> "Cache":
        """Return a copy that changes independently. The two may share memory until one of them is written to."""


@runtime_checkable
class LengthDependentCache(Cache, Protocol):
    """The cache of a model that computes a long text in another way than a short one, from its first token on.

    The results are right without these methods, which save computing a prefix both ways.
    """

    def expect_length(self, text_length: int, /) -> None:
        """Say that the next input is part of a text with this many tokens. Its hidden states may depend on that."""

    def num_ready(self, text_length: int, /) -> int:
        """Return how many of the first slots are computed in the way that a text of this length needs."""


def expect_length(cache: Cache, text_length: int) -> None:
    if isinstance(cache, LengthDependentCache):
        cache.expect_length(text_length)


def num_ready(cache: Cache, text_length: int) -> int:
    return cache.num_ready(text_length) if isinstance(cache, LengthDependentCache) else len(cache)


class ForwardInput(NamedTuple):
    """New tokens for one sequence. A forward pass appends them to `cache`."""

    cache: Cache
    tokens: Sequence[int]
    parents: Sequence[int]  # Each token's parent is a slot. The parent of slot 0 is -1.
    logits_indices: Sequence[int]  # Ascending indexes into `tokens`, for the tokens whose logits are needed.
    num_committed: int = 0  # The number of first tokens that continue the text, and will not be rolled back.


class Logits(Protocol):
    """The logits of one input, as [row, token], with a row for each of its `logits_indices`.

    Methods that take a `SamplingState` work on the processed logits, and no method changes the stored ones. A row that
    is not finite raises NonFiniteLogitsError, but only once it is used, so that a rejected guess cannot fail a request.
    """

    def race(self, row: int, state: SamplingState) -> int:
        """Return the token that wins the race, which is a sample from the row's distribution."""

    def gumbel_top_k(
        self, row: int, state: SamplingState, count: int, inverse_temperature: float = 0.0
    ) -> tuple[list[int], list[float]]:
        """Return up to `count` tokens in the order in which they finish the race, and a chance for each.

        The chances are a softmax of inverse_temperature * (logit / temperature + Gumbel noise) over the whole
        vocabulary. They are computed only if `inverse_temperature` is positive.
        """

    def probabilities(self, row: int, state: SamplingState) -> NDArray[np.float32]:
        """Return a new array with the distribution that the race's winner follows."""

    def logprobs(self, row: int, token: int, num_top: int) -> list[tuple[int, float]]:
        """Return unprocessed log-probabilities: first that of `token`, and then those of the likeliest tokens."""

    def top_k(self, row: int, count: int) -> tuple[list[int], list[float]]:
        """Return up to `count` tokens with their unprocessed probabilities, the likeliest first."""

    def row(self, row: int) -> NDArray[np.float32]:
        """Return the raw logits of a row. Do not write to them."""

    def from_row(self, row: int) -> "Logits":
        """Return a view without the rows before this one."""

    def reindexed(self, sources: NDArray[np.intp]) -> "Logits":
        """Return a lasting copy in another vocabulary. Token t gets the logit of `sources[t]`, or -inf for -1."""


class ForwardOutput(NamedTuple):
    """The result for one input. Both fields may be views that the back end's next forward pass overwrites."""

    logits: Logits
    hidden: Any = None  # If taps were asked for, this is [input token, tap, hidden_size], on the model's device.


class CacheSize(NamedTuple):
    """The bytes that a cache takes.

    Sliding layers free what has left their window, and recurrent layers keep only a state. Both do so for slots that
    are *committed*: those that an input says are, and those that were kept before the latest forward pass.
    """

    per_token: int
    per_window_token: int = 0  # Only the last `window` tokens take these bytes.
    window: int = 0
    fixed: int = 0
    held_twice: range = range(0)  # A text passes through these lengths with two copies of its tokens, under LongRoPE.

    def most_tokens_held(self, num_tokens: int) -> int:
        """Return how many times `per_token` a text takes at the most, until it has this length."""
        twice = self.held_twice
        return max(num_tokens, 2 * min(num_tokens, twice.stop)) if num_tokens >= twice.start else num_tokens

    @property
    def is_sliding_or_recurrent(self) -> bool:
        return bool(self.window or self.fixed)


class Backend(Protocol):
    """A loaded model that can run forward passes. One thread may use it at a time.

    What only some back ends can do is a small protocol of its own: the two below, `DiskCacheBackend` in token_cache.py,
    and `HeadBackend` in head_ops.py.
    """

    vocab_size: int  # The embedding's rows, padding included.
    num_layers: int
    hidden_size: int
    max_positions: int
    draft_support: DraftSupport  # What the back end can verify in one call, and roll back cheaply.
    logit_tolerance: float  # The rest of a call moves logits by this share of the largest. 0 is batch-invariant.
    arithmetic_version: int | None  # Back ends with one version give the same bits. None promises no particular bits.
    weight_bytes: int
    cache_size: CacheSize

    def relative_weight_reads(self, num_rows: int) -> float:
        """Return how many times as many bytes of weights a call reads as one of a single row. Only experts add any."""

    def new_cache(self) -> Cache:
        """Return an empty cache for one sequence."""

    def forward(
        self, inputs: Sequence[ForwardInput], vocab_size: int | None = None, *, taps: Sequence[int] = ()
    ) -> Sequence[ForwardOutput]:
        """Run all inputs in one forward pass. Each must have its own cache. Logits are cut to `vocab_size` tokens.

        `taps` index the hidden states as transformers does: tap i is the input of layer i, and the tap after the last
        layer is the output of the final norm. Every input token gets them, whether or not it gets logits. A tap that is
        not from 0 to `num_layers` raises ValueError, and leaves the caches as they were.
        """


class RunnerOutput(NamedTuple):
    """A `ForwardOutput` in the back end's own arrays or tensors. It lasts at least until that runner's next call."""

    logits: Any  # The shape is [row, token], with a row for each of the input's `logits_indices`.
    hidden: Any = None


class ModelRunner(Protocol):
    """Within a back end, one way of running its model."""

    def new_cache(self) -> Cache: ...

    def forward(self, inputs: Sequence[ForwardInput], taps: Sequence[int] = ()) -> list[RunnerOutput]: ...


@runtime_checkable
class EarlyExitBackend(Protocol):
    def first_layers(self, count: int) -> Backend:
        """Return a model that exits after `count` layers. It shares all weights, and has caches of its own."""


@runtime_checkable
class PanelBackend(Protocol):
    """A back end that can skip parts of its output layer, which is much of a small draft model."""

    def forward_panels(
        self, inputs: Sequence[ForwardInput], vocab_size: int, panels: NDArray[np.int32]
    ) -> Sequence[ForwardOutput]:
        """Run `forward`, but only the tokens in these panels of 32 get a logit above -infinity."""
