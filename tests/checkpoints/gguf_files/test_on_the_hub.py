"""A GGUF model on the hub is judged by its header, and downloaded only if it can run."""

import logging

import pytest
from huggingface_hub import constants
from support.engines import pretend_free_memory
from support.gguf_models import WHOLE_BLOCKS, write_gguf
from support.hub import MODEL
from support.tiny import write_model

from specrace import Engine, SamplingParams, SpecraceError

IQ1 = WHOLE_BLOCKS | {"types": {"ffn_up": "IQ1_S"}}


@pytest.fixture
def gguf_files(tmp_path):
    """Write a model into the folder `local`, and return all the files there by name."""
    (folder := tmp_path / "local").mkdir()

    def write(name, *args, **changes):
        write_gguf(folder / name, *args, **changes)
        return {path.name: path.read_bytes() for path in folder.iterdir()}

    return write


def text_of(model):
    return Engine(model, "none", threads=1).generate("hi", SamplingParams(seed=1, max_tokens=20)).text


def refusal(hub, name):
    with pytest.raises(SpecraceError) as caught:
        Engine(name, "none", threads=1)
    assert hub.downloads == []
    return str(caught.value)


@pytest.mark.parametrize("ignores_ranges", [False, True])
def test_a_split_model_with_a_tensor_among_its_settings_runs_as_from_a_folder(hub, gguf_files, ignores_ranges):
    extra = {"rope_freqs.weight": [1, 2, 3, 4, 5, 6]}
    hub.publish(parts := gguf_files("m-F32.gguf", extra=extra, writer={"split_max_tensors": 8}))
    hub.ignores_ranges = ignores_ranges
    assert text_of(f"{MODEL}:F32") == text_of("local:F32")
    assert hub.downloads == sorted(parts) and len(parts) == 3
    hub.requests.clear()
    assert (text_of(f"{MODEL}:F32"), hub.requests) == (text_of("local:F32"), [])


def test_a_long_header_takes_few_requests_and_little_of_the_weights(hub, gguf_files):
    metadata = {"notes": ["x" * 100] * 20_000, "llama.attention.causal": False}
    hub.publish(files := gguf_files("m-F32.gguf", metadata=metadata, intermediate_size=10_000))
    assert "unsupported setting llama.attention.causal" in refusal(hub, f"{MODEL}:F32")
    assert len(hub.ranges) == 2 and sum(size for _, size in hub.ranges) < len(files["m-F32.gguf"]) / 3


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "rwkv7"}, "unsupported architecture 'rwkv7'"),
        ({"metadata": {"llama.attention.causal": False}}, "unsupported setting llama.attention.causal"),
        ({"metadata": {"llama.attention.head_count": 0}}, "num_attention_heads is 0"),
        ({"metadata": {"tokenizer.ggml.model": "t5"}}, "tokenizer 't5'"),
        ({"extra": {"blk.0.ssm_d.weight": [1]}}, "unsupported tensor blk.0.ssm_d"),
    ],
)
def test_another_quantisation_is_no_remedy_for_other_faults(hub, gguf_files, changes, cause):
    gguf_files("m-Q4_K_M.gguf")
    hub.publish(gguf_files("m-IQ1_S.gguf", **IQ1, **changes))
    message = refusal(hub, f"{MODEL}:IQ1_S")
    assert cause in message and "Q4_K" not in message


@pytest.mark.parametrize("label", ["IQ1_S", "Q3_K_M"])
@pytest.mark.parametrize("writer", [{}, {"split_max_tensors": 4}], ids=["whole", "split"])
def test_an_unsupported_type_is_refused_with_the_files_that_would_run(hub, gguf_files, writer, label):
    for other in "m-Q8_0", "m-IQ4_XS", "m-UD-Q4_K_XL", "m-F32", "mmproj-F16":
        gguf_files(f"{other}.gguf")
    gguf_files("m-Q4_K_M.gguf", **IQ1)
    hub.publish(gguf_files(f"m-{label}.gguf", **IQ1, writer=writer) | {"m-Q4_0.gguf": b"damaged"})
    assert refusal(hub, f"{MODEL}:{label}") == (
        f"{MODEL}:{label} stores blk.0.ffn_up.weight as IQ1_S, which has no kernel "
        "(at most 10% of the weights may be converted, and 21% would have to be); "
        f"name one of Q4_K_XL, IQ4_XS, Q8_0, as in {MODEL}:Q4_K_XL"
    )


def test_a_model_is_too_big_by_the_types_in_its_header(hub, gguf_files, monkeypatch):
    gguf_files("m-Q8_0.gguf", "Q8_0", **WHOLE_BLOCKS)
    hub.publish(files := gguf_files("m-Q4_0.gguf", "Q4_0", **WHOLE_BLOCKS))
    usable = 200 * 2**20 + (len(files["m-Q4_0.gguf"]) + len(files["m-Q8_0.gguf"])) // 2
    pretend_free_memory(monkeypatch, usable)
    message = refusal(hub, f"{MODEL}:Q8_0")
    assert "GB of memory" in message
    assert f"the largest file that fits is {MODEL}:m-Q4_0.gguf" in message
    with pytest.raises(SpecraceError, match=r"the largest file that fits is local:m-Q4_0\.gguf"):
        text_of("local:Q8_0")
    assert text_of(f"{MODEL}:Q4_0") == text_of("local:Q4_0")


