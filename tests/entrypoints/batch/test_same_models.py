"""A resumed job never mixes the replies of different models, whatever kind of name they have."""

import json
import shutil
from pathlib import Path

import pytest
from huggingface_hub import constants
from support.adapters import write_adapter
from support.gguf_models import write_gguf
from support.head_checkpoints import write_pair
from support.tiny import LETTERS, random_values, write_model, write_safetensors, write_tokenizer

from specrace.engine.core import EngineCore


def change_a_byte(file, place=-1):
    data = bytearray(Path(file).read_bytes())
    data[place] ^= 1
    Path(file).write_bytes(data)


def check_binds(job, flags, file, option="--model"):
    """The job is refused while `file` is changed, and resumes once it is as it was."""
    assert job.run(*flags).status == 0
    job.forget_last_reply()
    change_a_byte(file, -4)
    assert f"{option} had other files" in job.refusal(*flags)
    change_a_byte(file, -4)
    assert job.run(*flags).status == 0


@pytest.mark.parametrize("name", ["models", "models:F32", "models/split-F32-00001-of-00003.gguf"])
def test_a_later_part_of_a_split_gguf(job, name):
    Path("models").mkdir()
    write_gguf(Path("models/split-F32.gguf"), writer={"split_max_tensors": 8})
    check_binds(job, ["--model", name], "models/split-F32-00003-of-00003.gguf")


def test_a_folder_may_move_and_gain_other_files(job):
    Path("models").mkdir()
    write_gguf(Path("models/tiny-F32.gguf"))
    job.run("--model", "models:F32")
    job.forget_last_reply()
    write_gguf(Path("models").rename("moved") / "tiny-F16.gguf", "F16")
    assert job.run("--model", "moved:F32").status == 0
    assert '--model was "models:F32", not "moved:F16"' in job.refusal("--model", "moved:F16")


