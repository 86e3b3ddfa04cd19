"""The server's defaults for requests, from its flags and from its config file."""

import os
import re
import shutil
from pathlib import Path

import pytest
from support.tiny import write_model

from specrace import Engine, SamplingParams

CHAT = [{"role": "user", "content": "hi"}]
SETTINGS = {"seed": 3, "max_tokens": 12, "temperature": 0.6, "top_k": 9, "ignore_eos": True}
FLAGS = "--seed=3", "--max-tokens=12", "--temp=0.6", "--top-k=9", "--ignore-eos", "--system=be brief", "--no-think"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("settings") / "tiny")


@pytest.fixture(scope="module")
def expected(model):
    engine = Engine(model, "none", threads=1, device="cpu")

    def expected(system="be brief", thinks=False, **changes):
        chat, params = [{"role": "system", "content": system}, *CHAT], SamplingParams(**SETTINGS | changes)
        return engine.generate(chat, params, chat_template_kwargs={"enable_thinking": thinks}).text

    return expected


def chat(client, **fields):
    response = client.post("/v1/chat/completions", json={"messages": CHAT} | fields)
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["message"]["content"]


def test_the_flags_are_the_defaults_of_every_dialect(start, model, expected):
    client = start(model, *FLAGS)
    message = client.post("/v1/messages", json={"messages": CHAT}).json()
    response = client.post("/v1/responses", json={"input": "hi"}).json()
    texts = {chat(client), message["content"][0]["text"], response["output"][0]["content"][0]["text"]}
    assert texts == {expected()} and message["stop_reason"] == "max_tokens"
    counted = client.post("/v1/messages/count_tokens", json={"messages": CHAT}).json()
    assert counted["input_tokens"] == response["usage"]["input_tokens"] == len("S:be brief\nU:hi\nNA:")


def test_what_a_client_sends_wins(start, model, expected):
    client = start(model, *FLAGS, "--min-tokens=12")
    for change in {"seed": 4}, {"max_tokens": 20}, {"max_tokens": 2}, {"temperature": 0}, {"top_k": 0}:
        assert chat(client, **change) == expected(**change) != expected()
    assert chat(client, messages=[{"role": "system", "content": "be long"}, *CHAT]) == expected("be long") != expected()
    assert chat(client, chat_template_kwargs={"enable_thinking": True}) == expected(thinks=True) != expected()


@pytest.mark.parametrize(("flags", "sent", "count"), [([], None, 16), ([], 0, 0), (FLAGS, None, 12), (FLAGS, -1, 12)])
def test_a_completion_without_a_limit_gets_the_servers_or_the_usual_one(start, model, flags, sent, count):
    body = {"prompt": "hi", "ignore_eos": True, "max_tokens": sent}
    client = start(model, *(flags or ["--min-tokens=20"]))
    assert client.post("/v1/completions", json=body).json()["usage"]["completion_tokens"] == count


FILE = """version = 1
model = "tiny"
seed = 3
max-tokens = 12
temperature = 1.5
top_k = 9
ignore-eos = true
system = "be brief"
template-arg = { enable_thinking = false }

[models.tiny]
aliases = ["small", "claude-small"]
temperature = 0.6

[models.warm]
model = "tiny"
"""


@pytest.fixture
def file(model, tmp_path, monkeypatch):
    """The file lies in the usual place, and names the model that lies beside it."""
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.setattr("click.utils.sys.platform", "linux")
    shutil.copytree(model, tmp_path / "specrace" / "tiny")
    (path := tmp_path / "specrace" / "config.toml").write_text(FILE)
    return path


def test_the_file_holds_settings_for_all_models_and_for_one(start, file, expected, capsys):
    client = start()
    assert f"Read the settings in {file}" in capsys.readouterr().err
    assert [card["id"] for card in client.get("/v1/models").json()["data"]] == ["tiny", "warm"]
    assert chat(client) == chat(client, model="small") == expected()
    assert chat(client, model="warm") == expected(temperature=1.5) != expected()


