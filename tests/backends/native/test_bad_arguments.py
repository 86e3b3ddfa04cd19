"""Arguments that break the extension's contract raise an exception, and change nothing."""

import numpy as np
import pytest
from support.native import (
    ISAS,
    assert_same_bits,
    make_input,
    score,
    score_text,
    score_together,
    some_tokens,
    tiny_backend,
)

from specrace import _native
from specrace._native import Format
from specrace.backends.base import ForwardInput

TEXT = some_tokens(40)
REFUSED = (ValueError, TypeError)


def floats(*shape):
    return np.zeros(shape, np.float32)


def read_only(array):
    array.flags.writeable = False
    return array


def matrix(num_outputs=8, num_inputs=8, format=Format.f32):
    result = _native.Matrix(_native.Arena(), format, num_outputs, num_inputs, [])
    result.fill("portable", 0, Format.f32, floats(num_outputs, num_inputs))
    return result


def norm(size=8):
    return _native.RmsNorm([1] * size, 1e-5)


def rope(num_pairs):
    return _native.Rope([0.5] * num_pairs, 1)


def changed(changes, **arguments):
    return [changes.get(name, value) for name, value in arguments.items()]


def with_options(block, **options):
    for name, value in options.items():
        setattr(block, name, value)
    return block


def attention(**changes):
    matrices = changed(changes, query=matrix(), key=matrix(), value=matrix(), output=matrix())
    options = changed(changes, query_norm=norm(0), key_norm=norm(0), rope=rope(2), head_dim=4, window=4, scale=0.5)
    return _native.Attention(*matrices, *options)


def delta(**changes):
    matrices = changed(
        changes, qkv=matrix(12, 8), beta=matrix(2, 8), decay=matrix(2, 8), gate=matrix(), output=matrix()
    )
    vectors = changed(changes, convolution=[[1] * 12] * 2, decay_rates=[-1, -1], step_biases=[0, 0])
    return _native.GatedDelta(*matrices, *vectors, norm(4), changes.get("num_key_heads", 1), False)


def short_convolution(**changes):
    parts = changed(changes, input=matrix(24, 8), output=matrix(), convolution=[[1] * 8] * 2)
    return _native.ShortConvolution(*parts)


def mlp(size=8, format=Format.f32, **changes):
    return _native.Mlp(*changed(changes, gate=matrix(size, 8, format), up=matrix(size, 8), down=matrix(8, size)))


def moe(**changes):
    return _native.Moe(*changed(changes, router=matrix(2, 8), experts=[mlp(), mlp()], experts_per_token=1), True)


def decoder(**changes):
    """Return a decoder of one layer. Each change replaces the argument of that name in one of its blocks."""
    mixer = changed(changes, attention_norm=norm(), attention=attention(**changes))
    half = _native.FeedForward(*changed(changes, mlp_norm=norm(), mlp=mlp(**changes)), _native.RmsNorm([], 0), 1)
    layers = [_native.Layer(*mixer, half)]
    parts = changed(changes, embedding=matrix(), layers=layers, final_norm=norm(), lm_head=matrix())
    return _native.Decoder(_native.Model(*parts), ISAS[0], _native.ThreadPool(1))