def test_one_weight_in_the_middle_of_a_large_file(job):
    weights = write_model(Path("model"), intermediate_size=8192) / "model.safetensors"
    job.run("--model", "model")
    change_a_byte(weights, weights.stat().st_size // 256 * 128 + 5000)  # between two of version 1's samples
    assert "--model had other files" in job.refusal("--model", "model")


@pytest.mark.parametrize("file", ["adapter/adapter_model.safetensors", "base/model.safetensors"])
def test_an_adapter_and_its_base(job, file):
    base, module = write_model(Path("base").absolute()), "base_model.model.model.layers.0.self_attn.q_proj"
    config = {"peft_type": "LORA", "r": 2, "target_modules": ["q_proj"], "base_model_name_or_path": str(base)}
    Path("adapter").mkdir()
    Path("adapter/adapter_config.json").write_text(json.dumps(config))
    tensors = {f"{module}.lora_A.weight": random_values((2, 48), 1), f"{module}.lora_B.weight": random_values((48, 2))}
    write_safetensors(Path("adapter/adapter_model.safetensors"), tensors, "F32")
    check_binds(job, ["--model", "adapter"], file)


@pytest.mark.parametrize("option", ["model", "draft"])
def test_replies_from_before_adapters_were_merged(job, option):
    """Version 0.1.0 ran the base weights alone, and its rows have no digests of all files."""
    folder = write_adapter(write_model(Path("tuned")), "tuned")
    flags = f"--{option}", folder, "--rule", "rejection"
    assert job.run(*flags).status == 0
    rows = list(job.rows().values())
    for row in rows:
        row["settings"] = {name: value for name, value in row["settings"].items() if "_files_" not in name}
    job.output.write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert job.run(*flags).status == 0  # a finished job has nothing to mix
    job.forget_last_reply()
    status, err = job.run(*flags)
    assert (status, len(job.rows())) == (1, 4) and f"ignored the LoRA adapter of --{option}" in err


def test_the_draft_counts_only_where_it_changes_texts(job):
    flags = "--draft", write_model(Path("draft"), blur=0.1), "--tree", "chain:2"
    check_binds(job, [*flags, "--rule", "rejection"], "draft/model.safetensors", "--draft")
    job.output.unlink()
    job.run(*flags)
    change_a_byte("draft/model.safetensors")
    assert job.run(*flags).status == 0


def test_a_corpus_counts_by_its_text(job):
    Path("notes").mkdir()
    Path("notes/a.txt").write_text("some words to copy")
    flags = "--draft", "corpus:notes", "--rule", "rejection"
    check_binds(job, flags, "notes/a.txt", "--draft")
    job.forget_last_reply()
    Path("notes/adapter_model.safetensors").write_bytes(bytes(99))
    Path("notes").rename("moved")
    assert job.run("--draft", "corpus:moved", "--rule", "rejection").status == 0


@pytest.mark.parametrize("kind", ["eagle3_specforge", "medusa"])
def test_a_head_counts_by_its_weights_even_in_a_pickle(job, kind):
    torch = pytest.importorskip("torch")
    from safetensors.torch import load_file

    target, head = write_pair(Path("pair").absolute(), kind)
    for stored in Path(head).glob("*.safetensors"):
        torch.save(load_file(stored), stored.with_name("pytorch_model.bin"))
        stored.unlink()
    (pickle,) = (file for file in Path(head).iterdir() if file.suffix in (".bin", ".pt"))
    check_binds(job, ["--model", target, "--draft", head, "--rule", "rejection"], pickle, "--draft")


def test_the_number_of_layers_counts_and_a_folder_of_that_name_does_not(job):
    flags = "--model", write_model(Path("model"), num_hidden_layers=3), "--rule", "rejection"
    write_model(Path("layers"))
    assert job.run(*flags, "--draft", "layers:1").status == 0
    job.forget_last_reply()
    assert '--draft was "layers:1", not "layers:2"' in job.refusal(*flags, "--draft", "layers:2")


@pytest.mark.parametrize("file", ["vocab.json", "merges.txt"])
def test_the_vocabulary_of_a_model_without_tokenizer_json(job, file):
    pytest.importorskip("transformers", reason="there is no torch for Intel Macs")
    model = write_model(Path("model"))
    (model / "tokenizer.json").unlink()
    (model / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    (model / "vocab.json").write_text(
        json.dumps({text: id for id, text in enumerate(["<|endoftext|>", *"abcde", "ab"])})
    )
    (model / "merges.txt").write_text("#version: 0.2\na b\n")
    check_binds(job, ["--model", "model", "--raw", "--backend", "transformers"], model / file)


def test_a_rule_of_ones_own(job):
    shutil.copy(Path(__file__).parents[3] / "examples" / "own_rule.py", "rule.py")
    name = Path("rule.py").read_text().partition("\nclass ")[2].partition("(")[0]
    check_binds(job, ["--rule", f"rule.py:{name}", "--draft", "self", "--tree", "chain:2"], "rule.py", "--rule")


@pytest.mark.parametrize("padding", ["", "x" * 200], ids=["short", "long"])
@pytest.mark.parametrize("flag", ["--rule", "--draft", "--tree"])
def test_the_name_and_the_arguments_of_ones_own_code(job, flag, padding):
    made = {"--rule": "'rejection'", "--draft": "'lookup'", "--tree": "[(1,)]"}[flag]
    for file in "own.py", "moved.py":
        Path(file).write_text(f"def one(n, note):\n    return {made}\nother = one\n")
    flags = [] if flag == "--rule" else ["--rule", "rejection"]
    flags += [] if flag == "--draft" else ["--draft", "lookup"]
    flags, given = [*flags, flag], f"own.py:one(n=1, note='{padding}')"
    assert job.run(*flags, given).status == 0
    job.forget_last_reply()
    for changed in given.replace("n=1", "n=2"), given.replace("one", "other"):
        assert f"{flag} was " in job.refusal(*flags, changed)
    assert job.run(*flags, given if padding else 'moved.py:one(note="",n=1)').status == 0


@pytest.fixture
def cache_revision(job, monkeypatch):
    """Put a revision of owner/model in the hub's cache, as `hf download` would."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(Path("cache").absolute()))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def cache_revision(commit, **changes):
        model = Path("cache/models--owner--model")
        snapshot = write_model(model / "snapshots" / commit, generation={}, **changes)
        (model / "refs").mkdir(exist_ok=True)
        (model / "refs" / "main").write_text(commit)
        return snapshot

    return cache_revision


def test_a_new_revision_on_the_hub(job, cache_revision):
    cache_revision("a")
    job.run("--model", "owner/model")
    job.forget_last_reply()
    cache_revision("b", seed=1)
    assert "--model had other files" in job.refusal("--model", "owner/model")
    cache_revision("c")  # as when only its model card is new
    assert job.run("--model", "owner/model").status == 0

    shutil.rmtree("cache")
    assert job.run("--model", "owner/model") == (0, "out.jsonl is complete: 5 answered, 0 failed\n")


def test_a_revision_that_arrives_only_with_loading(job, cache_revision, monkeypatch):
    load, revisions = EngineCore.load, iter([("a", 0), ("b", 1)])

    def download_and_load(*args, **options):
        commit, seed = next(revisions)
        cache_revision(commit, seed=seed)
        return load(*args, **options)

    monkeypatch.setattr(EngineCore, "load", download_and_load)
    assert job.run("--model", "owner/model").status == 0
    job.forget_last_reply()
    shutil.rmtree("cache")
    status, err = job.run("--model", "owner/model")
    assert (status, len(job.rows())) == (1, 4) and "--model had other files" in err


def test_a_tokenizer_from_the_hub(job, cache_revision):
    cache_revision("a")
    job.run("--tokenizer", "owner/model")
    job.forget_last_reply()
    cache_revision("b", seed=1)  # the weights beside it are not used
    assert job.run("--tokenizer", "owner/model").status == 0
    write_tokenizer(cache_revision("c"), LETTERS[::-1])
    assert "--tokenizer had other files" in job.refusal("--tokenizer", "owner/model")


def test_weights_that_change_while_they_load(job, monkeypatch):
    load, model = EngineCore.load, write_model(Path("model"))
    monkeypatch.setattr(
        EngineCore, "load", lambda *args, **options: (load(*args, **options), write_model(model, seed=1))[0]
    )
    status, err = job.run("--model", "model")
    assert (status, job.rows()) == (1, {}) and "changed while the job started" in err


SMALL_CACHE, LONG_REPLIES = ("--cache-gb", 6e-5), ("--max-tokens", 200, "--ignore-eos")


@pytest.mark.parametrize(("before", "after"), [(SMALL_CACHE, ()), ((), SMALL_CACHE)])
def test_a_cache_that_cuts_replies_counts(job, before, after):
    assert job.run(*LONG_REPLIES, *before).status == 0
    assert (len(job.rows()[0]["token_ids"]) < 200) == bool(before)
    job.forget_last_reply()
    status, err = job.run(*LONG_REPLIES, *after)
    assert (status, len(job.rows())) == (1, 4) and "--cache-gb was" in err
    assert job.run(*LONG_REPLIES, *before).status == 0


def test_a_cache_that_cuts_no_reply_may_change(job):
    for flags in SMALL_CACHE, ("--cache-gb", 1), ():
        assert job.run(*flags).status == 0
        job.forget_last_reply()
