"""The tokenizer, chat template and settings in a GGUF file, and the tokenizer that may replace them."""

import json
import random
import subprocess
import sys

import pytest
from support.engines import load, native_loader
from support.gguf_models import write_gguf
from support.tiny import LETTERS, SMOL_135M, write_model, write_tokenizer

from specrace import Engine, SamplingParams, SpecraceError
from specrace.checkpoints import tokenizer_folder
from specrace.tokenizer import Tokenizer, open_tokenizer

FRAGMENTS = [
    "Hello",
    " world",
    "It's",
    " ",
    "   ",
    "\n",
    "12345",
    " 2024",
    "½",
    "!?",
    "cafe\u0301",
    "日本",
    "<|im_end|>",
]
TEXTS = ["", *("".join(random.Random(seed).choices(FRAGMENTS, k=6)) for seed in range(200))]
CHAT = [{"role": "user", "content": "What is  12 + 30?"}]


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.gguf"


def prefixed(**stored):
    return {f"tokenizer.ggml.{key}": value for key, value in stored.items()}


def pieces(tokenizer, text):
    return [tokenizer.vocabulary.token(token_id) for token_id in tokenizer.encode(text)]


def test_smollm2_has_the_ids_of_its_safetensors_model(file):
    folder = tokenizer_folder(SMOL_135M)
    stored = json.loads((folder / "tokenizer.json").read_text())
    tokens = sorted(stored["model"]["vocab"], key=stored["model"]["vocab"].get)
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in stored["model"]["merges"]]
    types = [3 if token_id < len(stored["added_tokens"]) else 1 for token_id in range(len(tokens))]
    metadata = prefixed(pre="smollm", tokens=tokens, token_type=types, merges=merges, bos_token_id=1, eos_token_id=2)
    metadata["tokenizer.chat_template"] = json.loads((folder / "tokenizer_config.json").read_text())["chat_template"]
    write_gguf(file, metadata=metadata)

    found, expected = open_tokenizer(file), open_tokenizer(SMOL_135M)
    assert [found.encode(text) for text in TEXTS] == [expected.encode(text) for text in TEXTS]
    assert found.encode_chat(CHAT) == expected.encode_chat(CHAT)
    assert (found.eos_token_id, found.mismatch(expected)) == (2, None)
    assert found.vocabulary.visible_token(2) is None


@pytest.mark.parametrize(
    ("pre", "expected"),
    [
        ("gpt-2", "aB Ġ1234 . a Ċ a b a e Ì ģ"),
        ("smollm", "aB Ġ 1 2 3 4 . a Ċ a b a e Ì ģ"),
        ("smaug-bpe", "aB Ġ 123 4 .a Ċ a b a e Ì ģ"),
        ("dbrx", "aB Ġ 123 4 .a Ċ a b a e Ì ģ"),
        ("stablelm2", "aB Ġ 1 2 3 4 .a Ċ a b a e Ì ģ"),
        ("falcon3", "<s> aB Ġ 123 4 .a Ċ a b a e Ì ģ"),
        ("qwen2", "aB Ġ 1 2 3 4 .a Ċ a b a Ã ©"),
        ("llama-bpe", "<s> aB Ġ 123 4 .a Ċ a b a e Ì ģ"),
        ("tekken", "<s> a B Ġ 1 2 3 4 .a Ċ a b a e Ì ģ"),
        ("pixtral", "<s> a B Ġ 1 2 3 4 .a Ċ a b a e Ì ģ"),
        ("tekken-num3", "<s> a B Ġ 1 2 3 4 .a Ċ a b a e Ì ģ"),
        ("gpt-4o", "a B Ġ 123 4 .a Ċ a b a e Ì ģ"),
        ("qwen35", "aB Ġ 1 2 3 4 .a Ċ a b a Ã ©"),
    ],
)
def test_each_pre_tokenizer_splits_in_its_own_way(pre, expected):
    merges = ["a B", "1 2", "12 3", "123 4", "Ġ 1234", ". a"]
    tokens = ["<s>", *"abeB1234.ĠĊÃ©Ìģ", *(merge.replace(" ", "") for merge in merges), "ab"]
    types = [3] + [1] * (len(tokens) - 1)
    metadata = prefixed(model="gpt2", pre=pre, tokens=tokens, token_type=types, merges=merges, bos_token_id=0)
    tokenizer = Tokenizer(metadata, "tiny")
    assert pieces(tokenizer, "aB 1234.a\nabae\u0301") == expected.split()
    assert pieces(tokenizer, "ab")[-1] == ("ab" if "<s>" in expected else "b")  # a whole word that no merge makes
    assert "<s>" not in pieces(Tokenizer(metadata | prefixed(add_bos_token=False), "tiny"), "a")


