"""Randomness as a pure function of (key, position, token).

The generator is counter-based, so reading a number uses nothing up. The drafter and the target can therefore read the
same noise, in any order and any number of times, and no draft, batch or retry can shift what a later token gets.
"""

import hashlib
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from specrace import _native


def _hash(*parts: object) -> int:
    text = " ".join(map(str, parts))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


class Noise:
    def __init__(self, key: int) -> None:
        self.key = key
        self._gumbels: dict[int, dict[Hashable, Any]] = {}

    @classmethod
    def for_request(cls, seed: int, prompt: Sequence[int], choice: int = 0) -> "Noise":
        """The prompt is part of the key, so that one seed does not steer different prompts the same way."""
        return cls(_hash(seed, choice, *prompt))

    def stream(self, purpose: str, *indexes: int) -> "Noise":
        """Return noise that is independent of this one and of every other stream."""
        return Noise(_hash(self.key, purpose, *indexes))

    def uniform(self, purpose: str, *indexes: int) -> float:
        """Return a number strictly between 0 and 1."""
        return ((_hash(self.key, purpose, *indexes) >> 12) + 0.5) / 2**52

    def flip(self, chance: float, purpose: str, *indexes: int) -> bool:
        return bool(self.uniform(purpose, *indexes) < chance)

    def choose(self, weights: NDArray[np.floating], purpose: str, *indexes: int) -> int:
        """Return an index, sampled in proportion to the weights."""
        totals = np.cumsum(weights, dtype=np.float64)
        return int(np.searchsorted(totals / totals[-1], self.uniform(purpose, *indexes)))

    def gumbel(self, position: int, num_tokens: int, kernels: _native.Sampler) -> NDArray[np.float32]:
        """Return Gumbel noise, which is -log Exp(1), for at least `num_tokens` tokens. Do not write to it."""
        cached = self.cached_rows(position)
        noise: NDArray[np.float32] | None = cached.get("host")
        if noise is None or len(noise) < num_tokens:
            noise = cached["host"] = np.empty(num_tokens, np.float32)
            kernels.gumbel(self.key, position, noise)
        return noise

    def cached_rows(self, position: int) -> dict[Hashable, Any]:
        """Return the position's cache of Gumbel rows, by device. The draft and the target both read and fill it."""
        return self._gumbels.setdefault(position, {})

    def forget_before(self, position: float) -> None:
        """Free the cached rows of earlier positions. They can always be made again."""
        self._gumbels = {at: rows for at, rows in self._gumbels.items() if at >= position}
