"""Ollama's and LM Studio's models run in place. The folders are laid out as `ollama create` 0.24 writes them."""

import hashlib
import json
import logging
from pathlib import Path

import pytest
from support.gguf_models import metadata_for, write_gguf
from support.hub import MODEL
from support.tiny import CONFIG, write_model

from specrace import Engine, SamplingParams, SpecraceError
from specrace.checkpoints import is_on_disk, model_files, other_apps
from specrace.checkpoints.downloads import local_models, no_downloads, task_of
from specrace.config import EngineConfig
from specrace.engine.core import EngineCore
from specrace.entrypoints.cli.app import run
from specrace.entrypoints.server.preparation import prepare
from specrace.entrypoints.server.protocol import CompletionBody

PLACES = {name: getattr(other_apps, name) for name in ("_OLLAMA_FOLDERS", "_LM_STUDIO_HOMES", "_LM_STUDIO_POINTER")}
LIBRARY = "registry.ollama.ai/library"
HELLO = [{"role": "user", "content": "hello"}]


@pytest.fixture(autouse=True)
def home(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for name, places in PLACES.items():
        monkeypatch.setattr(other_apps, name, places[:1] if name == "_OLLAMA_FOLDERS" else places)
    return tmp_path / "home"


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    write_gguf(path := tmp_path_factory.mktemp("weights") / "m.gguf")
    return path


@pytest.fixture
def create(home, weights):
    def create(place=f"{LIBRARY}/tiny/1b", root=home / ".ollama/models", **layers):
        entries = []
        for kind, value in ({"model": weights.read_bytes(), "template": "{{ .Prompt }}"} | layers).items():
            if value is not None:
                text = value if isinstance(value, str | bytes) else json.dumps(value)
                data = text if isinstance(text, bytes) else text.encode()
                digest = hashlib.sha256(data).hexdigest()
                put(root / "blobs" / f"sha256-{digest}", data)
                entries.append({"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"})
        return put(root / "manifests" / place, json.dumps({"schemaVersion": 2, "layers": entries}).encode())

    return create


def put(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def load(name, draft="none", **options):
    return EngineCore.load(EngineConfig(model=name, draft=draft, threads=1, **options))


def reply(name, prompt=HELLO, draft="none", **params):
    return Engine(name, draft, threads=1).generate(prompt, SamplingParams(seed=1, max_tokens=24, **params))


def prompt_of(core, chat):
    request = core.make_request(chat, SamplingParams(), None)
    assert request.tokens == core.target.tokenizer.encode_chat(chat)
    return "".join(map(core.target.tokenizer.token_text, request.tokens))


def names():
    return [model.name for model in local_models()]


@pytest.mark.parametrize(
    ("place", "listed", "spellings"),
    [
        (f"{LIBRARY}/tiny/1b", "tiny:1b", ["Tiny:1B", "library/tiny:1b", f"{LIBRARY}/tiny:1b"]),
        (f"{LIBRARY}/tiny3.2/latest", "tiny3.2:latest", ["tiny3.2"]),
        ("registry.ollama.ai/Me/Tiny/latest", "Me/Tiny:latest", ["me/tiny:latest"]),
        ("hf.co/owner/model/Q8_0", "hf.co/owner/model:Q8_0", ["owner/model:q8_0"]),
        ("hf.co/owner/model/latest", "hf.co/owner/model:latest", ["owner/model"]),
        ("example.org:5000/library/tiny/1b", "example.org:5000/library/tiny:1b", []),
    ],
)
def test_a_model_opens_by_each_of_its_names_without_the_hub(hub, create, weights, place, listed, spellings):
    create(place)
    assert [(model.name, model.num_bytes) for model in local_models()] == [(listed, weights.stat().st_size)]
    for name in (EngineConfig(model=name).model for name in [listed, *spellings]):
        assert [file.read_bytes() for file in model_files(name)] == [weights.read_bytes()]
        assert is_on_disk(name) and task_of(name) == "text"
    assert hub.requests == []


def test_names_that_meant_something_else_still_do(hub, create):
    for place in f"{LIBRARY}/gpt2/latest", f"{LIBRARY}/mine/latest", f"registry.ollama.ai/{MODEL}/latest":
        create(place)
    folder = write_model(Path("mine").absolute())
    assert {file.parent for file in model_files("mine")} == {folder}
    assert "config.json" in [file.name for file in model_files(MODEL)]
    with pytest.raises(SpecraceError, match="gpt2 is neither a folder nor a public model"):
        model_files("gpt2")
    assert names() == ["gpt2:latest", f"{MODEL}:latest"]  # A client's request must not open the folder.


def test_the_variable_names_the_first_folder(create, tmp_path, monkeypatch):
    create(system="usual"), create(f"{LIBRARY}/other/1b"), create(root=tmp_path / "moved", system="moved")
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "moved"))
    assert names() == ["other:1b", "tiny:1b"]
    assert prompt_of(load("tiny:1b"), HELLO).startswith("S:moved")


