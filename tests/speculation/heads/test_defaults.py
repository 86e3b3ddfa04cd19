"""Which head `auto` takes: by the model's names, by what its header says, and by the files beside it."""

from types import SimpleNamespace

import pytest
from support.family_gguf import write_family_gguf
from support.head_checkpoints import write_head, write_pair
from support.head_gguf import split_off_mtp_head
from support.hub import MODEL, running_hub

from specrace import Engine, SamplingParams, SpecraceError
from specrace.backends.loader import LoadConfig, ModelInfo, PendingModel
from specrace.checkpoints.hub_cache import RemovalJob
from specrace.checkpoints.resolve import gguf_files, with_default_gguf
from specrace.engine.loading import pull_model
from specrace.speculation import defaults
from specrace.speculation.defaults import default_drafts, published_head

BLOB = "/home/me/.ollama/models/blobs/sha256-4c27e0f5b5adf02ac956c7322bd2ee76"
QWEN, E4B, OSS = ("qwen3", 4096, 36), ("gemma4_text", 2560, 42), ("gpt_oss", 2880, 24)
QWEN_HEAD, E4B_HEAD = "deepseek-ai/eagle3_qwen3_8b_ttt7", "google/gemma-4-E4B-it-assistant"
OSS_HEAD = "RedHatAI/gpt-oss-20b-speculator.eagle3"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with running_hub(tmp_path, monkeypatch) as hub:
        yield hub


def drafts_of(target):
    return list(map(str, default_drafts(PendingModel(target, LoadConfig(device="cpu")).info)))


def gemma(folder, name="gemma-4-it-UD-Q4_K_M.gguf", **metadata):
    folder.mkdir(exist_ok=True)
    write_family_gguf(folder / name, "gemma4_text", metadata=metadata)
    return folder / name


def assistant(folder, **changes):
    return write_head(folder, "assistant_keys_as_values_gguf", **changes).read_bytes()


@pytest.mark.parametrize(
    ("name", "header", "shape", "head"),
    [
        ("Qwen/Qwen3-8B", None, QWEN, QWEN_HEAD),
        ("Qwen/Qwen3-8B-GGUF:Qwen3-8B-Q4_K_M.gguf", {"name": "Hf"}, QWEN, QWEN_HEAD),
        ("unsloth/Qwen3-8B-GGUF:UD-Q4_K_XL", {"name": "Hf"}, QWEN, QWEN_HEAD),
        ("models/Qwen_Qwen3-8B.i1-Q4_K_M-00001-of-00002.gguf", {"name": "Hf"}, QWEN, QWEN_HEAD),
        ("unsloth/gemma-4-E4B-it-GGUF:gemma-4-E4B-it-Q4_K_M.gguf", {"name": "Hf"}, E4B, E4B_HEAD),
        ("ggml-org/gpt-oss-20b-GGUF:gpt-oss-20b-mxfp4.gguf", {"name": "Hf"}, OSS, OSS_HEAD),
        ("google/gemma-4-12B-it", None, ("gemma4_unified_text", 3840, 48), "google/gemma-4-12B-it-assistant"),
        (BLOB, {"name": "Qwen3 8B Awq Compatible Instruct"}, QWEN, QWEN_HEAD),
        (BLOB, {"name": "Gemma-4-E4B-It", "base_model.0.name": "Gemma 4 E4B"}, E4B, E4B_HEAD),
        (BLOB, {"name": "Meta Llama 3.1 8B Instruct"}, ("llama", 4096, 32), "SpecForge"),
        ("model.gguf", {"name": "Mine", "base_model.0.name": "Gemma 4 E4B It"}, E4B, E4B_HEAD),
        ("model.gguf", {"name": 7, "base_model.0.repo_url": "https://huggingface.co/Qwen/Qwen3-8B"}, QWEN, QWEN_HEAD),
        (BLOB, {}, E4B, E4B_HEAD),
        (BLOB, {}, OSS, OSS_HEAD),
        (BLOB, {}, ("gpt_oss", 2880, 36), None),
        (BLOB, {}, QWEN, None),
        (BLOB, {"name": "Gemma 4 E4B"}, E4B, None),
        (BLOB, {"name": "Meta Llama 3.1 8B"}, ("llama", 4096, 32), None),
        (BLOB, {"name": "DeepSeek R1 0528 Qwen3 8B"}, QWEN, None),
        (BLOB, {"name": "_q4" * 99 + "!"}, QWEN, None),
        ("Qwen/Qwen3-8B-Base", None, QWEN, None),
        ("Qwen/Qwen3-4B-Instruct-2507", None, ("qwen3", 2560, 36), None),
        ("google/gemma-4-E4B", None, E4B, None),
        ("someone/Qwen3-8B", None, ("llama", 4096, 36), None),
    ],
)
def test_a_published_head_goes_only_to_its_own_target(name, header, shape, head):
    metadata = {f"general.{key}": value for key, value in (header or {}).items()}
    checkpoint = None if header is None else SimpleNamespace(is_gguf=True, metadata=metadata)
    info = ModelInfo(name, shape[0], None, checkpoint, SimpleNamespace(layers=range(shape[2])))
    found = published_head(info, shape[1])
    assert found is None if head is None else found.endswith(head)


