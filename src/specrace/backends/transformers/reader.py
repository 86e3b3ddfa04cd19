"""A way of running a PyTorch model over feeds. It is the back-end contract, with tensors in place of `Logits`."""

from collections.abc import Sequence
from typing import Protocol

import torch

from specrace.backends.base import Cache, ForwardInput


class Reader(Protocol):
    def new_cache(self) -> Cache: ...

    def read(self, feeds: Sequence[ForwardInput]) -> list[torch.Tensor]:
        """For each feed, the logits of its wanted tokens as [row, token]."""
