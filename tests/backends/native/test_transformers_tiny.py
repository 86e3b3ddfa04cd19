"""Tiny random checkpoints give the logits that transformers computes from the same files in float32."""

import numpy as np
import pytest
from support.native import FORMATS, ODD, load, make_input, score_text, some_tokens
from support.tiny import random_values, write_model, write_safetensors, write_tokenizer

torch = pytest.importorskip("torch", reason="there is no torch for Intel Macs")
transformers = pytest.importorskip("transformers")

torch.set_num_threads(1)  # its threads spin, which is slow on a busy machine

# The largest root-mean-square error of a row, as a share of the spread of the logits.
TOLERANCES = {"f32": 2e-5, "f16": 5e-3, "bf16": 4e-2}

LINEAR = {"factor": 4.0}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
YARN = {"factor": 4.0, "original_max_position_embeddings": 128}
SLIDING = {"use_sliding_window": True, "sliding_window": 9, "num_hidden_layers": 3}


def old_rope(kind, settings, key="rope_type"):
    return {"rope_theta": 500.0, "rope_scaling": {key: kind, **settings}}


def new_rope(kind, settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **settings}}


def heads(num_heads, num_kv_heads, head_dim):
    return {"num_attention_heads": num_heads, "num_key_value_heads": num_kv_heads, "head_dim": head_dim}


FAMILIES = {
    "llama": {},
    "mistral": {"model_type": "mistral", "sliding_window": 8},
    "qwen2": {"model_type": "qwen2"},
    "qwen3": {"model_type": "qwen3"},
    "odd sizes": ODD,
}
VARIANTS = {
    "attention biases": {"attention_bias": True},
    "network biases": {"mlp_bias": True},
    "tied": {"tie_word_embeddings": True},
    "sharded": {"num_shards": 3},
    "large epsilon": {"rms_norm_eps": 0.01},
    "old theta": {"rope_theta": 500.0, "rope_scaling": None},
    "new theta": new_rope("default", {}),
    "oldest linear": old_rope("linear", LINEAR, "type"),
    "old linear": old_rope("linear", LINEAR),
    "new linear": new_rope("linear", LINEAR),
    "dynamic": old_rope("dynamic", LINEAR),
    "old llama3": old_rope("llama3", LLAMA3),
    "new llama3": new_rope("llama3", LLAMA3),
    "old yarn": old_rope("yarn", YARN, "type"),
    "new yarn": new_rope("yarn", YARN),
    "yarn with betas": new_rope("yarn", YARN | {"beta_fast": 8.0, "beta_slow": 2.0, "truncate": False}),
    "yarn with a scale": new_rope("yarn", YARN | {"attention_factor": 0.8}),
    "yarn with mscales": new_rope("yarn", YARN | {"mscale": 1.0, "mscale_all_dim": 0.5}),
    "mistral, no window": {"model_type": "mistral", "sliding_window": None},
    "mistral, window of 1": {"model_type": "mistral", "sliding_window": 1},
    "mistral, window of 2 pages": {"model_type": "mistral", "sliding_window": 64},
    "qwen2, last layers slide": {"model_type": "qwen2", "max_window_layers": 1} | SLIDING,
    "qwen2, window switched off": {"model_type": "qwen2", "max_window_layers": 0, "sliding_window": 9},
    "qwen2, listed layers slide": {
        "model_type": "qwen2",
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    }
    | SLIDING,
    "qwen3, biased and sliding": {"model_type": "qwen3", "attention_bias": True, "max_window_layers": 2} | SLIDING,
    "groups of 1, heads of 6": {"hidden_size": 35, "vocab_size": 65, "intermediate_size": 33} | heads(5, 5, 6),
    "groups of 3, heads of 128": {"model_type": "qwen3", "hidden_size": 51, "vocab_size": 97} | heads(3, 1, 128),
    "groups of 7, heads of 40": {"model_type": "qwen3", "hidden_size": 42, "vocab_size": 95} | heads(14, 2, 40),
}
TOKENS = some_tokens(110)


def reference_logits(folder, adapt=None):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        if adapt is not None:
            adapt(model)
        return model(torch.tensor([TOKENS])).logits[0].numpy()


def row_errors(found, expected):
    assert found.shape == expected.shape
    return np.sqrt(np.mean((found - expected) ** 2, axis=1)) / expected.std()


def error(folder):
    return row_errors(score_text(load(folder), TOKENS), reference_logits(folder)).max()


