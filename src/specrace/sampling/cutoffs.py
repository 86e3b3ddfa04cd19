"""The truncations that only a model's generation config sets: top-h, typical, epsilon and eta sampling.

Both back ends compute them on the host, since they are rare. Every sum runs in order and every exponential is our
kernels', so the result is the same on every machine.
"""

from collections.abc import Mapping
from decimal import Context, Decimal
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from specrace.utils.checks import check_float
from specrace.utils.isa import chosen_isa, sampler_kernels

Row = NDArray[np.float32]
_EXACT = Context(prec=30)
_TOP_H_CANDIDATES = 100  # As in transformers, top-h looks at only this many tokens.


class Cutoffs(NamedTuple):
    """Each is off at 0. The methods take logits that the temperature has scaled, and return the tokens to keep."""

    top_h: float = 0
    typical_p: float = 0
    epsilon_cutoff: float = 0
    eta_cutoff: float = 0

    @classmethod
    def read(cls, config: Mapping[str, Any]) -> "Cutoffs":
        top_h, *others = (check_float(name, config.get(name) or 0, 0, 1) for name in cls._fields)
        return cls(top_h, *(value if value < 1 else 0 for value in others))

    def before_top_k(self, logits: Row) -> NDArray[np.bool_]:
        """Top-h keeps the likeliest tokens until they hold its share of the entropy."""
        tokens = np.argsort(-logits, kind="stable")[:_TOP_H_CANDIDATES]
        tokens = tokens[logits[tokens] != -np.inf]
        probabilities, surprisals, entropy = _information(logits[tokens])
        count = np.count_nonzero(np.cumsum(probabilities * surprisals) <= self.top_h * entropy)
        return _mask(tokens[: max(count, 1)], len(logits))

    def after_min_p(self, logits: Row) -> NDArray[np.bool_]:
        tokens = np.flatnonzero(logits != -np.inf)
        if self.typical_p:  # Keep the tokens whose surprisal is nearest to the entropy (Meister et al. 2023).
            probabilities, surprisals, entropy = _information(logits[tokens])
            distances = np.abs(surprisals - entropy)
            order = np.argsort(distances, kind="stable")
            last = min(int(np.cumsum(probabilities[order]).searchsorted(self.typical_p)), len(order) - 1)
            tokens = tokens[distances <= distances[order[last]]]
        for cutoff, follows_entropy in [(self.epsilon_cutoff, False), (self.eta_cutoff, True)]:
            if cutoff:  # Drop the tokens that are too surprising (Hewitt et al. 2022).
                _, surprisals, entropy = _information(logits[tokens])
                limit = -float(_EXACT.ln(Decimal(cutoff)))
                limit = max(limit, limit / 2 + entropy) if follows_entropy else limit
                tokens = tokens[surprisals <= max(limit, surprisals.min())]
        return _mask(tokens, len(logits))


def _information(logits: Row) -> tuple[NDArray[np.float64], NDArray[np.float64], float]:
    """Return each token's probability and surprisal, and the entropy."""
    kernels, probabilities = sampler_kernels(chosen_isa()), np.empty_like(logits)
    kernels.softmax(logits, 1.0, probabilities)
    surprisals = kernels.log_sum_exp(logits) - logits.astype(np.float64)
    return probabilities.astype(np.float64), surprisals, float(np.cumsum(probabilities * surprisals)[-1])


def _mask(tokens: NDArray[np.intp], num_tokens: int) -> NDArray[np.bool_]:
    mask = np.zeros(num_tokens, np.bool_)
    mask[tokens] = True
    return mask
