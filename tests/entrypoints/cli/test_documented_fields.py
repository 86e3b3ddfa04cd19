"""The commands write each JSON field that their pages show. tests/test_docs.py checks the commands and the flags."""

import json
import re
from pathlib import Path

import pytest
from support.tiny import LETTERS, write_model, write_tokenizer

from specrace.entrypoints.cli.app import run

ROOT = Path(__file__).parents[3]
CUT_SHORT = {"prompt": "hi", "max_tokens": 1, "response_format": {"type": "json_object"}}


def shown_fields(page, one_field, column):
    """Return the names in a column of the page's table that has `one_field`."""
    tables = re.findall(r"(?:^\|.*\n)+", (ROOT / "docs" / page).read_text(), re.MULTILINE)
    (table,) = (table for table in tables if f"`{one_field}`" in table)
    cells = " ".join(row.split("|")[column] for row in table.splitlines()[2:])
    return set(re.findall(r"\w+", " ".join(re.findall(r"`([^`]+)`", cells))))


def keys_within(value):
    if isinstance(value, dict):
        return {*value, *keys_within(list(value.values()))}
    return {key for item in value for key in keys_within(item)} if isinstance(value, list) else set()


@pytest.fixture
def written(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_tokenizer(write_model(Path("tiny")), LETTERS[:-2] + "{}")
    Path("own.py").symlink_to(ROOT / "examples" / "own_rule.py")
    Path("in.jsonl").write_text(f"{json.dumps({'prompt': 'abab'})}\n{json.dumps(CUT_SHORT)}\n")
    Path("rows.jsonl").write_text(f"{json.dumps({'prompt': 'abab', 'n': 2, 'gold': 1})}\n{json.dumps(CUT_SHORT)}\n")

    def written(command):
        run([*command.split(), "--model=tiny", "--threads=1", "--max-tokens=8", "--ignore-eos"])
        text = capsys.readouterr().out or Path("out.jsonl").read_text()
        return keys_within(list(map(json.loads, text.splitlines())))

    return written


@pytest.mark.parametrize(
    ("command", "page", "one_field", "column"),
    [
        ("generate hi --json", "api.md", "finish_reason", 1),
        ("bench --prompts in.jsonl --json", "cli.md", "expects_identical", 2),
        ("analyze --prompts in.jsonl --draft self --draft own.py:Echo --max-k 2 --json", "study.md", "warning", 1),
        ("generate hi --json --receipt r.json --max-model-len 12", "receipts.md", "prompt_token_ids", 1),
        ("batch rows.jsonl --output out.jsonl", "batch.md", "input_digest", 1),
    ],
)
def test_each_field_that_a_page_shows_is_written(written, command, page, one_field, column):
    shown = shown_fields(page, one_field, column)
    assert one_field in shown and shown - written(command) == set()