@pytest.mark.parametrize("format", TOLERANCES)
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_matches_as_stored(tmp_path, family, format):
    assert error(write_model(tmp_path, dtype=FORMATS[format][0], **FAMILIES[family])) < TOLERANCES[format]


@pytest.mark.parametrize("family", FAMILIES)
def test_hidden_states_match(tmp_path, family):
    backend = load(write_model(tmp_path, dtype="F32", **FAMILIES[family]))
    [output] = backend.forward(
        [make_input(backend.new_cache(), TOKENS, logits_indices=[3])], taps=range(backend.num_layers + 1)
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    with torch.no_grad():
        expected = torch.stack(model(torch.tensor([TOKENS]), output_hidden_states=True).hidden_states, dim=2)[0]
    np.testing.assert_allclose(output.hidden, expected.numpy(), atol=1e-4, strict=True)


def rounded(values, top_level):
    """Textbook quantisation: in each block of 32, the largest magnitude becomes the top level."""
    blocks = values.split(32, dim=-1)
    steps = [block.abs().amax(-1, keepdim=True) / top_level for block in blocks]
    return torch.cat([(block / step).round() * step for block, step in zip(blocks, steps, strict=True)], dim=-1)


# How much rounding costs depends on the model, so the measure is what it costs transformers on the same model.
@pytest.mark.parametrize(("weights", "top_level", "most"), [("q8", 127, 1.25), ("q4", 7, 1.0)])
@pytest.mark.parametrize("family", FAMILIES)
def test_quantising_costs_about_what_textbook_rounding_does(tmp_path, family, weights, top_level, most):
    def quantise(model):
        for name, module in model.named_modules():
            if isinstance(module, torch.nn.Linear | torch.nn.Embedding):
                module.weight.copy_(rounded(module.weight, top_level if "layers" in name else 127))
            if isinstance(module, torch.nn.Linear):
                module.register_forward_pre_hook(lambda _, inputs: rounded(inputs[0], 127))

    exact = reference_logits(write_model(tmp_path, **FAMILIES[family]))
    ours = row_errors(score_text(load(tmp_path, weights), TOKENS), exact).mean()
    textbook = row_errors(reference_logits(tmp_path, quantise), exact).mean()
    assert ours < most * textbook


def test_weights_that_four_bits_can_hold_lose_only_the_rounding_of_activations(tmp_path):
    def to_levels(tensors):
        for name in (name for name in tensors if name.endswith("proj.weight")):
            levels = np.round(tensors[name] / np.abs(tensors[name]).max() * 7)
            levels[:, ::32] = -8
            tensors[name] = levels / 64

    exact = reference_logits(write_model(tmp_path, edit=to_levels, **ODD))
    assert row_errors(score_text(load(tmp_path, "q4"), TOKENS), exact).max() < 0.025


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_config_option_matches(tmp_path, variant):
    assert error(write_model(tmp_path, dtype="F32", **VARIANTS[variant])) < TOLERANCES["f32"]


@pytest.mark.parametrize("is_copy", [True, False])
def test_a_tied_model_that_stores_an_output_layer_matches(tmp_path, is_copy):
    def add_head(tensors):
        embedding = tensors["model.embed_tokens.weight"]
        tensors["lm_head.weight"] = embedding if is_copy else random_values(embedding.shape, "head")

    assert error(write_model(tmp_path, dtype="F32", tie_word_embeddings=True, edit=add_head)) < TOLERANCES["f32"]


def test_shards_of_different_dtypes_match(tmp_path):
    tensors = {}
    write_model(tmp_path, dtype="BF16", num_shards=2, edit=tensors.update)
    write_safetensors(tmp_path / "model-1.safetensors", dict(list(tensors.items())[1::2]), "F16")
    assert error(tmp_path) < TOLERANCES["bf16"]  # Each matrix runs in its own format.


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3"])
def test_a_checkpoint_saved_by_transformers_matches(tmp_path, family):
    sizes = {"vocab_size": 70, "hidden_size": 40, "intermediate_size": 50, "num_hidden_layers": 2}
    config = transformers.AutoConfig.for_model(
        family, **sizes, num_attention_heads=4, num_key_value_heads=2, initializer_range=0.2, tie_word_embeddings=True
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path, max_shard_size="40KB")
    write_tokenizer(tmp_path)
    assert (tmp_path / "model.safetensors.index.json").exists()
    assert error(tmp_path) < TOLERANCES["f32"]
