import json

import numpy as np
import pytest
from safetensors.numpy import save
from support.hub import running_hub


@pytest.fixture(params=["native", "transformers"])
def backend(request):
    if request.param == "transformers":
        pytest.importorskip("transformers", reason="there is no torch for Intel Macs")
    return request.param


@pytest.fixture
def single_files():
    """A tiny model's files by name, with the weights in one file."""
    return {
        "config.json": b'{"model_type": "llama"}',
        "generation_config.json": b'{"temperature": 0.5}',
        "tokenizer.json": b'{"model": {}}',
        "tokenizer_config.json": b'{"eos_token": "."}',
        "model.safetensors": save({"a": np.ones((2, 3), np.float32), "b": np.zeros(4, np.float16)}),
    }


@pytest.fixture
def sharded_files(single_files):
    """The same model in two shards."""
    index = {"weight_map": {"a": "one.safetensors", "b": "two.safetensors"}}
    return {name: data for name, data in single_files.items() if name != "model.safetensors"} | {
        "model.safetensors.index.json": json.dumps(index).encode(),
        "one.safetensors": save({"a": np.ones((2, 3), np.float32)}),
        "two.safetensors": save({"b": np.zeros(4, np.float16)}),
    }


@pytest.fixture
def hub(tmp_path, monkeypatch, single_files):
    with running_hub(tmp_path, monkeypatch) as hub:
        hub.publish(single_files)
        yield hub
