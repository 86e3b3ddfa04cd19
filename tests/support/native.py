"""Short ways to load a model on the native back end and to read its logits."""

import os
from unittest import mock

import numpy as np
from support import engines
from support.tiny import write_model

from specrace import _native
from specrace.backends.base import ForwardInput

ISAS = _native.supported_isas()
# By format: the dtype to store, and the `weights` to ask for.
FORMATS = {
    "f32": ("F32", "stored"),
    "f16": ("F16", "stored"),
    "bf16": ("BF16", "stored"),
    "q8": ("BF16", "q8"),
    "q4": ("BF16", "q4"),
}
# No size is a whole number of blocks, and one layer has a window that holds a whole page and parts of two more.
ODD = {
    "model_type": "qwen2",
    "vocab_size": 77,
    "hidden_size": 70,
    "intermediate_size": 490,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 40,
    "use_sliding_window": True,
    "sliding_window": 70,
    "max_window_layers": 1,
}


def forcing(isa):
    return mock.patch.dict(os.environ, SPECRACE_ISA=isa)


def load(model, weights="stored", isa=ISAS[0], threads=1):
    with forcing(isa):
        return engines.load(model, weights, threads).backend


def tiny_backend(folder, format="f32", isa=ISAS[0], threads=1, **changes):
    dtype, weights = FORMATS[format]
    return load(write_model(folder, dtype=dtype, **changes), weights, isa, threads)


def make_input(cache, tokens, parents=None, logits_indices=None, num_committed=0):
    """By default, the tokens are a chain that continues from the last slot, and all of them get logits."""
    parents = range(len(cache) - 1, len(cache) - 1 + len(tokens)) if parents is None else parents
    logits_indices = range(len(tokens)) if logits_indices is None else logits_indices
    return ForwardInput(cache, list(tokens), list(parents), list(logits_indices), num_committed)


def score_together(backend, inputs):
    """Return a copy of each input's logits as [row, token]."""
    return [
        np.array([logits.row(row) for row in range(len(each.logits_indices))], np.float32).reshape(
            -1, backend.vocab_size
        )
        for each, (logits, _) in zip(inputs, backend.forward(inputs), strict=True)
    ]


def score(backend, cache, tokens, parents=None, logits_indices=None):
    return score_together(backend, [make_input(cache, tokens, parents, logits_indices)])[0]


def score_text(backend, tokens):
    return score(backend, backend.new_cache(), tokens)


def some_tokens(count, vocab_size=64, seed=0):
    return np.random.default_rng(seed).integers(vocab_size, size=count).tolist()


def assert_same_bits(found, expected):
    """Stricter than ==, which takes -0 for 0. Rows of NaN would prove nothing, so they fail."""
    assert not np.isnan(expected).any()
    np.testing.assert_array_equal(found.view(np.uint32), expected.view(np.uint32), strict=True)
