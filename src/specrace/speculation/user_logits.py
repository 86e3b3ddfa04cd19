"""Logits that a user's drafter or rule has made, checked and ready for the engine's own sampler."""

import numpy as np
from numpy.typing import ArrayLike

from specrace.sampling.host_logits import HostLogits
from specrace.utils.checks import invalid_value
from specrace.utils.isa import chosen_isa, sampler_kernels


def checked_logits(values: ArrayLike, where: str) -> HostLogits:
    """Return `Logits` of one row."""
    try:
        row = np.ascontiguousarray(values, np.float32)
    except (TypeError, ValueError):
        row = np.empty(0, np.float32)
    if row.ndim != 1 or not len(row) or not np.isfinite(row.max()):
        raise invalid_value(f"the argument of {where}", values, "a row of logits, finite or -inf but not all -inf")
    return HostLogits(row[None], sampler_kernels(chosen_isa()))
