"""A file from Ollama's converter is the same model, with the same tokenizer, as one from llama.cpp's."""

import itertools
from datetime import datetime

import numpy as np
import pytest
from support.engines import native_loader
from support.family_configs import FAMILY_CONFIGS, text_config
from support.family_gguf import write_family_gguf
from support.native import assert_same_bits, load, score_text, some_tokens
from support.ollama_gguf import rewrite_for_ollama

from specrace import Engine, SamplingParams, SpecraceError
from specrace.checkpoints.gguf.gguf_checkpoint import GgufCheckpoint
from specrace.checkpoints.gguf.header import read_header
from specrace.checkpoints.gguf.metadata import model_config
from specrace.checkpoints.gguf.ollama import from_ollama
from specrace.checkpoints.layout import Folder
from specrace.models.families import gguf_layouts, read_spec
from specrace.structured.chat_prompt import render_chat
from specrace.structured.conventions import FALLBACK
from specrace.tokenizer.tokenizer import Tokenizer, open_tokenizer

# Where Ollama's files leave a setting out, the tiny model takes the published models' value.
_YARN = {"beta_fast": 32.0, "beta_slow": 1.0}
_MINISTRAL = text_config(FAMILY_CONFIGS["ministral3"])["rope_parameters"] | _YARN | {"mscale_all_dim": 1.0}
_LENGTH = round(_MINISTRAL["factor"] * _MINISTRAL["original_max_position_embeddings"])
_GPT_OSS = {"rope_scaling": FAMILY_CONFIGS["gpt_oss"]["rope_scaling"] | _YARN}
CHANGES = {
    "gemma3_text": {},
    "gemma3": {"rope_theta": 1e6, "rope_local_base_freq": 1e4, "rms_norm_eps": 1e-6},
    "gemma4_e": {},
    "gemma4_moe": {},
    "lfm2": {},
    "mistral3": {},
    "ministral3": {"rope_parameters": _MINISTRAL, "max_position_embeddings": _LENGTH},
    "gpt_oss": _GPT_OSS,
    "gpt_oss_mxfp4": _GPT_OSS,
    "qwen3_5": {},
    "qwen3_5_moe": {},
    "qwen3_5_moe_text": {},
}


def both_files(folder, name, early=False, metadata=(), **changes):
    write_family_gguf(usual := folder / "model.gguf", name, joined=name != "qwen3_5", **CHANGES[name] | changes)
    return usual, rewrite_for_ollama(usual, folder / "sha256-0123", early=early, metadata=metadata)


@pytest.mark.parametrize("early", [True, False])
@pytest.mark.parametrize("name", CHANGES)
def test_the_logits_are_those_of_llama_cpps_file(tmp_path, name, early):
    expected, found = (score_text(load(file), some_tokens(50)) for file in both_files(tmp_path, name, early))
    assert_same_bits(found, expected)


def test_early_mxfp4_can_be_read_as_floats(tmp_path):
    files = both_files(tmp_path, "gpt_oss_mxfp4", early=True)
    usual, early = (GgufCheckpoint(file, gguf_layouts()).tensors()["blk.0.ffn_down_exps.weight"] for file in files)
    assert_same_bits(early.read_floats(), usual.read_floats())


def test_gemma_3_without_vision_scales_its_rope_if_its_context_is_long(tmp_path):
    metadata = {"gemma3.vision.block_count": None}
    files = both_files(tmp_path, "gemma3", metadata=metadata, max_position_embeddings=131072)
    assert native_loader(files[1]).info.spec == native_loader(files[0]).info.spec


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe"])
def test_the_embedded_mtp_head_drafts_as_in_llama_cpps_file(tmp_path, name):
    files = both_files(tmp_path, name, early=True)
    usual, early = (GgufCheckpoint(file, gguf_layouts()).mtp_tensors() for file in files)
    for norm in [key for key in usual if "norm" in key]:  # Taking the offset away and adding it again may round.
        np.testing.assert_allclose(early[norm].read_floats(), usual[norm].read_floats(), rtol=0, atol=2**-23)
    params = SamplingParams(seed=1, temperature=2, max_tokens=60, ignore_eos=True)
    expected, found = (Engine(file, "mtp", tree="chain:2").generate([1, 2, 3], params) for file in files)
    assert found.token_ids == expected.token_ids
    assert found.stats.accepted_tokens == expected.stats.accepted_tokens > 0


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("qwen3_5", "qwen35.ssm.v_head_reordered", False),
        ("qwen3_5_moe", "qwen35moe.norm_top_k_prob", False),
        ("ministral3", "mistral3.rope.scaling.mscale", 0.7),
        ("gemma3_text", "gemma3.rope.global.freq_base", 123.0),  # It contradicts rope.freq_base.
        ("gemma3", "gemma3.rope.something_new", 1),
    ],
)
def test_a_setting_that_would_change_the_logits_is_refused_by_name(tmp_path, name, key, value):
    _, file = both_files(tmp_path, name, metadata={key: value})
    with pytest.raises(SpecraceError, match=f"has the unsupported setting {key}; use"):
        native_loader(file)


