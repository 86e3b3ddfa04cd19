"""The configs of published models give the sizes that their publishers state."""

import json
from pathlib import Path

import pytest

from specrace.models.families import UnsupportedModelError, read_spec
from specrace.models.lfm2 import ConvolutionSpec
from specrace.models.qwen3_5 import DeltaSpec
from specrace.models.spec import MAX_SIZE, matrix_sizes, share_read

FOLDER = Path(__file__).parent / "published"
DEVSTRAL = "mistralai--Devstral-Small-2-24B-Instruct-2512"
# Billions of weights in the text model, and those that a token uses, with the whole embedding among them.
SIZES = {
    "HuggingFaceTB--SmolLM3-3B": (3.1, 3.1),
    "LiquidAI--LFM2-1.2B": (1.17, 1.17),
    "LiquidAI--LFM2-8B-A1B": (8.3, 1.55),
    "Qwen--Qwen1.5-MoE-A2.7B": (14.3, 2.7),
    "Qwen--Qwen3-30B-A3B": (30.5, 3.35),
    "Qwen--Qwen3.5-27B": (26.9, 26.9),
    "Qwen--Qwen3.5-2B": (1.9, 1.9),
    "Qwen--Qwen3.5-35B-A3B": (34.7, 3.45),
    "google--gemma-3-1b-it": (1.0, 1.0),
    "google--gemma-3-27b-it": (27.0, 27.0),
    "google--gemma-3-4b-it": (3.9, 3.9),
    "google--gemma-4-26B-A4B-it": (25.2, 3.8),
    "google--gemma-4-31B-it": (30.7, 30.7),
    "google--gemma-4-E2B-it": (4.6, 2.3),
    "ibm-granite--granite-3.1-1b-a400m-instruct": (1.3, 0.4),
    "ibm-granite--granite-3.3-8b-instruct": (8.2, 8.2),
    "microsoft--Phi-3-mini-128k-instruct": (3.8, 3.8),
    "microsoft--Phi-3-mini-4k-instruct": (3.8, 3.8),
    "microsoft--Phi-4-mini-instruct": (3.8, 3.8),
    "microsoft--phi-4": (14.7, 14.7),
    "mistralai--Ministral-8B-Instruct-2410": (8.0, 8.0),
    "mistralai--Mistral-Small-3.1-24B-Instruct-2503": (22.9, 22.9),  # Only its files show that it has an output layer.
    "mistralai--Mixtral-8x7B-v0.1": (46.7, 12.9),
    "openai--gpt-oss-20b": (20.9, 4.2),
}


def spec_of(name, max_model_len=None, **changes):
    return read_spec(json.loads((FOLDER / f"{name}.json").read_text()) | changes, name, max_model_len=max_model_len)


@pytest.mark.parametrize("name", sorted({path.stem for path in FOLDER.glob("*.json")} - {DEVSTRAL}))
def test_the_number_of_weights(name):
    sizes = matrix_sizes(spec := spec_of(name))
    active = sum(size * share_read(spec, place, 1) for place, size in sizes.items())
    assert (sum(sizes.values()) / 1e9, active / 1e9) == pytest.approx(SIZES[name], abs=0.05)


def test_qwen3_5_has_attention_in_every_fourth_layer_and_turns_a_quarter_of_each_head():
    mixers = [layer.mixer for layer in spec_of("Qwen--Qwen3.5-2B").layers]
    assert [isinstance(mixer, DeltaSpec) for mixer in mixers] == [True, True, True, False] * 6
    assert (len(mixers[3].rope.frequencies), mixers[3].head_dim) == (32, 256)
    assert mixers[3].rope.frequencies[16] == pytest.approx(1e7**-0.5)


def test_lfm2_has_ten_convolutions_and_networks_of_two_thirds_of_the_stated_size():
    layers = spec_of("LiquidAI--LFM2-1.2B").layers
    assert [index for index, layer in enumerate(layers) if layer.mixer != ConvolutionSpec(3)] == [2, 5, 8, 10, 12, 14]
    assert {layer.intermediate_size for layer in layers} == {8192}


def test_gemma_3_scales_the_rope_of_its_full_layers_only():
    mixers = [layer.mixer for layer in spec_of("google--gemma-3-27b-it").layers]
    assert [mixer.window for mixer in mixers[:6]] == [1024] * 5 + [MAX_SIZE]
    assert [mixer.rope.frequencies[32] for mixer in mixers[4:6]] == pytest.approx([1e4**-0.5, 1e6**-0.5 / 8])
    assert mixers[0].scale == pytest.approx(168**-0.5)


def test_the_last_layers_of_gemma_4_e2b_share_the_keys_of_the_last_earlier_layer_of_their_type():
    mixers = [layer.mixer for layer in spec_of("google--gemma-4-E2B-it").layers]
    assert [mixer.kv_source for mixer in mixers] == [None] * 15 + [13, 13, 13, 13, 14] * 4
    assert [(mixer.head_dim, sum(map(bool, mixer.rope.frequencies))) for mixer in mixers[3:5]] == [
        (256, 128),
        (512, 64),
    ]


def test_phi_4_mini_has_one_rope_table_for_short_texts_and_one_for_long():
    short, long, whole = (
        spec_of("microsoft--Phi-4-mini-instruct", limit).layers[0].mixer.rope for limit in (4096, 4097, None)
    )
    assert long == whole != short
    assert (whole.short_frequencies, whole.short_length, short.short_length) == (short.frequencies, 4096, 0)
    assert len(short.frequencies) == 48
    assert short.scale == long.scale == pytest.approx((1 + 5 / 12) ** 0.5)


def test_devstral_needs_its_16_bit_weights():
    with pytest.raises(UnsupportedModelError, match="stored quantised"):
        spec_of(DEVSTRAL)
    mixer = spec_of(DEVSTRAL, quantization_config=None).layers[0].mixer
    assert (mixer.scale_growth, mixer.scale_period, mixer.rope.scale) == (0.1, 8192, 1)
