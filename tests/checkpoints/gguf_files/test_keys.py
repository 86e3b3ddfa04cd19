"""A key of a GGUF header that shapes the model is used or refused, and never defaulted."""

import gguf
import pytest
from support.engines import native_loader
from support.family_configs import FAMILY_CONFIGS
from support.family_gguf import GGUF_FAMILIES, rope_tensors, write_family_gguf
from support.family_metadata import family_metadata
from support.gguf_models import write_gguf
from support.native import assert_same_bits, load, score_text, some_tokens

from specrace import SpecraceError
from specrace.checkpoints.gguf.header import read_header
from specrace.checkpoints.gguf.metadata import model_config
from specrace.checkpoints.layout import Folder
from specrace.models.families import gguf_layouts, read_spec

# Without one of these, llama.cpp runs another model, which a header may describe on purpose.
DEFINED_WHEN_ABSENT = {
    *("attention.head_count_kv", "attention.key_length", "rope.dimension_count", "rope.scaling.yarn_beta_fast"),
    *("attention.sliding_window_pattern", "attention.rope_pattern", "final_logit_softcapping"),
    *("expert_feed_forward_length", "expert_shared_feed_forward_length", "rope.freq_base_swa", "nextn_predict_layers"),
}
NO_PART_IN_A_TEXT = ("vocab_size", "rope.dimension_sections")


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.gguf"


def spec_or_none(metadata, tensors):
    try:
        return read_spec(model_config("model", metadata, tensors, gguf_layouts()), "model")
    except SpecraceError:
        return None


def header_of(file, name):
    write_family_gguf(file, name)
    metadata, tensors = read_header(Folder.listed("", file.parent), file.name)
    return metadata, {tensor.name: tensor for tensor in tensors}


def other_number(value):
    """A float changes a lot, because the ends of YaRN's ramp are rounded and clipped."""
    return (value / 50 if isinstance(value, float) else 2 * value) or 1


def other_value(value):
    if isinstance(value, list):
        return [other_value(item) for item in value]
    return not value if isinstance(value, bool) else "other" if isinstance(value, str) else other_number(value)


@pytest.mark.parametrize("name", GGUF_FAMILIES)
def test_another_value_of_any_key_changes_the_model_or_is_refused(file, name):
    metadata, tensors = header_of(file, name)
    usual, (architecture, settings) = spec_or_none(metadata, tensors), family_metadata(FAMILY_CONFIGS[name])
    assert usual is not None
    ignored = {key for key in settings if spec_or_none(metadata | {key: other_value(metadata[key])}, tensors) == usual}
    allowed = set(NO_PART_IN_A_TEXT)
    if architecture.startswith("qwen35"):  # The list of recurrent layers overrides it.
        allowed.add("full_attention_interval")
    if not any(layer.intermediate_size for layer in usual.layers) and "expert_feed_forward_length" in str(settings):
        allowed.add("feed_forward_length")
    if architecture == "phi3" and not rope_tensors(FAMILY_CONFIGS[name]):
        allowed.add("rope.scaling.original_context_length")
    assert {key.removeprefix(f"{architecture}.") for key in ignored} <= allowed


