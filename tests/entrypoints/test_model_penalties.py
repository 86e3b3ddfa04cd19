"""Every entry point takes the model's penalties by default, and lets a caller turn them off."""

import json

import pytest
from support.serving import serving
from support.tiny import write_model

from specrace import Engine, SamplingParams
from specrace.entrypoints.cli.app import run

PENALTIES = {"presence_penalty": 1.0, "frequency_penalty": -5.0}
OFF = dict.fromkeys(PENALTIES, 0)
MESSAGES = [{"role": "user", "content": "hello"}]
CASES = pytest.mark.parametrize("is_off", [False, True], ids=["the model's", "off"])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), generation={"do_sample": False, **PENALTIES})


@pytest.fixture(scope="module")
def texts(folders):
    """The same weights without a generation config give these, with the penalties and without."""
    engine = Engine(folders["target"], "none", threads=1)
    found = [engine.generate(MESSAGES, SamplingParams(temperature=0, max_tokens=12, **own)) for own in (PENALTIES, OFF)]
    assert found[0].text != found[1].text
    return [done.text for done in found]


@CASES
def test_generate_and_batch(folder, texts, tmp_path, capsys, is_off):
    common = ["--model", str(folder), "--draft", "none", "--threads", "1", "--max-tokens", "12"]
    flags = ["--presence-penalty=0", "--frequency-penalty=0"] if is_off else []
    assert run(["generate", *common, *flags, "--json", "hello"]) == 0
    assert json.loads(capsys.readouterr().out)["text"] == texts[is_off]
    rows, output = [{"id": "unset", "prompt": "hello"}, {"id": "off", "prompt": "hello", **OFF}], tmp_path / "out.jsonl"
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert run(["batch", *common, *flags, str(tmp_path / "in.jsonl"), "--output", str(output)]) == 0
    lines = map(json.loads, output.read_text().splitlines())
    assert {line["id"]: line["text"] for line in lines if "text" in line} == {
        "unset": texts[is_off],
        "off": texts[True],
    }


def test_each_dialect(folder, texts):
    with serving("--model", folder, "--draft", "none", "--threads", 1) as server:
        for fields, expected in zip([{}, OFF], texts, strict=True):
            chat = server.post("/v1/chat/completions", {"messages": MESSAGES, "max_tokens": 12, **fields})
            assert chat["choices"][0]["message"]["content"] == expected
            response = server.post("/v1/responses", {"input": MESSAGES, "max_output_tokens": 12, **fields})
            assert response["output"][0]["content"][0]["text"] == expected
            message = server.post("/v1/messages", {"model": "m", "messages": MESSAGES, "max_tokens": 12, **fields})
            assert message["content"][0]["text"] == expected
