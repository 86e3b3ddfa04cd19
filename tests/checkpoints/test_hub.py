"""The real huggingface_hub client, against a small hub on the loopback interface."""

import errno
import json
import logging
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from huggingface_hub import constants, file_download, hf_hub_download, snapshot_download
from safetensors.numpy import save
from support.adapters import write_adapter
from support.engines import pretend_free_memory
from support.hub import MODEL, find_files
from support.tiny import write_model

from specrace import Engine, SamplingParams
from specrace.checkpoints import Checkpoint, model_files, tokenizer_folder
from specrace.errors import SpecraceError


@pytest.fixture
def fails_with(hub, caplog, recwarn, monkeypatch):
    """Check that loading gives this error and says nothing else."""
    monkeypatch.setattr(logging.getLogger("huggingface_hub"), "handlers", [caplog.handler])

    def check(message, name=MODEL):
        with pytest.raises(SpecraceError, match=message):
            Checkpoint.open(name).tensors()
        assert not caplog.records
        assert not [warning for warning in recwarn if warning.category is UserWarning]

    return check


@pytest.mark.parametrize("layout", ["single_files", "sharded_files"])
def test_small_files_come_first_and_then_only_the_weights(hub, request, layout):
    files = request.getfixturevalue(layout) | {"chat_template.jinja": b"1", "additional_chat_templates/t.jinja": b"2"}
    unwanted = ["pytorch_model.bin", "modeling.py", "consolidated.safetensors", "onnx/model.onnx", "onnx/config.json"]
    hub.publish(files | dict.fromkeys(unwanted, b"unwanted"))
    checkpoint = Checkpoint.open(MODEL)
    assert (checkpoint.name, checkpoint.config, checkpoint.has_weights) == (MODEL, {"model_type": "llama"}, False)
    assert sorted(hub.downloads) == sorted(name for name in files if not name.endswith(".safetensors"))
    assert checkpoint.tensors().keys() == {"a", "b"}
    assert checkpoint.has_weights
    assert sorted(hub.downloads) == sorted(files)


def test_a_cached_model_opens_without_the_network_or_the_download_code(hub, sharded_files):
    del sharded_files["generation_config.json"]  # Its absence has to be remembered.
    hub.publish(sharded_files)
    Checkpoint.open(MODEL).tensors()
    hub.requests.clear()
    script = (
        "import sys; from specrace.checkpoints import Checkpoint;"
        f"print(*Checkpoint.open({MODEL!r}).tensors(), 'huggingface_hub.file_download' in sys.modules)"
    )
    env = os.environ | {"HF_HUB_CACHE": constants.HF_HUB_CACHE, "HF_ENDPOINT": constants.ENDPOINT}
    assert subprocess.check_output([sys.executable, "-c", script], env=env, text=True) == "a b False\n"
    assert hub.requests == []


def test_a_cache_as_the_first_release_wrote_it_needs_no_network(hub, sharded_files):
    model = Path(constants.HF_HUB_CACHE) / "models--owner--model"
    del sharded_files["generation_config.json"]
    files = {f"snapshots/{hub.main}/{name}": data for name, data in sharded_files.items()}
    files |= {f".no_exist/{hub.main}/{name}": b"" for name in ("generation_config.json", "model.safetensors")}
    for name, data in (files | {"refs/main": hub.main.encode()}).items():
        (model / name).parent.mkdir(parents=True, exist_ok=True)
        (model / name).write_bytes(data)
    assert Checkpoint.open(MODEL).tensors().keys() == {"a", "b"}
    assert (tokenizer_folder(MODEL).name, hub.requests) == (hub.main, [])


def test_the_library_finds_what_we_downloaded_and_we_find_what_it_downloaded(hub, single_files):
    folder = Checkpoint.open(MODEL).folder
    assert Path(hf_hub_download(MODEL, "config.json", local_files_only=True)).parent.samefile(folder)
    hub.publish({name: data for name, data in single_files.items() if name != "generation_config.json"})
    folder = snapshot_download(MODEL)  # This is what `hf download` does.
    hub.requests.clear()
    assert Checkpoint.open(MODEL).folder.samefile(folder) and hub.requests == []


def test_a_new_revision_that_fails_to_download_does_not_displace_the_cached_one(hub, single_files):
    for name in ("config.json", "model.safetensors"):
        hf_hub_download(MODEL, name)
    hub.publish(single_files | {"config.json": b'{"new": 1}'})
    hub.refusals["tokenizer.json"] = (403, "GatedRepo")
    assert [Checkpoint.open(MODEL).config for _ in range(2)] == [{"model_type": "llama"}] * 2


