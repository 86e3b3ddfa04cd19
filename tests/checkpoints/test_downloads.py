"""Which downloads the server may load on demand, and what each is for."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from support.gguf_models import metadata_for, write_gguf
from support.hub import MODEL
from support.tiny import write_model

from specrace import Engine, SpecraceError
from specrace.checkpoints import model_files
from specrace.checkpoints.downloads import local_models, no_downloads, task_of
from specrace.checkpoints.hub_cache import cache_folder

MODULES, MARK = "modules.json", "config_sentence_transformers.json"


def cache(repo_id, files):
    folder = cache_folder() / f"models--{repo_id.replace('/', '--')}"
    for name, data in {"refs/main": b"0" * 40, **{f"snapshots/{'0' * 40}/{k}": v for k, v in files.items()}}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data if isinstance(data, bytes) else json.dumps(data).encode())


def listed():
    return {model.name: model.task for model in local_models()}


@pytest.fixture
def causal(single_files):
    return single_files | {"config.json": {"architectures": ["LlamaForCausalLM"]}}


@pytest.mark.parametrize(
    ("kind", "settings", "others", "task"),
    [
        ("LlamaForCausalLM", {}, {}, "text"),
        ("GPT2LMHeadModel", {}, {}, "text"),
        ("Gemma3ForConditionalGeneration", {"text_config": {}}, {}, "text"),
        ("BertModel", {}, {MODULES: []}, "embedding"),
        ("Qwen3ForCausalLM", {}, {MODULES: []}, "embedding"),
        ("BertForSequenceClassification", {"id2label": {"0": "a"}}, {}, "reranking"),
        ("Qwen3ForCausalLM", {}, {MODULES: [], MARK: {"model_type": "CrossEncoder"}}, "reranking"),
        ("BertForMaskedLM", {}, {MODULES: [], MARK: {"model_type": "SparseEncoder"}}, None),
        ("BertForSequenceClassification", {"id2label": {"0": "a", "1": "b"}}, {}, None),
        ("BertModel", {}, {}, None),
        ("WhisperForConditionalGeneration", {"is_encoder_decoder": True}, {}, None),
        ("ResNetForImageClassification", {}, {}, None),
        ("LlamaForCausalLMEagle3", {}, {}, None),
        ("Qwen3ForCausalLM", {"dflash_config": {}}, {}, None),
    ],
)
def test_a_models_small_files_tell_its_task(hub, single_files, kind, settings, others, task):
    small = {"config.json": {"architectures": [kind], **settings}, **others}
    hub.publish(single_files | {name: json.dumps(value).encode() for name, value in small.items()})
    assert task_of(MODEL) == (task or "text")
    assert set(hub.downloads) <= {"config.json", MARK} and listed() == {}
    snapshot_download(MODEL)
    hub.requests.clear()
    assert (listed(), task_of(MODEL), hub.requests) == ({MODEL: task} if task else {}, task or "text", [])


def test_unfinished_and_damaged_downloads_are_left_out(hub, causal, sharded_files):
    cache("a/whole", causal)
    cache("a/damaged", causal | {"config.json": b"{"})
    cache(
        "a/shard",
        {k: v for k, v in sharded_files.items() if k != "two.safetensors"} | {"config.json": causal["config.json"]},
    )
    cache("a/no-tokenizer", {name: data for name, data in causal.items() if name != "tokenizer.json"})
    assert listed() == {"a/whole": "text"}


def test_only_gguf_files_that_write_text_are_listed(hub, monkeypatch):
    def file(**metadata):  # Converters write the model's keys before the vocabulary.
        monkeypatch.setattr("support.gguf_models.metadata_for", lambda config: metadata | metadata_for(config))
        write_gguf(path := Path("m.gguf"))
        data = path.read_bytes()
        path.unlink()
        return data

    cache("a/b", dict.fromkeys(["m-F32.gguf", "mmproj-F32.gguf", "mtp-m-F32.gguf", "x-00001-of-00002.gguf"], file()))
    cache("a/c", {"embed.gguf": file(**{"llama.pooling_type": 1}), "cut.gguf": file()[:40]})
    assert listed() == {"a/b:m-F32.gguf": "text"}


def test_an_adapter_is_listed_only_if_its_base_is_a_download(hub, causal):
    cache("a/base", causal)
    bases = {"good": "a/base", "path": str(write_model(Path("own").absolute())), "absent": MODEL, "up": "../.."}
    for name, base in bases.items():
        cache(f"a/{name}", {"adapter_config.json": {"base_model_name_or_path": base}, "adapter_model.safetensors": b""})
    assert list(listed()) == ["a/base", "a/good"]
    Path("a/base").mkdir(parents=True)
    assert listed() == {}


def test_without_downloads_the_hub_is_never_asked(hub, monkeypatch, caplog):
    cache("a/b", {path.name: path.read_bytes() for path in write_model(Path("own").absolute()).iterdir()})
    monkeypatch.setattr("specrace.speculation.defaults.small_sibling", lambda *args, **options: MODEL)
    with no_downloads():
        assert list(listed()) == ["a/b"]
        Engine("a/b", threads=1).close()
        assert f"Going on without a draft model: {MODEL} is not fully downloaded" in caplog.text
        for name in MODEL, f"{MODEL}:Q4_K_M":
            with pytest.raises(SpecraceError, match="specrace models pull"):
                Engine(name, "none", threads=1)
        assert hub.requests == []
        with ThreadPoolExecutor(1) as other_thread:
            assert other_thread.submit(model_files, MODEL).result() and hub.requests


def test_without_downloads_a_tokenizer_in_older_files_comes_from_the_cache(hub):
    torch_tokenizer = pytest.importorskip("specrace.backends.transformers.torch_tokenizer")
    files = {"config.json": {"model_type": "gpt2"}, "tokenizer_config.json": {}, "merges.txt": b"#version: 0.2\na b\n"}
    cache(MODEL, files | {"vocab.json": {"<|endoftext|>": 0, "a": 1, "b": 2, "ab": 3}})
    with no_downloads():
        assert torch_tokenizer.any_tokenizer(MODEL).encode("abba") == [3, 2, 1]
    assert hub.requests == []
