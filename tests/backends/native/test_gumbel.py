"""The noise is Threefry-2x32-20, turned into Gumbel variates that are fine enough to win races fairly."""

import numpy as np
import pytest
from support.native import ISAS

from specrace import _native

ROTATIONS = [(13, 15, 26, 6), (17, 29, 16, 24)]
MASK = 2**32 - 1


def key_schedule(key):
    """What is added to the two words before each group of four rounds, and after the last."""
    words = [key & MASK, key >> 32, (key & MASK) ^ (key >> 32) ^ 0x1BD11BDA]
    return [(words[group % 3], (words[(group + 1) % 3] + group) & MASK) for group in range(6)]


def threefry(key, x, y):
    """From Salmon et al. 2011. The words are Python integers or uint64 arrays."""
    for group, (add_x, add_y) in enumerate(key_schedule(key)):
        x, y = (x + add_x) & MASK, (y + add_y) & MASK
        for rotation in ROTATIONS[group % 2] if group < 5 else ():
            x = (x + y) & MASK
            y = ((y << rotation | y >> (32 - rotation)) & MASK) ^ x
    return x, y


def counter_that_gives(key, x, y):
    """Threefry run backwards."""
    for group, (add_x, add_y) in reversed(list(enumerate(key_schedule(key)))):
        for rotation in reversed(ROTATIONS[group % 2]) if group < 5 else ():
            y = y ^ x
            y = (y >> rotation | y << (32 - rotation)) & MASK
            x = (x - y) & MASK
        x, y = (x - add_x) & MASK, (y - add_y) & MASK
    return x, y


def expected_gumbels(key, position, size):
    x, y = threefry(key, np.arange(size, dtype=np.uint64), np.full(size, position, np.uint64))
    distance = ((x & 2**31 - 1) + ((y >> 1) + 0.5) / 2**31) / 2**32
    return -np.log(np.where(x >> 31, -np.log(distance), -np.log1p(-distance)))


def gumbels(key, position, size, isa=ISAS[0]):
    noise = np.empty(size, np.float32)
    _native.Sampler(isa).gumbel(key, position, noise)
    return noise


def kolmogorov_smirnov(uniforms):
    """Above 1.95 with a chance of 0.001 if they are uniform."""
    size = len(uniforms)
    return (np.abs(np.sort(uniforms) - (np.arange(size) + 0.5) / size).max() + 0.5 / size) * size**0.5


def test_the_reference_generator_gives_the_published_answer():
    assert threefry(0, 0, 0) == (0x6B200159, 0x99BA4EFE)


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize(("key", "position"), [(0, 0), (1, 2**32 - 1), (0x0123456789ABCDEF, 77), (2**64 - 1, 2**24)])
def test_noise_equals_the_reference(isa, key, position):
    for size in [1, 15, 17, 50_001]:
        found = gumbels(key, position, size, isa)
        np.testing.assert_allclose(found, expected_gumbels(key, position, size), rtol=3e-7, atol=5e-7)


@pytest.mark.parametrize("x", [0, 2**31 - 1, 2**31, 2**32 - 1])
@pytest.mark.parametrize("y", [0, 2**32 - 1])
def test_the_most_extreme_random_bits_give_accurate_finite_noise(x, y):
    keys = np.arange(2**18, dtype=np.uint64)
    tokens, positions = counter_that_gives(keys, np.full_like(keys, x), np.full_like(keys, y))
    key = int(tokens.argmin())  # one for which these bits fall on a token of a small vocabulary
    token, position = int(tokens[key]), int(positions[key])
    assert threefry(key, token, position) == (x, y)
    expected = expected_gumbels(key, position, token + 1)[token]
    for isa in ISAS:
        assert gumbels(key, position, token + 1, isa)[token] == pytest.approx(expected, rel=1e-6)


def test_noise_follows_the_gumbel_law():
    noise = gumbels(5, 0, 10**6).astype(np.float64)
    assert kolmogorov_smirnov(np.exp(-np.exp(-noise))) < 1.95


def test_the_winners_of_large_races_follow_the_law_of_the_tail():
    size = 150_000
    peaks, winners = np.array([(n.max(), n.argmax()) for n in (gumbels(6, at, size) for at in range(1000))]).T
    assert kolmogorov_smirnov(np.exp(-size * np.exp(-peaks))) < 1.95
    assert kolmogorov_smirnov((winners + 0.5) / size) < 1.95


def test_neighbouring_keys_positions_and_tokens_are_uncorrelated():
    size = 200_000
    rows = [gumbels(key, position, size) for key, position in [(8, 3), (9, 3), (8 + 2**32, 3), (8, 4)]]
    correlations = np.corrcoef([*rows, np.roll(rows[0], 1)]) - np.eye(5)
    assert np.abs(correlations).max() < 4.5 / size**0.5