def test_a_model_cached_by_another_program_needs_no_network(hub, single_files):
    for name in single_files:
        hf_hub_download(MODEL, name)
    hub.requests.clear()
    assert Checkpoint.open(MODEL).tensors().keys() == {"a", "b"}
    assert hub.requests == []


@pytest.mark.parametrize("cached", [["config.json"], ["model.safetensors"], ["config.json", "model.safetensors"]])
def test_a_partly_cached_model_is_completed(hub, single_files, cached):
    for name in cached:
        hf_hub_download(MODEL, name)
    checkpoint = Checkpoint.open(MODEL)
    assert checkpoint.generation_config == {"temperature": 0.5}
    assert checkpoint.tensors().keys() == {"a", "b"}
    assert sorted(hub.downloads) == sorted(single_files)


def test_a_cached_listing_reveals_a_missing_template(hub, single_files, fails_with, monkeypatch):
    hub.publish(single_files | {"chat_template.jinja": b"template"})
    snapshot_download(MODEL, ignore_patterns="*.jinja")
    with monkeypatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        fails_with("fully cached")
    assert (Checkpoint.open(MODEL).folder / "chat_template.jinja").read_text() == "template"


def test_config_and_weights_come_from_one_revision(hub, single_files):
    first = Checkpoint.open(MODEL)
    hub.publish(single_files | {"config.json": b'{"new": 1}', "model.safetensors": save({"new": np.ones(1, "f4")})})
    second = Checkpoint.open(MODEL)
    assert (first.config, list(first.tensors())) == ({"model_type": "llama"}, ["a", "b"])
    assert (second.config, list(second.tensors())) == ({"new": 1}, ["new"])


def test_config_and_weights_suffice_when_the_hub_is_out_of_reach(hub):
    for name in ("config.json", "model.safetensors"):
        hf_hub_download(MODEL, name)
    hub.stop()
    assert Checkpoint.open(MODEL).tensors().keys() == {"a", "b"}


@pytest.mark.parametrize(
    ("instead", "message"),
    [("pytorch_model.bin", "only pickle"), ("m.gguf", "only GGUF"), ("consolidated.safetensors", "has neither")],
)
def test_unusable_weights_are_refused_before_any_download(hub, fails_with, instead, message):
    hub.publish({"config.json": b"{}", instead: b"weights"})
    fails_with(message)
    assert hub.downloads == []


def test_a_missing_shard_is_noticed_before_the_others_are_downloaded(hub, sharded_files, fails_with):
    del sharded_files["two.safetensors"]
    hub.publish(sharded_files)
    fails_with(r"lacks two\.safetensors")
    assert "one.safetensors" not in hub.downloads


def test_an_unknown_model(fails_with):
    fails_with("owner/typo is neither a folder nor a public model.*hf auth login", name="owner/typo")


@pytest.mark.parametrize(
    ("path", "status", "code", "message"),
    [
        (MODEL, 404, "", "neither a folder nor a public model"),
        (MODEL, 403, "", "refused access.*403.*hf auth login"),
        (MODEL, 503, "", "503.*try again later"),
        ("config.json", 401, "GatedRepo", "is gated; accept its licence.*hf auth login"),
        ("model.safetensors", 403, "GatedRepo", "is gated; accept its licence.*hf auth login"),
        ("model.safetensors", 403, "", "refused access.*403"),
        ("model.safetensors", 404, "EntryNotFound", r"no longer has .*model\.safetensors"),
        ("model.safetensors", 500, "", "500.*try again later"),
    ],
)
def test_http_errors_name_their_cause(hub, fails_with, path, status, code, message):
    hub.refusals[path] = (status, code)
    fails_with(message)


def test_no_connection(hub, fails_with):
    hub.stop()
    fails_with("check your connection")