@pytest.mark.parametrize("name", GGUF_FAMILIES)
def test_a_missing_key_is_refused_unless_the_format_defines_its_absence(file, name):
    metadata, tensors = header_of(file, name)
    usual, (architecture, settings) = spec_or_none(metadata, tensors), family_metadata(FAMILY_CONFIGS[name])
    for key in settings:
        short = key.removeprefix(f"{architecture}.")
        spec = spec_or_none({other: value for other, value in metadata.items() if other != key}, tensors)
        is_defined = short in DEFINED_WHEN_ABSENT
        is_defined |= key in ("phi3.rope.freq_base", "phi3.attention.sliding_window")  # Its first files lack both.
        is_defined |= key == "gemma4.expert_count"  # The model is then dense, and the experts' tensors are refused.
        assert spec in (None, usual) or is_defined, key


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("gemma3", "gemma3.rope.freq_base"),
        ("gemma3", "gemma3.attention.sliding_window"),
        ("gemma3", "gemma3.rope.scaling.factor"),
        ("gemma4_e", "gemma4.attention.shared_kv_layers"),
        ("gemma4_e", "gemma4.attention.sliding_window"),
        ("gemma4_e", "gemma4.attention.sliding_window_pattern"),
        ("gemma4_e", "gemma4.embedding_length_per_layer_input"),
        ("gpt_oss", "gpt-oss.attention.sliding_window"),
        ("gpt_oss", "gpt-oss.expert_used_count"),
        ("gpt_oss", "gpt-oss.rope.scaling.type"),
        ("gpt_oss", "gpt-oss.rope.scaling.factor"),
        ("gpt_oss", "gpt-oss.rope.scaling.original_context_length"),
        ("granite", "granite.attention.scale"),
        ("granite", "granite.residual_scale"),
        ("ministral3", "mistral3.rope.scaling.type"),
        ("ministral3", "mistral3.attention.temperature_scale"),
        ("qwen3_moe", "qwen3moe.rope.freq_base"),
        ("granitemoe", "granitemoe.expert_used_count"),
        ("lfm2", "lfm2.attention.head_count_kv"),
        ("lfm2_moe", "lfm2moe.expert_gating_func"),
        ("mixtral", "llama.rope.freq_base"),
        ("phi3_longrope", "phi3.rope.scaling.original_context_length"),
        ("qwen3_moe", "qwen3moe.expert_used_count"),
        ("qwen3_5", "qwen35.rope.dimension_count"),
        ("qwen3_5_moe", "qwen35moe.ssm.group_count"),
    ],
)
def test_a_missing_key_is_named(file, name, key):
    write_family_gguf(file, name, metadata={key: None})
    with pytest.raises(SpecraceError, match=f"lacks the setting {key}; convert"):
        native_loader(file, "stored")


@pytest.mark.parametrize(
    ("name", "dropped", "longest", "key"),
    [
        ("gemma3", "scaling", 32768, "gemma3.rope.scaling.type"),
        ("mistral3", "scaling", 131072, "mistral3.rope.scaling.type"),
        ("phi3", "freq_base", 4096, "phi3.rope.freq_base"),
    ],
)
def test_a_long_context_needs_the_keys_that_a_short_one_may_lack(file, name, dropped, longest, key):
    metadata, tensors = header_of(file, name)
    metadata, context = {other: metadata[other] for other in metadata if dropped not in other}, f"{name}.context_length"
    assert spec_or_none(metadata | {context: longest}, tensors) is not None
    with pytest.raises(SpecraceError, match=f"lacks the setting {key}; convert"):
        model_config("model", metadata | {context: 4 * longest}, tensors, gguf_layouts())


@pytest.mark.parametrize("name", ["qwen2", "qwen3"])
def test_a_qwen_with_a_long_context_must_state_its_rope_base(file, name):
    write_gguf(file, model_type=name, max_position_embeddings=32768)
    with pytest.raises(SpecraceError, match=f"lacks the setting {name}.rope.freq_base; convert"):
        native_loader(file, "stored")


def test_gemma_3s_architecture_needs_no_window_with_yarn(file):
    metadata, tensors = header_of(file, "gemma3")
    del metadata["gemma3.attention.sliding_window"]
    metadata |= {"gemma3.rope.scaling.type": "yarn", "gemma3.rope.scaling.original_context_length": 128}
    first, *others = (layer.mixer for layer in spec_or_none(metadata, tensors).layers)
    assert first.window > metadata["gemma3.context_length"] and all(other == first for other in others)


@pytest.mark.parametrize("name", GGUF_FAMILIES)
def test_an_unknown_key_is_refused_by_name(file, name):
    metadata, tensors = header_of(file, name)
    for key in (f"{metadata['general.architecture']}.attention.something_new", "rope.freq_base"):
        with pytest.raises(SpecraceError, match=f"has the unsupported setting {key}; use"):
            model_config("model", metadata | {key: 0}, tensors, gguf_layouts())


@pytest.mark.parametrize(
    ("name", "dropped", "cause"),
    [
        ("gemma4_e", "rope_freqs.weight", "rope_freqs.weight is missing"),
        ("phi3_longrope", "rope_factors_long.weight", "RoPE factors"),
        ("phi3_longrope", "rope_factors_short.weight", "RoPE factors"),
    ],
)
def test_a_missing_table_of_rope_factors_is_refused(file, name, dropped, cause):
    metadata, tensors = header_of(file, name)
    del tensors[dropped]
    with pytest.raises(SpecraceError, match=cause):
        read_spec(model_config("model", metadata, tensors, gguf_layouts()), "model")


