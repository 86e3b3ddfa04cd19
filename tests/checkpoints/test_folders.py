import errno
import json
import os
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save

from specrace.checkpoints import Checkpoint, file_identity
from specrace.errors import SpecraceError

INDEX = "model.safetensors.index.json"


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        "specrace.checkpoints.resolve._current_revision", lambda name: pytest.fail(f"{name} is no hub id")
    )

    def write(files):
        """Make the folder owner/model. A file whose content is None is left out."""
        folder = tmp_path / "owner" / "model"
        folder.mkdir(parents=True)
        for name, data in files.items():
            if data is not None:
                (folder / name).write_bytes(data)
        return folder

    return write


@pytest.mark.parametrize("files", ["single_files", "sharded_files"])
def test_a_folder_opens(write, request, files):
    folder = write(request.getfixturevalue(files) | {"consolidated.safetensors": b"?", "pytorch_model.bin": b"?"})
    checkpoint = Checkpoint.open(folder)
    assert (checkpoint.name, checkpoint.folder, checkpoint.has_weights) == (str(folder), folder, True)
    assert (checkpoint.config, checkpoint.generation_config) == ({"model_type": "llama"}, {"temperature": 0.5})
    shapes = {name: tensor.read_floats().shape for name, tensor in checkpoint.tensors().items()}
    assert shapes == {"a": (2, 3), "b": (4,)}


@pytest.mark.parametrize("name", ["owner/model", "./owner/model/", "~/owner/model"])
def test_names_for_a_folder_outlast_a_change_of_directory(write, single_files, tmp_path, monkeypatch, name):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(write(single_files).parent.parent)
    checkpoint = Checkpoint.open(name)
    monkeypatch.chdir("owner")
    assert checkpoint.tensors().keys() == {"a", "b"}


def test_the_generation_config_is_optional_and_a_bom_is_tolerated(write, single_files):
    changes = {"generation_config.json": None, "config.json": '{"é": 1}'.encode("utf-8-sig")}
    checkpoint = Checkpoint.open(write(single_files | changes))
    assert (checkpoint.config, checkpoint.generation_config) == ({"é": 1}, {})


@pytest.mark.parametrize(
    "name", ["./gone", "/no/such/folder", "a/b/c", "gone/", "~nobody-at-all/x", "a b", "a\0b", "m.gguf", Path("a/b")]
)
def test_a_missing_path_is_not_looked_for_on_the_hub(write, name):
    with pytest.raises(SpecraceError, match="there is no folder"):
        Checkpoint.open(name)


@pytest.mark.parametrize("name", ["", "  "])
def test_an_empty_name(write, name):
    with pytest.raises(SpecraceError, match="name is empty"):
        Checkpoint.open(name)


@pytest.mark.parametrize("file", ["m.gguf", "m.safetensors", "m.bin"])
def test_a_file_in_place_of_a_folder(write, file):
    with pytest.raises(SpecraceError, match="is a file, not a folder"):
        Checkpoint.open(write({file: b""}) / file)


@pytest.mark.parametrize("file", ["config.json", "generation_config.json", INDEX])
@pytest.mark.parametrize("data", [b"", b"{", b"[]", b"null", b"\xff\xfe", pytest.param(b"[" * 100_000, id="deep")])
def test_malformed_json_is_named(write, sharded_files, file, data):
    with pytest.raises(SpecraceError, match=f"/{file} is not (valid JSON|a JSON object)"):
        Checkpoint.open(write(sharded_files | {file: data}))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"config.json": None}, r"has no config\.json"),
        ({"model.safetensors": None, "pytorch_model.bin": b""}, "only pickle weights"),
        ({"model.safetensors": None, "model.pt": b""}, "only pickle weights"),
        ({"model.safetensors": None, "config.json": None, "m.gguf": b""}, "only GGUF weights"),
        ({"model.safetensors": None, INDEX: b"{}"}, "has no weight_map"),
        ({"model.safetensors": None, INDEX: b'{"weight_map": [1]}'}, "has no weight_map"),
    ],
)
def test_folders_refused_on_opening(write, single_files, changes, message):
    with pytest.raises(SpecraceError, match=message):
        Checkpoint.open(write(single_files | changes))


@pytest.mark.parametrize(
    "shard", ["../x.safetensors", "/x.safetensors", "a/../../x.safetensors", "x.bin", "", "\0.safetensors", 3, []]
)
def test_an_index_names_only_safetensors_inside_the_folder(write, sharded_files, shard):
    with pytest.raises(SpecraceError, match=r"not a \.safetensors file inside"):
        Checkpoint.open(write(sharded_files | {INDEX: json.dumps({"weight_map": {"a": shard}}).encode()}))


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"two.safetensors": None}, r"lacks two\.safetensors"), ({INDEX: None}, r"neither model\.safetensors nor")],
)
def test_missing_weights_are_reported_when_asked_for(write, sharded_files, changes, message):
    checkpoint = Checkpoint.open(write(sharded_files | changes))
    assert not checkpoint.has_weights
    with pytest.raises(SpecraceError, match=message):
        checkpoint.tensors()


def test_a_shard_must_hold_what_the_index_says(write, sharded_files):
    checkpoint = Checkpoint.open(write(sharded_files | {"two.safetensors": sharded_files["one.safetensors"]}))
    with pytest.raises(SpecraceError, match=r"two\.safetensors lacks b"):
        checkpoint.tensors()


def test_the_index_decides_between_duplicates(write, sharded_files):
    second = save({"a": np.zeros(1, np.float32), "b": np.zeros(1, np.float32)})
    assert Checkpoint.open(write(sharded_files | {"two.safetensors": second})).tensors()["a"].shape == (2, 3)


def test_a_single_file_wins_over_a_stale_index(write, single_files, sharded_files):
    assert Checkpoint.open(write(single_files | {INDEX: sharded_files[INDEX]})).tensors().keys() == {"a", "b"}


@pytest.mark.parametrize("method", ["iterdir", "read_text"])
def test_an_unreadable_folder_or_config(write, single_files, monkeypatch, method):
    def refuse(*args, **kwargs):  # file modes would not stop root
        raise PermissionError(errno.EACCES, "Permission denied")

    folder = write(single_files)
    with monkeypatch.context() as patch, pytest.raises(SpecraceError, match=r"cannot read .*\(Permission denied\)"):
        patch.setattr(Path, method, refuse)
        Checkpoint.open(folder)


def test_an_identity_follows_links_and_notices_a_file_that_is_replaced_by_its_like(tmp_path):
    (file := tmp_path / "file").write_text("old")
    (link := tmp_path / "link").symlink_to(file)
    before, status = file_identity([file]), file.stat()
    assert file_identity([link, tmp_path / "absent"]) == before
    (new := tmp_path / "new").write_text("new")
    os.utime(new, ns=(status.st_atime_ns, status.st_mtime_ns))
    new.replace(file)
    assert file_identity([file]) != before