def test_parameters_are_defaults_that_a_request_overrides(create, weights, caplog):
    create(params={"temperature": 1.7, "min_p": 0.02, "repeat_penalty": 1.4, "repeat_last_n": -1, "num_ctx": 8})
    same = {"temperature": 1.7, "min_p": 0.02, "repetition_penalty": 1.4, "top_k": 40, "top_p": 0.9}
    assert reply("tiny:1b").text == reply(weights, **same).text != reply(weights).text
    assert reply("tiny:1b", temperature=0).text == reply(weights, **same | {"temperature": 0}).text
    assert reply(weights, draft="tiny:1b").text == reply(weights).text
    assert "not applied" not in caplog.text
    create(params={"repeat_penalty": 1.4, "repeat_last_n": 0, "num_predict": 5, "seed": 3, "mirostat": 2})
    assert "repetition_penalty" not in load("tiny:1b").target.generation_config
    assert "set mirostat, which is not applied" in caplog.text


def test_its_limit_and_seed_are_defaults_in_the_library_and_the_server(create):
    create(params={"num_predict": 5, "seed": 3})
    core = load("tiny:1b")
    for fields, expected in ({}, (5, 3)), ({"max_tokens": 9, "seed": 1}, (9, 1)):
        served = prepare(CompletionBody(prompt="a", **fields), core).requests[0]
        for request in served, core.make_request(HELLO, SamplingParams(**fields)):
            assert (request.params.max_tokens, request.params.seed) == expected


def test_its_receipts_verify_and_its_parameters_are_part_of_the_model(create):
    create(params={"num_predict": 5, "repeat_penalty": 1.4}, system="Be brief.")
    receipt = reply("tiny:1b", receipt=True).receipt
    assert receipt["model"]["name"] == "tiny:1b" and Engine("tiny:1b", "none", threads=1).verify(receipt)
    create(params={"num_predict": 5, "repeat_penalty": 1.4, "repeat_last_n": 2}, system="Be brief.")
    assert Engine("tiny:1b", "none", threads=1).verify(receipt).outcome == "other_model"


def test_a_stop_that_is_a_control_token_ends_the_turn(create, weights, tmp_path):
    def finished(prompt):
        request = (core := load("tiny:1b")).make_request(prompt, SamplingParams(max_tokens=24), None)
        return "".join(chunk.text for chunk in core.stream([request])), request.stop_string

    tokens = reply(weights, "hello", temperature=0).token_ids
    first = next(index for index, token in enumerate(tokens) if index > 1 and token not in tokens[:index])
    spellings, types = (metadata_for(CONFIG)[f"tokenizer.ggml.{key}"] for key in ("tokens", "token_type"))
    letter = load(weights).target.tokenizer.token_text(tokens[first])
    create(params={"temperature": 0, "stop": [letter]})
    text, stop_string = finished("hello")
    assert (len(text), stop_string) == (first, letter)
    spellings[tokens[first]], types[tokens[first]] = "<|user|>", 3
    write_gguf(tmp_path / "c.gguf", metadata={"tokenizer.ggml.tokens": spellings, "tokenizer.ggml.token_type": types})
    create(model=(tmp_path / "c.gguf").read_bytes(), params={"temperature": 0, "stop": ["<|user|>"]})
    assert finished(load(weights).target.tokenizer.encode("hello")) == (text, None)


@pytest.mark.parametrize("replaced", [None, "tokenizer", "chat_template"])
def test_the_system_prompt_and_messages_start_every_chat(create, weights, replaced):
    create(system="be brief", messages=[{"role": "user", "content": "one"}, {"role": "assistant", "content": "two"}])
    others = {"tokenizer": weights, "chat_template": metadata_for(CONFIG)["tokenizer.chat_template"]}
    core = load("tiny:1b", **({replaced: others[replaced]} if replaced else {}))
    assert prompt_of(core, HELLO) == "S:be brief\nU:one\nA:two\nU:hello\nA:"
    assert prompt_of(core, [{"role": "developer", "content": "mine"}, *HELLO]) == "S:mine\nU:one\nA:two\nU:hello\nA:"


def test_settings_change_the_fingerprint_and_not_the_disk_cache(create):
    variants = {"plain": {}, "same": {}, "system": {"system": "be brief"}, "params": {"params": {"top_k": 3}}}
    for tag, layers in variants.items():
        create(f"{LIBRARY}/tiny/{tag}", **layers)
    plain, same, *others = (load(f"tiny:{tag}") for tag in variants)
    assert plain.fingerprint == same.fingerprint and len({core.fingerprint for core in (plain, *others)}) == 3
    [identity] = {core.target.backend.identity for core in (plain, *others)}
    assert identity


