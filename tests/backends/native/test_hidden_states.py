"""A token's hidden states have the same bits in any call, and asking for them changes no logit."""

import numpy as np
import pytest
from support.native import ISAS, ODD, assert_same_bits, make_input, score, score_text, some_tokens, tiny_backend

TEXT = some_tokens(130)
ALL_TAPS = [0, 1, 2]


@pytest.fixture(scope="module", params=["bf16", "q4"])
def format(request):
    return request.param


@pytest.fixture(scope="module")
def alone(tmp_path_factory, format):
    """The hidden states of TEXT when each token has a call to itself, on one thread."""
    backend = tiny_backend(tmp_path_factory.mktemp("model"), format, **ODD)
    cache = backend.new_cache()
    return np.array(
        [backend.forward([make_input(cache, [token])], taps=ALL_TAPS)[0].hidden[0].copy() for token in TEXT]
    )


@pytest.mark.parametrize("taps", [ALL_TAPS, [1], [2, 0, 2]], ids=str)
@pytest.mark.parametrize("isa", ISAS)
def test_every_token_of_a_batch_gets_its_hidden_states(tmp_path, format, alone, isa, taps):
    backend = tiny_backend(tmp_path, format, isa, threads=2, **ODD)
    logits, tree = score_text(backend, TEXT), backend.new_cache()
    score(backend, tree, TEXT[:30], logits_indices=[])
    silent, prompt, drafted = backend.forward(
        [
            make_input(backend.new_cache(), TEXT[:5], logits_indices=[]),
            make_input(backend.new_cache(), TEXT, logits_indices=[7, 129]),
            make_input(tree, [TEXT[30], 9, TEXT[31]], parents=[29, 30, 30]),
        ],
        taps=taps,
    )
    assert_same_bits(silent.hidden, alone[:5, taps])
    assert_same_bits(prompt.hidden, alone[:, taps])
    assert_same_bits(drafted.hidden[[0, 2]], alone[30:32, taps])
    assert_same_bits(
        np.array([prompt.logits.row(0), prompt.logits.row(1), drafted.logits.row(2)]), logits[[7, 129, 31]]
    )


def test_a_step_that_takes_several_calls_gives_the_same_hidden_states(tmp_path, format, alone):
    backend = tiny_backend(tmp_path, format, **ODD)
    inputs = [
        make_input(backend.new_cache(), TEXT, logits_indices=[]) for _ in range(33)
    ]  # A call takes 4,096 tokens at most.
    for output in backend.forward(inputs, taps=ALL_TAPS):
        assert_same_bits(output.hidden, alone)


def test_there_are_no_hidden_states_without_taps(tmp_path):
    backend = tiny_backend(tmp_path)
    assert backend.forward([make_input(backend.new_cache(), TEXT)])[0].hidden is None


@pytest.mark.parametrize("tap", [-1, 3])
def test_a_tap_outside_the_model_is_refused(tmp_path, tap):
    backend = tiny_backend(tmp_path)
    cache = backend.new_cache()
    with pytest.raises(ValueError, match="a tap must be from 0 to the number of layers"):
        backend.forward([make_input(cache, TEXT)], taps=[0, tap])
    assert len(cache) == 0
