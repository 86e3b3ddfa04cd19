import json
import threading
import time

import numpy as np
import pytest
from huggingface_hub import constants
from safetensors.numpy import save
from support.hub import Hub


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
    hub = Hub()
    hub.publish(single_files)
    threading.Thread(target=hub.serve_forever, args=(0.005,), daemon=True).start()
    url = f"http://127.0.0.1:{hub.server_port}"
    settings = {
        "ENDPOINT": url,
        "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(time, "sleep", lambda seconds: None)  # the client waits between retries
    monkeypatch.chdir(tmp_path)
    yield hub
    hub.stop()
