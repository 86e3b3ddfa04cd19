"""Weights: the formats, and which of them a matrix runs in."""

from typing import NamedTuple

import numpy as np
from support.twin.floats import add, div, fma, fp16, mul, single
from support.twin.functions import along, in_blocks

FLOATS = ("f32", "f16", "bf16")
IQ4 = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113])
FP4 = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12])
IQ3_S, IQ3_XXS = (np.array([*sizes, *-np.array(sizes)]) for sizes in (range(1, 16, 2), [4, 12, 20, 28, 36, 44, 52, 62]))
IQ2 = np.array([8, 25, 43, 0, -8, -25, -43])  # specrace's reader gives the rank of a magnitude, with the sign above it.
DIVISORS = {"iq3_xxs": 4, "iq2_s": 8, "iq2_xs": 8, "iq2_xxs": 8}
FIELDS = np.arange(256)
# By format: the length of a run, the q of each unsigned field, and whether there is a minimum.
QUANTIZED = {
    "q8_0": (32, FIELDS - 128, False),  # specrace's reader adds 128 to the signed byte.
    "q4_0": (32, FIELDS - 8, False),
    "q5_0": (32, FIELDS - 16, False),
    "q4_1": (32, FIELDS, True),
    "q5_1": (32, FIELDS, True),
    "q2_k": (16, FIELDS, True),
    "q4_k": (32, FIELDS, True),
    "q5_k": (32, FIELDS, True),
    "q3_k": (16, FIELDS - 4, False),
    "q6_k": (16, FIELDS - 32, False),
    "iq4_nl": (32, IQ4, False),
    "iq4_xs": (32, IQ4, False),
    "mxfp4": (32, FP4, False),
    "iq3_s": (32, IQ3_S, False),
    "iq3_xxs": (32, IQ3_XXS, False),
    "iq2_s": (16, IQ2, False),
    "iq2_xs": (16, IQ2, False),
    "iq2_xxs": (32, IQ2, False),
}
Q4_TOPS = (7, 7.5, 8, 8.5, 9)


class FloatWeights(NamedTuple):
    format: str
    stored: np.ndarray  # [output, input], with any denormals

    def values(self):
        return single(self.stored)


class QuantizedWeights(NamedTuple):
    format: str
    q: np.ndarray  # [output, run, input of the run]
    scale: np.ndarray  # [output, run]
    minimum: np.ndarray | None = None

    def values(self):
        """Weights: a weight's value."""
        values = mul(self.q, self.scale[..., None])
        return (values if self.minimum is None else add(values, self.minimum[..., None])).reshape(len(values), -1)


def format_for(role, stored_formats, option):
    """Weights: the format to run in, given those of the role's tensors and the `weights` option."""
    if role in ("router", "shared_weight"):
        return "f32"
    stored = stored_formats[0] if len(set(stored_formats)) == 1 else "f32"
    if option == "q4" and role not in ("embedding", "per_layer_embedding", "lm_head", "delta_beta", "delta_decay"):
        return "q4_0" if stored in (*FLOATS, "q8_0", "q5_0", "q5_1", "q5_k", "q6_k") else stored
    return "q8_0" if option != "stored" and stored in FLOATS else stored


def read_weights(tensor, format):
    """Weights: a stored tensor in the given format."""
    stored = _as_stored(tensor)
    if stored.format == format:
        return stored
    values = stored.stored if stored.format in FLOATS else stored.values()
    return FloatWeights(format, values) if format == "f32" else _converted(values, format)


def _as_stored(tensor):
    """Weights: the table of formats."""
    format, num_rows = tensor.dtype.lower(), tensor.shape[0]
    if format in FLOATS:
        return FloatWeights(format, tensor.read_floats())
    run, q_of, has_minimum = QUANTIZED[format]
    fields, factors, multipliers = tensor.read_quantized(0, num_rows)
    # specrace's reader gives MXFP4's power of two as the bits of a bf16.
    factors = (factors.astype(np.uint32) << 16).view(np.float32) if format == "mxfp4" else factors.view(np.float16)
    terms = single(factors).reshape(num_rows, -1, 1 + has_minimum, 1)
    if multipliers.size:
        terms = mul(terms, multipliers.reshape(*terms.shape[:3], -1) / DIVISORS.get(format, 1))
    q = q_of[fields].reshape(num_rows, -1, run)
    return QuantizedWeights(format, q, *(term.reshape(num_rows, -1) for term in along(terms, 2)))


def _inverse(x):
    return np.where(x == 0, 0, div(1, np.where(x == 0, 1, x)))


def _converted(values, format):
    """Weights: conversion to q8_0 or q4_0."""
    w = in_blocks(values)
    extreme = np.take_along_axis(w, np.abs(w).argmax(-1)[..., None], -1)[..., 0]
    w, extreme = single(w), single(np.where(extreme == 0, 0, extreme))
    scale = fp16(mul(extreme, 1 / 127) if format == "q8_0" else _best_q4_scale(w, extreme))
    bounds = (-127, 127) if format == "q8_0" else (-8, 7)
    q = np.rint(np.clip(mul(w, _inverse(scale)[..., None]), *bounds))
    return QuantizedWeights(format, q.astype(np.int64), scale)


def _best_q4_scale(w, extreme):
    """Weights: the search for q4_0's scale. The sums of all tops are made side by side."""
    overlaps = energies = 0
    tops, inverse = single(Q4_TOPS)[:, None, None], _inverse(extreme)
    for weight in along(w):
        r = mul(weight, inverse)
        n = np.rint(np.clip(mul(r, -tops), -8, 7))
        t = mul(n, r, r)
        overlaps, energies = fma(t, weight, overlaps), fma(t, n, energies)
    best, best_fit = mul(extreme, -0.125), 0
    for overlap, energy in zip(overlaps, energies, strict=True):
        s = mul(overlap, _inverse(energy))
        fit = mul(s, overlap)
        best, best_fit = np.where(fit > best_fit, s, best), np.maximum(fit, best_fit)
    return best
