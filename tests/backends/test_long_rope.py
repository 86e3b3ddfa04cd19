"""A LongRoPE model gives transformers' logits for short and long texts alike, however they are computed."""

import dataclasses
import itertools

import numpy as np
import pytest
from support.drafters import Oracle
from support.engines import engine_of, load
from support.family_gguf import write_family_gguf
from support.family_models import write_family
from support.head_checkpoints import write_head
from support.native import assert_same_bits, make_input, score, score_text, score_together, some_tokens
from support.tables import TableBackend

from specrace import Engine, SamplingParams
from specrace.backends.base import CacheSize
from specrace.backends.long_rope import LongRope, with_both_sides
from specrace.backends.native.disk_cache import wait_for_writes
from specrace.backends.token_cache import PREFILL_CHUNK_TOKENS, TokenCache, cache_bytes
from specrace.engine.api import core_of

THRESHOLD = 100
TEXT = some_tokens(400, seed=1)
PARAMS = SamplingParams(seed=1, max_tokens=24, ignore_eos=True, logprobs=2)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_family(tmp_path_factory.mktemp("phi"), "phi3_longrope", original_max_position_embeddings=THRESHOLD)


@pytest.fixture(scope="module")
def model(folder):
    return load(folder)


@pytest.fixture(scope="module")
def alone(model):
    """Row i has the logits after TEXT[: i + 1], from a call that holds nothing else."""
    backend = model.backend
    return np.concatenate([score(backend, backend.new_cache(), TEXT[: i + 1], None, [i]) for i in range(140)])


def outcome(done):
    return done.token_ids, done.logprobs


@pytest.mark.parametrize("kind", ["safetensors", "gguf", "window"])
@pytest.mark.parametrize("max_model_len", [None, THRESHOLD, THRESHOLD + 1])
def test_each_text_gets_the_logits_that_transformers_gives_it(tmp_path, kind, max_model_len):
    reference = pytest.importorskip("support.family_reference")
    changes = {"original_max_position_embeddings": THRESHOLD} | ({"sliding_window": 20} if kind == "window" else {})
    folder = write_family(tmp_path / "model", "phi3_longrope", **changes)
    write_family_gguf(file := tmp_path / "model.gguf", "phi3_longrope", **changes)
    engine = Engine(file if kind == "gguf" else folder, "none", backend="native", max_model_len=max_model_len)
    text = TEXT[: max_model_len or 140]
    short, long = (reference.reference_logits(folder, TEXT[:length]) for length in (THRESHOLD, 140))
    assert np.abs(short - long[:THRESHOLD]).max() > 0.1
    expected = np.concatenate([short, long[THRESHOLD:]])[: len(text)]
    np.testing.assert_allclose(score_text(core_of(engine).target.backend, text), expected, atol=3e-4)


@pytest.mark.parametrize("size", [1, 7, 99, 100, 101, 140])
def test_chunks_of_any_size_give_the_same_bits(model, alone, size):
    cache = model.backend.new_cache()
    found = [score(model.backend, cache, TEXT[start : min(start + size, 140)]) for start in range(0, 140, size)]
    assert_same_bits(np.concatenate(found), alone)


