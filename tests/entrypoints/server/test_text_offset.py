"""`text_offset` indexes the characters of the text that is returned."""

import json

import pytest
import tokenizers
from support.serving import serving
from support.tiny import write_model
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

COMPLETE = "/v1/completions"
SPECIALS = ["</s>", "<s>"]


def byte_level():
    pieces = [*SPECIALS, *sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġa", "ab", "ĠÃ", "©b"]
    merges = [("Ġ", "a"), ("a", "b"), ("Ġ", "Ã"), ("©", "b")]  # the last two hold a half of é each
    tokenizer = tokenizers.Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.ByteLevel(trim_offsets=True)
    return tokenizer


def sentencepiece():
    pieces = [*SPECIALS, *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "ab"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = tokenizers.Tokenizer(models.BPE(vocabulary, [("▁", "a"), ("a", "b")], byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer


@pytest.fixture(scope="module", params=[byte_level, sentencepiece])
def served(request, tmp_path_factory):
    """A server of a random model, which writes any bytes in any order, and its tokenizer."""
    tokenizer = request.param()
    tokenizer.add_special_tokens(SPECIALS)
    folder = write_model(tmp_path_factory.mktemp("model"), vocab_size=tokenizer.get_vocab_size())
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "</s>"}))
    with serving("--model", folder, "--draft=lookup", "--threads=1", "--device=cpu") as server:
        yield server, tokenizer, request.param


def text_and_table(server, **fields):
    """Those of the whole response, to which the streamed one must add up."""
    body = {"logprobs": 0, "max_tokens": 0, "echo": True} | fields
    (whole,) = server.post(COMPLETE, body)["choices"]
    parts = [event["choices"][0] for event in server.post(COMPLETE, body | {"stream": True})]
    assert "".join(part["text"] for part in parts) == whole["text"]
    for name, column in whole["logprobs"].items():
        assert [each for part in parts for each in part["logprobs"][name]] == column
    return whole["text"], whole["logprobs"]


def test_words_after_split_characters(smol):
    prompt = "A 🦊 met 鷲 today"
    text, table = text_and_table(smol, prompt=prompt, max_tokens=2, temperature=0)
    offsets = dict(zip(table["tokens"], table["text_offset"], strict=True))
    assert text.startswith(prompt) and (offsets[" met"], offsets[" today"]) == (3, 9)
    assert table["text_offset"][-2] == len(prompt)


def test_an_echoed_text_and_its_token_ids(served):
    server, tokenizer, kind = served
    prompt = "ab é<s>b a€"
    of_text, decoded, of_ids = {
        # ab, space with half of é, its other half, <s>, b, space with a, and three bytes of €
        byte_level: ([0, 2, 3, 4, 7, 8, 10, 10, 10], "ab éb a€", [0, 2, 3, 4, 4, 5, 7, 7, 7]),
        # BOS, ▁a, b, ▁, two bytes of é, <s>, ▁, b, ▁a, and three bytes of €
        sentencepiece: (
            [0, 0, 1, 2, 3, 3, 4, 7, 7, 8, 10, 10, 10],
            "ab é b a€",
            [0, 0, 1, 2, 3, 3, 4, 4, 5, 6, 8, 8, 8],
        ),
    }[kind]
    text, table = text_and_table(server, prompt=prompt)
    assert (text, table["text_offset"]) == (prompt, of_text)
    text, table = text_and_table(server, prompt=tokenizer.encode(prompt).ids)
    assert (text, table["text_offset"]) == (decoded, of_ids)
    _, table = text_and_table(server, prompt=prompt, add_special_tokens=False)
    assert table["text_offset"] == of_text[kind is sentencepiece :]


@pytest.mark.parametrize("echo", [False, True])
def test_every_whole_token_is_found_at_its_offset(served, echo):
    """Among stray bytes and special tokens, and with stop strings that cut the text inside or before a token."""
    server, tokenizer, _ = served
    size = tokenizer.get_vocab_size()
    favoured = {str(token): 3 for token in [1, *range(size - 5, size)]}
    num_found = num_cut = 0
    for seed in range(11):
        fields = {"prompt": "é", "seed": seed, "max_tokens": 60, "echo": echo, "logit_bias": favoured}
        uncut, table = text_and_table(server, **fields)
        offsets = table["text_offset"]
        assert offsets == sorted(offsets) and offsets[0] == 0 and offsets[-1] <= len(uncut)
        for token, offset in list(zip(table["tokens"], offsets, strict=True))[4 if echo else 0 :]:
            if token not in SPECIALS and "\ufffd" not in token and uncut[offset] != "\ufffd":
                assert uncut[offset:].startswith(token)
                num_found += 1
        text, table = text_and_table(server, **fields, stop=uncut[20:25])
        assert table["text_offset"] == [min(offset, len(text)) for offset in offsets[: len(table["tokens"])]]
        num_cut += len(text) < len(uncut)
    assert num_found > 150 and num_cut > 4


def test_special_tokens_and_a_kept_stop_are_found_at_their_offsets(served):
    server, tokenizer, _ = served
    size = tokenizer.get_vocab_size()
    fields = {"prompt": tokenizer.encode("ab<s>é").ids, "seed": 1, "max_tokens": 60, "skip_special_tokens": False}
    fields["logit_bias"] = {str(token): 6 for token in [1, *range(size - 5, size)]} | {"0": False}
    uncut, table = text_and_table(server, **fields)
    offsets = [offset for token, offset in zip(table["tokens"], table["text_offset"], strict=True) if token == "<s>"]
    assert len(offsets) > 3 and offsets == [index for index in range(len(uncut)) if uncut.startswith("<s>", index)]
    end = next(offset for offset in offsets if offset > uncut.index("é")) + len("<s>")
    assert text_and_table(server, **fields, stop="<s>", include_stop_str_in_output=True)[0] == uncut[:end]
