"""Networks and experts."""

import math

import numpy as np
from support.twin.floats import add, div, fma, mul, single, sub
from support.twin.functions import along, exp, gated, lane_sum


def activate(g, u, activation):
    """Networks and experts: `activate`."""
    if activation == (1, 0, math.inf, 0):
        return mul(gated(g, g), u)
    linear, cubic, limit, up_offset = single(activation)
    g, u = np.minimum(g, limit), add(np.clip(u, -limit, limit), up_offset)
    return mul(gated(g, mul(g, fma(mul(g, cubic), g, linear))), u)


def network(parts, x, prefix="", expert=0):
    """Networks and experts: `network`."""
    g, u = (parts.times(prefix + role, x, expert) for role in ("gate", "up"))
    return parts.times(f"{prefix}down", activate(g, u, parts.spec.activation), expert)


def dense(parts, x, total):
    """Networks and experts: `dense`."""
    return add(total, network(parts, x))


def shares(e, chosen, renormalizes):
    """Networks and experts: `e / mass`."""
    return div(e, add(0, *along(np.take_along_axis(e, chosen, -1)))[:, None] if renormalizes else lane_sum(e))


def order_of_experts(chosen):
    """Networks and experts: they are added by id."""
    return np.unique(chosen).tolist()


def _best(keys, spec):
    return np.argsort(-keys, kind="stable")[:, : spec.experts_per_token]


def _by_softmax(parts, spec, score):
    """Networks and experts: the choice, and `e / mass`."""
    chosen = _best(score, spec)
    return chosen, shares(exp(sub(score, score.max(-1, keepdims=True))), chosen, spec.renormalizes)


def _by_sigmoids(parts, spec, score):
    """Networks and experts: the same with sigmoid scores."""
    e = gated(1, score)
    chosen = _best(add(e, parts.vector("selection_bias")) if parts.has("selection_bias") else e, spec)
    mass = add(0, *along(np.take_along_axis(e, chosen, -1)), 1e-6)[:, None] if spec.renormalizes else 1
    return chosen, div(e, mass)


def experts(parts, spec, h, x, total):
    """Networks and experts: `experts`."""
    r = parts.router_norm(h) if parts.has("router_scale") else x
    score = parts.times("router", r)
    chosen, weights = (_by_sigmoids if spec.has_sigmoid_scores else _by_softmax)(parts, spec, score)
    scales = parts.vector("per_expert_scale") if parts.has("per_expert_scale") else 1
    weights = mul(weights, mul(scales, spec.weight_scale))
    total = np.full_like(x, total)
    for expert in order_of_experts(chosen):
        rows = (chosen == expert).any(-1)
        total[rows] = fma(network(parts, x[rows], "expert_", expert), weights[rows, expert, None], total[rows])
    if not spec.shared_size:
        return total
    weight = gated(1, parts.times("shared_weight", r)) if parts.has("shared_weight") else 1
    return fma(network(parts, x, "shared_"), weight, total)