def test_trees_that_straddle_the_threshold_give_the_same_bits_in_a_batch(model, alone):
    backend, inputs = model.backend, []
    for length in 30, 97, 99, 100, 120:
        score(backend, cache := backend.new_cache(), TEXT[:length], None, [])
        tokens = [
            token for right in TEXT[length : length + 5] for token in (right + 1, right)
        ]  # A wrong sibling first.
        inputs.append(make_input(cache, tokens, [length - 1 + index // 2 * 2 for index in range(10)]))
    for given, logits in zip(inputs, score_together(backend, inputs), strict=True):
        length = len(given.cache) - 10
        assert_same_bits(logits[1::2], alone[length : length + 5])
        for num_kept in 1, 5:
            (fork := given.cache.fork()).keep(length + 2 * num_kept - 1)
            end = length + num_kept
            assert_same_bits(score(backend, fork, TEXT[end : end + 4]), alone[end : end + 4])
            fork.trim(20)
            assert_same_bits(score(backend, fork, TEXT[20:22]), alone[20:22])


def test_a_failed_call_leaves_the_caches_as_they_were(model, alone):
    backend = model.backend
    score(backend, cache := backend.new_cache(), TEXT[:98])
    with pytest.raises(ValueError, match="out of range"):
        score(backend, cache, [1, 2, 3, 10**6])
    assert_same_bits(score(backend, cache, TEXT[98:104]), alone[98:104])


class ReadsHiddenStates(Oracle):
    target_layers = (1, 2)
    num_read = 0

    def observe_target(self, request, output):
        self.num_read += np.isfinite(output.hidden).all()


@pytest.mark.parametrize("length", [85, 99, 100, 101, 300])
def test_no_drafter_changes_the_text(folder, model, length):
    plain = engine_of(model).generate(TEXT[:length], PARAMS)
    drafters = [load(folder, "q8"), model.backend.first_layers(1), Oracle(plain.token_ids, [9])]
    for drafter in [*drafters, reader := ReadsHiddenStates(plain.token_ids)]:
        done = engine_of(model, drafter, tree="chain:5").generate(TEXT[:length], PARAMS)
        assert outcome(done) == outcome(plain)
        assert done.stats.accepted_tokens
    assert reader.num_read
    assert engine_of(model, load(folder), tree="chain:5").generate(TEXT[:length], PARAMS).stats.tokens_per_call > 4.5


@pytest.mark.parametrize("head", ["eagle3_specforge", "dflash_sliding"])
def test_a_head_changes_no_text_of_a_batch(tmp_path, head):
    changes = {"original_max_position_embeddings": THRESHOLD, "num_hidden_layers": 10}
    target = write_family(tmp_path / "target", "phi3_longrope", **changes)
    prompts, plain = [TEXT[:length] for length in (20, 90, 100, 300)], engine_of(load(target))
    engine = Engine(target, write_head(tmp_path / "head", head), backend="native", tree="chain:3", threads=1)
    for prompt, done in zip(prompts, engine.generate_many(prompts, PARAMS), strict=True):
        assert outcome(done) == outcome(plain.generate(prompt, PARAMS)) and done.stats.drafted_tokens


def test_a_long_prompts_log_probabilities_are_those_of_each_prefix(model, alone):
    params = SamplingParams(max_tokens=1, prompt_logprobs=True)
    found = [entry.logprob for entry in engine_of(model).generate(TEXT, params).prompt_logprobs[:140]]
    expected = alone - np.log(np.exp(alone).sum(1, keepdims=True))
    np.testing.assert_allclose(found, expected[range(140), TEXT[1:141]], atol=1e-5)


@pytest.mark.parametrize("on_disk", [False, True], ids=["in memory", "on disk"])
@pytest.mark.parametrize(("first", "second"), list(itertools.product([70, 90, 101, 200], repeat=2)))
def test_a_text_reuses_only_what_was_computed_its_way(tmp_path, folder, model, on_disk, first, second):
    engine = Engine(folder, "none", threads=1, backend="native", cache_dir=tmp_path / "cache" if on_disk else None)
    engine.generate(TEXT[:first], PARAMS)
    if on_disk:
        wait_for_writes()
        engine = Engine(folder, "none", threads=1, backend="native", cache_dir=tmp_path / "cache")
    done = engine.generate(TEXT[:second], PARAMS)
    assert outcome(done) == outcome(engine_of(model).generate(TEXT[:second], PARAMS))
    ends_long, starts_long = first + PARAMS.max_tokens > THRESHOLD, second > THRESHOLD
    assert done.stats.cached_tokens >= 64 if ends_long == starts_long else done.stats.cached_tokens == 0


class CountingSide(TableBackend):
    def __init__(self):
        super().__init__(lambda text: [0.0] * 64, max_positions=10**6)

    def new_cache(self):
        return Length()

    def forward(self, inputs, taps):
        self.rows_per_call.append(sum(len(given.tokens) for given in inputs))
        for given in inputs:
            given.cache.length += len(given.tokens)
        return [(np.zeros((len(given.logits_indices), 1)), np.zeros((len(given.tokens), 1))) for given in inputs]


@dataclasses.dataclass
class Length:
    """A cache for chains, which knows only how long it is."""

    length: int = 0

    def __len__(self):
        return self.length

    def keep(self, slot):
        self.length = slot + 1

    def trim(self, num_slots):
        self.length = num_slots


@pytest.mark.parametrize("taps", [(), (1,)])
@pytest.mark.parametrize(("prompt", "end"), [(1000, 1100), (5000, 5010), (3900, 4200)])
def test_the_work_and_the_memory_at_the_published_threshold(prompt, end, taps):
    sides = short, long = CountingSide(), CountingSide()
    both, size = LongRope(short, long, 4096), with_both_sides(CacheSize(1), 4096)
    tokens, text, most_rows = TokenCache(short, both.new_cache()), [1] * prompt, 0
    while len(text) < end:
        before = sum(short.rows_per_call + long.rows_per_call)
        both.forward([given := tokens.prefill_input(text)], taps)
        most_rows = max(most_rows, sum(short.rows_per_call + long.rows_per_call) - before)
        held = sum(map(len, tokens.cache.sides))
        assert held <= cache_bytes(size, len(text))
        assert held == len(tokens.cache) or 4096 - 64 <= len(text) <= 4097
        text += [1] * len(given.logits_indices)
        tokens.commit(text)
    assert most_rows == PREFILL_CHUNK_TOKENS
    expected = [0 if prompt > 4096 else min(end - 1, 4096), 0 if end <= 4096 else end - 1]
    assert [sum(side.rows_per_call) for side in sides] == expected
    assert cache_bytes(size, 1000) == 1000 and cache_bytes(size, 20_000) == 20_000


def test_a_receipt_verifies_across_the_threshold(folder):
    engine = Engine(folder, "none", threads=1, device="cpu")
    assert engine.verify(engine.generate(TEXT[: THRESHOLD - 10], dataclasses.replace(PARAMS, receipt=True)).receipt)
