"""`specrace verify`, on the files that the other commands write."""

import csv
import json
import shutil
from pathlib import Path

import pytest
from support.tiny import SMOL_135M

from specrace.entrypoints.cli.app import run

SAMPLING = "--seed=1", "--max-tokens=12", "--ignore-eos"


@pytest.fixture
def verify(target, tmp_path, monkeypatch, capsys):
    """The model lies in the current folder, under the name that a receipt gives it."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(target, target.name)

    def verify(file, *flags):
        status = run(["verify", file, "--threads=1", "--device=cpu", *map(str, flags)])
        return status, "".join(capsys.readouterr()[: 1 if status != 1 else 2])

    return verify


def edit(file, old, new):
    text = Path(file).read_text()
    assert old in text
    Path(file).write_text(text.replace(old, new, 1))


def test_a_receipt_names_its_model_and_weights(cli, verify, draft):
    reply = cli("generate", "hello", "--receipt=r.json", "--weights=q8", *SAMPLING).out
    status, out = verify("r.json")
    assert status == 0 and out.startswith("Valid: all 12 tokens follow") and "U:hello" in out and reply.strip() in out
    for flags, cause in (["--model", draft], "other files"), (["--weights=q4"], "weights q8"):
        status, out = verify("r.json", *flags)
        assert status == 1 and f"not checked: it was made with {cause}" in out
    edit("r.json", '"seed": 1', '"seed": 2')
    status, out = verify("r.json")
    assert status == 3 and "INVALID: token 0 does not follow" in out


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_it_may_be_indented_and_saved_on_windows(cli, verify, encoding):
    whole = json.loads(cli("generate", "hello", "--json", "--receipt=r.json", *SAMPLING).out)
    for value in whole, whole["receipt"]:
        Path("saved.txt").write_text(json.dumps(value, indent=2), encoding, newline="\r\n")
        assert verify("saved.txt")[0] == 0


def test_the_name_in_a_receipt_starts_no_download(cli, verify, target, monkeypatch):
    cli("generate", "hello", "--receipt=r.json", *SAMPLING)
    edit("r.json", f'"{target.name}"', '"owner/large"')
    monkeypatch.setattr("socket.socket.connect", lambda *args: pytest.fail("the network was used"))
    status, out = verify("r.json")
    assert status == 1 and "name it with --model" in out
    assert verify("r.json", "--model", target)[0] == 0
    edit("r.json", '"owner/large"', json.dumps(str(target)))
    assert "has a path for its name" in verify("r.json")[1]


@pytest.mark.parametrize("content", ["", "{}", "hello", '{"text": "a"}', '{"arithmetic": 2}', "[1]"])
def test_a_file_without_a_sound_receipt_is_not_valid(verify, content):
    Path("r.json").write_text(content)
    status, out = verify("r.json")
    assert status == 1 and "r.json" in out


def test_a_receipt_does_not_replace_the_prompt(cli, verify):
    Path("p.json").write_text("hello")
    assert "would overwrite" in cli("generate", "--prompt-file=p.json", "--receipt=p.json").err


@pytest.mark.parametrize("output", ["out.jsonl", "out.csv", "out.tsv"])
def test_a_jobs_output_is_checked_with_the_replies_that_it_shows(cli, verify, output):
    Path("in.csv").write_text("text,receipt,reply\nab,mine,too\ncd,,\n")
    flags = "--template={text}", "--receipt", "--n=2", "--regex=[a-z]{9}", "--seed=1"
    assert cli("batch", "in.csv", "--output", output, *flags).status == 0
    assert verify(output) == (0, "4 valid, 0 invalid, 0 not checked\n")
    rows = output if output == "out.jsonl" else f"{output}.jsonl"
    text = json.loads(Path(rows).read_text().splitlines()[0])["text"]
    edit(output, text, text.upper())
    status, out = verify(output)
    assert status == 3 and out.count("beside it is not its own") == 1 and ", 1 invalid" in out


def test_rows_of_the_batch_api_and_rows_without_a_receipt(cli, verify):
    bodies = {
        "chat/completions": {"messages": [{"role": "user", "content": "a"}], "n": 2, "receipt": True},
        "completions": {"prompt": "ab", "echo": True, "receipt": True},
    }
    rows = [{"custom_id": path, "url": f"/v1/{path}", "body": body} for path, body in bodies.items()]
    Path("in.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    assert cli("batch", "in.jsonl", "--output=out.jsonl", *SAMPLING).status == 0
    assert verify("out.jsonl") == (0, "3 valid, 0 invalid, 0 not checked\n")
    edit("out.jsonl", '"receipt"', '"dropped"')
    status, out = verify("out.jsonl")
    assert status == 1 and "the reply has no receipt" in out and "2 valid, 0 invalid, 1 not checked" in out


@pytest.mark.parametrize(
    "change",
    [
        {"content": "x"},
        {"reasoning": "x"},
        {"tool_calls": [{"name": "f", "arguments": "{}"}]},
        {"token_ids": [1]},
        {"finish_reason": "stop"},
        {"seed": 2},
        {"text": "x", "reply": 1},
        {"text": "x", "choices": [{"seed": 1}]},
    ],
)
def test_no_edit_of_a_rows_reply_passes(cli, verify, change):
    row = json.loads(cli("generate", "hello", "--json", "--receipt=r.json", *SAMPLING).out)
    Path("rows.jsonl").write_text(f"{json.dumps(row)}\n{json.dumps(row | change)}\n")
    assert verify("rows.jsonl")[0] == 3
    Path("rows.jsonl").write_text(f"{json.dumps(row)}\n{json.dumps(change)}\n")
    assert verify("rows.jsonl")[0] == 1


def test_a_call_that_was_added_to_a_chat_completion_is_caught(cli, verify):
    body = {"messages": [{"role": "user", "content": "a"}], "receipt": True}
    Path("in.jsonl").write_text(json.dumps({"custom_id": "a", "url": "/v1/chat/completions", "body": body}))
    cli("batch", "in.jsonl", "--output=out.jsonl", *SAMPLING)
    edit("out.jsonl", '"role"', '"tool_calls": [{"function": {"name": "f", "arguments": "{}"}}], "role"')
    assert verify("out.jsonl")[0] == 3


def test_every_column_of_ours_is_compared_whatever_the_schema_calls_its_fields(cli, verify):
    values = {"reply": "=1\0", "Label": "good", "finish_reason": 2}
    properties = {name: {"const": value} for name, value in values.items()}
    Path("schema.json").write_text(json.dumps({"type": "object", "properties": properties, "required": list(values)}))
    Path("in.csv").write_text("text,label\nab,gold\n")
    flags = f"--model={SMOL_135M}", "--template={text}", "--receipt", "--response-format=schema.json", "--temperature=0"
    assert cli("batch", "in.csv", "--output=out.csv", *flags).status == 0
    assert verify("out.csv")[0] == 0
    header, row = csv.reader(Path("out.csv").read_text().splitlines())
    assert "good" in row
    ours = range(2, header.index("receipt"))
    with Path("edited.csv").open("w", newline="") as file:
        csv.writer(file).writerows([header, *([*row[:index], "x", *row[index + 1 :]] for index in ours)])
    status, out = verify("edited.csv")
    assert status == 3 and out.endswith(f"0 valid, {len(ours)} invalid, 0 not checked\n") and len(ours) >= 5