def test_a_blob_gets_the_head_that_its_header_calls_for(tmp_path, hub, monkeypatch):
    hub.publish(
        {path.name: path.read_bytes() for path in write_head(tmp_path / "head", "assistant_keys_as_values").iterdir()}
    )
    monkeypatch.setattr(defaults, "_HEADS", [defaults._PublishedHead("tiny-it", "gemma4", 72, MODEL)])
    assert Engine(gemma(tmp_path, "sha256-00", **{"general.name": "Other"})).draft == "lookup"
    blob = gemma(tmp_path, "sha256-11", **{"general.name": "Tiny It"})
    assert drafts_of(blob) == [MODEL] and not hub.requests
    assert Engine(blob).draft == MODEL


def test_heads_in_a_folder_must_have_the_models_name(tmp_path):
    target = gemma(tmp_path, "Tiny-it-UD-Q4_K_M.gguf")
    wanted = ["mtp-tiny-it-Q8_0.gguf", "Tiny-it-DFlash2-Q4_K_M.gguf", "eagle3-Tiny-it.gguf"]
    others = ["mtp-tiny-it-BF16.gguf", "dflash-Other-Q8_0.gguf", "Tiny-it-MTP-Q4_K_M.gguf", "mmproj-Tiny-it-F16.gguf"]
    for file in wanted + others:
        (tmp_path / file).touch()
    assert drafts_of(target) == [str(tmp_path / file) for file in wanted]
    assert drafts_of(f"{tmp_path}:{target.name}") == [f"{tmp_path}:{file}" for file in wanted]


@pytest.mark.parametrize("choice", ["", ":Q4_K_M"])
@pytest.mark.parametrize("pulls", [False, True])
def test_the_head_beside_a_model_on_the_hub_comes_first(tmp_path, hub, monkeypatch, choice, pulls):
    target, head = gemma(tmp_path / "files"), assistant(tmp_path / "files")
    hub.publish({target.name: target.read_bytes(), "mtp-gemma-F16.gguf": head, "mtp-gemma-Q8_0.gguf": head})
    monkeypatch.setattr(defaults, "published_head", lambda *args: "someone/else")
    name = f"{MODEL}:mtp-gemma-Q8_0.gguf"
    assert drafts_of(MODEL + choice) == [name, "someone/else"] and not hub.downloads
    assert (list(pull_model(MODEL + choice, with_draft=True))[1] if pulls else Engine(MODEL + choice).draft) == name
    assert hub.downloads == [target.name, "mtp-gemma-Q8_0.gguf"]
    hub.requests.clear()
    engine = Engine(MODEL + choice, tree="chain:2")
    assert engine.draft == name and not hub.requests
    assert engine.generate([1, 2, 3], SamplingParams(max_tokens=6, ignore_eos=True)).stats.drafted_tokens > 0


@pytest.mark.parametrize("head_file", ["mtp-g-Q8_0.gguf", "g-assistant-Q8_0.gguf"])
def test_a_head_that_was_downloaded_does_not_pass_for_the_model(tmp_path, hub, head_file):
    model, head = gemma(tmp_path / "files").read_bytes(), assistant(tmp_path / "files")
    hub.publish({"g-Q4_K_M.gguf": model, "g-Q8_0.gguf": model, head_file: head})
    assert Engine(MODEL).draft == f"{MODEL}:{head_file}"
    assert gguf_files(f"{MODEL}:Q8_0").parts == ["g-Q8_0.gguf"]
    with pytest.raises(SpecraceError, match="has no GGUF file for Q8_0"):
        RemovalJob([f"{MODEL}:Q8_0"])