def test_offline_mode(hub, fails_with, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    fails_with("offline mode is on; unset HF_HUB_OFFLINE")
    assert hub.requests == []


@pytest.mark.parametrize("file", ["tokenizer.json", "two.safetensors"])
def test_a_cut_off_download_is_finished_by_the_next_run(hub, sharded_files, fails_with, file):
    hub.publish(sharded_files)
    hub.cut_off = file
    fails_with("downloading it failed")
    hub.cut_off = None
    checkpoint = Checkpoint.open(MODEL)
    assert checkpoint.tensors().keys() == {"a", "b"}
    assert {path.name: path.read_bytes() for path in checkpoint.folder.iterdir()} == sharded_files
    assert hub.downloads.count("one.safetensors") == 1


def test_weights_that_cannot_fit_are_not_downloaded(hub, fails_with, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=50))
    fails_with("disk is too full.*HF_HOME")
    assert "config.json" in hub.downloads and "model.safetensors" not in hub.downloads


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), "disk is too full"),
        (RuntimeError(f"IO error:\n{os.strerror(errno.ENOSPC)}"), "disk is too full"),
        (OSError(errno.EROFS, os.strerror(errno.EROFS)), "set HF_HOME to a folder that you can write to"),
    ],
)
def test_a_write_that_fails(fails_with, monkeypatch, error, message):
    def fail(*args, **kwargs):
        raise error

    monkeypatch.setattr(file_download, "http_get", fail)
    fails_with(message)


def test_the_librarys_logging_is_restored(fails_with):
    level = logging.getLogger("huggingface_hub").level
    fails_with("neither a folder", name="owner/typo")
    assert logging.getLogger("huggingface_hub").level == level < logging.CRITICAL


GGUF_PARTS = [f"Q8_0/m-Q8_0-0000{part}-of-00002.gguf" for part in (1, 2)]
GGUF_FILES = {name: name.encode() for name in ["README.md", "m-Q4_K_M.gguf", "m-Q4_K_S.gguf", *GGUF_PARTS]}


def test_only_the_chosen_gguf_files_are_downloaded_and_only_once(hub):
    hub.publish(GGUF_FILES)
    single = find_files(f"{MODEL}:q4_k_m")
    hub.publish(GGUF_FILES)  # a later revision must not hide what came from the first
    split = find_files(f"{MODEL}:Q8_0")
    assert [path.read_text() for path in single + split] == hub.downloads == ["m-Q4_K_M.gguf", *GGUF_PARTS]
    hub.requests.clear()
    assert find_files(f"{MODEL}:Q4_K_M") == find_files(f"{MODEL}:m-Q4_K_M.gguf") == single
    assert find_files(f"{MODEL}:Q8_0") == split
    assert hub.requests == []


def test_a_split_gguf_download_that_broke_off_is_finished(hub):
    hub.publish(GGUF_FILES)
    hub.cut_off = GGUF_PARTS[1]
    with pytest.raises(SpecraceError, match="downloading it failed"):
        find_files(f"{MODEL}:Q8_0")
    hub.cut_off = None
    assert [path.read_text() for path in find_files(f"{MODEL}:Q8_0")] == GGUF_PARTS


def test_a_gguf_repository_lists_its_quantisations(hub, fails_with):
    hub.publish(GGUF_FILES)
    choices = f"name one of Q8_0, Q4_K_M, Q4_K_S, as in {MODEL}:Q4_K_M"
    fails_with(f"only GGUF weights; {choices}")
    with pytest.raises(SpecraceError, match=f"no GGUF file for Q6_K; {choices}"):
        find_files(f"{MODEL}:Q6_K")
    assert hub.downloads == []


def test_a_tokenizer_is_fetched_without_weights_and_only_once(hub):
    hub.publish({"tokenizer.json": b"{}", "chat_template.jinja": b"1", "pytorch_model.bin": b"weights"})
    folder = tokenizer_folder(MODEL)
    assert sorted(path.name for path in folder.iterdir()) == hub.downloads == ["chat_template.jinja", "tokenizer.json"]
    hub.requests.clear()
    assert (tokenizer_folder(MODEL), hub.requests) == (folder, [])


def test_a_cached_tokenizer_serves_when_the_hub_is_out_of_reach(hub):
    hf_hub_download(MODEL, "tokenizer.json")
    hub.stop()
    assert (tokenizer_folder(MODEL) / "tokenizer.json").is_file()


def test_a_tokenizer_in_older_files_needs_the_hub_only_once(hub):
    hub.publish({"config.json": b"{}", "vocab.json": b"{}", "merges.txt": b""})
    folder = tokenizer_folder(MODEL)
    hub.requests.clear()
    assert (tokenizer_folder(MODEL), hub.requests) == (folder, [])