def test_keys_that_change_nothing_are_accepted(file, tmp_path):
    settings = {"vocab_size": 64, "attention.head_dim": 12, "attention.value_length": 12, "expert_count": 0}
    settings |= {"expert_used_count": 0, "attention.layer_norm_epsilon": 1e-5, "rope.scaling.finetuned": True}
    settings |= {"tensor_data_layout": "Meta AI original pth", "vision.block_count": 3, "pooling_type": 3}
    others = {"general.author": "someone", "quantize.imatrix.file": "imatrix.dat", "mytool.note": 1}
    write_gguf(file, metadata={f"llama.{key}": value for key, value in settings.items()} | others)
    write_gguf(plain := tmp_path / "plain.gguf")
    assert_same_bits(score_text(load(file), some_tokens(9)), score_text(load(plain), some_tokens(9)))


def test_an_early_file_takes_the_sizes_of_its_experts_from_the_dense_network(file):
    metadata, tensors = header_of(file, "qwen2_moe")
    metadata = {key: value for key, value in metadata.items() if not key.endswith("feed_forward_length")}
    sizes = {"qwen2moe.feed_forward_length": 96, "qwen2moe.expert_used_count": 3}
    moe = spec_or_none(metadata | sizes, tensors).layers[0].moe
    assert (moe.intermediate_size, moe.shared_size) == (32, 96)


@pytest.mark.parametrize("key", ["expert_weights_norm", "norm_top_k_prob"])
def test_a_file_may_say_that_its_experts_weights_are_not_renormalised(file, key):
    metadata, tensors = header_of(file, "qwen3_moe")
    for value in True, False:
        assert spec_or_none(metadata | {f"qwen3moe.{key}": value}, tensors).layers[0].moe.renormalizes is value


def with_offset(file, tensor, change):
    data, reader = bytearray(file.read_bytes()), gguf.GGUFReader(file)
    offsets = {each.name: each.data_offset - reader.data_offset for each in reader.tensors}
    field = next(each.field for each in reader.tensors if each.name == tensor)
    place = field.offset + sum(part.nbytes for part in field.parts[:5])
    data[place : place + 8] = change(offsets).to_bytes(8, "little")
    (changed := file.with_name("changed.gguf")).write_bytes(data)
    return changed


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda offsets: offsets["blk.0.ffn_up.weight"], "blk.0.ffn_up.weight and blk.1.ffn_up.weight overlap"),
        (lambda offsets: offsets["token_embd.weight"] + 64, "token_embd.weight and blk.1.ffn_up.weight overlap"),
        (lambda offsets: offsets["blk.1.ffn_up.weight"] + 32, "blk.1.ffn_up.weight and blk.1.ffn_down.weight overlap"),
        (lambda offsets: offsets["blk.1.ffn_up.weight"] + 4, "blk.1.ffn_up.weight does not start at a multiple of 32"),
        (lambda offsets: 2**64 - 32, "it is shorter than its header says"),
    ],
)
def test_a_tensor_in_the_wrong_place_is_refused(file, change, cause):
    write_gguf(file)
    with pytest.raises(SpecraceError, match=f"truncated or corrupt .*{cause}"):
        native_loader(with_offset(file, "blk.1.ffn_up.weight", change), "stored")


def parts_of(folder, **options):
    folder.mkdir()
    write_gguf(folder / "m.gguf", writer={"split_max_tensors": 8}, **options)
    return sorted(folder.iterdir())


def test_parts_that_do_not_belong_together_are_refused(tmp_path):
    first, second, third = parts_of(tmp_path / "usual")
    whole = third.read_bytes()
    for data, cause in [
        (second.read_bytes(), "part 3 has the wrong split.no"),
        (parts_of(tmp_path / "tied", tie_word_embeddings=True)[2].read_bytes(), "wrong split.tensors.count"),
        (whole.replace(b"blk.1.ffn_up", b"blk.0.ffn_up"), "have the same name, blk.0.ffn_up.weight"),
        (whole.replace(b"split.tensors.count", b"llama.rope.freq_bas"), "part 3 has the wrong llama.rope"),
    ]:
        third.write_bytes(data)
        with pytest.raises(SpecraceError, match=f"the parts of .* do not match .*{cause}"):
            native_loader(first, "stored")


def test_tensors_that_overlap_in_a_later_part_are_refused(tmp_path):
    first, _, third = parts_of(tmp_path / "parts")
    with_offset(third, "output.weight", lambda offsets: 0).replace(third)
    with pytest.raises(SpecraceError, match=r"00003-of-00003.gguf is truncated or corrupt .* overlap"):
        native_loader(first, "stored")
