"""docs/arithmetic.md is enough: a twin that implements only that page gives the pinned digests."""

import itertools
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import test_known_bits as known
from support.family_gguf import write_family_gguf
from support.native import assert_same_bits, load, score_text
from support.tiny import LETTERS, random_values, write_model
from support.twin import floats, sampler
from support.twin.floats import add, fma, mul, single
from support.twin.model import logits_of
from support.twin.parts import read_model

from specrace import _native

# By name: what writes the case, its arguments, and the pinned digest.
CASES = {
    "-".join(arguments): (write, arguments, digest)
    for write, digests in {
        known.format_case: {(format,): digest for format, digest in known.LOGITS.items()},
        known.family_case: {
            (name, weights): digest
            for name, pair in known.FAMILY_LOGITS.items()
            for weights, digest in zip(("stored", "q4"), pair, strict=True)
        },
        known.gguf_case: known.GGUF_LOGITS,
        known.long_case: known.LONG_LOGITS,
        known.denormal_case: known.DENORMAL_LOGITS,
    }.items()
    for arguments, digest in digests.items()
}


def shares_in_doubles(e, chosen, renormalizes):
    return single(e / np.take_along_axis(e, chosen, -1).sum(-1, np.float64, keepdims=True))


# By name: a case, a part of the twin, and what replaces that part.
FAULTS = {
    "longer segments": ("ministral-BF16", "attention.SEGMENT", 512),
    "fewer lanes": ("f32", "functions.LANES", 16),
    "no fused multiply-add": ("Q8_0-stored", "products.fma", lambda a, b, c: add(mul(a, b), c)),
    "bf16 in input order": ("granite-stored", "products.input_order", lambda format, size: range(size)),
    "the minimum of version 1": ("Q4_K-stored", "products.add_minimum", lambda m, s, n, to: fma(mul(m, s), n, to)),
    "the router of version 1": ("granitemoe-q4", "networks.shares", shares_in_doubles),
    "experts in reverse": ("granitemoe-q4", "networks.order_of_experts", lambda chosen: np.unique(chosen)[::-1]),
    "one tap less": ("lfm2-stored", "convolution.along", lambda taps: taps.T[1:]),
    "a shorter search for q4": ("Q5_K-q4", "weights.Q4_TOPS", (7, 7.5, 8, 8.5)),
    "denormal weights are kept": ("weights-f32", "floats.LEAST_KEPT", 0),
    "denormal sums are kept": ("sums-bf16", "floats.LEAST_KEPT", 0),
    "denormal scales are kept": ("scales of runs-q8", "floats.LEAST_KEPT", 0),
    "no rounding of the cache": ("fp16 scales and cache-q4", "attention.fp16", lambda x: x),
}


@pytest.fixture
def no_extension(monkeypatch):
    for name in dir(_native):
        if not name.startswith("__"):
            monkeypatch.delattr(_native, name)


def gives_the_known_logits(folder, case):
    write, arguments, digest = CASES[case]
    path, weights, text = write(folder, *arguments)
    return known.digest(logits_of(read_model(path, weights), text)) == digest


def test_the_page_states_this_version():
    page = Path(known.__file__).parent.parent / "docs" / "arithmetic.md"
    assert f"This page states version {_native.ARITHMETIC_VERSION} " in page.read_text()


@pytest.mark.parametrize("case", CASES)
def test_the_twin_gives_the_known_logits(tmp_path, no_extension, case):
    assert gives_the_known_logits(tmp_path, case)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_the_twin_changes_a_digest(tmp_path, monkeypatch, fault):
    case, part, replacement = FAULTS[fault]
    monkeypatch.setattr(f"support.twin.{part}", replacement)
    assert not gives_the_known_logits(tmp_path, case)


@pytest.mark.parametrize("case", ["-".join(key) for key in known.DENORMAL_LOGITS])
def test_the_denormal_digests_hold_where_results_are_flushed_before_rounding(tmp_path, monkeypatch, case):
    """Arm does so, and the page leaves that open."""
    monkeypatch.setattr(floats, "LEAST_KEPT", 2.0**-126)
    assert gives_the_known_logits(tmp_path, case)


@pytest.mark.parametrize("name", ["qwen3_5_moe", "gemma4_e", "lfm2_moe"])
def test_the_twin_agrees_with_the_kernels_in_f32(tmp_path, name):
    """No rounding of inputs hides a last bit here. A GGUF file also has tiled heads, and rates without a logarithm."""
    path, text = tmp_path / "model.gguf", known.squares(12)
    write_family_gguf(path, name)
    assert_same_bits(logits_of(read_model(path), text), score_text(load(path), text))


def test_the_twin_gives_the_known_keys_and_gumbels(no_extension):
    assert {request: sampler.key_of(*request) for request in known.KEYS} == known.KEYS
    assert {(key, at): known.digest(sampler.noise(key, at, 151_936)) for key, at in known.GUMBELS} == known.GUMBELS


def test_the_twin_gives_the_known_text_of_the_race(tmp_path, no_extension):
    """Each token is the one that follows those before it, so one pass over the text checks them all."""
    prompt = [1 + LETTERS.index(letter) for letter in "Once upon a time"]
    text, key = prompt + known.TEXTS["race"], sampler.key_of(7, prompt)
    logits = logits_of(read_model(write_model(tmp_path)), text)
    ends = range(len(prompt), len(text))
    assert [sampler.next_token(logits[end - 1], text[:end], key, **known.SETTINGS) for end in ends] == known.TEXTS[
        "race"
    ]


def nearest_float(exact):
    unit = Fraction(2) ** (int(np.frexp(float(exact))[1]) - 24)
    return float(round(exact / unit) * unit)


def test_the_twins_fma_rounds_once():
    """In the first cases a double rounds the sum to a tie between two floats, which then goes the wrong way."""
    near_ties = itertools.product([1 + 2**-23, -1 - 2**-23], [2**-24 - 2**-47], [1, 1 + 2**-23, -1 - 2**-23])
    cases = single([*near_ties, *random_values((300, 3), "fma") * [1, 1 / 3, 2**-20]])
    expected = [nearest_float(Fraction(a) * Fraction(b) + Fraction(c)) for a, b, c in cases.tolist()]
    a, b, c = cases.T
    assert fma(a, b, c).tolist() == expected != single(a.astype(np.float64) * b + c).tolist()
