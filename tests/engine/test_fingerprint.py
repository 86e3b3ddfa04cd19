"""The fingerprint changes with what decides a seed's text, and with nothing else."""

import re
import shutil
from importlib import metadata

import pytest
from support.adapters import write_adapter
from support.tiny import write_model

from specrace import Engine
from specrace.backends.native.native_backend import NativeBackend
from specrace.engine.api import core_of


@pytest.fixture
def model(tmp_path):
    return write_model(tmp_path / "model")


def fingerprint(model, **options):
    with Engine(model, **{"draft": "none", "threads": 1, "device": "cpu"} | options) as engine:
        return core_of(engine).fingerprint


def test_it_names_the_release_and_the_arithmetic(model, monkeypatch):
    ours = fingerprint(model)
    assert re.fullmatch(f"specrace-{metadata.version('specrace')}-arithmetic2-[0-9a-f]{{10}}", ours)
    monkeypatch.setattr(NativeBackend, "arithmetic_version", 3)
    assert fingerprint(model) == ours.replace("arithmetic2", "arithmetic3")


def test_transformers_claims_no_arithmetic(model):
    pytest.importorskip("transformers")
    expected = f"specrace-{metadata.version('specrace')}-[0-9a-f]{{10}}"
    assert re.fullmatch(expected, fingerprint(model, backend="transformers"))


def test_replicas_agree(model, tmp_path, monkeypatch):
    ours = fingerprint(model)
    monkeypatch.setenv("SPECRACE_COMPRESS", "1")
    moved = shutil.copytree(model, tmp_path / "moved")
    assert fingerprint(moved, draft="self", tree="chain:2", threads=2, max_batch=1, reuse=False) == ours
    monkeypatch.setenv("SPECRACE_COMPRESS", "0")
    assert fingerprint(model) == ours


def test_whatever_changes_texts_changes_it(model, tmp_path):
    rejection = {"rule": "rejection", "draft": "self", "tree": "chain:2"}
    changes = [{}, {"weights": "q8"}, {"chat_template": "{{ messages[0].content }}"}, {"max_model_len": 20}, rejection]
    changes += [rejection | change for change in ({"rule": "block"}, {"draft": "lookup"}, {"tree": "chain:3"})]
    found = [fingerprint(model, **change) for change in changes]
    found.append(fingerprint(write_adapter(tmp_path / "adapter", model)))
    found.append(fingerprint(write_model(model, blur=0.01)))
    (model / "generation_config.json").write_text('{"top_k": 3}')
    found.append(fingerprint(model))
    assert len(set(found)) == len(found)
