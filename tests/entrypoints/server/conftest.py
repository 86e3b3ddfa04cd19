import json
from contextlib import ExitStack

import pytest
from fastapi.testclient import TestClient
from support.scripts import write_script
from support.serving import serving
from support.tiny import LETTERS, SMOL_135M, write_model

from specrace import Engine
from specrace.entrypoints.cli.app import run


@pytest.fixture(scope="package")
def folders(tmp_path_factory):
    """A target and its draft. The context is so long that a reply which ignores EOS all but never ends."""
    root = tmp_path_factory.mktemp("served")
    return [write_model(root / str(blur), blur=blur, max_position_embeddings=500_000) for blur in (0, 0.1)]


@pytest.fixture(scope="package")
def flags(folders):
    return ["--model", folders[0], "--draft", folders[1], "--threads=1", "--device=cpu"]


@pytest.fixture(scope="package")
def server(flags):
    with serving(*flags, "--tree=dynamic:6") as server:
        yield server
        assert "Traceback" not in server.log and "failed" not in server.log


@pytest.fixture(scope="package")
def plain(folders):
    return Engine(folders[0], "none", threads=1, device="cpu")


@pytest.fixture(scope="package")
def smol():
    with serving("--model", SMOL_135M, "--weights=q8", "--device=cpu") as server:
        yield server


@pytest.fixture(scope="package")
def thinker(tmp_path_factory):
    """A model that always thinks "a" and answers "b". Its template shows earlier reasoning in the prompt."""
    folder = tmp_path_factory.mktemp("thinker")
    write_script(folder, ["<think>", "a", "</think>", "b"], others=LETTERS[2:])
    template = "{% for each in messages %}{{ each.reasoning_content }}{{ each.content }}{% endfor %}:"
    settings = {"eos_token": "<eos>", "chat_template": template}
    settings["added_tokens_decoder"] = {"1": {"content": "<think>"}, "3": {"content": "</think>"}}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    with serving("--model", folder, "--threads=1") as server:
        yield server


@pytest.fixture
def start(monkeypatch, capsys):
    """Run `specrace serve` in this process, and return a client of it, or the error message if it does not start."""
    with ExitStack() as clients:

        def start(*flags):
            apps = []
            monkeypatch.setattr("specrace.entrypoints.server.http_server.run", lambda app, *_, **__: apps.append(app))
            if run(["serve", "--port=0", "--threads=1", "--device=cpu", *map(str, flags)]):
                return capsys.readouterr().err.splitlines()[-1]
            return clients.enter_context(TestClient(apps[0], "http://127.0.0.1"))

        yield start