def test_the_file_that_fits_is_found_by_its_memory_and_not_by_its_size(hub, gguf_files, monkeypatch):
    """IQ2_XXS grows by half in memory, and the smaller file would not run."""
    gguf_files("m-Q8_0.gguf", "Q8_0", **WHOLE_BLOCKS)
    gguf_files("m-IQ1_S.gguf", "IQ1_S", **WHOLE_BLOCKS)
    hub.publish(files := gguf_files("m-IQ2_XXS.gguf", "IQ2_XXS", **WHOLE_BLOCKS))
    for share, fits in (1.3, False), (1.5, True):
        pretend_free_memory(monkeypatch, 200 * 2**20 + int(share * len(files["m-IQ2_XXS.gguf"])))
        message = refusal(hub, f"{MODEL}:Q8_0")
        assert (f"the largest file that fits is {MODEL}:m-IQ2_XXS.gguf" in message) == fits
        assert "IQ1_S" not in message


def test_the_default_is_the_nearest_file_whose_header_will_do(hub, gguf_files):
    gguf_files("m-Q4_K_M.gguf", **IQ1, writer={"split_max_tensors": 4})
    gguf_files("encoder-Q4_0.gguf", metadata={"general.type": "mmproj"})
    gguf_files("m-F16.gguf", "F16")
    hub.publish(gguf_files("m-UD-IQ2_M.gguf", "IQ2_S", **WHOLE_BLOCKS))
    assert text_of(MODEL) == text_of("local") == text_of("local:IQ2_M")
    assert hub.downloads == ["m-UD-IQ2_M.gguf"]


def test_a_header_that_cannot_be_fetched_does_not_change_the_default(hub, gguf_files):
    gguf_files("m-Q8_0.gguf")
    hub.publish(gguf_files("m-Q4_K_M.gguf"))
    hub.cut_off = "m-Q4_K_M.gguf"
    assert "check your connection" in refusal(hub, MODEL)


def test_a_repository_with_no_file_that_will_do_names_the_fault_of_the_nearest(hub, gguf_files):
    gguf_files("m-IQ1_S.gguf", **IQ1)
    hub.publish(gguf_files("m-IQ2_XXS.gguf", **IQ1))
    assert refusal(hub, MODEL).startswith(f"{MODEL}:m-IQ2_XXS.gguf stores blk.0.ffn_up.weight as IQ1_S")


def test_a_file_that_was_uploaded_in_part(hub, gguf_files):
    hub.publish({name: data[:-100] for name, data in gguf_files("m-F32.gguf").items()})
    assert f"{MODEL}:m-F32.gguf is truncated or corrupt on the hub" in refusal(hub, f"{MODEL}:F32")


def test_a_header_that_cannot_be_fetched(hub, gguf_files):
    hub.publish(gguf_files("m-F32.gguf"))
    hub.cut_off = "m-F32.gguf"
    assert "check your connection" in refusal(hub, f"{MODEL}:F32")
    hub.refusals["m-F32.gguf"] = (403, "GatedRepo")
    assert "is gated; accept its licence" in refusal(hub, f"{MODEL}:F32")


@pytest.mark.parametrize("default", ["m-Q4_K_M.gguf", "m-UD-Q4_K_XL.gguf"])
def test_a_repository_means_its_default_whatever_is_cached(hub, gguf_files, caplog, monkeypatch, default):
    gguf_files("m-Q8_0.gguf", "Q8_0", **WHOLE_BLOCKS)
    hub.publish(gguf_files(default, "Q4_K", **WHOLE_BLOCKS) | {"config.json": b"{}"})
    expected = text_of(f"local/{default}")
    assert text_of(f"{MODEL}:Q8_0") != expected
    with caplog.at_level(logging.INFO, "specrace"):
        assert text_of(MODEL) == expected
    assert f"{MODEL} has only GGUF weights, so using {MODEL}:{default}" in caplog.text
    assert hub.downloads == ["m-Q8_0.gguf", default]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert text_of(MODEL) == expected


def test_a_repository_with_both_kinds_means_its_safetensors(hub, gguf_files, tmp_path):
    model = write_model(tmp_path / "model", seed=1)
    hub.publish(gguf_files("m-Q4_K_M.gguf") | {path.name: path.read_bytes() for path in model.iterdir()})
    assert text_of(f"{MODEL}:Q4_K_M") != text_of(MODEL) == text_of(model)


def test_a_tokenizer_is_read_from_the_header_alone(hub, gguf_files):
    hub.publish(gguf_files("m-F32.gguf"))
    engine = Engine("local:F32", "none", tokenizer=f"{MODEL}:F32", threads=1)
    assert engine.generate("hi", SamplingParams(seed=1, max_tokens=20)).text == text_of("local:F32")
    assert hub.downloads == []