# Each is given a cache of 30 slots.
BAD_INPUTS = {
    "negative token": lambda cache: (cache, [-1], [29], [0]),
    "token past the vocabulary": lambda cache: (cache, [64], [29], [0]),
    "token past an int": lambda cache: (cache, [2**32 + 1], [29], [0]),
    "token that is no integer": lambda cache: (cache, [1.5], [29], [0]),
    "no tokens": lambda cache: (cache, [], [], []),
    "too few parents": lambda cache: (cache, [1, 2], [29], [0]),
    "its own parent": lambda cache: (cache, [1, 2], [29, 31], [0]),
    "second root": lambda cache: (cache, [1], [-1], [0]),
    "negative parent": lambda cache: (cache, [1], [-5], [0]),
    "wanted past the end": lambda cache: (cache, [1], [29], [1]),
    "negative wanted": lambda cache: (cache, [1], [29], [-1]),
    "wanted twice": lambda cache: (cache, [1, 2], [29, 30], [1, 1]),
    "wanted descending": lambda cache: (cache, [1, 2], [29, 30], [1, 0]),
    "more final tokens than tokens": lambda cache: (cache, [1], [29], [0], 2),
    "no cache": lambda cache: (None, [1], [29], [0]),
    "not a cache": lambda cache: ("cache", [1], [29], [0]),
    "another model's cache": lambda cache: (decoder().new_cache(), [1], [-1], [0]),
}


@pytest.fixture(scope="module")
def backend(tmp_path_factory):
    return tiny_backend(tmp_path_factory.mktemp("model"))


@pytest.fixture
def caches(backend):
    """Two caches of 30 slots. After the test, they must go on as if nothing had happened."""
    pair = backend.new_cache(), backend.new_cache()
    for cache in pair:
        score(backend, cache, TEXT[:30])
    yield pair
    for cache in pair:
        assert len(cache) == 30
        assert_same_bits(score(backend, cache, TEXT[30:]), score_text(backend, TEXT)[30:])


@pytest.mark.parametrize("fault", BAD_INPUTS)
def test_a_bad_input_leaves_every_cache_of_the_call_as_it_was(backend, caches, fault):
    with pytest.raises(REFUSED):
        backend.forward([make_input(caches[0], [1, 2, 3, 4]), ForwardInput(*BAD_INPUTS[fault](caches[1]))])


def test_the_extension_refuses_too_many_rows_and_the_back_end_splits_them(backend, caches):
    inputs = [
        make_input(caches[0].fork(), [1, 2]),
        ForwardInput(caches[1].fork(), [*[1] * 4999, TEXT[30]], [29] * 5000, [0, 4999]),
    ]
    with pytest.raises(ValueError, match="too many rows"):
        backend._decoder.forward([make_input(caches[0], [1, 2]), inputs[1]._replace(cache=caches[1])], floats(4096))
    assert_same_bits(score_together(backend, inputs)[1][1], score_text(backend, TEXT)[30])


def test_a_call_needs_inputs_for_different_caches(backend, caches):
    with pytest.raises(ValueError, match="once per call"):
        backend.forward([make_input(caches[0], [1]), make_input(caches[0], [2])])
    with pytest.raises(ValueError, match="too few"):
        backend.forward([])


@pytest.mark.parametrize(("method", "slot"), [("keep", -1), ("keep", 30), ("trim", -1), ("trim", 31), ("trim", 2**32)])
def test_a_slot_outside_the_cache_is_refused(caches, method, slot):
    with pytest.raises(REFUSED):
        getattr(caches[0], method)(slot)


@pytest.mark.parametrize("logits", [floats(31), np.zeros(32), floats(64)[::2], read_only(floats(32)), None])
def test_logits_need_a_writable_float32_array_with_room(logits):
    model = decoder()
    cache = model.new_cache()
    with pytest.raises(REFUSED):
        model.forward([make_input(cache, [1])], logits)
    model.forward([make_input(cache, [1])], floats(32))
    assert len(cache) == 1


@pytest.mark.parametrize("hidden", [None, floats(15)])
def test_taps_need_an_array_with_room(hidden):
    model = decoder()
    cache = model.new_cache()
    with pytest.raises(ValueError, match="the array for the taps is too small"):
        model.forward([make_input(cache, [1])], floats(32), [0, 1], hidden)
    model.forward([make_input(cache, [1])], floats(32), [0, 1], floats(16))
    assert len(cache) == 1


def fill(first_output, stored, rows, format=Format.f32, isa="portable"):
    _native.Matrix(_native.Arena(), format, 40, 8, []).fill(isa, first_output, stored, rows)


