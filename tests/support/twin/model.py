"""The model: the order of a layer, and of a whole pass."""

from functools import partial

import numpy as np
from support.twin.attention import Attention
from support.twin.convolution import short_convolution
from support.twin.delta_rule import delta_rule
from support.twin.floats import add, div, fma, mul, single, sqrt, sub
from support.twin.functions import gated
from support.twin.networks import activate, dense, experts

from specrace.models.spec import AttentionSpec

RECURRENT = {"GatedDelta": delta_rule, "ShortConvolution": short_convolution}


def logits_of(model, tokens):
    """Return [position, token] for a model from `read_model`. RoPE: under LongRoPE, that takes two passes."""
    num_short = model.spec.long_rope_start
    logits = _forward(model, tokens, is_short=False)
    return np.vstack([_forward(model, tokens[:num_short], is_short=True), logits[num_short:]]) if num_short else logits


def _forward(model, tokens, is_short):
    """The model: from tokens to logits."""
    spec, attention = model.spec, Attention(is_short)
    h = mul(model.look_up("embedding", tokens), spec.embedding_scale)
    own = _per_layer_vectors(model, tokens, h) if spec.per_layer_size else None
    for index in range(len(spec.layers)):
        h = _layer(model.of_layer(index), index, attention, h, own)
    logits, cap = mul(model.times("lm_head", model.norm("final_norm", h)), spec.logit_scale), spec.logit_cap
    return sub(cap, gated(mul(2, cap), mul(logits, div(-2, cap)))) if cap else logits


def _per_layer_vectors(model, tokens, h):
    """The model: `own`, as [position, layer, dimension]."""
    spec = model.spec
    shape = len(tokens), -1, spec.per_layer_size
    projected = mul(model.times("per_layer_projection", h), div(1, sqrt(spec.hidden_size))).reshape(shape)
    looked_up = model.look_up("per_layer_embedding", tokens).reshape(shape)
    return mul(add(model.norm("per_layer_norm", projected), mul(looked_up, sqrt(spec.per_layer_size))), sqrt(0.5))


def join(parts, h, block, x, after, scale):
    """The model: `join`."""
    if not parts.has(after) and single(scale) == 1:
        return block(x, h)
    return fma(parts.norm(after, block(x, 0)), scale, h)


def _both(parts, spec, h, x, total):
    """The model: `both`."""
    total = join(parts, total, partial(dense, parts), x, "dense_output_norm", 1)
    return join(parts, total, partial(experts, parts, spec, h), parts.norm("moe_norm", h), "moe_output_norm", 1)


def _layer(parts, index, attention, h, own):
    """The model: one layer."""
    spec, scale = parts.spec.layers[index], parts.spec.residual_scale
    if isinstance(spec.mixer, AttentionSpec):
        mixer = partial(attention.block, parts, index)
    else:
        mixer = partial(RECURRENT[spec.mixer.block()[0]], parts, spec.mixer)
    h = join(parts, h, mixer, parts.norm("attention_norm", h), "attention_output_norm", scale)
    with_experts = _both if spec.intermediate_size else experts
    feed_forward = partial(with_experts, parts, spec.moe, h) if spec.moe else partial(dense, parts)
    h = join(parts, h, feed_forward, parts.norm("mlp_norm", h), "mlp_output_norm", scale)
    if own is not None:
        activated = activate(parts.times("per_layer_gate", h), own[:, index], parts.spec.activation)
        h = add(h, parts.norm("per_layer_output_norm", add(0, parts.times("per_layer_down", activated))))
    return mul(h, parts.vector("output_scale")) if parts.has("output_scale") else h
