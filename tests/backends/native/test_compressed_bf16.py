"""bf16 weights keep every bit when they are compressed, whatever their values."""

import numpy as np
import pytest
from support.native import ISAS, assert_same_bits, load, score_text, some_tokens
from support.tiny import write_model

from specrace import SpecraceError, _native
from specrace._native import Format

RANDOM = np.random.default_rng(0)


def bf16(values):
    return (np.asarray(values, np.float32).view(np.uint32) >> 16).astype(np.uint16)


def spanning(num_high_bytes, lowest):
    """Return weights of both signs, whose exponents take exactly that many high bytes."""
    sizes = RANDOM.integers(lowest << 8, (lowest + num_high_bytes) << 8, (64, 256))
    return (sizes | RANDOM.integers(0, 2, sizes.shape) << 15).astype(np.uint16)


WEIGHTS = {
    "every value in order": np.arange(2**16, dtype=np.uint16).reshape(256, 256),
    "every value shuffled": RANDOM.permutation(2**16).astype(np.uint16).reshape(256, 256),
    "normal, with ragged edges": bf16(RANDOM.normal(0, 0.02, (77, 2100))),
    "zeros": np.zeros((32, 64), np.uint16),
    "eight high bytes": spanning(8, 55),
    "nine high bytes": spanning(9, 55),
    "the largest": spanning(3, 125),
}


def matrix_of(weights, isa, is_compressed):
    matrix = _native.Matrix(_native.Arena(), Format.bf16, *weights.shape, [], is_compressed)
    for first in reversed(range(0, len(weights), 64)):
        matrix.fill(isa, first, Format.bf16, weights[first : first + 64])
    return matrix


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("name", WEIGHTS)
def test_every_weight_comes_back(name, isa):
    num_rows, size = (weights := WEIGHTS[name]).shape
    found = np.empty((num_rows, -(-size // 32) * 32), np.float32)
    _native.RowOperations(isa, _native.ThreadPool(1), 32).look_up(
        matrix_of(weights, isa, True), range(num_rows), 1, found
    )
    np.testing.assert_array_equal(found.view(np.uint32)[:, :size], weights.astype(np.uint32) << 16)


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("name", ["normal, with ragged edges", "zeros", "eight high bytes", "nine high bytes"])
def test_products_are_those_of_the_plain_matrix_for_any_number_of_rows(name, isa):
    weights, operations = WEIGHTS[name], _native.RowOperations(isa, _native.ThreadPool(1), 32)
    matrices = [matrix_of(weights, isa, is_compressed) for is_compressed in (False, True)]
    panels = np.arange(-(-len(weights) // 32), dtype=np.int32)
    for num_rows in range(1, 27):
        inputs = np.random.default_rng(num_rows).normal(size=(num_rows, weights.shape[1])).astype(np.float32)
        results = np.empty((2, num_rows, 32 * len(panels)), np.float32)
        for matrix, result in zip(matrices, results, strict=True):
            operations.multiply(matrix, inputs, panels, 1, 0, result)
        assert_same_bits(*results)


@pytest.mark.parametrize(("name", "bytes_per_weight"), [("eight high bytes", 1.5), ("nine high bytes", 2)])
def test_a_matrix_takes_12_or_16_bits_a_weight_and_a_line_for_each_panel(name, bytes_per_weight):
    assert matrix_of(WEIGHTS[name], ISAS[0], True).num_bytes == WEIGHTS[name].size * bytes_per_weight + 2 * 64


@pytest.mark.parametrize("isa", ISAS)
def test_a_compressed_model_is_smaller_and_gives_the_same_logits(tmp_path, monkeypatch, isa):
    folder, backends = write_model(tmp_path, dtype="BF16", hidden_size=256, intermediate_size=512), []
    for setting in "01":
        monkeypatch.setenv("SPECRACE_COMPRESS", setting)
        backends.append(load(folder, isa=isa))
    assert 0.75 < backends[1].weight_bytes / backends[0].weight_bytes < 0.85
    assert_same_bits(*(score_text(backend, some_tokens(40)) for backend in backends))


def test_an_unknown_setting_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("SPECRACE_COMPRESS", "maybe")
    with pytest.raises(SpecraceError, match="SPECRACE_COMPRESS=maybe means nothing"):
        load(write_model(tmp_path))
