"""Whatever was done to a cache, it acts like a fresh one that has read the same path."""

import random

import numpy as np
import pytest
from support import random_trees
from support.native import (
    FORMATS,
    ISAS,
    assert_same_bits,
    make_input,
    score,
    score_text,
    score_together,
    some_tokens,
    tiny_backend,
)

SLIDING = {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}
PAGE = 32


class Tracked(random_trees.Tracked):
    def grow(self, rng):
        """Nothing is committed, and the last row always gets logits."""
        tokens, parents, _ = self.draw(rng)
        return make_input(self.cache, tokens, parents, sorted({rng.randrange(len(tokens)), len(tokens) - 1}))


@pytest.mark.parametrize("format", ["f32", "bf16"])  # the cache has 32 bits for the one and 16 for all others
@pytest.mark.parametrize("family", [SLIDING, {}], ids=["sliding", "full"])  # only the full one goes back to any slot
@pytest.mark.parametrize("seed", range(10))
def test_random_extends_keeps_trims_and_forks_equal_a_fresh_cache(tmp_path, format, family, seed):
    backend, rng = tiny_backend(tmp_path, format, head_dim=40, **family), random.Random(seed)
    live = [Tracked(backend.new_cache())]
    for _ in range(40):
        growing = rng.sample(live, rng.randint(1, min(2, len(live))))
        inputs = [each.grow(rng) for each in growing]
        for each, given, rows in zip(growing, inputs, score_together(backend, inputs), strict=True):
            for index, row in zip(given.logits_indices, rows, strict=True):
                assert_same_bits(row, score_text(backend, each.texts[index - len(given.tokens)])[-1])

        for _ in range(rng.randrange(3)):
            each, action = rng.choice(live), rng.choice(["keep", "keep", "trim", "fork"])
            size, least = len(each.texts), each.cache.min_slots
            if action == "keep" and size:
                each.keep(rng.randrange(max(0, size - 20, least - 1), size))
            elif action == "trim":
                each.trim(rng.choice([rng.randint(least, size), max(least, size // PAGE * PAGE), size]))
            elif action == "fork":
                live = [*live[-2:], Tracked(each.cache.fork(), each.texts)]
        assert [len(each.cache) for each in live] == [len(each.texts) for each in live]


@pytest.mark.parametrize("length", [5, PAGE - 1, PAGE, PAGE + 1])
def test_forks_keep_different_branches_and_outlive_their_origin(tmp_path, length):
    backend, text = tiny_backend(tmp_path), some_tokens(length)
    origin = backend.new_cache()
    score(backend, origin, text)
    score(backend, origin, [1, 2, 3], [length - 1] * 3)
    forks = {token: origin.fork() for token in [3, 2, 1]}
    for token, fork in forks.items():
        fork.keep(length + token - 1)
    origin.trim(2)
    score(backend, origin, [9] * 40)
    del origin
    for token, fork in forks.items():
        assert_same_bits(score(backend, fork, [4])[0], score_text(backend, [*text, token, 4])[-1])


@pytest.mark.parametrize(("format", "element_bytes"), [("f32", 4), ("bf16", 2)])
def test_memory_grows_a_page_at_a_time_and_shrinks_again(tmp_path, format, element_bytes):
    backend = tiny_backend(tmp_path, format, head_dim=32, max_position_embeddings=10**6)
    page_bytes = PAGE * element_bytes * 32 * 2 * 2 * 2  # keys and values of two heads in two layers
    assert backend.cache_size.per_token * PAGE == page_bytes
    cache = backend.new_cache()
    assert cache.num_bytes == 0
    for count, num_pages in [(1, 1), (PAGE - 1, 1), (1, 2), (8 * PAGE, 10)]:
        score(backend, cache, [1] * count, logits_indices=[])
        assert cache.num_bytes == num_pages * page_bytes
    cache.keep(4 * PAGE - 1)
    assert cache.num_bytes <= 5 * page_bytes  # one may be spare
    cache.trim(1)
    assert cache.num_bytes <= 2 * page_bytes
    cache.trim(0)
    assert cache.num_bytes == 0


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("isa", ISAS)
def test_a_nan_in_a_rejected_branch_harms_no_other_row(tmp_path, isa, format):
    poison, text = 63, some_tokens(70, vocab_size=63)

    def edit(tensors):
        tensors["model.embed_tokens.weight"][poison, 0] = np.nan

    backend = tiny_backend(tmp_path, format, isa, edit=edit, **SLIDING)
    expected, cache = score_text(backend, text), backend.new_cache()
    score(backend, cache, text[:30])
    inputs = [
        make_input(cache, [poison, text[30], 5, text[31], poison], [29, 29, 30, 31, 33]),
        make_input(backend.new_cache(), text),
    ]
    tree, neighbour = score_together(backend, inputs)
    assert np.isnan(tree[[0, 2, 4]]).all()
    assert_same_bits(tree[[1, 3]], expected[30:32])
    assert_same_bits(neighbour, expected)

    cache.keep(33)  # the NaNs stay behind in the slots after the path
    assert_same_bits(score(backend, cache, text[32:33]), expected[32:33])
    assert_same_bits(score(backend, cache, text[33:]), expected[33:])


def test_pages_that_another_text_left_behind_change_nothing(tmp_path):
    backend, text = tiny_backend(tmp_path), some_tokens(PAGE + 3)
    expected = score_text(backend, text)
    score_text(backend, some_tokens(5 * PAGE, seed=1))
    assert_same_bits(score_text(backend, text), expected)
