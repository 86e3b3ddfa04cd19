"""The ways to name a model and its template, and `specrace run`."""

import json
import re

import pytest

from specrace import SamplingParams
from specrace.entrypoints.cli.app import run
from specrace.errors import SpecraceError
from specrace.utils.hub_urls import model_name

FLAGS = ["--draft=none", "--threads=1", "--seed=1", "--max-tokens=8", "--ignore-eos"]
TEMPLATE = "{{ messages[0].content }}, so"


@pytest.mark.parametrize("words", ["run {} hello", "run -m {} hello", "run hello --model {}", "generate -m {} hello"])
def test_the_model_is_an_argument_or_a_flag(words, target, engine, capsys):
    untruncated = ["--top-k=0", "--top-p=1", "--min-p=0"]  # Only `run` truncates by default.
    assert run([*words.format(target).split(), *FLAGS, *untruncated, "--temp", "0.5"]) == 0
    params = SamplingParams(seed=1, max_tokens=8, ignore_eos=True, temperature=0.5)
    assert capsys.readouterr().out == engine.generate([{"role": "user", "content": "hello"}], params).text + "\n"


@pytest.mark.parametrize("command", ["chat", "serve", "bench", "analyze", "audit"])
def test_other_commands_take_the_model_as_an_argument(command, tmp_path, capsys):
    assert run([command, str(tmp_path / "absent"), *["--port=0"] * (command == "serve")]) == 1
    assert str(tmp_path / "absent") in capsys.readouterr().err


def test_run_answers_all_of_a_pipe_as_one_prompt(cli, requests):
    assert cli("run", "--max-tokens=1", stdin=b"one\ntwo\n").status == 0
    assert [request["prompt"] for request in requests] == [[{"role": "user", "content": "one\ntwo"}]]


@pytest.mark.parametrize(
    ("args", "advice"),
    [
        (["run", "why is the sky blue"], "the model comes before the prompt"),
        (["run", "a/b", "why", "not"], "put the prompt in quotes"),
        (["chat", "a/b", "-m", "c/d"], "both a/b and --model c/d"),
        (["-m", "a/b"], "the command comes first"),
        (["a/b"], "the command comes first"),
        (["pull", "a/b"], "specrace models pull"),
    ],
)
def test_habits_from_other_engines_get_advice(args, advice, capsys):
    assert run(args) == 2
    assert advice in capsys.readouterr().err


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("hf.co/a/b", "a/b"),
        ("hf.co/a/b:Q4_K_M", "a/b:Q4_K_M"),
        ("hf.co/a/b:latest", "a/b"),
        ("https://huggingface.co/gpt2/tree/main", "gpt2"),
        ("https://huggingface.co/a/b/", "a/b"),
        ("https://huggingface.co/a/b/blob/main/config.json", "a/b"),
        ("https://huggingface.co/a/b/resolve/main/Q8/m%20x.gguf?download=true", "a/b:Q8/m x.gguf"),
        ("https://huggingface.co/a/b?show_file_info=m.gguf", "a/b:m.gguf"),
    ],
)
def test_a_hub_url_stands_for_its_model(given, expected):
    assert model_name(given) == expected


@pytest.mark.parametrize("url", ["hf.co/a/b/tree/v2", "https://hf.co/a/b/tree/main/sub", "https://example.org/a/b"])
def test_a_url_that_would_give_another_model_is_refused(url):
    with pytest.raises(SpecraceError, match="is not the URL of a model"):
        model_name(url)


@pytest.mark.parametrize(
    "data",
    [
        TEMPLATE.encode(),
        TEMPLATE.encode("utf-16"),
        json.dumps({"chat_template": TEMPLATE}).encode("utf-8-sig"),
        json.dumps({"chat_template": [{"name": "default", "template": TEMPLATE}]}).encode(),
    ],
)
def test_a_chat_template_replaces_the_models(cli, tmp_path, data):
    (tmp_path / "template").write_bytes(data)
    expected = cli("generate", "hello, so", "--raw", *FLAGS).out
    for template in tmp_path / "template", TEMPLATE:
        assert cli("generate", "hello", "--chat-template", template, *FLAGS).out == expected != ""


def test_a_faulty_chat_template_is_named(cli, tmp_path):
    (tmp_path / "notes").write_text("chatml")
    (tmp_path / "comma").write_text(json.dumps({"chat_template": TEMPLATE})[:-1] + ",}")
    faults = {"chatml": "Jinja template", "{% if %}": "the given chat template has a syntax error in line 1"}
    faults |= {tmp_path / "notes": "holds no Jinja", tmp_path / "comma": "is not valid JSON"}
    for given, words in faults.items():
        status, _, err = cli("generate", "hello", "--chat-template", given)
        assert status == 1 and words in err


@pytest.mark.parametrize("command", ["run", "chat", "serve", "bench", "analyze", "audit", "generate", "batch"])
def test_help_starts_with_the_model_and_shows_no_python_types(command, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    assert run([command, "--help"]) == 0
    text = capsys.readouterr().out
    flags = re.findall(r"^  (?:-., )?(--[a-z-]+)", text, re.MULTILINE)
    assert flags[0] == "--model" and not re.search(r"INTEGER|FLOAT|BOOLEAN|None", text)
    assert max(map(len, text.splitlines())) <= 80
    assert ("--logprobs" in flags) == (command in ("run", "generate", "batch"))


def test_advice_replaces_the_guess_of_a_similar_flag(capsys):
    assert run(["--model", "name"]) == 2
    error = capsys.readouterr().err
    assert "; the command comes first" in error and "?" not in error
