"""A model that we cannot run gets one line that names the cause."""

import json
import sys

import numpy as np
import pytest
from support.engines import pretend_free_memory
from support.native import FORMATS, ISAS, forcing
from support.tiny import CONFIG, write_model

from specrace import Engine, SamplingParams, SpecraceError
from specrace.errors import NonFiniteLogitsError

YARN = {"rope_type": "yarn", "factor": 4.0}
SLIDING = {"model_type": "qwen2", "use_sliding_window": True}
BAD_CONFIGS = [
    ({"model_type": "mamba"}, "unsupported model type 'mamba'"),
    ({"model_type": ["llama"]}, "unsupported model type"),
    ({"model_type": None}, "model.type"),
    ({"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
    ({"quantization_config": {"quant_method": "bitsandbytes"}}, "quantised"),
    ({"rope_scaling": {"rope_type": "longrope"}}, "rope_type is 'longrope'"),
    ({"rope_parameters": {"rope_type": "Proportional", "partial_rotary_factor": 0.25}}, "rope_type is 'Proportional'"),
    ({"rope_parameters": {"rope_type": "linear"}}, "factor is None"),
    ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "low_freq_factor is None"),
    ({"rope_scaling": {"rope_type": "linear", "factor": 0}}, "factor is 0"),
    ({"rope_scaling": {"rope_type": "linear", "factor": 1e-300}}, "factor is 1e-300"),
    ({"rope_scaling": YARN | {"beta_fast": 1e308}}, "beta_fast"),
    ({"rope_scaling": YARN | {"beta_slow": 1e-320}}, "beta_slow"),
    ({"rope_scaling": "linear"}, "rope_scaling is 'linear'"),
    ({"rope_theta": 0}, "rope_theta is 0"),
    ({"rope_theta": float("nan")}, "rope_theta is nan"),
    ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
    ({"hidden_size": None}, "hidden_size is None"),
    ({"hidden_size": "48"}, "hidden_size is '48'"),
    ({"intermediate_size": 80.5}, "intermediate_size"),
    ({"vocab_size": -1}, "vocab_size is -1"),
    ({"vocab_size": 2**40}, "vocab_size"),
    ({"num_hidden_layers": 0}, "num_hidden_layers is 0"),
    ({"num_hidden_layers": 10**12}, "num_hidden_layers"),
    ({"num_attention_heads": 0}, "num_attention_heads is 0"),
    ({"num_attention_heads": True}, "num_attention_heads is True"),
    ({"num_key_value_heads": 3}, "num_key_value_heads is 3"),
    ({"head_dim": 7}, "head_dim is 7"),
    ({"head_dim": 1024}, "head_dim is 1024"),
    ({"max_position_embeddings": 0}, "max_position_embeddings is 0"),
    ({"rms_norm_eps": -1}, "rms_norm_eps is -1"),
    ({"tie_word_embeddings": "false"}, "tie_word_embeddings is 'false'"),
    ({"model_type": "mistral", "sliding_window": 0}, "sliding_window is 0"),
    (SLIDING | {"layer_types": ["full_attention"]}, "layer_types"),
    (SLIDING | {"layer_types": ["full_attention", "linear_attention"]}, "'linear_attention'"),
    ({"is_causal": False}, "is_causal is False"),
    ({"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "per_layer_config"),
    ({"rope_parameters": {"full_attention": {"rope_theta": 5.0}}}, "the same for every type of layer"),
    ({"eos_token_id": "</s>"}, "eos_token_id"),
]
# Configs that make sense, but not for these weights.
WRONG_CONFIGS = [
    ({"num_hidden_layers": 1}, "more than the 1 layers"),
    ({"num_hidden_layers": 3}, "lacks the tensor model.layers.2."),
    ({"attention_bias": True}, "lacks the tensor model.layers.0.self_attn.q_proj.bias"),
    ({"vocab_size": 65}, r"embed_tokens.weight has the shape \[64, 48\], where config.json implies \[65, 48\]"),
    ({"num_key_value_heads": 4}, "k_proj.weight has the shape"),
]
NAMES = ["model.embed_tokens.weight", "model.layers.1.mlp.up_proj.weight", "model.norm.weight", "lm_head.weight"]


def refusal(folder, cause, **options):
    with pytest.raises(SpecraceError, match=cause) as caught:
        Engine(folder, "none", backend="native", threads=1, **options)
    assert len(str(caught.value).splitlines()) == 1
    return str(caught.value)


def with_config(folder, changes):
    write_model(folder)
    (folder / "config.json").write_text(json.dumps(CONFIG | changes))
    return folder


@pytest.mark.parametrize(("changes", "cause"), BAD_CONFIGS + WRONG_CONFIGS, ids=lambda value: str(value)[:40])
def test_a_bad_config_is_refused_by_name(tmp_path, changes, cause):
    assert str(tmp_path) in refusal(with_config(tmp_path, changes), cause)


@pytest.mark.parametrize("backend", ["auto", "native", "transformers"])
def test_an_infinite_yarn_factor_is_refused_on_every_back_end(tmp_path, backend):
    if backend != "native":
        pytest.importorskip("transformers")
    with pytest.raises(SpecraceError, match="factor is inf"):
        Engine(write_model(tmp_path, rope_scaling=YARN | {"factor": np.inf}), "none", backend=backend, threads=1)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"model_type": "mamba"}, "has the unsupported model type 'mamba'"),
        ({"hidden_act": "gelu"}, "hidden_act is 'gelu'.*"),
    ],
)
def test_the_reason_for_needing_transformers_survives_a_semicolon_in_the_name(tmp_path, monkeypatch, changes, reason):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(SpecraceError, match=f"one; two .*{reason}, so it needs the transformers back end"):
        Engine(with_config(tmp_path / "one; two", changes), "none")


