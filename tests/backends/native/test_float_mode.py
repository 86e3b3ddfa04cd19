"""The kernels flush denormals and round to nearest, whatever the caller does, and leave the caller's mode alone."""

import ctypes
import platform

import numpy as np
import pytest
from support.native import ISAS, assert_same_bits, score_text, some_tokens, tiny_backend

from specrace import _native

TEXT = some_tokens(12)
SMALLEST_NORMAL = 2.0**-126
ROUND_UPWARD = 0x800 if platform.machine() == "x86_64" else 0x400000


def scaling(powers):
    """An edit that multiplies each tensor whose name holds a key by that power of two."""

    def edit(tensors):
        for part, power in powers.items():
            tensors.update({name: values * 2.0**power for name, values in tensors.items() if part in name})

    return edit


# Each makes a good share of some values denormal, where they still show in the logits of the listed formats.
TINY_WEIGHTS = {"lm_head": -123, "model.norm": 100}
DENORMALS = {
    "weights": (TINY_WEIGHTS, ["f32", "bf16"]),
    "activations": ({"model.norm": -125, "lm_head": 14}, ["f32", "bf16"]),
    "sums": ({"model.norm": -110, "lm_head": -12}, ["f32", "bf16"]),
    "activation scales": ({"model.norm": -100}, ["q8", "q4"]),
    "fp16 weights and scales": ({"up_proj": -12, "down_proj": 12}, ["f16", "q8", "q4"]),
    "fp16 cache": ({"v_proj": -14, "o_proj": 14}, ["f16", "bf16", "q8", "q4"]),
}


@pytest.mark.parametrize(("where", "format"), [(where, each) for where in DENORMALS for each in DENORMALS[where][1]])
def test_denormals_give_the_same_bits_on_every_instruction_set_and_thread(tmp_path, where, format):
    edit = scaling(DENORMALS[where][0])
    expected = score_text(tiny_backend(tmp_path, format, "portable", edit=edit), TEXT)
    assert expected.any()
    for isa in ISAS:
        assert_same_bits(score_text(tiny_backend(tmp_path, format, isa, 2, edit=edit), TEXT), expected)


@pytest.mark.parametrize("format", ["f32", "bf16"])
@pytest.mark.parametrize("isa", ISAS)
def test_denormal_weights_count_as_zero(tmp_path, isa, format):
    def zeroed(tensors):
        scaling(TINY_WEIGHTS)(tensors)
        is_denormal = np.abs(tensors["lm_head.weight"]) < SMALLEST_NORMAL
        assert 0.1 < is_denormal.mean() < 0.9
        tensors["lm_head.weight"][is_denormal] = 0

    found = score_text(tiny_backend(tmp_path, format, isa, edit=scaling(TINY_WEIGHTS)), TEXT)
    assert_same_bits(found, score_text(tiny_backend(tmp_path, format, isa, edit=zeroed), TEXT))


@pytest.mark.parametrize("isa", ISAS)
def test_fp16_denormals_keep_their_value(tmp_path, isa):
    def shrunk(power):
        def edit(tensors):
            tensors["lm_head.weight"] = np.round(tensors["lm_head.weight"] * 512) * 2.0**power

        return score_text(tiny_backend(tmp_path, "f16", isa, edit=edit), TEXT)

    assert_same_bits(shrunk(-24) * np.float32(2**16), shrunk(-8))


def denormals_survive():
    return (np.array([SMALLEST_NORMAL], np.float32) / np.float32(4)).view(np.uint32)[0] != 0


@pytest.mark.parametrize("isa", ISAS)
def test_the_callers_denormals_survive_every_kind_of_call(tmp_path, isa):
    row, sampler = score_text(tiny_backend(tmp_path, "q8", isa, 2), TEXT)[0], _native.Sampler(isa)
    assert denormals_survive()
    noise = np.empty_like(row)
    sampler.gumbel(1, 2, noise)
    sampler.truncate(row, 1.0, 9, 0.9, 0.1)
    sampler.race(row, noise, 1.0, 2, 1.0)
    sampler.softmax(row, 1.0, noise)
    assert denormals_survive()
    with pytest.raises(_native.NonFiniteLogits):
        sampler.log_sum_exp(row * np.nan)
    assert denormals_survive()


@pytest.mark.parametrize("isa", ISAS)
def test_the_callers_rounding_mode_is_neither_used_nor_lost(tmp_path, isa):
    backend, libc = tiny_backend(tmp_path, "f32", isa), ctypes.CDLL(None)
    expected, one, tiny = score_text(backend, TEXT), np.float32(1), np.float32(1e-20)
    before = libc.fegetround()
    assert libc.fesetround(ROUND_UPWARD) == 0
    try:
        found = score_text(backend, TEXT)
        still_rounds_up = one + tiny > one
    finally:
        libc.fesetround(before)
    assert still_rounds_up
    assert_same_bits(found, expected)
