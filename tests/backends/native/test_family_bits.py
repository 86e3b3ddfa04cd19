"""In every family, a position's logits have the same bits however they are computed."""

import functools

import numpy as np
import pytest
from support.family_gguf import GGUF_FAMILIES, MIXED, write_family_gguf
from support.family_models import FAMILY_CONFIGS, family_tensors, write_family
from support.native import ISAS, assert_same_bits, load, make_input, score, score_text, score_together, some_tokens
from support.random_trees import random_batches

TEXT = some_tokens(110)
QUANTISED = ["granitemoeshared", "qwen3_5", "qwen3_5_moe", "gemma4_e", "gemma4_moe", "gpt_oss", "phi3", "lfm2_moe"]
CASES = [(name, "stored") for name in FAMILY_CONFIGS]
CASES += [(name, weights) for name in QUANTISED for weights in ("q8", "q4", "mixed")]


@pytest.fixture(scope="module", params=CASES, ids=", ".join)
def model(request, tmp_path_factory):
    """A function that loads the model."""
    (name, weights), folder = request.param, tmp_path_factory.mktemp("model")
    if weights != "mixed":
        return functools.partial(load, write_family(folder, name, "BF16"), weights)
    write_family_gguf(folder / "model.gguf", name, "Q4_K", MIXED, whole_blocks=True)
    return functools.partial(load, folder / "model.gguf", "stored")


@pytest.mark.parametrize("isa", ISAS)
def test_chunks_of_any_size_on_any_kernels_equal_rows_alone(model, isa):
    alone, backend = model(), model(isa, threads=3)
    cache, text = alone.new_cache(), TEXT[:70] if isa != "portable" else TEXT[:20]
    expected = np.concatenate([score(alone, cache, [token]) for token in text])
    cache, found = backend.new_cache(), []
    for size, num_committed in [(1, 1), (2, 0), (3, 2), (14, 14), (33, 30), (17, 0)]:
        if chunk := text[len(cache) : len(cache) + size]:
            found += score_together(backend, [make_input(cache, chunk, num_committed=num_committed)])
    assert_same_bits(np.concatenate(found), expected)


def test_trees_batches_rollbacks_and_forks_equal_a_fresh_cache(model, request):
    backend, num_rows = model(threads=2), 0
    batches = random_batches(backend, request.node.name)
    while num_rows < 30:
        inputs, all_texts = next(batches)
        for texts, given, rows in zip(all_texts, inputs, score_together(backend, inputs), strict=True):
            for index, row in zip(given.logits_indices, rows, strict=True):
                text = texts[index - len(given.tokens)]
                assert_same_bits(row, score(backend, backend.new_cache(), text, logits_indices=[len(text) - 1])[0])
                num_rows += 1


@pytest.mark.parametrize("name", [name for name in QUANTISED if name in GGUF_FAMILIES])
def test_mixed_types_differ_from_their_values_only_by_the_rounding_of_activations(tmp_path, name):
    values = write_family_gguf(tmp_path / "model.gguf", name, "Q4_K", MIXED, whole_blocks=True)
    expected = score_text(load(write_family(tmp_path / "twin", name, whole_blocks=True, tensors=values)), TEXT[:30])
    errors = np.linalg.norm(score_text(load(tmp_path / "model.gguf"), TEXT[:30]) - expected, axis=1)
    assert np.median(errors / np.linalg.norm(expected, axis=1)) < 0.05  # Now and then, rounding changes an expert.