def test_a_mirror_that_gives_no_listing_still_serves(hub, single_files):
    del single_files["generation_config.json"]
    hub.refusals[f"/tree/{hub.main}"] = (404, "")
    assert Checkpoint.open(MODEL).tensors().keys() == {"a", "b"}
    assert not list(Path(constants.HF_HUB_CACHE).glob("*/trees/*"))
    hub.stop()
    assert Checkpoint.open(MODEL).tensors().keys() == {"a", "b"}


def test_an_adapter_that_may_have_its_own_base_is_not_run_on_another_one_offline(hub, tmp_path, fails_with):
    hub.publish(contents(write_adapter(write_model(tmp_path / "both"), write_model(tmp_path / "other", seed=1))))
    for name in ("config.json", "adapter_config.json", "adapter_model.safetensors"):
        hf_hub_download(MODEL, name)
    hub.stop()
    fails_with("check your connection")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def text_of(model):
    return Engine(model, "none", backend="native", threads=1).generate("hi", SamplingParams(seed=1, max_tokens=20)).text


@pytest.mark.parametrize("on_hub", ["base", "adapter", "adapter with a config", "both"])
def test_an_adapter_or_its_base_may_be_on_the_hub(hub, tmp_path, on_hub):
    base = write_model(tmp_path / "base")
    adapter = write_adapter(tmp_path / "adapter", base)
    expected, name = text_of(adapter), MODEL
    assert expected != text_of(base)
    if on_hub == "base":
        hub.publish(contents(base))
        name = write_adapter(adapter, MODEL)
    else:
        shared = {"adapter": [], "adapter with a config": ["config.json"], "both": contents(base)}[on_hub]
        hub.publish(contents(adapter) | {file: contents(base)[file] for file in shared})
    assert text_of(name) == expected
    hub.requests.clear()
    assert (text_of(name), hub.requests) == (expected, [])


def test_a_repository_whose_adapter_came_first_still_gets_its_own_base(hub, tmp_path):
    both = write_adapter(write_model(tmp_path / "both"), write_model(tmp_path / "other", seed=1))
    hub.publish(contents(both))
    Checkpoint.open(MODEL).adapter.changes()  # as in a run that was stopped before the base's weights came
    assert text_of(MODEL) == text_of(both)


def test_another_revision_of_the_base_is_refused(hub, tmp_path):
    with pytest.raises(SpecraceError, match="revision 'v2' of owner/model"):
        Checkpoint.open(write_adapter(tmp_path / "adapter", MODEL, revision="v2"))


def test_a_models_files_are_listed_alike_before_and_after_its_download(hub, sharded_files):
    hub.publish(sharded_files | {"README.md": b""})
    before = model_files(MODEL)
    assert sorted(path.name for path in before) == sorted(sharded_files)
    assert not [file for file in hub.downloads if file.endswith(".safetensors")]
    Checkpoint.open(MODEL).tensors()
    assert model_files(MODEL) == before
    assert all(path.is_file() for path in before)


@pytest.mark.parametrize(("name", "parts"), [(f"{MODEL}:Q8_0", GGUF_PARTS), (MODEL, ["m-Q4_K_M.gguf"])])
def test_the_files_of_a_gguf_model_are_its_parts_before_and_after_its_download(hub, name, parts):
    hub.publish(GGUF_FILES)
    before = model_files(name)
    assert hub.downloads == []
    find_files(f"{MODEL}:{parts[0]}")
    assert model_files(name) == before
    assert [path.read_text() for path in before] == parts


def test_the_files_of_an_adapter_include_its_base(tmp_path):
    base = write_model(tmp_path / "base")
    adapter = write_adapter(tmp_path / "adapter", base)
    assert sorted(model_files(adapter)) == sorted([*base.iterdir(), *adapter.iterdir()])


def test_a_default_draft_that_does_not_fit_is_not_downloaded(hub, tmp_path, monkeypatch, caplog):
    sibling = write_model(tmp_path / "sibling")
    config = json.loads((sibling / "config.json").read_text()) | {"intermediate_size": 2**23}
    hub.publish(
        {path.name: path.read_bytes() for path in sibling.iterdir()} | {"config.json": json.dumps(config).encode()}
    )
    monkeypatch.setattr("specrace.speculation.defaults.small_sibling", lambda *args, **kwargs: MODEL)
    pretend_free_memory(monkeypatch, 10**9)
    assert Engine(write_model(tmp_path / "target"), device="cpu").draft == "lookup"
    assert "GB of memory" in caplog.text and "model.safetensors" not in hub.downloads
    assert (
        "--draft-weights q4" in caplog.text
    )  # --weights would change the target's text, and leave the draft as it is.
