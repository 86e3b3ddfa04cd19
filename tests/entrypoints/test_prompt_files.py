import json
import os
from collections import Counter

import pytest

from specrace import SpecraceError
from specrace.analysis import BUILT_IN_PROMPTS, NamedPrompt
from specrace.entrypoints.input_files.prompt_files import read_prompts

RECORDS = [{"id": "a", "category": "qa", "prompt": "café\u2028two\n", "prediction": "old"}, {"prompt": "three"}]
EXPECTED = [NamedPrompt("a", "qa", "café\u2028two\n", "old"), NamedPrompt(2, "other", "three")]
BARE = [NamedPrompt(1, "other", "café\u2028two\x0cthree"), NamedPrompt(2, "other", "four")]
FORMS = {
    "lines": ("\n".join(json.dumps(record, ensure_ascii=False) for record in RECORDS), EXPECTED),
    "array": (json.dumps(RECORDS), EXPECTED),
    "indented array": (json.dumps(RECORDS, indent=2), EXPECTED),
    "indented object": (json.dumps(RECORDS[0], indent=2), EXPECTED[:1]),
    "indented objects": ("\n".join(json.dumps(record, indent=2) for record in RECORDS), EXPECTED),
    "strings": (json.dumps([prompt.text for prompt in BARE]), BARE),
    "plain": ("\n".join(prompt.text for prompt in BARE), BARE),
    "Spec-Bench": (
        '{"question_id": 81, "category": "qa", "turns": ["one", "two"]}',
        [NamedPrompt(81, "qa", "one", later_turns=("two",))],
    ),
    "from pandas": ('{"id": 7.0, "prompt": "one"}', [NamedPrompt(7, "other", "one")]),
    "nulls": ('{"id": null, "category": null, "prompt": "one", "prediction": null}', [NamedPrompt(1, "other", "one")]),
    "joined files": (
        '{"prompt": "a"}\n\ufeff{"prompt": "b"}',
        [NamedPrompt(1, "other", "a"), NamedPrompt(2, "other", "b")],
    ),
}


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8", name="prompts.txt"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return read_prompts(tmp_path / name)

    return read


@pytest.mark.parametrize("form", FORMS)
def test_each_form_reads_the_same_however_it_was_saved(read, form):
    text, expected = FORMS[form]
    assert read(text) == expected
    untidy = "\r\n" + text.replace("\n", " \r\n\t\r\n") + "\r\n\r\n"
    for encoding in "utf-8", "utf-8-sig", "utf-16", "utf-16-le":
        assert read(untidy, encoding) == expected


@pytest.mark.parametrize(
    "line",
    [
        "[INST] hello",
        "[1, 2] is which type?",
        '["b", "a"] sort this',
        "{name} is a blank",
        '{"a": 1} as YAML',
        '"Hi"',
        "7",
    ],
)
def test_plain_text_may_start_like_json(read, line):
    assert [prompt.text for prompt in read(f"{line}\nnext\n{line}")] == [line, "next", line]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (" \n\n", "has no prompts"),
        ("[]", "has no prompts"),
        ('{"prompt": "a"}\n\n{"prompt": "b', "line 3 of .* is not valid JSON"),
        ('{"prompt": "a', "line 1 of .* is not valid JSON"),
        ('rompt": "a"}\n{"prompt": "b"}', "line 1 of .* is not valid JSON"),
        ('{"prompt": "a"}\nhello', "line 2 of .* is not valid JSON"),
        ('{"prompt": "a"} and more', "line 1 of .* is not valid JSON"),
        ("{'prompt': 'a'}", "line 1 of .* is not valid JSON"),
        ('{prompt: "a"}', "line 1 of .* is not valid JSON"),
        ('\n[\n"a"\n"b"\n]', "line 4 of .* is not valid JSON"),
        pytest.param('{"prompt": ' + "[" * 100_000, "line 1 of .* is not valid JSON", id="deep"),
        ('["a", 2]', "item 2 of .* the entry is 2"),
        ('{"prompt": "a"}\n{"text": "b"}', 'line 2 of .* neither "prompt" nor "turns"'),
        ('{"prompt": " "}', "the prompt is ' '"),
        ('{"prompt": ["a"]}', "the prompt is"),
        ('{"turns": []}', "turns is"),
        ('{"turns": "abc"}', "turns is"),
        ('{"prompt": "a", "id": NaN}', "id is nan"),
        ('{"prompt": "a", "category": []}', "category is"),
        ('{"prompt": "a", "prediction": 1}', "prediction is 1"),
    ],
)
def test_errors_name_the_place_and_the_cause(read, text, cause):
    with pytest.raises(SpecraceError, match=cause):
        read(text)


def test_lines_in_quotes_keep_their_quotes(read):
    assert [prompt.text for prompt in read('"To be"\n"C:\\temp"')] == ['"To be"', '"C:\\temp"']


def test_a_pipe_is_read_once():
    reading, writing = os.pipe()
    os.write(writing, b"id,prompt\n7,hello\n")
    os.close(writing)
    assert read_prompts(f"/dev/fd/{reading}") == [NamedPrompt(7, "other", "hello")]
    os.close(reading)


def test_a_file_named_as_json_is_never_plain_text(read):
    with pytest.raises(SpecraceError, match=r"line 1 of .* is not valid JSON"):
        read("hello", name="prompts.jsonl")


def test_every_seven_built_in_prompts_cover_the_categories():
    categories = [prompt.category for prompt in read_prompts(BUILT_IN_PROMPTS)]
    assert categories[:7] == categories[7:]
    assert Counter(categories) == dict.fromkeys(
        ["chat", "translation", "summarization", "qa", "math_reasoning", "rag", "code"], 2
    )
