"""Models with trained weights give the CPU's bits too. Their activations have outliers that random ones lack."""

import numpy as np
import pytest
from support import gpu
from support.native import assert_same_bits, load, make_input, score, score_together
from support.tiny import SMOL_135M

TEXT = "Air scatters blue light.\ndef f(x):"


def logits(backend, tokens):
    cache, end = backend.new_cache(), len(tokens)
    prompt = score_together(backend, [make_input(cache, tokens, None, [0, end // 2, end - 1], end)])[0]
    tree = score(backend, cache, tokens[:4], [end - 1, end, end, end + 2])
    cache.keep(end + 3)
    return np.concatenate([prompt, tree, score(backend, cache, tokens[:1])])


@pytest.mark.parametrize(
    ("name", "weights", "device", "placement"),
    [
        (SMOL_135M, "stored", gpu.DEVICE, None),
        (SMOL_135M, "q4", "opencl:0,opencl:1", gpu.split(10, 20)),
        ("ibm-granite/granite-3.1-1b-a400m-instruct", "stored", gpu.DEVICE, None),
        (
            "ibm-granite/granite-3.1-1b-a400m-instruct",
            "q8",
            "opencl:0,opencl:1",
            gpu.split(8, 16, host_experts=[8, 20]),
        ),
    ],
    ids=["135M", "135M split", "granite", "granite split"],
)
def test_a_prompt_a_tree_and_a_step(name, weights, device, placement):
    model = gpu.load_model(name, weights, device=device, placement=placement)
    tokens = model.tokenizer.encode(TEXT)
    assert_same_bits(logits(model.backend, tokens), logits(load(name, weights), tokens))
