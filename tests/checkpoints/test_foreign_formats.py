"""Weights that were quantised for another engine are refused by name, before they are downloaded."""

import importlib.util

import pytest
from support.adapters import write_adapter
from support.hub import MODEL
from support.tiny import write_model

from specrace import Engine, SpecraceError

MLX = {"group_size": 64, "bits": 4}


@pytest.fixture
def publish(hub, tmp_path):
    def publish(**config):
        hub.publish({path.name: path.read_bytes() for path in write_model(tmp_path / "model", **config).iterdir()})

    return publish


def pretend_installed(monkeypatch, **packages):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util,
        "find_spec",
        lambda name, *args: (packages[name] or None) if name in packages else find_spec(name, *args),
    )


@pytest.mark.parametrize("backend", ["auto", "native", "transformers"])
@pytest.mark.parametrize(
    ("config", "format"),
    [
        ({"quantization": MLX}, "MLX"),
        ({"quantization": MLX, "quantization_config": MLX}, "MLX"),
        ({"quantization": MLX, "quantization_config": {"quant_method": "mxfp4"}}, "MLX"),
        ({"quantization_config": {"quant_method": "awq", "bits": 4}}, "AWQ"),
        ({"text_config": {"quantization_config": {"quant_method": "awq"}}}, "AWQ"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": 128}}, "GPTQ"),
    ],
)
def test_the_format_and_a_remedy_are_named(hub, publish, monkeypatch, config, format, backend):
    publish(**config)
    pretend_installed(monkeypatch, gptqmodel=False)
    with pytest.raises(SpecraceError, match=f"{MODEL} is quantised in the {format} format.* use a GGUF file") as caught:
        Engine(MODEL, "none", backend=backend)
    assert ("gptqmodel" in str(caught.value)) == (format != "MLX" and backend != "native")
    assert "model.safetensors" not in hub.downloads


@pytest.mark.parametrize("method", ["awq", "gptq"])
def test_with_its_packages_a_format_goes_on_to_transformers(hub, publish, monkeypatch, method):
    pytest.importorskip("specrace.backends.transformers.torch_loader", reason="there is no torch for Intel Macs")
    publish(quantization_config={"quant_method": method, "bits": 4})
    pretend_installed(monkeypatch, gptqmodel=True, optimum=True)
    hub.refusals["model.safetensors"] = (503, "")
    with pytest.raises(SpecraceError, match="could not serve"):  # It got as far as asking for the weights.
        Engine(MODEL, "none")


@pytest.mark.parametrize("method", ["bitsandbytes", "compressed-tensors"])
def test_a_missing_package_is_named_before_the_download(hub, publish, monkeypatch, method):
    publish(quantization_config={"quant_method": method})
    pretend_installed(monkeypatch, bitsandbytes=False, compressed_tensors=False)
    with pytest.raises(SpecraceError, match=f"in the {method} format.* pip install .*{method.replace('-', '_')};"):
        Engine(MODEL, "none")
    assert "model.safetensors" not in hub.downloads


def test_an_adapter_on_a_quantised_base_gets_no_advice_to_install_its_package(tmp_path):
    base = write_model(tmp_path / "base", quantization_config={"quant_method": "awq"})
    with pytest.raises(SpecraceError, match="is stored quantised"):
        Engine(write_adapter(tmp_path / "adapter", base), "none")
