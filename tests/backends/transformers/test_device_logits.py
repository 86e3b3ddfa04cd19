"""Sampling on a torch device agrees with sampling on the host, and keeps the logits where they are."""

import functools
import math

import numpy as np
import pytest

from specrace import SamplingParams
from specrace.errors import NonFiniteLogitsError
from specrace.sampling.host_logits import HostLogits
from specrace.sampling.params import with_defaults
from specrace.sampling.state import SamplingSettings
from specrace.utils.isa import chosen_isa, sampler_kernels

torch = pytest.importorskip("torch")

from torch._dynamo.testing import CompileCounter  # noqa: E402
from torch.overrides import TorchFunctionMode  # noqa: E402

from specrace.backends.transformers.device_logits import (  # noqa: E402
    DeviceNoise,
    DeviceSampler,
    gumbel_from_bits,
)

KERNELS = sampler_kernels(chosen_isa())
WIDTH = 1003
PENALTIES = {"repetition_penalty": 1.7, "presence_penalty": 0.4, "frequency_penalty": 0.9}
BIAS = {"logit_bias": {3: 6.0, 5: -math.inf, 8: 4.0, WIDTH + 7: 9.0}}
SETTINGS = [
    {"temperature": 0},
    {"temperature": 0, "top_k": 2, **PENALTIES, **BIAS},
    {"temperature": 1},
    {"temperature": 1e-40},
    {"temperature": 0.7, "top_k": 5},
    {"temperature": 2, "top_k": 10**9},
    {"temperature": 1.3, "top_p": 0.8},
    {"temperature": 1, "top_p": 1e-60},
    {"temperature": 0.9, "min_p": 0.2},
    {"temperature": 1, "min_p": 1},
    {"temperature": 1, **BIAS},
    {"temperature": 1.5, "top_k": 40, "top_p": 0.9, "min_p": 0.1, **PENALTIES, **BIAS},
]


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return torch.device(request.param)


@pytest.fixture
def sampler(device):
    return DeviceSampler(device, compile=False)


@pytest.fixture
def noise(sampler):
    return DeviceNoise(sampler.device, compile=False)


def state_of(seed=0, **settings):
    params = with_defaults(SamplingParams(seed=seed, **settings), {})
    return SamplingSettings(params, [1, 2, 3, WIDTH + 1]).state_after([3, 9, 9, WIDTH + 2]).after([9, 4])


def some_rows(device, num_rows=4, dtype=torch.float32, width=WIDTH):
    """A slice of wider rows, in which the tokens that get penalties are among the likeliest."""
    values = 2 * np.random.default_rng(num_rows).normal(size=(num_rows, width + 5))
    values[:, 1:10] += 5
    values[1::2] -= 20  # repetition penalties treat negative logits differently
    values[:, 20:30] = -np.inf
    return torch.tensor(values).to(device, dtype)[:, :width]


def on_host(rows):
    return HostLogits(rows.float().cpu().contiguous().numpy(), KERNELS)


def assert_same_ranking(found, expected):
    assert found[0] == expected[0]
    assert found[1] == pytest.approx(expected[1], rel=1e-4, abs=1e-30)


def assert_same_samples(found, expected, row, state):
    assert found.race(row, state) == expected.race(row, state)
    assert found.gumbel_top_k(row, state, 3) == expected.gumbel_top_k(row, state, 3)
    assert_same_ranking(found.gumbel_top_k(row, state, 12, 0.8), expected.gumbel_top_k(row, state, 12, 0.8))
    np.testing.assert_allclose(found.probabilities(row, state), expected.probabilities(row, state), rtol=1e-4)


@pytest.mark.parametrize(
    ("key", "counter", "expected"),
    [(0, 0, [0x6B200159, 0x99BA4EFE]), (2**64 - 1, 2**32 - 1, [0x1CB996FC, 0xBB002BE7])],
)
def test_threefry_gives_its_published_vectors(device, noise, key, counter, expected):
    word = torch.tensor(counter, device=device)
    assert [int(each) for each in noise.threefry(key, word, word)] == expected


@pytest.mark.parametrize("key", [0, 2**64 - 1, 0x9E3779B97F4A7C15])
def test_the_noise_is_the_hosts(noise, key):
    positions, expected = [0, 77, 2**32 - 1], np.empty((3, 50_000), np.float32)
    for position, row in zip(positions, expected, strict=True):
        KERNELS.gumbel(key, position, row)
    np.testing.assert_allclose(noise.gumbel(key, positions, 50_000).cpu().numpy(), expected, rtol=3e-7, atol=4e-7)