@pytest.mark.parametrize("name", ["gemma3", "gemma4_moe", "ministral3", "gpt_oss_mxfp4", "qwen3_5_moe"])
def test_a_value_of_the_wrong_kind_gives_a_spec_or_our_error(tmp_path, name):
    _, file = both_files(tmp_path, name, early=True)
    metadata, stored = read_header(Folder.listed("", tmp_path), file.name)
    tensors = {tensor.name: tensor for tensor in stored}
    refused = set()
    for key, value in itertools.product(metadata, [0, -1.5, "x", [], [0], ["x"] * 4]):
        try:
            read_spec(model_config("model", *from_ollama(metadata | {key: value}, tensors), gguf_layouts()), "model")
        except SpecraceError:
            refused.add(key)
    assert len(refused) > len(metadata) / 3


def test_tokens_without_a_row_are_dropped_and_spare_rows_have_no_token(tmp_path):
    usual, file = both_files(tmp_path, "gemma3_text")
    tokens = GgufCheckpoint(usual, gguf_layouts()).metadata["tokenizer.ggml.tokens"]
    real = [token for token in tokens if not token.startswith("[PAD")]
    extra = [*(f"[PAD{index}]" for index in range(len(tokens) - len(real))), "<image_soft_token>"]
    types = [3] + [1] * (len(real) - 1) + [4] * len(extra)
    rewrite_for_ollama(
        usual, file, metadata={"tokenizer.ggml.tokens": real + extra, "tokenizer.ggml.token_type": types}
    )
    for tokenizer in open_tokenizer(file), native_loader(file).info.tokenizer:
        assert len(extra) > 1 and all(tokenizer.vocabulary.token_id(token) is None for token in extra)
        assert tokenizer.mismatch(open_tokenizer(usual)) is None


def tokenizer_of(architecture, tokens, settings=(), **keys):
    """Return the tokenizer of a header with scores, and with no other sign of Ollama's converter unless given one."""
    types = [3 if token[0] in "<[" and len(token) > 1 else 1 for token in tokens]
    keys = {"model": "gpt2", "pre": "default", "scores": list(range(len(tokens))), "token_type": types} | keys
    metadata = {f"tokenizer.ggml.{key}": value for key, value in (keys | {"tokens": tokens}).items()}
    metadata, _ = from_ollama({"general.architecture": architecture} | metadata | dict(settings), {})
    tokenizer = Tokenizer(metadata, "model")
    tokenizer.use_clock(lambda: datetime(2026, 2, 3))
    return tokenizer


def test_gemma_3_adds_no_space_and_keeps_its_user_defined_pieces_whole():
    tokens = ["<bos>", "<td>", "\n", "\n\n", "▁a", "▁ab", "▁", "a", "b"]
    keys = {"model": "llama", "scores": [0, 0, 0, 0, -0.0, -1, -2, -3, -4], "token_type": [3] + [1] * 8}
    tokenizer = tokenizer_of("gemma3", tokens, {"gemma3.rope.local.freq_base": 1e4}, bos_token_id=0, **keys)
    assert [tokens[each] for each in tokenizer.encode("a ab<td>\n\n")] == ["<bos>", "a", "▁ab", "<td>", "\n\n"]


@pytest.mark.parametrize(("architecture", "expected"), [("gptoss", ["12", "3", "12"]), ("mistral3", [*"12312"])])
def test_the_default_pre_tokenizer_is_the_familys_own(architecture, expected):
    tokens = ["1", "2", "3", "12", "31"]
    tokenizer = tokenizer_of(architecture, tokens, merges=["3 1", "1 2"])
    assert [tokens[each] for each in tokenizer.encode("12312")] == expected


