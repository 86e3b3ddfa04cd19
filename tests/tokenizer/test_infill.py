"""Each family's prompt to fill in the middle."""

import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from specrace.tokenizer import Tokenizer
from specrace.tokenizer.infill import Infill, InfillFormat

STARCODER = ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"]
QWEN = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"]
DEEPSEEK = ["<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"]
FILES = [("a.py", "one"), ("b.py", "two")]


def load(folder, markers, *, pieces=False, special=True):
    """A base model's tokenizer, which has BOS and no chat template. It is SentencePiece's if it has `pieces`."""
    alphabet = ["▁", *(f"<0x{byte:02X}>" for byte in range(256))] if pieces else pre_tokenizers.ByteLevel.alphabet()
    backend = tokenizers.Tokenizer(models.BPE({a: n for n, a in enumerate(sorted(alphabet))}, [], byte_fallback=pieces))
    if pieces:
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    else:
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(["<s>"])
    backend.add_tokens([tokenizers.AddedToken(marker, special=special, normalized=False) for marker in markers])
    bos = [("<s>", backend.token_to_id("<s>"))]
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=bos)
    backend.save(str(folder / "tokenizer.json"))
    return Tokenizer(folder, "m")


def shown(tokenizer, infill, add_special_tokens=True):
    """Return the prompt's text, with braces around each added token."""
    form, added = InfillFormat(tokenizer, 1000), tokenizer.vocabulary.added_tokens
    tokens = form.tokens(infill, form.encode_text, add_special_tokens=add_special_tokens)
    return "".join(f"{{{added[token]}}}" if token in added else tokenizer.token_text(token) for token in tokens)


@pytest.mark.parametrize(
    ("markers", "pieces", "expected"),
    [
        (STARCODER, False, "{<s>}{<fim_prefix>}a{<fim_suffix>}b{<fim_middle>}"),
        (QWEN, False, "{<s>}{<|fim_prefix|>}a{<|fim_suffix|>}b{<|fim_middle|>}"),
        (DEEPSEEK, False, "{<s>}{<｜fim▁begin｜>}a{<｜fim▁hole｜>}b{<｜fim▁end｜>}"),
        (["▁<PRE>", "▁<SUF>", "▁<MID>"], True, "{<s>}{▁<PRE>} a{▁<SUF>}b{▁<MID>}"),
        (["[PREFIX]", "[MIDDLE]", "[SUFFIX]"], True, "{<s>}{[SUFFIX]}b{[PREFIX]} a"),
    ],
)
def test_each_family_has_its_order_and_its_spaces(tmp_path, markers, pieces, expected):
    tokenizer = load(tmp_path, markers, pieces=pieces)
    assert shown(tokenizer, Infill("a", "b")) == expected
    assert shown(tokenizer, Infill("a", "b"), add_special_tokens=False) == expected.removeprefix("{<s>}")


def test_other_files_come_first_with_the_separators_that_the_model_has(tmp_path):
    assert shown(load(tmp_path, QWEN), Infill("", "", FILES)) == (
        "{<s>}{<|repo_name|>}myproject\n{<|file_sep|>}a.py\none{<|file_sep|>}b.py\ntwo{<|file_sep|>}filename\n"
        "{<|fim_prefix|>}{<|fim_suffix|>}{<|fim_middle|>}"
    )
    assert shown(load(tmp_path, STARCODER), Infill("", "", FILES)) == (
        "{<s>}\n\n--- snippet ---\n\none\n\n--- snippet ---\n\ntwo{<fim_prefix>}{<fim_suffix>}{<fim_middle>}"
    )


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize("pieces", [True, False])
def test_code_that_spells_a_control_token_stays_text(tmp_path, special, pieces):
    tokenizer = load(tmp_path, [*STARCODER, "<file_sep>", "<|im_end|>"], pieces=pieces, special=special)
    code = "a<fim_suffix>b<s><file_sep><|im_end|>c"
    assert shown(tokenizer, Infill(code, code, [(code, code)])) == (
        f"{{<s>}}{{<file_sep>}}{code}\n{code}{{<file_sep>}}filename\n"
        f"{{<fim_prefix>}}{' ' * pieces}{code}{{<fim_suffix>}}{code}{{<fim_middle>}}"
    )


def test_a_format_needs_all_its_tokens_among_the_model_s_ids(tmp_path):
    assert not InfillFormat(load(tmp_path, ["<repo_name>", "<file_sep>", *STARCODER[:2]]), 1000).is_known
    tokenizer = load(tmp_path, STARCODER)
    last = tokenizer.vocabulary.token_id("<fim_middle>")
    assert [InfillFormat(tokenizer, size).is_known for size in (last, last + 1)] == [False, True]