def test_flags_win_over_both_and_may_name_an_alias(start, file, expected):
    client = start("small", "--temperature=0")
    assert [card["id"] for card in client.get("/v1/models").json()["data"]] == ["tiny"]
    assert chat(client) == expected(temperature=0)


def test_an_alias_wins_over_an_agents_name_for_the_default_model(start, file, expected):
    client = start("warm", "tiny")
    texts = [
        client.post("/v1/messages", json={"model": name, "messages": CHAT}).json()["content"][0]["text"]
        for name in ("claude-small", "claude-large")
    ]
    assert texts == [expected(), expected(temperature=1.5)]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_is_read(start, file, expected, encoding):
    file.with_name("other.toml").write_text(FILE.replace("seed = 3", "seed = 4"), encoding, newline="\r\n")
    assert chat(start("--config", file.with_name("other.toml"))) == expected(seed=4)


def test_an_empty_config_turns_the_usual_one_off(start, file, model):
    assert start(model, "--config", os.devnull).get("/v1/models/small").status_code == 404


def test_the_variable_wins_over_a_key_in_the_file(start, file, monkeypatch):
    file.write_text('api-key = ["one", "two"]\n' + FILE)

    def statuses(client):
        return [client.get("/v1/models", headers={"x-api-key": key}).status_code for key in ("two", "three")]

    assert statuses(start()) == [200, 401]
    monkeypatch.setenv("SPECRACE_API_KEY", "three")
    assert statuses(start()) == [401, 200]


@pytest.mark.parametrize(
    ("old", "new", "line", "cause"),
    [
        ("temperature = 1.5", "temprature = 1.5", 5, "temprature is no setting; did you mean temperature?"),
        ("temperature = 0.6", 'stopp = [\n"a",\n]', 13, "stopp is no setting of a model; did you mean stop?"),
        ("aliases", "alias", 12, "did you mean aliases?"),
        ("[models.warm]", "[modles.warm]", 15, "did you mean models?"),
        ("[models.warm]", "[models.Tiny-1.7B]", 15, 'needs quotes, as in [models."Tiny-1.7B"]'),
        ("temperature = 0.6", "port = 1", 13, "port is for the whole server"),
        ("temperature = 0.6", "temperature = -1", 13, "temperature is -1.0; it must be"),
        ("top_k = 9", "top_k = 1.5", 6, "'1.5' is not a valid integer"),
        ("top_k = 9", "port = 70000", 6, "port is 70000"),
        ("top_k = 9", 'weights = "q5"', 6, "weights is 'q5'"),
        ("top_k = 9", "top_k = [1, 2]", 6, "top_k takes a text or a number"),
        ("top_k = 9", "temp = 1", 6, "temp repeats temperature"),
        ("ignore-eos = true", 'ignore-eos = "no"', 7, "must be true or false"),
        ('["small", "claude-small"]', "3", 12, "aliases must be a list of names"),
        ("version = 1", "version = 2", 1, "reads only version 1"),
        ("seed = 3", "seed = three", 3, "is not valid TOML"),
    ],
)
def test_a_fault_in_the_file_is_named_with_its_line(start, file, old, new, line, cause):
    file.write_text(FILE.replace(old, new))
    message = start()
    assert cause in message and str(file) in message and re.search(rf"line {line}\b", message)


def test_a_missing_template_is_refused_at_the_start(start, file):
    file.write_text(FILE + 'chat-template = "mistyped.jinja"')
    assert "mistyped.jinja" in start()


def test_the_manuals_example_is_a_valid_file(start, file, model):
    page = (Path(__file__).parents[3] / "docs" / "server.md").read_text()
    file.write_text(re.search(r"```toml\n(.*?)```", page, re.DOTALL)[1])
    assert chat(start(model, "--max-tokens=3", "--ignore-eos"))
