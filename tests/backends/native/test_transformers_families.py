"""Each family's tiny random checkpoint gives the logits that transformers computes from it in float32."""

import functools

import numpy as np
import pytest
from support.family_gguf import GGUF_FAMILIES, write_family_gguf
from support.family_models import FAMILY_CONFIGS, write_family
from support.native import load, make_input, score_text, some_tokens

torch = pytest.importorskip("torch", reason="there is no torch for Intel Macs")
reference = pytest.importorskip("support.family_reference")

torch.set_num_threads(1)  # its threads spin, which is slow on a busy machine
TOKENS = some_tokens(110)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """Maps a family's name to its folder and its reference logits."""

    @functools.cache
    def written(name):
        folder = write_family(tmp_path_factory.mktemp(name), name)
        logits = reference.reference_logits(folder, TOKENS)
        if name == "phi3_longrope":  # A text of up to 16 tokens takes the short factors.
            logits[:16] = reference.reference_logits(folder, TOKENS[:16])
        return folder, logits

    return written


def row_errors(found, expected):
    """Each row's root-mean-square error, as a share of the spread of the logits."""
    assert found.shape == expected.shape
    return np.sqrt(np.mean((found - expected) ** 2, axis=1)) / expected.std()


def assert_close(name, found, expected):
    errors = row_errors(found, expected)
    if name == "gpt_oss_mxfp4":  # Its experts' inputs are rounded to 8 bits, which now and then changes a later choice.
        assert np.median(errors) < 0.02
    else:
        assert errors.max() < 5e-5


@pytest.mark.parametrize("name", FAMILY_CONFIGS)
def test_safetensors_match(checkpoint, name):
    folder, expected = checkpoint(name)
    assert_close(name, score_text(load(folder), TOKENS), expected)


@pytest.mark.parametrize("name", GGUF_FAMILIES)
def test_gguf_files_match(checkpoint, tmp_path, name):
    write_family_gguf(tmp_path / "model.gguf", name)
    assert_close(name, score_text(load(tmp_path / "model.gguf"), TOKENS), checkpoint(name)[1])


def test_a_gguf_file_from_before_the_delta_matrices_were_joined_matches(checkpoint, tmp_path):
    write_family_gguf(tmp_path / "model.gguf", "qwen3_5", joined=False)
    assert_close("qwen3_5", score_text(load(tmp_path / "model.gguf"), TOKENS), checkpoint("qwen3_5")[1])


@pytest.mark.parametrize(
    "name", ["granitemoeshared", "mixtral", "qwen3_5_moe", "gemma3", "gemma4_moe", "gpt_oss", "lfm2", "lfm2_moe"]
)
def test_a_checkpoint_that_transformers_saves_again_matches(checkpoint, tmp_path, name):
    folder, expected = checkpoint(name)
    reference.reference_model(folder).save_pretrained(write_family(tmp_path, name))
    assert_close(name, score_text(load(tmp_path), TOKENS), expected)


@pytest.mark.parametrize("name", ["granitemoe", "qwen3_5_text", "gemma4_e", "lfm2"])
def test_hidden_states_match(checkpoint, name):
    backend = load(checkpoint(name)[0])
    [output] = backend.forward(
        [make_input(backend.new_cache(), TOKENS, logits_indices=[3])], taps=range(backend.num_layers + 1)
    )
    with torch.no_grad():
        states = reference.reference_model(checkpoint(name)[0])(
            torch.tensor([TOKENS]), output_hidden_states=True
        ).hidden_states
    np.testing.assert_allclose(output.hidden, torch.stack(states, dim=2)[0].numpy(), atol=2e-4, strict=True)