@pytest.mark.parametrize(
    "files", [["g-IQ3_S", "g-DFlash2-Q8_0"], ["g-Q4_K_M", "g-DFlash2-Q4_K_M"], ["g-Q2_K", "h-Q8_0"]]
)
def test_a_head_is_never_the_default_model(tmp_path, files):
    model, head = gemma(tmp_path / "files").read_bytes(), assistant(tmp_path / "files")
    (folder := tmp_path / "both").mkdir()
    for name, content in zip(files, [model, head], strict=True):
        (folder / f"{name}.gguf").write_bytes(content)
    assert with_default_gguf(folder) == f"{folder}:{files[0]}.gguf"


def test_a_default_that_follows_a_refused_file_needs_no_network_once_it_is_cached(tmp_path, hub):
    hub.publish({"a-Q4_K_M.gguf": assistant(tmp_path / "files"), "g-Q8_0.gguf": gemma(tmp_path / "files").read_bytes()})
    assert list(pull_model(MODEL, with_draft=False)) == [f"{MODEL}:g-Q8_0.gguf"]
    hub.requests.clear()
    assert with_default_gguf(MODEL) == f"{MODEL}:g-Q8_0.gguf" and not hub.requests


@pytest.mark.parametrize("count", ["4", [4]], ids=repr)
def test_a_head_with_a_damaged_header_is_refused_by_name(tmp_path, count):
    (path := tmp_path / "head.gguf").write_bytes(assistant(tmp_path / "files", block_count=count))
    with pytest.raises(SpecraceError, match="block_count"):
        Engine(gemma(tmp_path / "files"), path)


@pytest.mark.parametrize("pulls", [False, True])
def test_a_head_that_does_not_fit_is_passed_over_before_its_download(tmp_path, hub, monkeypatch, caplog, pulls):
    target, head = gemma(tmp_path / "files"), assistant(tmp_path / "files", feed_forward_length=64)
    hub.publish({target.name: target.read_bytes(), "mtp-gemma.gguf": head})
    good = str(write_head(tmp_path / "head", "assistant_keys_as_values"))
    monkeypatch.setattr(defaults, "published_head", lambda *args: good)
    assert (list(pull_model(MODEL, with_draft=True))[1] if pulls else Engine(MODEL).draft) == good
    assert hub.downloads == [target.name] and "blk.0.ffn_gate.weight has the shape" in caplog.text


def test_a_whole_model_that_is_named_like_a_head_is_left_on_the_hub(tmp_path, hub, caplog):
    names = ["My-Assistant-Q4_K_M.gguf", "My-Assistant-Q8_0.gguf", "Other-Assistant-Q6_K.gguf"]
    hub.publish(dict.fromkeys(names, gemma(tmp_path / "files").read_bytes()))
    assert drafts_of(MODEL) == [f"{MODEL}:{names[2]}"]
    assert len(list(pull_model(MODEL, with_draft=True))) == 1 and Engine(MODEL).draft == "lookup"
    assert hub.downloads == names[:1] and caplog.text.count("is a whole model") == 2


def test_an_mtp_head_lies_in_the_model_or_beside_it(tmp_path, hub, monkeypatch):
    whole, _ = write_pair(tmp_path / "whole", "mtp_gguf")
    write_family_gguf(bare := tmp_path / "bare.gguf", "qwen3_5", mtp_num_hidden_layers=0)
    head = split_off_mtp_head(whole, tmp_path / "head.gguf")
    hub.publish({"m-Q8_0.gguf": whole.read_bytes(), "m-Q4_0.gguf": bare.read_bytes(), "mtp-m.gguf": head.read_bytes()})
    monkeypatch.setattr(defaults, "small_sibling", lambda *args, chats: "someone/else")
    assert drafts_of(f"{MODEL}:Q4_0") == [f"{MODEL}:mtp-m.gguf", "someone/else"]
    assert list(pull_model(f"{MODEL}:Q8_0", with_draft=True)) == [f"{MODEL}:Q8_0"]
    assert Engine(f"{MODEL}:Q8_0").draft == "mtp" and hub.downloads == ["m-Q8_0.gguf"]
    assert Engine(f"{MODEL}:Q4_0").draft == f"{MODEL}:mtp-m.gguf"
    assert Engine(f"{MODEL}:Q4_0", rule="rejection").draft == "lookup"