@pytest.mark.parametrize("name", ["qwen3_5", "lfm2", "gemma3_text"])
def test_a_cache_refuses_to_go_back_to_what_it_has_forgotten(tmp_path, name):
    backend = load(write_family(tmp_path, name))
    cache = backend.new_cache()
    score_together(backend, [make_input(cache, TEXT[:100], num_committed=90)])
    least = cache.min_slots
    assert least == (72 if name == "gemma3_text" else 90)  # Slot 64 starts the oldest page, and the window is 9.
    for go_back in (
        cache.trim,
        lambda count: cache.keep(count - 1),
        lambda count: score(backend, cache, [1], [count - 1]),
    ):
        with pytest.raises(ValueError, match="cannot go back that far"):
            go_back(least - 1)
    cache.trim(least)
    assert_same_bits(score(backend, cache, TEXT[least:]), score_text(backend, TEXT)[least:])


def test_sliding_layers_free_their_old_pages(tmp_path):
    backend = load(write_family(tmp_path, "gemma3_text"))
    size, cache = backend.cache_size, backend.new_cache()
    assert size.per_window_token == 5 * size.per_token
    for token in some_tokens(320):
        score(backend, cache, [token])
        cache.keep(len(cache) - 1)
    assert cache.num_bytes == 320 * size.per_token + 32 * size.per_window_token


def test_a_recurrent_cache_holds_one_state_and_a_few_records(tmp_path):
    backend = load(write_family(tmp_path, "qwen3_5"))
    size, cache = backend.cache_size, backend.new_cache()
    score_together(backend, [make_input(cache, some_tokens(320), logits_indices=[], num_committed=320 - 47)])
    assert size.fixed / 2 < cache.num_bytes - 320 * size.per_token <= size.fixed


def test_convolutions_hold_no_state_and_only_the_records_that_they_read(tmp_path):
    backend = load(write_family(tmp_path, "lfm2"))
    cache = backend.new_cache()
    score_together(backend, [make_input(cache, some_tokens(320), logits_indices=[], num_committed=320)])
    assert cache.num_bytes - 320 * backend.cache_size.per_token == 2 * 3 * 96 * 4  # Tokens, layers, channels, bytes.


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("name", ["qwen3_5_moe", "gemma4_moe", "gpt_oss", "lfm2_moe"])
def test_a_nan_in_a_rejected_branch_harms_no_other_row(tmp_path, name, isa):
    config = FAMILY_CONFIGS[name]
    tensors, poison = family_tensors(config), 70
    tensors["model.embed_tokens.weight"][poison, 0] = np.nan
    backend = load(write_family(tmp_path, name, tensors=tensors), isa=isa)
    expected, cache = score_text(backend, TEXT[:9])[:, :poison], backend.new_cache()  # A tied output layer has it too.
    score(backend, cache, TEXT[:5])
    tree = score(backend, cache, [poison, TEXT[5], 5, TEXT[6], poison], [4, 4, 5, 6, 8])[:, :poison]
    assert np.isnan(tree[[0, 2, 4]]).all()
    assert_same_bits(tree[[1, 3]], expected[5:7])
    cache.keep(8)
    assert_same_bits(score(backend, cache, TEXT[7:9])[:, :poison], expected[7:])


def test_a_nan_in_a_sigmoid_score_is_not_hidden_by_choosing_other_experts(tmp_path):
    tensors = family_tensors(FAMILY_CONFIGS["lfm2_moe"])
    tensors["model.layers.3.feed_forward.gate.weight"][5, 0] = np.nan
    assert np.isnan(score_text(load(write_family(tmp_path, "lfm2_moe", tensors=tensors)), TEXT[:3])).all()


def test_the_router_breaks_ties_by_the_lowest_id(tmp_path):
    def logits(folder, blank):
        tensors = family_tensors(FAMILY_CONFIGS["mixtral"])
        for name, values in tensors.items():
            if name.endswith("moe.gate.weight") or any(f".experts.{expert}." in name for expert in blank):
                values[:] = 0
        return score_text(load(write_family(tmp_path / folder, "mixtral", tensors=tensors)), TEXT[:9])

    assert_same_bits(logits("later", blank=range(2, 7)), logits("none", blank=()))
    assert not np.array_equal(logits("second", blank=[1]), logits("none", blank=()))