@pytest.mark.parametrize(
    ("pre", "text", "expected"),
    [
        ("qwen2", "x\u0301", "x Ì ģ"),
        ("qwen35", "x\u0301", "xÌ ģ"),
        ("tekken", "x's", "x 's"),
        ("gpt-4o", "x's", "x's"),
        ("gpt-4o", "1111", "111 1"),
        ("tekken-num3", "1111", "1 111"),
    ],
)
def test_marks_contractions_and_digits_may_join_a_word(pre, text, expected):
    merges = ["x Ì", "' s", "x 's", "1 1", "11 1"]
    tokens = [*"xÌģ's1", *(merge.replace(" ", "") for merge in merges)]
    tokenizer = Tokenizer(prefixed(model="gpt2", pre=pre, tokens=tokens, merges=merges), "tiny")
    assert pieces(tokenizer, text) == expected.split()


@pytest.mark.parametrize(
    "kind", [{"model": "gemma4"}, *({"model": name, "pre": "gemma4"} for name in ("gpt2", "llama"))]
)
def test_gemma_4_follows_its_merges_and_hides_its_markers(kind):
    tokens = ["<bos>", "<|channel>", "<b>", "<0xC3>", "<0xA9>", *"▁ab\n", "ab", "▁a", "\n\n"]
    types, merges = [3, 4, 4, 6, 6] + [1] * 7, ["▁ a", "a b", "\n \n"]
    metadata = prefixed(**kind, tokens=tokens, token_type=types, merges=merges, bos_token_id=0, add_bos_token=False)
    tokenizer = Tokenizer(metadata, "tiny")
    expected = ["<bos>", "ab", "▁a", "b", "\n\n", "<|channel>", "a", "<0xC3>", "<0xA9>"]
    assert pieces(tokenizer, "ab ab\n\n<|channel>aé") == expected
    assert list(map(tokenizer.vocabulary.token_bytes, [1, 2, 10])) == [None, b"<b>", b" a"]
    with pytest.raises(SpecraceError, match=r"lacks tokenizer\.ggml\.merges"):
        Tokenizer(metadata | prefixed(merges=[]), "tiny")


def test_gemma_3s_runs_of_spaces_get_their_own_spelling_back():
    tokens, types = ["<bos>", "  ", "   ", "▁", "a", "▁a"], [3, 4, 4, 1, 1, 1]
    metadata = prefixed(model="llama", tokens=tokens, token_type=types, bos_token_id=0, add_space_prefix=False)
    tokenizer = Tokenizer(metadata, "tiny")
    assert pieces(tokenizer, "a  a    a") == ["<bos>", "a", "▁▁", "a", "▁▁▁", "▁a"]
    assert tokenizer.token_text(2) == "   "


