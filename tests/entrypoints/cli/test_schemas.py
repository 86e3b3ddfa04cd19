"""No command passes off a reply that breaks its schema, or that was cut short, as a good one."""

import json

import pytest
from support.forms import json_format, tool
from support.scripts import write_script

PAIR = {"type": "array", "items": {"type": "integer"}, "minItems": 2, "maxItems": 2}
UNIQUE = PAIR | {"uniqueItems": True}
MESSAGES = [{"role": "user", "content": "a"}]


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    """The model says [1, 1]."""
    others = 'abcdefghijklmnopqrstuvwxyz{}[]":,<>/_ \n2'
    return write_script(tmp_path_factory.mktemp("script"), ["[", "1", ", ", "1]"], others=others)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    contents = {"pair": PAIR, "unique": UNIQUE, "wrapped": json_format(UNIQUE), "tools": [tool("f")]}
    for name, content in (contents | {"lax": json_format(UNIQUE, strict=False)}).items():
        (tmp_path / name).write_text(json.dumps(content))


@pytest.fixture
def batch(cli, tmp_path):
    def batch(rows, *flags):
        (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
        status = cli("batch", "in.jsonl", "--output", "out.jsonl", "--temperature=0", *flags).status
        written = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
        return status, {row.get("custom_id", row["id"]): row for row in written}

    return batch


def api_row(custom_id, **body):
    return {"custom_id": custom_id, "url": "/v1/chat/completions", "body": {"messages": MESSAGES, **body}}


@pytest.mark.parametrize("command", ["generate", "run", "chat"])
def test_a_schema_is_strict_unless_its_file_says_otherwise(cli, command):
    for name in "unique", "wrapped":
        status, _, err = cli(command, "--response-format", name, "--temperature=0", stdin=b"a")
        assert status == 1 and "uniqueItems" in err.splitlines()[-1]
    for name in "pair", "lax":
        assert cli(command, "--response-format", name, "--temperature=0", stdin=b"a")[:2] == (0, "[1, 1]\n")


@pytest.mark.parametrize(("command", "status"), [(["generate"], 4), (["run", "--json"], 4), (["chat"], 1)])
@pytest.mark.parametrize("form", [["--response-format=pair"], ["--tools=tools", "--tool-choice=required"]])
def test_a_reply_that_is_cut_short_is_printed_and_fails(cli, command, status, form):
    result = cli(*command, *form, "--max-tokens=2", stdin=b"a")
    assert result.status == status and result.out.strip()
    assert "ran out of tokens" in result.err.splitlines()[-1]


def test_a_reply_that_is_whole_at_its_last_token_or_has_no_form_succeeds(cli):
    assert cli("generate", "a", "--response-format=pair", "--max-tokens=4", "--temperature=0")[:2] == (0, "[1, 1]\n")
    assert cli("generate", "a", "--tools=tools", "--max-tokens=2").status == 0


def test_a_stop_never_leaves_broken_json_with_a_good_status(cli):
    assert cli("generate", "a", "--response-format=pair", "--stop=,", "--temperature=0")[:2] == (0, "[1, 1]\n")


def test_batch_rows_of_both_shapes_are_strict_unless_they_say_otherwise(batch):
    forms = {"strict": json_format(UNIQUE), "lax": json_format(UNIQUE, strict=False), "flag": None}
    rows = [{"id": name, "prompt": "a", "response_format": form} for name, form in forms.items()]
    rows += [api_row(f"api {name}", response_format=form) for name, form in forms.items()]
    status, written = batch([*rows, api_row("guided", guided_json=UNIQUE)], "--response-format=unique")
    assert status == 4
    assert {name for name, row in written.items() if "uniqueItems" not in str(row.get("error"))} == {"lax", "api lax"}
    assert written["lax"]["text"] == written["api lax"]["response"]["body"]["choices"][0]["message"]["content"]


def test_a_row_that_is_cut_short_is_an_error_that_keeps_its_text_and_can_be_mended(batch):
    flags = "--response-format=pair", "--max-tokens=2"
    status, written = batch([{"id": "own", "prompt": "a"}, api_row("api", n=2)], *flags)
    own, api = written["own"], written["api"]
    assert status == 4 and "ran out of tokens" in own["error"] and "text" not in own
    assert (api["response"]["status_code"], "ran out of tokens" in api["error"]["message"]) == (400, True)
    assert own["partial"]["text"] == api["partial"]["choices"][1]["message"]["content"] == "[1"

    status, written = batch([{"id": "own", "prompt": "a", "max_tokens": 9}, api_row("api", max_tokens=9)], *flags)
    assert (status, written["own"]["text"], written["api"]["error"]) == (0, "[1, 1]", None)
