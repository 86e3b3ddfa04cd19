"""A position's logits have the same bits however, and by whichever kernels, they are computed."""

import functools
import random

import numpy as np
import pytest
from support.native import (
    FORMATS,
    ISAS,
    ODD,
    assert_same_bits,
    load,
    make_input,
    score,
    score_text,
    score_together,
    some_tokens,
)
from support.tiny import write_model

MODELS = {
    "wide window": ODD,
    "narrow window": {"model_type": "qwen3", "num_attention_heads": 7, "num_key_value_heads": 1, "head_dim": 6}
    | {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 0},
}
TEXT = some_tokens(134)


class Reference:
    """A model on disk, and its logits when each token is scored alone on one thread."""

    def __init__(self, folder, weights):
        self.load = functools.partial(load, folder, weights)
        self._backend, self._rows = self.load(), {}
        self._cache, self._cached = self._backend.new_cache(), []
        self.text = np.array([self.after(TEXT[: end + 1]) for end in range(len(TEXT))])

    def after(self, tokens):
        if tuple(tokens) not in self._rows:
            while self._cached != tokens[:-1][: len(self._cached)]:
                self._cached.pop()
            self._cache.trim(len(self._cached))
            for token in tokens[len(self._cached) :]:
                self._cached.append(token)
                self._rows[tuple(self._cached)] = score(self._backend, self._cache, [token])[0]
        return self._rows[tuple(tokens)]


@pytest.fixture(scope="module", params=[(model, format) for model in MODELS for format in FORMATS], ids=", ".join)
def reference(request, tmp_path_factory):
    model, format = request.param
    dtype, weights = FORMATS[format]
    return Reference(write_model(tmp_path_factory.mktemp("model"), dtype=dtype, **MODELS[model]), weights)


@pytest.fixture(scope="module", params=ISAS)
def backend(request, reference):
    return reference.load(request.param)


def random_tree(prefix, size, seed):
    """Tokens and parents of a tree that hangs from the end of `prefix`, and the whole text up to each node."""
    rng, texts = random.Random(seed), {len(prefix) - 1: prefix}
    tokens, parents = some_tokens(size, seed=seed), []
    for slot, token in enumerate(tokens, len(prefix)):
        parents.append(rng.choice(list(texts)[-4:]))
        texts[slot] = [*texts[parents[-1]], token]
    return tokens, parents, list(texts.values())[1:]


@pytest.mark.parametrize(
    "sizes", [[1] * 40, range(1, 16), [31, 33, 32, 25], [134]], ids=["1", "rising", "pages", "all"]
)
def test_prompt_chunks_of_any_size_equal_rows_alone(backend, reference, sizes):
    cache = backend.new_cache()
    found = np.concatenate([score(backend, cache, TEXT[len(cache) : len(cache) + size]) for size in sizes])
    assert_same_bits(found, reference.text[: sum(sizes)])


def test_rows_that_are_not_wanted_change_nothing(backend, reference):
    cache = backend.new_cache()
    assert len(score(backend, cache, TEXT[:20], logits_indices=[])) == 0
    assert_same_bits(
        score(backend, cache, TEXT[20:50], logits_indices=[1, 2, 17, 29]), reference.text[[21, 22, 37, 49]]
    )


# The trees cross a page's edge, start on one, outgrow a page, and push the wide window past the first token.
@pytest.mark.parametrize("calls", [[40], [1, 4, 12, 23]], ids=["at once", "grown"])
def test_rows_of_a_tree_equal_rows_alone(backend, reference, calls):
    prompt = backend.new_cache()
    score(backend, prompt, TEXT[:96], logits_indices=[])
    for length in [96, 64, 27, 1]:
        trunk = prompt.fork()  # Keeping a path frees the pages that have left the window.
        trunk.trim(length)
        tokens, parents, texts = random_tree(TEXT[:length], sum(calls), length)
        for size in calls:
            part = slice(len(trunk) - length, len(trunk) - length + size)
            expected = np.array([reference.after(text) for text in texts[part]])
            assert_same_bits(score(backend, trunk, tokens[part], parents[part]), expected)
        trunk.keep(len(trunk) - 1)
        assert_same_bits(score(backend, trunk, [7])[0], reference.after([*texts[-1], 7]))


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize("isa", ISAS)
def test_a_batch_on_any_number_of_threads_equals_rows_alone(reference, isa, threads):
    backend = reference.load(isa, threads)
    prompt, drafting, silent, decoding = (backend.new_cache() for _ in range(4))
    score_together(
        backend,
        [make_input(drafting, TEXT[:27], logits_indices=[]), make_input(decoding, TEXT[:33], logits_indices=[])],
    )
    tokens, parents, texts = random_tree(TEXT[:27], 40, 27)
    inputs = [
        make_input(drafting, tokens, parents),
        make_input(silent, [3, 1, 4], logits_indices=[]),
        make_input(prompt, TEXT[:110]),
        make_input(decoding, TEXT[33:34]),
    ]
    tree_rows, _, prompt_rows, row = score_together(backend, inputs)
    assert_same_bits(tree_rows, np.array([reference.after(text) for text in texts]))
    assert_same_bits(prompt_rows, reference.text[:110])
    assert_same_bits(row, reference.text[33:34])
    assert_same_bits(score(backend, decoding, TEXT[34:35]), reference.text[34:35])


@pytest.mark.parametrize("weights", ["q8", "q4"])
def test_quantising_depends_on_the_values_and_not_on_how_they_are_stored(tmp_path, weights):
    def fit_every_dtype(tensors):
        tensors.update({name: np.round(values * 128) / 128 for name, values in tensors.items()})

    folders = [write_model(tmp_path / dtype, dtype=dtype, edit=fit_every_dtype) for dtype in ["F32", "F16", "BF16"]]
    expected, *others = (score_text(load(folder, weights, isa), TEXT[:9]) for folder in folders for isa in ISAS)
    for found in others:
        assert_same_bits(found, expected)
