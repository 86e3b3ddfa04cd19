"""With float32 weights, what the engine reports under speculation is what transformers computes without."""

import pytest
from support.native import some_tokens
from support.tiny import write_model

from specrace import Engine, SamplingParams

torch = pytest.importorskip("torch", reason="there is no torch for Intel Macs")
transformers = pytest.importorskip("transformers")

torch.set_num_threads(1)  # its threads spin, which is slow on a busy machine

PROMPT = some_tokens(20)
CHAIN_LENGTH = 3


@pytest.fixture(scope="module", params=[{}, {"model_type": "mistral", "sliding_window": 8}], ids=["llama", "mistral"])
def models(request, tmp_path_factory):
    """The target's folder, a good draft's folder, and the target in transformers."""
    target = write_model(tmp_path_factory.mktemp("target"), dtype="F32", eos_token_id=None, **request.param)
    draft = write_model(tmp_path_factory.mktemp("draft"), blur=0.1, **request.param)
    return target, draft, transformers.AutoModelForCausalLM.from_pretrained(target, dtype=torch.float32)


def origins(chunks):
    """How a chain's tokens came about. The first token follows the prompt, so it is left out."""
    found, run = set(), 0
    for chunk in chunks[1:-1]:
        found.add("accepted" if chunk.drafted else "bonus" if run == CHAIN_LENGTH else "corrected")
        run = run + 1 if chunk.drafted else 0
    return found


@pytest.mark.parametrize("rule", ["race", "rejection"])
def test_logprobs_of_accepted_corrected_and_bonus_tokens_are_the_targets_own(models, rule):
    target, draft, reference = models
    params = SamplingParams(temperature=0.7, top_k=20, seed=1, max_tokens=100, ignore_eos=True, logprobs=5)
    chunks = list(Engine(target, draft, rule=rule, tree=f"chain:{CHAIN_LENGTH}", threads=1).stream(PROMPT, params))
    assert origins(chunks) == {"accepted", "corrected", "bonus"}

    with torch.inference_mode():
        logits = reference(torch.tensor([PROMPT + [chunk.token_id for chunk in chunks[:-1]]])).logits
    for chunk, expected in zip(chunks, logits[0, len(PROMPT) - 1 :].log_softmax(-1), strict=True):
        top = expected.topk(5)
        assert chunk.logprob.logprob == pytest.approx(expected[chunk.token_id].item(), abs=1e-4)
        assert [each.token_id for each in chunk.logprob.top] == top.indices.tolist()
        assert [each.logprob for each in chunk.logprob.top] == pytest.approx(top.values.tolist(), abs=1e-4)


@pytest.mark.parametrize("penalty", [1.0, 1.3])
def test_greedy_ids_equal_those_of_generate(models, penalty):
    target, draft, reference = models
    params = SamplingParams(temperature=0, repetition_penalty=penalty, max_tokens=64, ignore_eos=True)
    done = Engine(target, draft, tree="dynamic:7", threads=1).generate(PROMPT, params)
    ids = reference.generate(torch.tensor([PROMPT]), do_sample=False, repetition_penalty=penalty, max_new_tokens=64)
    assert done.stats.accepted_tokens > 0
    assert done.token_ids == ids[0, len(PROMPT) :].tolist()
