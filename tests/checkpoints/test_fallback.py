"""With backend auto, files that only transformers can read run on it, though their family has native kernels."""

import json

import pytest
from support.engines import pretend_gpu
from support.family_models import write_family
from support.hub import MODEL
from support.tiny import LETTERS, write_model, write_tokenizer

from specrace import Engine, SamplingParams, SpecraceError
from specrace.engine.api import core_of
from specrace.engine.loading import pull_model

families = pytest.importorskip("support.families", reason="there is no torch for Intel Macs")

PROMPT, GREEDY = [5, 6, 7], SamplingParams(temperature=0, max_tokens=4, ignore_eos=True)


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    pretend_gpu(monkeypatch, False)


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    """Its experts have the names that they have in memory, as some trainers save them."""
    folder = tmp_path_factory.mktemp("mixtral")
    families.tiny_model("mixtral").save_pretrained(folder, save_original_format=False)
    write_tokenizer(folder)
    return folder


def assert_runs_on_transformers(engine, family):
    assert type(core_of(engine).target.backend).__name__ == "TransformersBackend"
    assert engine.generate(PROMPT, GREEDY).token_ids == families.greedy_tokens(families.tiny_model(family), PROMPT, 4)


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "qwen3-moe"])
def test_a_folder_without_tokenizer_json(tmp_path, caplog, family):
    families.tiny_model(family).save_pretrained(tmp_path)
    (tmp_path / "vocab.json").write_text(json.dumps({token: n for n, token in enumerate(["<|endoftext|>", *LETTERS])}))
    (tmp_path / "merges.txt").write_text("#version: 0.2\n")
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "GPT2Tokenizer"}))
    assert_runs_on_transformers(Engine(tmp_path, "none"), family)
    assert "has no tokenizer.json" in caplog.text


def test_tensors_with_other_names_in_a_target_or_a_draft(mixtral, tmp_path):
    assert_runs_on_transformers(Engine(mixtral, "none"), "mixtral")
    engine = Engine(write_model(tmp_path), mixtral, tree="chain:2")
    assert engine.generate(PROMPT, GREEDY).stats.drafted_tokens > 0


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3"])
def test_a_popular_family_whose_tensors_lack_their_prefix(tmp_path, family):
    from safetensors.torch import save_file

    (model := families.tiny_model(family)).save_pretrained(tmp_path)
    write_tokenizer(tmp_path)
    tensors = {name.removeprefix("model."): values for name, values in model.state_dict().items()}
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    assert_runs_on_transformers(Engine(tmp_path, "none"), family)


def test_tensors_that_are_seen_only_after_the_download(mixtral, hub):
    hub.publish({path.name: path.read_bytes() for path in mixtral.iterdir()})
    assert_runs_on_transformers(Engine(MODEL, "none"), "mixtral")
    assert hub.downloads.count("model.safetensors") == 1


@pytest.mark.parametrize(
    "options",
    [{"backend": "native"}, {"weights": "q8"}, {"cache_dir": "cache"}, {"draft": "self"}, {"draft": "layers:1"}],
)
@pytest.mark.parametrize("is_on_hub", [False, True])
def test_an_option_for_the_native_back_end_keeps_its_error(mixtral, hub, monkeypatch, options, is_on_hub):
    hub.publish({path.name: path.read_bytes() for path in mixtral.iterdir()})
    monkeypatch.delattr("specrace.backends.transformers.torch_loader.NamedModelLoader.load")
    with pytest.raises(SpecraceError, match=r"lacks the tensor .*block_sparse_moe"):
        Engine(MODEL if is_on_hub else mixtral, **{"draft": "none"} | options)


def truncate(file):
    file.write_bytes(file.read_bytes()[:-100])


@pytest.mark.parametrize(
    ("changes", "truncated", "cause"),
    [
        ({}, "model.safetensors", "is truncated or corrupt"),
        ({}, "tokenizer.json", r"tokenizer\.json"),
        ({"edit": lambda tensors: tensors.pop("model.norm.weight")}, None, "lacks the tensor model.norm.weight"),
        ({"edit": lambda tensors: tensors.update(extra=[1.0])}, None, "has the tensor extra"),
        ({"edit": lambda tensors: tensors.update({"model.norm.weight": [1.0]})}, None, "has the shape"),
    ],
)
def test_a_damaged_model_never_reaches_transformers(tmp_path, monkeypatch, changes, truncated, cause):
    monkeypatch.delattr("specrace.backends.transformers.open_loader")
    write_model(tmp_path, **changes)
    if truncated:
        truncate(tmp_path / truncated)
    with pytest.raises(SpecraceError, match=cause):
        list(pull_model(str(tmp_path), with_draft=False))
    with pytest.raises(SpecraceError, match=cause):
        Engine(tmp_path, "self")


def test_a_truncated_model_of_another_family_is_not_ready(tmp_path):
    families.tiny_model("gpt2").save_pretrained(tmp_path)
    write_tokenizer(tmp_path)
    truncate(tmp_path / "model.safetensors")
    with pytest.raises(SpecraceError, match="is truncated or corrupt"):
        list(pull_model(str(tmp_path), with_draft=False))


@pytest.mark.parametrize("backend", ["auto", "transformers"])
def test_a_mistyped_tokenizer_never_reaches_transformers(mixtral, monkeypatch, backend):
    monkeypatch.delattr("specrace.backends.transformers.open_loader")
    with pytest.raises(SpecraceError, match="nope"):
        Engine(mixtral, "none", tokenizer=mixtral / "nope", backend=backend)


def test_running_out_of_memory_in_transformers_is_reported(mixtral, monkeypatch):
    def fail(*args, **options):
        raise MemoryError

    monkeypatch.setattr("transformers.AutoModelForCausalLM.from_pretrained", fail)
    with pytest.raises(SpecraceError, match="out of memory while loading"):
        Engine(mixtral, "none")


def test_a_model_that_both_refuse_keeps_the_native_error(tmp_path):
    families.tiny_model("phi3").save_pretrained(tmp_path)
    with pytest.raises(SpecraceError, match=r"has no tokenizer\.json"):
        Engine(tmp_path, "none")


@pytest.mark.parametrize("name", ["mistral3", "mistral3_ministral3"])
def test_mistral_3_runs_where_a_gpu_means_transformers(tmp_path, monkeypatch, name):
    from support.family_reference import reference_model

    reference_model(write_family(tmp_path / "text", name)).save_pretrained(tmp_path)  # This adds a vision tower.
    write_tokenizer(tmp_path)
    expected = Engine(tmp_path, "none").generate(PROMPT, GREEDY).token_ids
    pretend_gpu(monkeypatch, True)
    engine = Engine(tmp_path, tmp_path, tree="fanout:2x2")
    assert type(core_of(engine).target.backend).__name__ == "TransformersBackend"
    done = engine.generate(PROMPT, GREEDY)
    assert done.token_ids == expected
    assert done.stats.accepted_tokens > 0
