"""The delta rule. Heads lie as [position, head, dimension]."""

import numpy as np
from support.twin.convolution import convolve
from support.twin.floats import add, div, fma, mul, sqrt, sub
from support.twin.functions import along, exp, gated, in_blocks, log_ratio, norm, padded


def dot(a, b):
    """The delta rule: `dot`, along the last axis."""
    p = 0
    for four_of_a, four_of_b in zip(*(along(in_blocks(padded(each), 4), -2) for each in (a, b)), strict=True):
        p = fma(four_of_a, four_of_b, p)
    return add(add(p[..., 0], p[..., 1]), add(p[..., 2], p[..., 3]))


def _queries_keys_and_values(parts, spec, x):
    """The delta rule: the convolution and the norms. Each value head gets a copy of its `q` and `k`."""
    c = convolve(parts.times("delta_qkv", x), parts.vector("delta_convolution"))
    size, heads = spec.key_dim, np.arange(spec.num_value_heads)
    q, k, v = np.split(gated(c, c), [spec.num_key_heads * size, 2 * spec.num_key_heads * size], -1)
    q = norm(q.reshape(len(x), -1, size), div(1, size), div(1e-6, size))
    k = norm(k.reshape(len(x), -1, size), div(1, sqrt(size)), div(1e-6, size))
    key_heads = heads % spec.num_key_heads if spec.has_tiled_heads else heads // (len(heads) // spec.num_key_heads)
    return q[:, key_heads], k[:, key_heads], v.reshape(len(x), len(heads), -1)


def delta_rule(parts, spec, x, total):
    """The delta rule: the whole block. The state is [head, column, key dimension]."""
    q, k, v = _queries_keys_and_values(parts, spec, x)
    z = add(parts.times("delta_decay", x), parts.vector("delta_step_biases"))
    t = exp(-np.abs(z))
    keep = exp(mul(parts.decay_rates(spec.has_log_rates), add(np.maximum(z, 0), log_ratio(div(t, add(2, t))))))
    b = gated(1, parts.times("delta_beta", x))
    state, states = np.zeros((*v.shape[1:], spec.key_dim), np.float32), []
    for p in range(len(x)):
        change = mul(sub(v[p], mul(dot(state, k[p, :, None]), keep[p, :, None])), b[p, :, None])
        state = fma(k[p, :, None], change[..., None], mul(state, keep[p, :, None, None]))
        states.append(state)
    g = parts.times("delta_gate", x).reshape(v.shape)
    out = mul(gated(g, g), parts.norm("delta_norm", dot(np.stack(states), q[:, :, None])))
    return add(total, parts.times("delta_output", out.reshape(len(x), -1)))
