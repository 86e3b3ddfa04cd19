"""`specrace models`, against a hub on the loopback interface."""

import io
import shutil
import sys

import pytest
from support.hub import MODEL, find_files, running_hub

from specrace.checkpoints.hub_cache import cache_folder
from specrace.entrypoints.cli.app import run


@pytest.fixture
def hub(tmp_path, monkeypatch, target):
    with running_hub(tmp_path, monkeypatch) as hub:
        hub.publish({path.name: path.read_bytes() for path in target.iterdir()})
        yield hub


@pytest.fixture
def command(hub, capsys, monkeypatch):
    def command(*args, typed=""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(typed.encode())))
        return run(args), *capsys.readouterr()

    return command


def listed(command):
    return [line.split()[:3] for line in command("models")[1].splitlines()[1:]]


def test_a_pulled_model_is_listed_with_its_size_and_runs_without_the_hub(hub, command):
    assert "There are no models" in command("models")[2]
    assert command("models", "pull", f"https://huggingface.co/{MODEL}")[0] == 0
    size = sum(map(len, hub.commits[hub.main].values()))
    assert listed(command) == [[MODEL, f"{size / 1000:.1f}", "kB"]]
    hub.requests.clear()
    assert command("run", f"hf.co/{MODEL}", "hello", "--max-tokens=1", "--threads=1")[0] == 0
    assert hub.requests == []


@pytest.mark.parametrize(
    "args", [["run", "owner/modle", "hello"], ["run", "model", "hi"], ["models", "rm", "Owner/Model"]]
)
def test_a_typo_suggests_the_downloaded_model(command, args):
    command("models", "pull", MODEL)
    status, _, err = command(*args)
    assert status == 1 and f"Did you mean {MODEL}?" in err


def test_a_model_is_removed_only_after_a_yes(command):
    command("models", "pull", MODEL)
    assert f"Kept {MODEL}" in command("models", "rm", MODEL, typed="n\n")[2]
    assert "add --yes" in command("models", "rm", MODEL)[2]
    assert command("models", "rm", "--yes", MODEL, "not/there")[0] == 1
    assert len(listed(command)) == 1
    assert f"Removed {MODEL}" in command("models", "rm", MODEL, typed="y\n")[2]
    assert listed(command) == []


def test_one_gguf_model_is_removed_with_all_its_parts_and_the_others_stay(hub, command):
    parts = [f"m-Q8_0-0000{number}-of-00002.gguf" for number in (1, 2)]
    hub.publish({name: name.encode() for name in ["m-Q4_K_M.gguf", *parts]})
    kept, removed = (find_files(f"{MODEL}:{choice}") for choice in ("Q4_K_M", "Q8_0"))
    assert [size for _, size, _ in listed(command)] == ["13", "52"]
    assert command("models", "rm", "-y", f"{MODEL}:q8_0")[0] == 0
    assert [path.exists() for path in kept + removed] == [True, False, False]
    assert listed(command) == [[f"{MODEL}:m-Q4_K_M.gguf", "13", "bytes"]]


def test_a_model_that_shares_its_commit_with_others_is_removed_alone(command):
    command("models", "pull", MODEL)
    names = [f"owner/copy{number}" for number in range(6)]
    for name in names:
        shutil.copytree(cache_folder() / "models--owner--model", cache_folder() / f"models--{name.replace('/', '--')}")
    while names:
        command("models", "rm", "--yes", names.pop())
        assert [row[0] for row in listed(command)] == [*names, MODEL]


def test_unfinished_downloads_are_reported(command):
    command("models", "pull", MODEL)
    (cache_folder() / "models--owner--model/blobs/a.incomplete").write_bytes(bytes(5000))
    assert "Unfinished downloads take 5.0 kB" in command("models")[2]


def test_a_model_whose_removal_was_killed_is_downloaded_again(hub, command):
    command("models", "pull", MODEL)
    next(cache_folder().glob("*/snapshots/*/model.safetensors")).resolve().unlink()
    assert "incomplete" in command("models")[1]
    assert command("run", MODEL, "hello", "--max-tokens=1", "--threads=1")[0] == 0
    assert "incomplete" not in command("models")[1]
