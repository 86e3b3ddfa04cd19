"""Attention. Heads lie as [position, head, dimension]."""

import numpy as np
from support.twin.floats import add, div, fma, fp16, mul, sub
from support.twin.functions import along, exp, gated, lane_sum, log, norm
from support.twin.rope import rotated

SEGMENT = 256


class Attention:
    """The attention blocks of one pass. With `is_short`, they take LongRoPE's short frequencies."""

    def __init__(self, is_short):
        self._is_short, self._cached, self._is_f32 = is_short, {}, None

    def block(self, parts, layer, x, total):
        """Attention: the whole block."""
        spec = parts.spec.layers[layer].mixer
        q, gate = np.split(parts.times("query", x).reshape(len(x), spec.num_heads, -1), [spec.head_dim], -1)
        growth = add(1, mul(spec.scale_growth, log(1 + np.arange(len(x)) // spec.scale_period)))
        q = mul(self._rotated(parts.norm("query_norm", q), spec.rope), mul(spec.scale, growth)[:, None, None])
        if spec.kv_source is None:
            self._cached[layer] = self._keys_and_values(parts, spec, x)
        cached = self._cached[layer if spec.kv_source is None else spec.kv_source]
        k, v = (each.repeat(spec.num_heads // each.shape[1], 1) for each in cached)
        out = _attend(q, k, v, spec.window, parts.vector("sinks"))
        return add(total, parts.times("output", (gated(out, gate) if spec.is_gated else out).reshape(len(x), -1)))

    def _rotated(self, heads, rope):
        return rotated(heads, rope.short_frequencies if self._is_short else rope.frequencies, rope.scale)

    def _keys_and_values(self, parts, spec, x):
        """Attention: `k` and `v`."""
        if self._is_f32 is None:
            self._is_f32 = parts.format("key") == "f32"
        k = parts.times("key", x).reshape(len(x), -1, spec.head_dim)
        v = parts.times("value", x).reshape(k.shape) if parts.has("value") else k
        k = self._rotated(parts.norm("key_norm", k), spec.rope)
        v = norm(v, 1 if spec.value_norm else None, parts.spec.norm_epsilon)
        return (k, v) if self._is_f32 else (fp16(k), fp16(v))


def _attend(q, k, v, window, sinks):
    """Attention: the segments are folded in order."""
    top = np.full((*q.shape[:2], 1), -np.inf if sinks is None else sinks[:, None], np.float32)
    mass, out = np.ones_like(top), np.zeros_like(q)
    for start in range(0, len(q), SEGMENT):
        segment, rows = slice(start, start + SEGMENT), slice(start, start + SEGMENT + window - 1)
        m, weight, part = _segment(q[rows], k[segment], v[segment], window)
        new = np.maximum(top[rows], m)
        kept, added = exp(sub(top[rows], new)), exp(sub(m, new))
        top[rows] = new
        mass[rows] = fma(weight, added, mul(mass[rows], kept))
        out[rows] = fma(part, added, mul(out[rows], kept))
    return mul(out, div(1, mass))


def _segment(q, k, v, window):
    """Attention: one segment's `m`, `fold(lane)` and `part`. Queries and keys both begin at its first position."""
    scores = np.full((*q.shape[:2], len(k)), -np.inf, np.float32)
    distance = np.arange(len(q))[:, None] - np.arange(len(k))
    rows, positions = np.nonzero((distance >= 0) & (distance < window))
    seen = 0
    for key, query in zip(along(k), along(q), strict=True):
        seen = fma(key[positions], query[rows], seen)
    scores[rows, :, positions] = seen
    m = scores.max(-1, keepdims=True)
    e, part = np.zeros_like(scores), np.zeros_like(q)
    e[rows, :, positions] = exp(sub(seen, m[rows, :, 0]))
    for p in range(len(k)):
        seeing = slice(p, p + window)
        part[seeing] = fma(v[p], e[seeing, :, p, None], part[seeing])
    return m, lane_sum(e), part
