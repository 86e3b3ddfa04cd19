"""What all ways of running a PyTorch model share: the `ModelRunner` protocol."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from specrace.backends.base import Cache, ForwardInput


class RunnerOutput(NamedTuple):
    """The result for one input. No later call overwrites it."""

    logits: Tensor  # This is [row, token], with a row for each of the input's `logits_indices`.
    hidden: Tensor | None = None  # If taps were asked for, this is [input token, tap, hidden_size].


class ModelRunner(Protocol):
    """One way of running a model. It follows the back-end contract, with tensors in place of `Logits`."""

    def new_cache(self) -> Cache: ...

    def forward(self, inputs: Sequence[ForwardInput], taps: Sequence[int] = ()) -> list[RunnerOutput]: ...