def fill_quantized(format=Format.q4_k, first_output=0, quants=(8, 256), factors=16, multipliers=128, dtype=np.uint16):
    parts = np.zeros(quants, np.uint8), np.zeros(factors, dtype), np.zeros(multipliers, np.int8)
    _native.Matrix(_native.Arena(), format, 8, 256, []).fill_quantized(first_output, *parts)


@pytest.mark.parametrize("mixer", [delta, short_convolution])
def test_the_blocks_that_the_bad_calls_vary_are_accepted(mixer):
    model = decoder(attention=mixer(), mlp=moe())
    model.forward([make_input(cache := model.new_cache(), [1])], floats(32))
    assert len(cache) == 1


def test_the_quantized_rows_that_the_bad_calls_vary_are_accepted():
    fill_quantized()


SAMPLER = _native.Sampler(ISAS[0])
BAD_CALLS = {
    "no threads": lambda: _native.ThreadPool(0),
    "empty matrix": lambda: matrix(0, 8),
    "huge matrix": lambda: _native.Matrix(_native.Arena(), Format.f32, 2**30, 2**30, []),
    "short bias": lambda: _native.Matrix(_native.Arena(), Format.f32, 8, 8, [1.0]),
    "no such format": lambda: _native.block_bytes(len(Format)),
    "rows before the start": lambda: fill(-32, Format.f32, floats(32, 8)),
    "rows past the end": lambda: fill(32, Format.f32, floats(32, 8)),
    "rows off a panel's edge": lambda: fill(8, Format.f32, floats(32, 8)),
    "part of a panel": lambda: fill(0, Format.f32, floats(8, 8)),
    "rows too short": lambda: fill(0, Format.f32, floats(40, 7)),
    "rows narrower than their format": lambda: fill(0, Format.f32, np.zeros((40, 8), np.float16)),
    "quantised rows": lambda: fill(0, Format.q8_0, np.zeros((40, 8), np.uint16), Format.q8_0),
    "narrowing to bf16": lambda: fill(0, Format.f32, floats(40, 8), Format.bf16),
    "unknown kernels to fill": lambda: fill(0, Format.f32, floats(40, 8), isa="sse9"),
    "part of a group": lambda: _native.Matrix(_native.Arena(), Format.q4_k, 8, 288, []),
    "quantising to a ready-made format": lambda: fill(0, Format.f32, floats(40, 8), Format.q5_0),
    "quants for floats": lambda: fill_quantized(Format.f32),
    "quants of another format": lambda: fill_quantized(Format.q6_k),
    "quants past the end": lambda: fill_quantized(first_output=32),
    "quants that are not rows": lambda: fill_quantized(quants=2048),
    "too few quants": lambda: fill_quantized(quants=(8, 224)),
    "too few factors": lambda: fill_quantized(factors=15),
    "too few multipliers": lambda: fill_quantized(multipliers=127),
    "factors that are not bits": lambda: fill_quantized(dtype=np.float32),
    "no layers": lambda: decoder(layers=[]),
    "a layer that is None": lambda: decoder(layers=[None]),
    "empty heads": lambda: decoder(head_dim=0, rope=rope(0)),
    "too many frequencies": lambda: decoder(rope=rope(3)),
    "heads wider than the matrices": lambda: decoder(head_dim=16, rope=rope(8)),
    "heads that do not divide": lambda: decoder(head_dim=6, rope=rope(3)),
    "more key heads than query heads": lambda: decoder(key=matrix(16, 8), value=matrix(16, 8)),
    "short final norm": lambda: decoder(final_norm=norm(1)),
    "narrow output layer": lambda: decoder(lm_head=matrix(8, 7)),
    "short layer norm": lambda: decoder(mlp_norm=norm(1)),
    "short head norm": lambda: decoder(key_norm=norm(1)),
    "misshapen value": lambda: decoder(value=matrix(4, 8)),
    "misshapen attention output": lambda: decoder(output=matrix(8, 4)),
    "misshapen down": lambda: decoder(down=matrix(8, 40)),
    "shared keys without a source": lambda: decoder(key=None, value=None),
    "a gate without its rows": lambda: decoder(attention=with_options(attention(), is_gated=True)),
    "too few sinks": lambda: decoder(attention=with_options(attention(), sinks=[1])),
    "an empty period": lambda: decoder(attention=with_options(attention(), scale_period=0)),
    "no experts for a token": lambda: decoder(mlp=moe(experts_per_token=0)),
    "more experts for a token than there are": lambda: decoder(mlp=moe(experts_per_token=3)),
    "a router for other experts": lambda: decoder(mlp=moe(router=matrix(3, 8))),
    "experts of two sizes": lambda: decoder(mlp=moe(experts=[mlp(), mlp(40)])),
    "experts of two formats": lambda: decoder(mlp=moe(experts=[mlp(), mlp(format=Format.q8_0)])),
    "too few expert scales": lambda: decoder(mlp=with_options(moe(), expert_scales=[1])),
    "too few selection biases": lambda: decoder(mlp=with_options(moe(), has_sigmoid_scores=True, selection_biases=[1])),
    "selection biases before a softmax": lambda: decoder(mlp=with_options(moe(), selection_biases=[1, 1])),
    "a wide gate for the shared expert": lambda: decoder(mlp=with_options(moe(), shared_gate=matrix())),
    "no key heads": lambda: decoder(attention=delta(num_key_heads=0)),
    "no room for the keys": lambda: decoder(attention=delta(qkv=matrix(8, 8))),
    "no taps": lambda: decoder(attention=delta(convolution=[])),
    "too many taps": lambda: decoder(attention=delta(convolution=[[1] * 12] * 9)),
    "a short tap": lambda: decoder(attention=delta(convolution=[[1] * 11])),
    "no room for both gates": lambda: decoder(attention=short_convolution(input=matrix(16, 8))),
    "nothing to remember": lambda: decoder(attention=short_convolution(convolution=[[1] * 8])),
    "too few decay rates": lambda: decoder(attention=delta(decay_rates=[-1])),
    "empty window": lambda: decoder(window=0),
    "unknown kernels to sample": lambda: _native.Sampler("sse9"),
    "negative position": lambda: SAMPLER.gumbel(0, -1, floats(4)),
    "read-only noise": lambda: SAMPLER.gumbel(0, 0, read_only(floats(4))),
    "short noise": lambda: SAMPLER.race(floats(4), floats(3), 1.0, 1, 0.0),
    "no candidates": lambda: SAMPLER.race(floats(4), floats(4), 1.0, 0, 0.0),
    "negative scale in a race": lambda: SAMPLER.race(floats(4), floats(4), -1.0, 1, 0.0),
    "zero scale in a softmax": lambda: SAMPLER.softmax(floats(4), 0.0, floats(4)),
    "short softmax": lambda: SAMPLER.softmax(floats(4), 1.0, floats(3)),
    "infinite scale": lambda: SAMPLER.truncate(floats(4), np.inf, 0, 0.5, 0.0),
    "negative top-k": lambda: SAMPLER.truncate(floats(4), 1.0, -1, 1.0, 0.0),
    "NaN top-p": lambda: SAMPLER.truncate(floats(4), 1.0, 0, np.nan, 0.0),
    "min-p above 1": lambda: SAMPLER.truncate(floats(4), 1.0, 0, 1.0, 1.5),
    "float64 logits to truncate": lambda: SAMPLER.truncate(np.zeros(4), 1.0, 1, 1.0, 0.0),
}


@pytest.mark.parametrize("fault", BAD_CALLS)
def test_a_bad_call_raises(fault):
    with pytest.raises(REFUSED):
        BAD_CALLS[fault]()
