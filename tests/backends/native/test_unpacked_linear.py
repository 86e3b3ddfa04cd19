"""Products with weights in PyTorch's layout."""

import numpy as np
import pytest

from specrace import _native


def small_integers(shape, seed):
    """bf16 holds them, and their sums are exact in any order."""
    values = np.random.default_rng(seed).integers(-100, 100, shape).astype(np.float32)
    return values, (values.view(np.uint32) >> 16).astype(np.uint16)


@pytest.mark.parametrize("isa", _native.supported_isas())
@pytest.mark.parametrize("num_rows", [0, 1, 2, 7, 35])
def test_the_product_is_exact(isa, num_rows):
    (weights, weight_bits), (inputs, input_bits) = small_integers((96, 160), 0), small_integers((num_rows, 160), 1)
    results = np.full((num_rows, 96), np.nan, np.float32)
    _native.multiply_unpacked(isa, 2, weight_bits, input_bits, results)
    assert np.array_equal(results, inputs @ weights.T)


@pytest.mark.parametrize(
    "shapes", [[(32, 48), (1, 48), (1, 32)], [(40, 32), (1, 32), (1, 40)], [(32, 32), (2, 32), (1, 32)]]
)
def test_shapes_that_do_not_fit_are_refused(shapes):
    arrays = [np.zeros(shape, dtype) for shape, dtype in zip(shapes, [np.uint16, np.uint16, np.float32], strict=True)]
    with pytest.raises(ValueError, match=r"whole blocks|shapes differ"):
        _native.multiply_unpacked("portable", 1, *arrays)