@pytest.mark.parametrize("name", NAMES)
def test_a_missing_tensor_is_named(tmp_path, name):
    refusal(write_model(tmp_path, edit=lambda tensors: tensors.pop(name)), f"lacks the tensor {name}")


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("reshape", [lambda x: x[1:], lambda x: x[:0], lambda x: x[None], lambda x: x.sum()])
def test_a_misshapen_tensor_is_named(tmp_path, name, reshape):
    folder = write_model(tmp_path, dtype="F32", edit=lambda tensors: tensors.update({name: reshape(tensors[name])}))
    refusal(folder, f"{name} has the shape")


@pytest.mark.parametrize("dtype", ["F64", "I32"])
def test_an_unsupported_dtype_is_named(tmp_path, dtype):
    refusal(write_model(tmp_path, dtype=dtype), f"as {dtype}; use a bf16, fp16 or fp32 copy")


LLAMA_8B = {"vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
LLAMA_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8}


@pytest.mark.parametrize(
    ("free_gb", "weights", "message"),
    [
        (10, "stored", r"needs 16\.1 GB of memory and 9\.8 GB is free; --weights q8 needs 8\.5 GB$"),
        (8, "stored", r"needs 16\.1 GB of memory and 7\.8 GB is free; --weights q4 needs 5\.0 GB$"),
        (8, "q8", r"needs 8\.5 GB .* --weights q4 needs 5\.0 GB$"),
        (4, "stored", "even --weights q4 needs 5.0 GB, so free some memory"),
        (4, "q4", "is free; free some memory, or use a smaller model"),
    ],
)
def test_a_model_too_big_for_memory_is_refused_from_its_config(tmp_path, monkeypatch, free_gb, weights, message):
    pretend_free_memory(monkeypatch, free_gb * 10**9)
    (with_config(tmp_path, LLAMA_8B) / "model.safetensors").unlink()
    refusal(tmp_path, message, weights=weights)


@pytest.mark.parametrize("isa", ["sse9", "avx2" if "neon" in ISAS else "neon"])
def test_an_instruction_set_that_the_processor_lacks_is_refused_with_the_choices(tmp_path, isa):
    with forcing(isa):
        refusal(write_model(tmp_path), f"SPECRACE_ISA={isa}; unset it or use {', '.join(ISAS)}")


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize(
    "part", ["embed_tokens", "0.self_attn.k_proj", "1.mlp.gate_proj", "1.mlp.down_proj", "lm_head"]
)
def test_one_non_finite_weight_gives_the_non_finite_error(tmp_path, format, bad, part):
    def edit(tensors):
        [name] = [name for name in tensors if part in name]
        tensors[name][3, 5] = bad

    dtype, weights = FORMATS[format]
    write_model(tmp_path, dtype=dtype, edit=edit)
    for isa in ISAS:
        with forcing(isa), pytest.raises(NonFiniteLogitsError, match="non-finite logits"):
            engine = Engine(tmp_path, "none", weights=weights, threads=1)
            # An infinite output weight can give -inf, which only bans its token, so it may take a few steps.
            engine.generate([1, 3, 2], SamplingParams(seed=0, max_tokens=30, ignore_eos=True))
