"""The sampler: a request's key, its noise, truncation and the race."""

import hashlib

import numpy as np
from support.twin.floats import add, div, mul, sub
from support.twin.functions import exp, in_blocks, lane_sum, log, log_ratio

ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)


def key_of(seed, prompt, choice=0):
    """The sampler: a request's key."""
    text = " ".join(str(number) for number in (seed, choice, *prompt))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def _threefry(a, b, low, high):
    """The sampler: Threefry-2x32, on arrays of uint32."""
    keys = np.array([low, high, low ^ high ^ 0x1BD11BDA], np.uint32)
    a, b = a + keys[0], b + keys[1]
    for group in range(1, 6):
        for bits in ROTATIONS[:4] if group % 2 else ROTATIONS[4:]:
            a = a + b
            b = (b << bits | b >> (32 - bits)) ^ a
        a, b = a + keys[group % 3], b + keys[(group + 1) % 3] + group
    return a, b


def noise(key, position, num_tokens):
    """The sampler: the noise."""
    tokens = np.arange(num_tokens, dtype=np.uint32)
    a, b = _threefry(tokens, np.full_like(tokens, position), key % 2**32, key >> 32)
    d = mul(add(a % 2**31, mul(add(b >> 1, 0.5), 2**-31)), 2**-32)
    return -log(np.where(a >= 2**31, -log(d), log_ratio(div(d, sub(2, d)))))


def next_token(logits, text, key, *, temperature, top_k, top_p, min_p, repetition_penalty):
    """The sampler: the token that follows `text`, with all of these settings in use."""
    penalized = np.where(logits > 0, div(logits, repetition_penalty), mul(logits, repetition_penalty))
    logits = np.where(np.isin(np.arange(len(logits)), text), penalized, logits)
    z = mul(sub(logits, logits.max()), 1 / temperature)
    ranking = np.argsort(-logits, kind="stable")
    z[ranking[top_k:]] = -np.inf
    mass = sum(lane_sum(span).item() for span in in_blocks(exp(z), 1024))
    num_short = np.count_nonzero(np.cumsum(exp(z)[ranking], dtype=np.float64) < top_p * mass)
    z[ranking[num_short + 1 :]] = -np.inf
    z[z < log(min_p)] = -np.inf
    return int(add(z, noise(key, len(text), len(z))).argmax())
