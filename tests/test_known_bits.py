"""Bits that every machine, compiler and instruction set must reproduce. A change here changes what seeds give.

Built wheels run this file, so it needs only pytest and the core package.
"""

import hashlib

import numpy as np
import pytest
from support.clock import where_drafting_pays
from support.family_models import FAMILY_CONFIGS, write_family
from support.native import FORMATS, ISAS, ODD, forcing, load, score_text, tiny_backend
from support.tiny import write_model

from specrace import Engine, SamplingParams, _native
from specrace.sampling.noise import Noise

KEYS = {  # by seed, prompt and choice
    (0, (1,), 0): 0x189EDCA580EBA9E6,
    (0, (1,), 1): 0xA685D48596952C02,
    (42, (1, 23), 0): 0xA9553C7434E95D05,
    (42, (12, 3), 0): 0xC3856737AFC94449,
    (-1, (5, 0, 5), 0): 0x0AC162AF5E8941E2,
    (2**64 - 1, (5, 0, 5), 0): 0x1456CDBFB8F68A01,
}
FIRST_GUMBELS = ["0x1.398722p-1", "0x1.f24744p-1", "0x1.6369cap-1", "-0x1.a495ecp-2"]
GUMBELS = {  # by key and position
    (0, 0): "9cbf341676be2b65",
    (0x0123456789ABCDEF, 77): "17ad68d6bdc3eba9",
    (2**64 - 1, 2**24): "c894fd892745fa42",
}
LOGITS = {
    "f32": "108e8f34b370a623",
    "f16": "122a051380e45929",
    "bf16": "a1fbd8a8f7d7ba2e",
    "q8": "7eae9ee9a3be4427",
    "q4": "957df69f6e8e93a7",
}
FAMILY_LOGITS = {  # in bf16, and in q4
    "granite": ("04fb0975b8ed549e", "5772b1b9f81358f9"),
    "granitemoe": ("b64f266035daa4b6", "e8c6eb5891381e7a"),
    "granitemoeshared": ("377ac4195292d0d7", "3130b800f989bc8d"),
    "mixtral": ("d7a3465061990c45", "65c9961fb67186a7"),
    "qwen2_moe": ("0d4264f34a5e3117", "8cea107ff1fd7025"),
    "qwen3_moe": ("242b9e21d9c7125f", "883ff80c4d5e8562"),
    "qwen3_moe_mixed": ("07a36ea701f7e010", "943e5d742fd05fa9"),
    "qwen3_5": ("27fe2c536f43284e", "d09a85b0e66e8e3f"),
    "qwen3_5_text": ("f62a20743a3b11ed", "87f20d13de748a29"),
    "qwen3_5_moe": ("a1b5dbd0179a16ab", "155c61e4d121a2eb"),
    "qwen3_5_moe_text": ("d8fec52283ceb688", "6eeb1225a56cb820"),
    "gemma3_text": ("bbd0c59df11dc777", "21b79d9f3f6f4f40"),
    "gemma3_scaled": ("18fbc4096238ef84", "62f9330316ed1c21"),
    "gemma3": ("6d97f5d7030545be", "ad7803c4ba4cc2f3"),
    "gemma4_text": ("f968b1e0e54b565f", "f99abb9632f1782d"),
    "gemma4_e": ("8c90bf2a527a33d7", "33268946d1efcb9a"),
    "gemma4_moe": ("30966dd473f79a61", "f0247fc854345e90"),
    "gpt_oss": ("4f43cc7b12851937", "3b2bb70f7b257b69"),
    "gpt_oss_mxfp4": ("767ad7d8e8e26ee9", "0426e3e1dfb29847"),
    "phi3": ("9f9a6e8c9de01c20", "97efd089d51d5b7c"),
    "phi3_longrope": ("cbb4b12990a81c01", "e3145ad19ff1511a"),
    "smollm3": ("3b489ba625c5d044", "1eb2c32dcb7f3e1a"),
    "ministral": ("f94058b8b161aa45", "366b98a9c3b2fed4"),
    "ministral3": ("8374f6c10c1f6567", "69b71720ac9d8e5d"),
    "mistral3": ("ee9e233a350e1308", "fc9908a5ba1ccc33"),
    "mistral3_ministral3": ("a5daebe506cb2730", "54da960d1b71a8ab"),
}
TEXTS = {
    "race": [42, 22, 45, 5, 29, 16, 18, 63, 40, 31, 5, 5, 28, 4, 16, 50, 37, 42, 56, 37, 23, 11, 20, 34],
    "rejection": [10, 10, 46, 63, 60, 60, 35, 16, 33, 3, 26, 56, 58, 50, 12, 35, 40, 42, 9, 60, 45, 56, 29, 20],
    "block": [29, 29, 25, 42, 46, 0, 62, 23, 50, 48, 60, 2, 46, 18, 31, 34, 58, 54, 50, 59, 18, 62, 59, 23],
    "spectr": [10, 60, 34, 42, 5, 49, 61, 18, 8, 20, 49, 47, 44, 52, 49, 2, 42, 44, 49, 42, 63, 49, 63, 28],
}
SETTINGS = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.01, "repetition_penalty": 1.1}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}


