"""SmolLM2-360M with the 135M as its draft, through the public interface."""

import shutil

import pytest
from huggingface_hub import hf_hub_download
from support.engines import engine_of, visible
from support.tiny import SMOL_135M, SMOL_360M, write_model

from specrace import Engine, SamplingParams, SpecraceError
from specrace.engine.api import core_of

CHAT = [{"role": "user", "content": "What is the capital of France? Say a little about it."}]


@pytest.fixture(scope="module")
def engine():
    return Engine(SMOL_360M, tree="dynamic:11")


@pytest.mark.parametrize("temperature", [0, 0.8])
def test_the_sibling_drafts_well_and_changes_nothing(engine, temperature):
    params = SamplingParams(temperature=temperature, seed=1, max_tokens=64, logprobs=2)
    done = engine.generate(CHAT, params)
    assert engine.draft == SMOL_135M
    assert visible(done) == visible(engine_of(core_of(engine).target).generate(CHAT, params))
    assert temperature > 0 or "Paris" in done.text
    assert done.stats.tokens_per_call > 2


def test_chunks_join_to_the_text_when_characters_span_tokens(engine):
    prompt, params = "🦜🌍日本語 " * 6, SamplingParams(temperature=0, max_tokens=24)
    chunks = [chunk.text for chunk in engine.stream(prompt, params)]
    assert "" in chunks
    assert "".join(chunks) == engine.generate(prompt, params).text
    assert "🌍" in chunks


def test_a_draft_that_shares_almost_no_tokens_is_refused(tmp_path):
    draft = write_model(tmp_path)
    for file in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hf_hub_download("openai-community/gpt2", file), draft / file)
    with pytest.raises(SpecraceError, match="too few to draft for it"):
        Engine(SMOL_360M, draft)