def test_the_most_extreme_bits_give_distinct_finite_noise(device):
    x, y = torch.tensor([[0, 0, 1, 2**31], [0, 2, 0, 0]], device=device)
    exponentials = [2.0**-64, 3 * 2.0**-64, 2.0**-32, 64 * math.log(2)]
    assert gumbel_from_bits(x, y).tolist() == pytest.approx(-np.log(exponentials), rel=1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_samples_are_the_hosts(sampler, settings, dtype):
    rows = some_rows(sampler.device, dtype=dtype)
    found, expected = sampler.logits(rows), on_host(rows)
    for row in range(len(rows)):
        state = state_of(row, **settings)
        for each in (state, state.after([7] * 5), state._replace(noise=state.noise.stream("draft", row))):
            assert_same_samples(found, expected, row, each)
        np.testing.assert_array_equal(found.row(row), expected.row(row), strict=True)


@pytest.mark.parametrize("count", [0, 6, 2 * WIDTH])
def test_unprocessed_probabilities_are_the_hosts(sampler, count):
    rows = some_rows(sampler.device, dtype=torch.float16)
    found, expected = sampler.logits(rows), on_host(rows)
    for row, token in enumerate([0, 25, 500, WIDTH - 1]):
        assert_same_ranking(found.top_k(row, count + 1), expected.top_k(row, count + 1))
        assert_same_ranking(*(list(zip(*each.logprobs(row, token, count), strict=True)) for each in (found, expected)))


def test_ties_go_to_the_lowest_id(sampler):
    rows = torch.full((1, WIDTH), -1.0, device=sampler.device)
    rows[0, 100::2], rows[0, 101::2] = -0.0, 0.0
    logits, greedy = sampler.logits(rows), state_of(temperature=0)
    assert logits.race(0, greedy) == 100
    assert logits.gumbel_top_k(0, greedy, 4)[0] == logits.top_k(0, 4)[0] == [100, 101, 102, 103]
    for cut in ({"top_k": 4}, {"top_k": 8, "top_p": 0.5}):
        assert np.flatnonzero(logits.probabilities(0, state_of(**cut))).tolist() == [100, 101, 102, 103]


@pytest.mark.parametrize(("where", "value"), [(40, math.nan), (40, -math.nan), (40, math.inf), (..., -math.inf)])
def test_a_row_that_is_not_finite_fails_only_when_used(sampler, where, value):
    rows = some_rows(sampler.device)
    rows[1, where] = value
    logits, uses = sampler.logits(rows), [lambda row: logits.top_k(row, 3), lambda row: logits.logprobs(row, 0, 0)]
    for settings in SETTINGS:
        state = state_of(**settings)
        uses += [functools.partial(method, state=state) for method in (logits.race, logits.probabilities)]
        uses.append(functools.partial(logits.gumbel_top_k, state=state, count=2))
    for use in uses:
        use(0)
        with pytest.raises(NonFiniteLogitsError):
            use(1)


@pytest.mark.parametrize("num_rows", [0, 3])
def test_reindexing_moves_and_removes_logits(sampler, num_rows):
    rows = some_rows(sampler.device, num_rows)
    for logits in (sampler.logits(rows), on_host(rows)):
        for first in (7, 8):
            moved = logits.reindexed(np.array([first, -1, WIDTH - 1, 0]))
            for row, values in enumerate(rows.tolist()):
                assert moved.row(row).tolist() == [values[first], -math.inf, values[-1], values[0]]
                assert sorted(moved.gumbel_top_k(row, state_of(), 4)[0]) == [0, 2, 3]


def test_logits_outlast_the_buffer_that_they_came_in(sampler):
    rows = torch.eye(3, device=sampler.device)
    logits = sampler.logits(rows)
    rows.zero_()
    assert logits.race(2, state_of(temperature=0)) == 2


class Reads(TorchFunctionMode):
    """Notes the size of each tensor that the host reads."""

    NAMES = frozenset(["cpu", "item", "tolist", "nonzero", "__bool__", "__int__", "__float__", "__index__"])

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in self.NAMES:
            self.sizes.append(args[0].numel())
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_each_call_reads_a_few_numbers_once(sampler, settings):
    rows, state = some_rows(sampler.device), state_of(**settings)
    with Reads() as reads:
        logits = sampler.logits(rows)
        logits.race(0, state)
        logits.reindexed(np.arange(WIDTH)).gumbel_top_k(1, state, 4, 1.0)
        logits.logprobs(2, 0, 5)
        for row in range(4):
            logits.top_k(row, 6)
    assert reads.sizes == [2, 2 + 2 * 4, 3 + 2 * 5, 4 * (2 + 2 * 6)]


def test_noise_is_made_once_for_both_models_and_dropped_when_passed(device, monkeypatch):
    made, gumbel = [], DeviceNoise.gumbel
    monkeypatch.setattr(DeviceNoise, "gumbel", lambda *args: made.append(args[-1]) or gumbel(*args))
    draft, target = (DeviceSampler(device, compile=False).logits(some_rows(device)) for _ in range(2))
    state = state_of()
    for logits in (draft, target):
        for depth in range(6):
            logits.race(0, state.after([1] * depth))
    assert made == [WIDTH]

    wider = some_rows(device, width=2 * WIDTH)
    assert_same_samples(DeviceSampler(device, compile=False).logits(wider), on_host(wider), 0, state)
    state.noise.forget_before(state.position + 1)
    target.race(0, state)
    assert made == [WIDTH, 2 * WIDTH, WIDTH]


@pytest.fixture
def compiler(monkeypatch):
    counter = CompileCounter()
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=counter))
    return counter


def test_all_is_compiled_at_once_for_any_settings_and_any_vocabulary(device, compiler):
    sampler = DeviceSampler(device, compile=True)  # a graph break would raise
    # Truncation, scaling and ranking; then the two parts of the noise, for one position and for several.
    assert compiler.frame_count == 3 + 2 * 2
    for seed, settings in enumerate(SETTINGS):
        width = [WIDTH, 64, 5000][seed % 3]
        rows = some_rows(device, 1 + seed, [torch.float32, torch.bfloat16][seed % 2], width)
        found, expected, state = sampler.logits(rows), on_host(rows), state_of(seed, **settings).after([2] * seed)
        for each in (state, state._replace(noise=state.noise.stream("draft"))):
            assert_same_samples(found, expected, seed, each)
        assert found.logprobs(0, 0, seed)[-1][0] == expected.logprobs(0, 0, seed)[-1][0]
        assert_same_ranking(found.top_k(0, 1 + seed), expected.top_k(0, 1 + seed))
    assert compiler.frame_count == 3 + 2 * 2


def test_many_models_do_not_reach_the_recompile_limit(device, compiler):
    with torch._dynamo.config.patch(recompile_limit=2):  # which one model uses up
        for _ in range(2):
            DeviceSampler(device, compile=True)
    assert compiler.frame_count == 2 * (3 + 2 * 2)
