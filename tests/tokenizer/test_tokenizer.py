"""Loading and encoding, id for id as the tokenizer's own files say."""

import json
import random
import subprocess
import sys

import pytest

from specrace.errors import SpecraceError
from specrace.tokenizer import Tokenizer

FRAGMENTS = [
    *["Hello", " world", "The quick", "It's", "WE'LL", " ", "   ", "\n", "\r\n\n", "\t", "12345", " 2024", "½", "!?"],
    *["café", "cafe\u0301", "日本語", "🙂", "\x00", "▁", "<0x0A>", "<s>", "</s>", "<pad>", "[INST]", "<think>"],
    *["<|im_start|>", "<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<tool_call>"],
]
rng = random.Random(0)
TEXTS = ["", *FRAGMENTS, *("".join(rng.choices(FRAGMENTS, k=6)) for _ in range(150))]


def assert_same_ids(tokenizer, oracle):
    for text in TEXTS:
        assert tokenizer.encode(text) == oracle(text).input_ids, text
    # GPT-2 names its EOS only in config.json, which the oracle does not read.
    assert tokenizer.eos_token_id == (50256 if "openai-community" in oracle.name_or_path else oracle.eos_token_id)


def test_ids_equal_transformers(family, load, load_oracle):
    assert_same_ids(load(family), load_oracle(family))


def test_smollm2_splits_off_digits_as_its_file_says(load):
    tokenizer = load("smollm2")
    assert [tokenizer.vocabulary.token(token_id) for token_id in tokenizer.encode("\n\n1")] == ["ĊĊ", "1"]


@pytest.mark.parametrize(
    "files",
    [
        {"special_tokens_map.json": {"eos_token": {"content": "<|im_end|>", "lstrip": True}, "pad_token": "<pad>"}},
        {"special_tokens_map.json": {"additional_special_tokens": ["[INST]"]}},
        {"added_tokens.json": {"<think>": 9001, "<tool_call>": 9000}},
        {"tokenizer_config.json": None},
        {"config.json": None},
    ],
)
def test_other_layouts_equal_transformers(files, edited):
    transformers = pytest.importorskip("transformers")
    folder = edited("llama2", files)
    assert_same_ids(Tokenizer(folder, "tiny"), transformers.PreTrainedTokenizerFast.from_pretrained(folder))


def test_stored_dropout_is_turned_off(load, folder_of, edited):
    stored = json.loads((folder_of("llama3") / "tokenizer.json").read_bytes())
    stored["model"] |= {"dropout": 0.9, "ignore_merges": False}
    tokenizer = Tokenizer(edited("llama3", {"tokenizer.json": stored}), "tiny")
    assert tokenizer.encode("the fox " * 20) == tokenizer.encode("the fox " * 20)


def test_lone_surrogates_are_refused(load):
    with pytest.raises(SpecraceError, match=r"U\+DC80"):
        load("qwen3").encode("a\udc80")
    with pytest.raises(SpecraceError, match=r"U\+D800"):
        load("qwen3").encode_chat([{"role": "user", "content": "\ud800"}])


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("tokenizer.json", None, "tiny has no tokenizer.json"),
        ("tokenizer.json", '{"model": ', "tokenizer.json of tiny"),
        ("tokenizer.json", {}, "tokenizer.json of tiny"),
        ("tokenizer_config.json", "{", "tokenizer_config.json is not valid JSON"),
        ("tokenizer_config.json", [], "not a JSON object"),
        ("tokenizer_config.json", {"eos_token": 2}, "wrong form"),
        ("tokenizer_config.json", {"added_tokens_decoder": {"one": {}}}, "wrong form"),
        ("tokenizer_config.json", {"chat_template": [1]}, "chat_template is neither"),
        ("special_tokens_map.json", "", "special_tokens_map.json is not valid JSON"),
        ("chat_template.jinja", b"\xff", "chat_template.jinja of tiny"),
    ],
)
def test_broken_files_are_named(file, content, message, edited):
    with pytest.raises(SpecraceError, match=message):
        Tokenizer(edited("llama2", {file: content}), "tiny")


@pytest.mark.parametrize("name", ["llama2", "smollm2"])
def test_token_text_keeps_spaces_and_shows_special_tokens(name, load):
    tokenizer = load(name)
    assert "".join(map(tokenizer.token_text, tokenizer.encode("a quick fox\n"))).endswith("a quick fox\n")
    assert tokenizer.token_text(tokenizer.eos_token_id) in ("</s>", "<|im_end|>")
    assert tokenizer.token_text(tokenizer.encode("🦩")[-1]) == "\ufffd"
    assert [tokenizer.token_text(token_id) for token_id in (-1, 10**6, 2**70)] == ["", "", ""]


def test_importing_loads_neither_torch_nor_transformers():
    script = "import sys, specrace.tokenizer; print(sorted({'torch', 'transformers'} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