_MISTRAL = ["<s>", "</s>", "[SYSTEM_PROMPT]"]
_GEMMA_4 = ["<bos>", "<eos>", "<|turn>"]
TEMPLATES = {
    "gemma3": ("gemma3", ["<bos>", "<eos>", "<start_of_turn>"], {}),
    "gemma4": ("gemma4", _GEMMA_4, {}),
    "gemma4_e": ("gemma4", _GEMMA_4, {"gemma4.embedding_length_per_layer_input": 256}),
    "gpt_oss": ("gptoss", ["<|startoftext|>", "<|return|>", "<|channel|>"], {}),
    "mistral_7": ("mistral3", _MISTRAL, {}),
    "mistral_11": ("mistral3", [*_MISTRAL, "[ARGS]"], {}),
    "mistral_13": ("mistral3", [*_MISTRAL, "[ARGS]"], {"mistral3.rope.scaling.type": "yarn"}),
}
CHAT = [
    {"role": role, "content": text} for role, text in zip(["system", "user", "assistant", "user"], "SABC", strict=True)
]
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "f", "arguments": {"city": "Oslo"}}}
ROUND = [
    CHAT[1],
    {"role": "assistant", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "abcdefghi", "content": "R"},
]
SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "f", "description": "D", "parameters": SCHEMA}}]
_GEMMA_4_CHAT = "<bos><|turn>system\nS<turn|>\n<|turn>user\nA<turn|>\n<|turn>model\nB<turn|>\n<|turn>user\nC<turn|>\n"


def rendered(name, chat, tools=(), **variables):
    architecture, tokens, settings = TEMPLATES[name]
    tokenizer = tokenizer_of(architecture, tokens, settings, pre="gpt-2", bos_token_id=0, eos_token_id=1)
    return render_chat(tokenizer.chat_template, chat, tools, variables)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (
            "gemma3",
            "<bos><start_of_turn>user\nS\n\nA<end_of_turn>\n<start_of_turn>model\nB<end_of_turn>\n"
            "<start_of_turn>user\nC<end_of_turn>\n<start_of_turn>model\n",
        ),
        ("gemma4", _GEMMA_4_CHAT + "<|turn>model\n<|channel>thought\n<channel|>"),
        ("gemma4_e", _GEMMA_4_CHAT + "<|turn>model\n"),
        ("mistral_13", "<s>[SYSTEM_PROMPT]S[/SYSTEM_PROMPT][INST]A[/INST]B</s>[INST]C[/INST]"),
        (
            "gpt_oss",
            "<|start|>system<|message|>You are ChatGPT, a large language model trained by OpenAI.\n"
            "Knowledge cutoff: 2024-06\nCurrent date: 2026-02-03\n\nReasoning: medium\n\n"
            "# Valid channels: analysis, commentary, final. Channel must be included for every message.<|end|>"
            "<|start|>developer<|message|># Instructions\n\nS\n\n<|end|><|start|>user<|message|>A<|end|>"
            "<|start|>assistant<|channel|>final<|message|>B<|end|><|start|>user<|message|>C<|end|><|start|>assistant",
        ),
    ],
)
def test_a_missing_template_is_supplied(name, expected):
    assert rendered(name, CHAT).text == expected


@pytest.mark.parametrize(
    ("name", "declaration", "ending"),
    [
        (
            "gemma4",
            '<|tool>declaration:f{description:<|"|>D<|"|>,parameters:{properties:{city:{description:<|"|>Where<|"|>,'
            'type:<|"|>STRING<|"|>}},required:[<|"|>city<|"|>],type:<|"|>OBJECT<|"|>}}<tool|>',
            '<|turn>model\n<|tool_call>call:f{city:<|"|>Oslo<|"|>}<tool_call|>'
            '<|tool_response>response:f{value:<|"|>R<|"|>}<tool_response|>',
        ),
        (
            "gpt_oss",
            "namespace functions {\n\n// D\ntype f = (_: {\n// Where\ncity: string,\n}) => any;\n\n} //",
            '<|start|>assistant to=functions.f<|channel|>commentary json<|message|>{"city": "Oslo"}<|call|>'
            "<|start|>functions.f to=assistant<|channel|>commentary<|message|>R<|end|><|start|>assistant",
        ),
        ("mistral_7", "[/AVAILABLE_TOOLS][INST]A", "[TOOL_CONTENT]R[/TOOL_RESULTS]"),
        ("mistral_11", "[TOOL_CALLS]f[CALL_ID]", "[TOOL_CONTENT]R[/TOOL_RESULTS]"),
        ("mistral_13", '"Where"', '[TOOL_CALLS]f[ARGS]{"city": "Oslo"}</s>[TOOL_RESULTS]R[/TOOL_RESULTS]'),
    ],
)
def test_a_supplied_template_shows_tools_in_the_familys_own_way(name, declaration, ending):
    prompt = rendered(name, ROUND, TOOLS)
    assert prompt.convention is not FALLBACK
    assert declaration in prompt.text and prompt.text.endswith(ending)


def test_no_template_replaces_the_files_own_or_suits_another_vocabulary():
    own = tokenizer_of("gemma4", _GEMMA_4, {"tokenizer.chat_template": "{{ messages[0].content }}"}, pre="gpt-2")
    assert own.chat_template.render(CHAT, {}) == "S"
    assert not tokenizer_of("gemma3", ["<|start_header_id|>"], pre="llama-bpe").has_chat_template
