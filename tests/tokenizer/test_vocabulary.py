"""What tokens stand for, and which tokenizers agree on it."""

import json

import pytest

from specrace.tokenizer import Tokenizer


@pytest.fixture
def with_specials(edited):
    return lambda names: Tokenizer(edited("llama3", additional_special_tokens=names), "tiny")


@pytest.mark.parametrize(("one", "other"), [("smollm2", "smollm2-360m"), ("qwen2", "qwen3"), ("llama2", "mistral")])
def test_relatives_may_draft_for_each_other(one, other, load):
    assert load(one).mismatch(load(other)) is None
    assert load(other).mismatch(load(one)) is None


def test_a_foreign_vocabulary_is_noticed_with_an_example(load):
    assert load("smollm2").mismatch(load("gpt2")) == "token 0 is '<|endoftext|>' for the target but '!' for the draft"


def test_two_swapped_tokens_are_noticed(load, folder_of, edited):
    stored = json.loads((folder_of("llama3") / "tokenizer.json").read_bytes())
    vocab = stored["model"]["vocab"]
    vocab["x"], vocab["y"] = vocab["y"], vocab["x"]
    swapped = Tokenizer(edited("llama3", {"tokenizer.json": stored}), "swapped")
    assert "'x' for the target but 'y' for the draft" in load("llama3").mismatch(swapped)


def test_an_ordinary_token_on_one_side_only_is_noticed(load, folder_of, edited):
    stored = json.loads((folder_of("llama2") / "tokenizer.json").read_bytes())
    stored["model"]["vocab"]["zebra"] = len(stored["model"]["vocab"])
    longer = Tokenizer(edited("llama2", {"tokenizer.json": stored}), "longer")
    assert "missing for the target but 'zebra'" in load("llama2").mismatch(longer)


def test_reserved_tokens_may_all_be_renumbered(with_specials):
    reserved = [f"<|reserved_special_token_{number}|>" for number in range(250)]
    assert with_specials(reserved).mismatch(with_specials(["<|python_tag|>", *reserved[:-1]])) is None


@pytest.mark.parametrize(("count", "is_accepted"), [(3, True), (50, False)])
def test_only_a_few_other_added_tokens_may_be_renamed(count, is_accepted, with_specials):
    one, other = (with_specials([f"<{stem}{number}>" for number in range(count)]) for stem in ("image", "audio"))
    assert (one.mismatch(other) is None) == is_accepted


@pytest.mark.parametrize("name", ["smollm2", "gpt2", "llama2", "llama3", "qwen3"])
def test_the_bytes_of_a_texts_tokens_spell_it(name, load):
    tokenizer, text = load(name), "Hello  wörld,\n\t日本 🦓 <think> <0x41>"
    spelt = b"".join(map(tokenizer.vocabulary.token_bytes, tokenizer.encode_fragment(text)))
    assert spelt.decode() == (" " + text if name == "llama2" else text)  # SentencePiece starts a text with a space


@pytest.mark.parametrize("name", ["smollm2", "llama2"])
def test_special_and_unknown_ids_have_no_bytes(name, load):
    tokenizer = load(name)
    assert [tokenizer.vocabulary.token_bytes(token) for token in (tokenizer.eos_token_id, -1, 10**6)] == [None] * 3
