"""Bits that every machine, compiler and instruction set must reproduce. A change here changes what seeds give.

docs/arithmetic.md states how they come about, and backends/native/test_twin.py gets the same digests from that page.
Built wheels run this file, so it needs only pytest and the core package.
"""

import hashlib

import numpy as np
import pytest
from support.clock import where_drafting_pays
from support.family_configs import FULL, SLIDING
from support.family_models import FAMILY_CONFIGS, write_family
from support.gguf_models import WHOLE_BLOCKS, write_gguf
from support.native import FORMATS, ISAS, ODD, forcing, load, score_text
from support.tiny import write_model

from specrace import Engine, SamplingParams, _native
from specrace.sampling.noise import Noise

ARITHMETIC_VERSION = 2  # It must rise if any digest here changes.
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
    "lfm2": ("aa2d0bf176ed732f", "79baaca62a225b00"),
    "lfm2_moe": ("bf0370db4d48c7f3", "2be92be4665668a1"),
    "lfm2_moe_scaled": ("2e47a6299aa732ac", "a778ceb8d081ae9b"),
    "phi3": ("9f9a6e8c9de01c20", "97efd089d51d5b7c"),
    "phi3_longrope": ("cbb4b12990a81c01", "e3145ad19ff1511a"),
    "smollm3": ("3b489ba625c5d044", "1eb2c32dcb7f3e1a"),
    "ministral": ("f94058b8b161aa45", "366b98a9c3b2fed4"),
    "ministral3": ("8374f6c10c1f6567", "69b71720ac9d8e5d"),
    "mistral3": ("ee9e233a350e1308", "fc9908a5ba1ccc33"),
    "mistral3_ministral3": ("a5daebe506cb2730", "54da960d1b71a8ab"),
}
GGUF_LOGITS = {  # by the file's type and the `weights` option
    ("Q8_0", "stored"): "dbb6083a99c14fe9",
    ("Q4_0", "stored"): "0274e1095c3fe2ba",
    ("Q4_1", "stored"): "ec932f7cd2ead049",
    ("Q5_0", "stored"): "2a06df025df2923d",
    ("Q5_1", "stored"): "13cb555311d531c2",
    ("Q2_K", "stored"): "39a6bdcab7832295",
    ("Q3_K", "stored"): "c81dc6f92a79243c",
    ("Q4_K", "stored"): "79ef1b26650759bb",
    ("Q5_K", "stored"): "1fbbb01cce7fadb9",
    ("Q6_K", "stored"): "f35d3285a182fecf",
    ("IQ4_NL", "stored"): "21e036d508200a1f",
    ("IQ4_XS", "stored"): "46f2c63fb451cc25",
    ("MXFP4", "stored"): "0241df548cc27d19",
    ("IQ3_S", "stored"): "9de7ea1bdb48b46e",
    ("IQ3_XXS", "stored"): "0d558eb382526b01",
    ("IQ2_S", "stored"): "58da157470d58250",
    ("IQ2_XS", "stored"): "4bfbcb5ade6cb931",
    ("IQ2_XXS", "stored"): "632dad44ab1ae7c5",
    ("Q5_K", "q4"): "8101012217194b03",
}
LONG_LOGITS = {  # by family and dtype; only gpt_oss has sinks
    ("gpt_oss", "F32"): "afd1d5e8bbb14349",
    ("ministral", "BF16"): "fa60c079a84b0161",
}
# Each multiplies the tensors whose names hold a key by that power of two, which makes many of those values denormal.
DENORMALS = {
    "weights": {"lm_head": -123, "model.norm": 100},
    "sums": {"model.norm": -110, "lm_head": -12},
    "scales of runs": {"model.norm": -101, "lm_head": -11},
    "fp16 scales and cache": {"v_proj": -14, "o_proj": 14},
}
DENORMAL_LOGITS = {  # by what is denormal, and format
    ("weights", "f32"): "e91afa9d5dc03389",
    ("sums", "bf16"): "51967d0440949838",
    ("scales of runs", "q8"): "76c8cfb6384a8765",
    ("fp16 scales and cache", "q4"): "43a96b331141aa73",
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


def squares(count, vocab_size=77):
    return [index * index % vocab_size for index in range(count)]


# Each of these writes a model, and returns its path, the `weights` option and a text.


def format_case(folder, format):
    dtype, weights = FORMATS[format]
    return write_model(folder, dtype=dtype, rope_scaling=YARN, **ODD), weights, squares(80)


def family_case(folder, name, weights):
    return write_family(folder, name, "BF16"), weights, squares(48)


def gguf_case(folder, dtype, weights):
    write_gguf(folder / "model.gguf", dtype, **WHOLE_BLOCKS)
    return folder / "model.gguf", weights, squares(14)


def long_case(folder, name, dtype):
    """The text has three segments of attention, and the window lies in one, two or all three."""
    layers = {"num_hidden_layers": 2, "layer_types": [SLIDING, FULL], "sliding_window": 300}
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    return write_family(folder, name, dtype, max_position_embeddings=1024, **layers, **sizes), "stored", squares(600)


def denormal_case(folder, where, format):
    def scale(tensors):
        for part, power in DENORMALS[where].items():
            tensors.update({name: values * 2.0**power for name, values in tensors.items() if part in name})

    dtype, weights = FORMATS[format]
    return write_model(folder, dtype=dtype, edit=scale), weights, squares(14, 64)


def native_digest(isa, path, weights, text):
    return digest(score_text(load(path, weights, isa, 2), text))


def test_the_digests_are_those_of_this_version_of_the_arithmetic():
    assert _native.ARITHMETIC_VERSION == ARITHMETIC_VERSION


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
    assert native_digest(isa, *format_case(tmp_path, format)) == LOGITS[format]


@pytest.mark.parametrize("name", FAMILY_CONFIGS)
def test_each_family_gives_the_known_logits(tmp_path, name):
    cases = [family_case(tmp_path, name, weights) for weights in ("stored", "q4")]
    for isa in ISAS:
        assert tuple(native_digest(isa, *case) for case in cases) == FAMILY_LOGITS[name]


@pytest.mark.parametrize(("dtype", "weights"), GGUF_LOGITS)
def test_each_type_of_gguf_file_gives_the_known_logits(tmp_path, dtype, weights):
    case = gguf_case(tmp_path, dtype, weights)
    for isa in ISAS:
        assert native_digest(isa, *case) == GGUF_LOGITS[dtype, weights], isa


@pytest.mark.parametrize(("name", "dtype"), LONG_LOGITS)
@pytest.mark.parametrize("isa", ISAS)
def test_a_long_text_gives_the_known_logits(tmp_path, isa, name, dtype):
    assert native_digest(isa, *long_case(tmp_path, name, dtype)) == LONG_LOGITS[name, dtype]


@pytest.mark.parametrize(("where", "format"), DENORMAL_LOGITS)
@pytest.mark.parametrize("isa", ISAS)
def test_denormals_give_the_known_logits(tmp_path, isa, where, format):
    assert native_digest(isa, *denormal_case(tmp_path, where, format)) == DENORMAL_LOGITS[where, format]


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
