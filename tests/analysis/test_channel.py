"""A text travels as ranks, and is rebuilt from them without the target."""

import numpy as np
import pytest
from support.engines import engine_of, load
from support.tables import TableBackend, random_table

from specrace import Engine, SamplingParams
from specrace.analysis.analyze import channel
from specrace.analysis.analyze.theory import entropy
from specrace.engine.api import core_of

PROMPT = [5, 6, 7]
SETTINGS = [
    {"temperature": 1.0},
    {"temperature": 0.0},
    {"temperature": 1.3, "top_k": 3},
    {"temperature": 0.8, "top_p": 0.7, "repetition_penalty": 1.3, "logit_bias": {9: 3, 10: -np.inf}},
]


@pytest.mark.parametrize("setting", SETTINGS, ids=str)
def test_ranks_rebuild_the_text(target, draft, setting):
    params = SamplingParams(**setting, seed=4, max_tokens=150, ignore_eos=True)
    output = engine_of(target).generate(PROMPT, params).token_ids
    ranks = channel.encode(draft.backend, PROMPT, output, params, 64)
    assert 10 * len(ranks) / 64 < ranks.count(1) < len(ranks)  # far above chance, and not trivial
    assert channel.decode(draft.backend, PROMPT, channel.unpack(channel.pack(ranks), 150), params, 64) == output


def test_tokens_that_a_narrower_draft_lacks_get_through(table_model):
    params, draft = SamplingParams(temperature=1, seed=1, max_tokens=60), TableBackend(random_table(8, 2))
    output = engine_of(table_model(random_table(20, 1))).generate(PROMPT, params).token_ids
    assert max(output) >= 8
    assert channel.decode(draft, PROMPT, channel.encode(draft, PROMPT, output, params, 20), params, 20) == output


def test_a_real_reply_takes_a_few_bytes_and_needs_its_seed():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    engine, params = Engine(name, "none"), SamplingParams(temperature=0.8, seed=1, max_tokens=40, ignore_eos=True)
    prompt = core_of(engine).target.tokenizer.encode("The lighthouse keeper")
    output, draft = engine.generate(prompt, params).token_ids, load(name, "q4", threads=2).backend
    message = channel.pack(channel.encode(draft, prompt, output, params, draft.vocab_size))
    assert len(message) < 20
    ranks = channel.unpack(message, len(output))
    assert channel.decode(draft, prompt, ranks, params, draft.vocab_size) == output
    other_seed = SamplingParams(temperature=0.8, seed=2)
    assert channel.decode(draft, prompt, ranks[:10], other_seed, draft.vocab_size) != output[:10]


@pytest.mark.parametrize("ranks", [[], [1], [1] * 9, [2], [150_000, 1, 2**24 - 1, 3]], ids=str)
def test_packing_loses_nothing(ranks):
    assert channel.unpack(channel.pack(ranks), len(ranks)) == ranks


def test_the_code_comes_close_to_the_entropy():
    chances = np.array([0.7, 0.1, 0.08, 0.04, 0.03, 0.03, 0.02])
    ranks = (np.random.default_rng(0).choice(7, 5000, p=chances) + 1).tolist()
    least = entropy(np.bincount(ranks) / len(ranks))
    assert least - 0.01 < 8 * len(channel.pack(ranks)) / len(ranks) < least + 0.05
