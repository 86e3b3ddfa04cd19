import json

import pytest
from support.forms import SCHEMA, TOOLS, json_format, tool

from specrace.entrypoints.cli.app import run
from specrace.entrypoints.cli.request_options import sampling_params


@pytest.fixture
def saved(tmp_path):
    def save(text):
        (tmp_path / "file.json").write_text(text, encoding="utf-16")
        return str(tmp_path / "file.json")

    return save


@pytest.mark.parametrize("content", [SCHEMA, json_format()])
def test_a_format_file_holds_a_schema_or_the_object_around_one(saved, content):
    params = sampling_params({"response_format": saved(json.dumps(content))})
    assert params.response_format["json_schema"]["schema"] == SCHEMA


def test_words_stand_for_objects(saved):
    params = sampling_params({"response_format": "json", "tools": saved(json.dumps(TOOLS)), "tool_choice": "time"})
    assert (params.response_format, params.tool_choice) == ({"type": "json_object"}, tool("time"))
    assert params.tools == tuple(TOOLS)


@pytest.mark.parametrize(("text", "cause"), [("[\n{,}]", "line 2 of"), ("null", "only null"), ("{}", "--tools is")])
def test_a_bad_file_is_explained(saved, capsys, text, cause):
    assert run(["generate", "hello", "--model", "./missing", "--tools", saved(text)]) == 1
    assert cause in capsys.readouterr().err
