"""Trained models on the transformers back end, and what its rounding does."""

import pytest
from support.engines import engine_of
from support.families import greedy_tokens, random_prompt, tiny_model
from support.tiny import SMOL_135M
from transformers import AutoModelForCausalLM

from specrace import Engine, SamplingParams, audit
from specrace.analysis.audit import _margin
from specrace.analysis.replay import replay
from specrace.engine.api import core_of
from specrace.sampling.params import with_defaults
from specrace.speculation.rules.verifier import Race

DISTILGPT2 = "distilbert/distilgpt2"


def test_gpt2_with_distilgpt2_equals_generate():
    model = AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
    engine = Engine(model, DISTILGPT2, tree="dynamic:6")
    done = engine.generate("The history of the bicycle begins", SamplingParams(temperature=0, max_tokens=24))
    prompt = core_of(engine).target.tokenizer.encode("The history of the bicycle begins")
    assert done.token_ids == greedy_tokens(model, prompt, 24) and done.stats.tokens_per_call > 1.8


def test_distilgpt2_drafts_for_smollm2():
    params, prompt = SamplingParams(temperature=0.7, seed=1, max_tokens=32), "The history of the bicycle begins"
    done = Engine(SMOL_135M, DISTILGPT2, tree="batch:4", device="cpu").generate(prompt, params)
    assert done.token_ids == Engine(SMOL_135M, "none", device="cpu").generate(prompt, params).token_ids
    assert done.stats.tokens_per_call > 1.3


def test_the_back_ends_part_only_in_close_races():
    """Native rounds a product's inputs to bf16, and this model runs in fp32."""
    native, other = Engine(SMOL_135M, "none", device="cpu"), Engine(SMOL_135M, "lookup", dtype="float32")
    prompt, num_same = core_of(native).target.tokenizer.encode("A short story about a fox:"), 0
    each_params = [with_defaults(SamplingParams(temperature=0.8, seed=seed, max_tokens=20), {}) for seed in range(4)]
    for params, done in zip(each_params, other.generate_many([prompt] * 4, each_params), strict=True):
        steps = replay(core_of(native).target.backend, prompt, done.token_ids[:-1], params, 49152)
        for token, step in zip(done.token_ids, steps, strict=True):
            winner = step.logits.race(step.row, step.state)
            assert winner == token or _margin(step, winner, token) < 0.1
            num_same += winner == token
    assert num_same > 70


class Lenient(Race):
    """A planted fault: it takes the runner-up when that was guessed."""

    def verify(self, tree, target, draw):
        best = target.gumbel_top_k(0, draw, 2)[0]
        yield 0, best[-1] if best[-1] in tree.children[0] else best[0]


@pytest.mark.parametrize("settings", [{"temperature": 0}, {"temperature": 0.8, "top_p": 0.8}], ids=["greedy", "top-p"])
def test_audit_tells_rounding_from_a_fault(settings):
    model = tiny_model("llama").bfloat16()
    # Whether real rounding parts a text depends on the processor, so we add some that goes by a call's shape.
    model.lm_head.register_forward_hook(lambda _, __, out: out + 0.02 * (out.shape[1] % 3 - 1) * (out * 99).sin())
    engine, prompts = Engine(model, model, tree="batch:3"), [random_prompt(6, seed) for seed in range(4)]
    params = SamplingParams(**settings, seed=0, max_tokens=40)

    sound = audit(engine, prompts, params, num_tokens=320)
    assert sound.passed and sound.rounding_forks and sound.forks == []
    faulty = audit(
        engine_of(core_of(engine).target, core_of(engine).models.draft_models[0], Lenient(), "batch:3"),
        prompts,
        params,
        num_tokens=160,
    )
    assert not faulty.passed and min(fork.margin for fork in faulty.forks) > 0.05
