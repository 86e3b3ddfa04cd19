"""On real models, our rounding costs no more than transformers' own."""

import numpy as np
import pytest
from support.native import load, score_text
from support.tiny import SMOL_135M

torch = pytest.importorskip("torch", reason="there is no torch for Intel Macs")
transformers = pytest.importorskip("transformers")

torch.set_num_threads(1)  # its threads spin, which is slow on a busy machine

CHAT = [
    {"role": "user", "content": "Why is the sky blue? Then write a Python function that reverses a string."},
    {
        "role": "assistant",
        "content": "Air scatters short waves more than long ones, so blue light reaches us from all over the sky.\n"
        "```python\ndef reverse(text):\n    return text[::-1]\n```",
    },
]


@pytest.fixture(scope="module", params=[SMOL_135M, "ibm-granite/granite-3.1-1b-a400m-instruct"])
def name(request):
    return request.param


@pytest.fixture(scope="module")
def tokens(name):
    chat = [{"role": "system", "content": "Be brief."}, *CHAT] if name != SMOL_135M else CHAT  # Granite's has the date.
    return transformers.AutoTokenizer.from_pretrained(name).apply_chat_template(chat, return_dict=False)


def reference_logits(name, tokens, dtype):
    with torch.inference_mode():
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
        return model(torch.tensor([tokens])).logits[0].float().numpy()


@pytest.fixture(scope="module")
def exact(name, tokens):
    return reference_logits(name, tokens, torch.float32)


def errors(logits, exact):
    """The largest and the root-mean-square error of the logits, and the mean KL divergence in nats."""
    truth, found = (torch.from_numpy(each).double().log_softmax(-1) for each in (exact, logits))
    divergence = (truth.exp() * (truth - found)).sum(-1).mean().item()
    return {"largest": np.abs(logits - exact).max(), "rms": np.sqrt(np.mean((logits - exact) ** 2)), "kl": divergence}


def test_our_bf16_logits_are_no_further_from_float32_than_those_of_transformers(name, tokens, exact):
    ours = errors(score_text(load(name, threads=2), tokens), exact)
    theirs = errors(reference_logits(name, tokens, torch.bfloat16), exact)
    for measure in ours:
        assert ours[measure] <= theirs[measure], measure


@pytest.mark.parametrize("name", [SMOL_135M], indirect=True)  # The bounds are this model's.
@pytest.mark.parametrize(("weights", "most_nats"), [("q8", 0.01), ("q4", 0.3)])
def test_quantised_weights_keep_the_distribution_close(name, tokens, exact, weights, most_nats):
    assert errors(score_text(load(name, weights, threads=2), tokens), exact)["kl"] < most_nats
