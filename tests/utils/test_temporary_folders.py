"""The folders through which transformers reads a model do not outlive a killed run for good."""

import os
import subprocess
import sys
import tempfile

import pytest
from support.tiny import write_model

from specrace import Engine

HOLD_A_FOLDER = """
from specrace.utils.temporary_files import temporary_folder
import sys
with temporary_folder() as folder:
    (folder / "weights").symlink_to(sys.argv[1])
    print(folder, flush=True)
    input()
"""


def test_loading_removes_a_killed_runs_folder_and_no_other(tmp_path, monkeypatch):
    pytest.importorskip("transformers", reason="there is no torch for Intel Macs")
    model, temporary = write_model(tmp_path / "model"), tmp_path / "temporary"
    temporary.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))

    def folders_after_loading():
        Engine(model, "none", backend="transformers", threads=1)
        return sorted(str(path) for path in temporary.glob(".specrace-*"))

    command, env = [sys.executable, "-c", HOLD_A_FOLDER, model], os.environ | {"TMPDIR": str(temporary)}
    with subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as other:
        held = other.stdout.readline().strip()
        assert folders_after_loading() == [held.rpartition(".")[0], held]  # The first is its lock.
        other.kill()
        other.wait()
    assert folders_after_loading() == []
    assert (model / "model.safetensors").exists()