def test_sentencepiece_joins_the_pieces_with_the_best_scores():
    scored = {"ab": -3.0, "bc": -1.0, "▁a": -2.0, "▁▁": -1e9, "▁▁▁": -1e9} | dict.fromkeys("▁abc", -9.0)
    metadata = prefixed(
        model="llama",
        tokens=["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *scored],
        scores=[0.0] * 259 + list(scored.values()),
        token_type=[2, 3, 3] + [6] * 256 + [1] * len(scored),
        bos_token_id=1,
    )
    tokenizer = Tokenizer(metadata, "tiny")
    assert pieces(tokenizer, "abc cabc\nab</s>") == ["<s>", "▁a", "bc", "▁", "c", "a", "bc", "<0x0A>", "ab", "</s>"]
    assert pieces(tokenizer, "c    c")[3:] == ["▁▁▁", "▁", "c"]
    assert tokenizer.vocabulary.decode(pieces(tokenizer, "a é")[1:]) == "a é"
    assert pieces(Tokenizer(metadata | prefixed(add_space_prefix=False), "tiny"), "ab") == ["<s>", "ab"]
    assert pieces(Tokenizer(metadata | prefixed(add_eos_token=True, eos_token_id=2), "tiny"), "a")[1:] == ["▁a", "</s>"]
    # As in llama.cpp, a text gets a space even if it has one, and so does the text after a special token.
    assert pieces(tokenizer, " c")[1:] == ["▁▁", "c"]
    assert tokenizer.vocabulary.decode(pieces(tokenizer, " c")[1:]) == " c"
    assert pieces(tokenizer, "</s>a</s> c")[1:] == ["</s>", "▁a", "</s>", "▁▁", "c"]
    assert pieces(Tokenizer(metadata | {"general.name": "Phi3"}, "tiny"), "</s>\n a")[1:] == ["</s>", "▁a"]
    assert pieces(Tokenizer(metadata | {"general.architecture": "phi3"}, "tiny"), "</s>\n a")[1:] == ["</s>", "▁a"]


def test_spare_rows_do_not_keep_a_draft_away(tmp_path):
    write_gguf(tmp_path / "padded.gguf", vocab_size=96)
    write_gguf(tmp_path / "plain.gguf")
    assert open_tokenizer(tmp_path / "padded.gguf").mismatch(open_tokenizer(tmp_path / "plain.gguf")) is None


@pytest.mark.parametrize("how", ["eos_token_id", "eot_token_id", "eom_token_id", "<|eot_id|>", "<|im_end|>"])
def test_every_end_of_turn_stops_the_text(file, how):
    write_gguf(file)
    params = SamplingParams(temperature=0, max_tokens=12)
    free = Engine(file, "none", threads=1).generate([1, 2], params).token_ids
    end, tokens = free[3], ["<eos>", *LETTERS]
    tokens[end] = how
    write_gguf(file, metadata=prefixed(tokens=tokens) if "<" in how else prefixed(**{how: end}))
    done = Engine(file, "none", threads=1).generate([1, 2], params)
    assert done.finish_reason == "stop"
    assert len(done.token_ids) <= 4 < len(free)


def test_a_gguf_draft_leaves_the_text_of_a_gguf_target_alone(tmp_path):
    write_gguf(tmp_path / "target.gguf", "F32")
    write_gguf(tmp_path / "draft.gguf", "BF16")
    params = SamplingParams(seed=1, max_tokens=30, ignore_eos=True)
    plain, drafted = (
        Engine(tmp_path / "target.gguf", draft, tree=tree, threads=1).generate(CHAT, params)
        for draft, tree in [("none", "auto"), (tmp_path / "draft.gguf", "chain:4")]
    )
    assert drafted.token_ids == plain.token_ids
    assert drafted.stats.target_calls < 15


def test_sampling_defaults_come_from_the_file(file):
    write_gguf(file, metadata={"general.sampling.temp": 0.6, "general.sampling.top_k": 20})
    assert load(file).generation_config == {
        "temperature": 0.6,
        "top_k": 20,
    }


@pytest.mark.parametrize("kind", ["gguf", "safetensors"])
def test_a_named_tokenizer_replaces_the_models_own(tmp_path, file, kind):
    write_gguf(file, metadata=prefixed(pre="unheard-of"))
    (folder := tmp_path / "tokenizer").mkdir()
    write_tokenizer(folder, LETTERS[::-1])
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "a", "chat_template": "bc"}))
    model = load(file if kind == "gguf" else write_model(tmp_path / "model"), tokenizer=folder)
    assert model.tokenizer.encode_chat(CHAT) == [62, 61]
    assert model.eos_token_ids == {0, 63}


@pytest.mark.parametrize(("name", "cause"), [(SMOL_135M, "49152 tokens and .* only 64"), ("./gone", "not a folder")])
def test_a_tokenizer_that_cannot_serve_is_refused(file, name, cause):
    write_gguf(file)
    with pytest.raises(SpecraceError, match=cause):
        native_loader(file, "stored", name)


def test_heavy_packages_are_imported_only_when_needed(file):
    write_gguf(file)
    code = f"""
import sys
from specrace import Engine
from specrace.checkpoints import is_gguf
assert is_gguf("owner/model:Q4_K_M") and "gguf" not in sys.modules
Engine({str(file)!r}, "none", threads=1)
assert not {{"torch", "transformers"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