def digest(values):
    assert np.isfinite(values).all()
    return hashlib.sha256(values.astype("<f4").tobytes()).hexdigest()[:16]


def test_requests_get_the_known_keys():
    assert {request: Noise.for_request(*request).key for request in KEYS} == KEYS


def test_a_key_gives_the_known_streams_and_uniforms():
    assert Noise(1).stream("draft", 2, 3).key == 0x33CFCE07F0CEB940
    assert Noise(1).uniform("accept", 2, 3) == 0.2792349644784057


@pytest.mark.parametrize("isa", ISAS)
def test_a_key_gives_the_known_gumbels(isa):
    kernels = _native.Sampler(isa)
    assert Noise(0).gumbel(0, 4, kernels).tolist() == [float.fromhex(each) for each in FIRST_GUMBELS]
    assert {(key, at): digest(Noise(key).gumbel(at, 151_936, kernels)) for key, at in GUMBELS} == GUMBELS


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("isa", ISAS)
def test_a_tiny_model_gives_the_known_logits(tmp_path, isa, format):
    backend = tiny_backend(tmp_path, format, isa, 2, rope_scaling=YARN, **ODD)
    assert digest(score_text(backend, [index * index % 77 for index in range(80)])) == LOGITS[format]


@pytest.mark.parametrize("name", FAMILY_CONFIGS)
def test_each_family_gives_the_known_logits(tmp_path, name):
    folder, text = write_family(tmp_path, name, "BF16"), [index * index % 77 for index in range(48)]
    for isa in ISAS:
        found = tuple(digest(score_text(load(folder, weights, isa, 2), text)) for weights in ("stored", "q4"))
        assert found == FAMILY_LOGITS[name]


@pytest.mark.parametrize(
    ("rule", "tree"), [("race", "auto"), ("rejection", "chain:4"), ("block", "chain:4"), ("spectr", "fanout:3x1")]
)
@pytest.mark.parametrize("isa", ISAS)
def test_a_seed_gives_the_known_text(tmp_path, isa, rule, tree):
    params = SamplingParams(**SETTINGS, seed=7, max_tokens=24, ignore_eos=True)
    with forcing(isa):
        target, draft = write_model(tmp_path / "target"), write_model(tmp_path / "draft", blur=0.2)
        with where_drafting_pays(Engine(target, draft, rule=rule, tree=tree, threads=2)) as engine:
            done = engine.generate("Once upon a time", params)
    assert 0 < done.stats.accepted_tokens < done.stats.drafted_tokens
    assert done.token_ids == TEXTS[rule]