def _without_blob(create):
    for blob in (create(system="gone").parents[4] / "blobs").iterdir():
        if blob.read_bytes() == b"gone":
            blob.unlink()


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda create: create().write_text("{"), "manifest is malformed"),
        (lambda create: create().write_text('{"layers": [1]}'), "manifest is malformed"),
        (lambda create: create().write_text('{"layers": [{"digest": "../x"}]}'), "malformed digest"),
        (lambda create: create().write_text('{"layers": null}'), "has no GGUF weights"),
        (lambda create: create(adapter="lora"), "has a LoRA adapter"),
        (_without_blob, "blob of its system layer is missing"),
    ],
)
def test_a_model_that_cannot_run_says_why_and_leaves_the_others(create, capsys, damage, cause):
    create(f"{LIBRARY}/whole/1b"), damage(create)
    with pytest.raises(SpecraceError, match=f"tiny:1b .*{cause}"):
        load("tiny:1b")
    assert names() == ["whole:1b"] and run(["models"]) == 0
    _, damaged, whole = capsys.readouterr().out.splitlines()
    assert cause in damaged and whole.startswith("whole:1b") and whole.endswith("in Ollama")


@pytest.mark.parametrize("layers", [{"params": "[1]"}, {"messages": "{"}, {"messages": [{"content": "a"}]}])
def test_malformed_settings_are_refused_at_load(create, layers):
    create(**layers)
    with pytest.raises(SpecraceError, match=r"tiny:1b.*(malformed|has no role)"):
        load("tiny:1b")


def test_a_name_that_is_not_downloaded_gets_advice(hub, create):
    create()
    with pytest.raises(SpecraceError, match=r"run `ollama pull tiny:2b`.*Did you mean tiny:1b\?"):
        load("tiny:2b")
    assert hub.requests == []
    with pytest.raises(SpecraceError, match=r"run `ollama pull tiny` if.*Did you mean tiny:1b\?"):
        load("tiny")


@pytest.mark.parametrize("place", [".lmstudio/models", ".cache/lm-studio/models", "pointed/models", "moved"])
def test_lm_studios_copy_is_found_before_a_download(hub, home, weights, place):
    put(home / ".lmstudio-home-pointer", f"{home / 'pointed'}\n".encode())
    put(home / "pointed/settings.json", json.dumps({"downloadsFolder": str(home / "moved")}).encode())
    others = ["mmproj-m-F16.gguf", "mtp-m-Q4_0.gguf", "downloading_m-Q6_K.gguf.part", "m-F32-00001-of-00002.gguf"]
    own, *_ = (put(home / place / MODEL / file, weights.read_bytes()) for file in ["m-Q8_0.gguf", *others])
    assert names() == [f"{MODEL}:Q8_0"]
    assert model_files(MODEL) == model_files(f"{MODEL}:q8_0") == model_files(f"{MODEL}:m-Q8_0.gguf") == [own]
    assert hub.requests == []
    hub.publish({"m-Q4_0.gguf": weights.read_bytes()})
    assert reply(f"{MODEL}:Q4_0").text == reply(f"{MODEL}:Q8_0").text and hub.downloads == ["m-Q4_0.gguf"]


def test_no_command_writes_to_their_folders(home, create, weights, capsys, tmp_path):
    def state():
        return {path: (path.stat().st_mtime_ns, path.stat().st_ctime_ns) for path in [home, *home.rglob("*")]}

    create(system="be brief"), put(home / ".lmstudio/models" / MODEL / "m-Q8_0.gguf", weights.read_bytes())
    for path in state():
        path.chmod(0o555)
    before = state()
    for name, update, removal in ("tiny:1b", "`ollama pull tiny:1b`", "`ollama rm tiny:1b`"), (MODEL, *["Studio"] * 2):
        assert run(["run", name, "hi", "--max-tokens", "4", "--threads", "1", "--cache-dir", str(tmp_path / "k")]) == 0
        assert run(["models", "pull", name]) == 0 and update in capsys.readouterr().err
        assert run(["models", "rm", "--yes", name]) == 1 and removal in capsys.readouterr().err
    assert run(["models"]) == 0 and "in LM Studio" in capsys.readouterr().out
    assert state() == before
    for path in before:
        path.chmod(0o755)


def test_only_a_model_that_could_gain_is_told_to_find_a_draft(weights, caplog, monkeypatch):
    caplog.set_level(logging.INFO, "specrace")
    with no_downloads():
        load(weights, "auto")
        assert "draft" not in caplog.text
        monkeypatch.setattr("specrace.engine.loading._MIN_WEIGHTS_FOR_ADVICE", 1000)
        load(weights, "auto")
    assert "name a small model in --draft" in caplog.text
