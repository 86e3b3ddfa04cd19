"""Products: weights times rows of inputs."""

import numpy as np
from support.twin.floats import bf16, div, fma, mul
from support.twin.functions import along, in_blocks, padded
from support.twin.weights import FLOATS


def product(weights, x, bias):
    """Products: `matrix(x)`, as [row, output]."""
    total = 0 if bias is None else bias
    return (_float_product if weights.format in FLOATS else _quantized_product)(weights, x, total)


def input_order(format, size):
    """Products: bf16 takes the odd input of each pair first."""
    return np.arange(size) ^ 1 if format == "bf16" else np.arange(size)


def _float_product(weights, x, total):
    """Products: f32, f16 and bf16."""
    w, x = along(padded(weights.values())), along(padded(bf16(x) if weights.format == "bf16" else x))
    for i in input_order(weights.format, len(x)):
        total = fma(w[i], x[i][:, None], total)
    return total


def add_minimum(minimum, step, input_sum, total):
    """Products: how a run's minimum joins the sum."""
    return fma(minimum, mul(step, input_sum), total)


def _quantized_product(weights, x, total):
    """Products: the quantised formats."""
    blocks, (_, num_runs, run_length) = in_blocks(x), weights.q.shape
    top = np.abs(blocks).max(-1, keepdims=True)
    steps, is_large = mul(top, 1 / 127), top > np.float32(1e-30)
    n = np.rint(mul(blocks, div(127, np.where(is_large, top, np.inf))))
    n = n.astype(np.int64).reshape(len(x), num_runs, run_length)
    for run in range(num_runs):
        step = steps[:, run * run_length // 32]
        total = fma(n[:, run] @ weights.q[:, run].T, mul(weights.scale[:, run], step), total)
        if weights.minimum is not None:
            total = add_minimum(weights.minimum[:, run], step, n[:, run].sum(-1, keepdims=True), total)
    return total
