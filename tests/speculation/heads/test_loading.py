"""Finding heads, fitting them to their targets, and reading their files."""

import logging
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
from support.family_gguf import write_family_gguf
from support.family_models import write_family
from support.head_checkpoints import PICKLED, head_tensors, write_head, write_pair
from support.head_configs import TARGETS
from support.hub import MODEL, running_hub
from support.tiny import CONFIG, random_tensors, write_model

from specrace import Engine, SamplingParams, SpecraceError
from specrace.engine.api import core_of
from specrace.entrypoints.batch.fingerprints import fingerprints

PARAMS = SamplingParams(seed=1, temperature=2, max_tokens=30, ignore_eos=True)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with running_hub(tmp_path, monkeypatch) as hub:
        yield hub


def drafts(engine):
    return engine.generate([1, 2, 3], PARAMS).stats.drafted_tokens > 0


def heads_of(engine):
    return core_of(engine).models.heads


@pytest.mark.parametrize("kind", ["mtp", "mtp_moe_gguf"])
def test_auto_finds_the_head_in_the_target_and_says_so(tmp_path, caplog, kind):
    target, _ = write_pair(tmp_path, kind)
    with caplog.at_level(logging.INFO, "specrace"):
        engine = Engine(target, tree="chain:2")
    assert engine.draft == "mtp" and drafts(engine) and "Drafting with the model's own MTP head" in caplog.text
    assert Engine(target, rule="rejection").draft == "lookup"  # Under this rule, another draft would change the text.


def test_a_target_without_a_head(tmp_path):
    write_family_gguf(file := tmp_path / "model.gguf", "qwen3_5_text")
    for target in file, write_family(tmp_path / "qwen", "qwen3_5_text"), write_model(tmp_path / "llama"):
        assert Engine(target).draft == "lookup"
        with pytest.raises(SpecraceError, match="draft mtp needs a Qwen3"):
            Engine(target, "MTP")


@pytest.mark.parametrize("fits", [True, False])
def test_auto_takes_a_published_head_or_goes_on_without(tmp_path, hub, monkeypatch, caplog, fits):
    target, _ = write_pair(tmp_path, "eagle3_specforge", **({} if fits else {"hidden_size": 48}))
    hub.publish({path.name: path.read_bytes() for path in (tmp_path / "head").iterdir()})
    monkeypatch.setattr("specrace.speculation.defaults.published_head", lambda *args: MODEL)
    assert Engine(target).draft == (MODEL if fits else "lookup")
    assert ("model.safetensors" in hub.downloads, "hidden size is 48, not 72" in caplog.text) == (fits, not fits)


@pytest.mark.parametrize(
    ("kind", "changes", "reason"),
    [
        ("eagle3_specforge", {"vocab_size": 99}, "whose vocabulary is 99, not 77"),
        ("eagle3_specforge", {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 5, 10]}}, "target of 10 layers"),
        (
            "eagle3_specforge",
            {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 5]}},
            r"fc\.weight has the shape",
        ),
        ("eagle3_specforge", {"fc_norm": True}, r"lacks the tensor fc_norm\.0\.weight"),
        ("eagle3_specforge_fc_norm", {"fc_norm": False}, r"has the tensor fc_norm\.0\.weight"),
        ("eagle3_speculators", {"speculators_model_type": "peagle"}, "its method, peagle, is unsupported"),
        ("eagle3_deepspec", {"model_type": "gemma4_text"}, "model_type"),
        ("dflash", {"num_target_layers": 36}, "number of layers is 36, not 10"),
        ("dflash", {"dflash_config": {}}, "mask_token_id"),
        ("dflash", {"block_size": 10**9}, "block_size"),
        ("dflash", {"architectures": ["DFlash2DraftModel"]}, "selector_rank"),
        ("dflash2_sliding_gguf", {"conv_group_size": 7}, "conv_group_size .*a divisor of the hidden size"),
        ("dflash2_sliding_gguf", {"conv_kernel_size": 2}, r"blk\.0\.attn_conv_base has the shape"),
        ("dflash2_sliding_gguf", {"selector_top_k": 0}, "selector_top_k"),
        ("dflash_sliding_gguf", {"target_layers": 3}, "target_layers .*a list of layers"),
        ("dflash_sliding_gguf", {"attention.sliding_window_pattern": None}, "sliding_window_pattern"),
        ("dflash_sliding_gguf", {"hidden_activation": "gelu"}, r"unsupported setting dflash\.hidden_activation"),
        ("eagle3_speculators_gguf", {"target_hidden_size": 96}, "hidden size is 96, not 72"),
        ("eagle3_speculators_gguf", {"target_layers": None}, r"lacks the setting eagle3\.target_layers"),
        ("assistant_keys_as_values_gguf", {"embedding_length_out": 96}, "hidden size is 96, not 72"),
        ("dflash_speculators", {"aux_hidden_state_layer_ids": [1, 4, 10]}, "without the last layer's output"),
        ("dspark", {"markov_head_type": "rnn"}, "markov_head_type"),
        ("assistant", {"backbone_hidden_size": 96}, "hidden size is 96, not 72"),
        ("pard", {"spd_type": "pard2"}, "pard2, is unsupported"),
        ("pard", {"pard_token": 999}, "pard_token"),
    ],
)
def test_a_head_that_does_not_fit_is_refused_with_the_reason(tmp_path, kind, changes, reason):
    with pytest.raises(SpecraceError, match=reason):
        Engine(*write_pair(tmp_path, kind, **changes))


@pytest.mark.parametrize("name", ["mtp", "layers:2", "corpus:x", "one-layer"])
def test_a_models_folder_stays_a_model_whatever_its_name(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    draft = write_model(tmp_path / name, num_hidden_layers=1)
    models = core_of(Engine(write_model(tmp_path / "target", num_hidden_layers=4), name)).models
    assert [each.num_layers for each in models.draft_models] == [1]
    assert fingerprints({"draft": name}) == fingerprints({"draft": str(draft)}) != {}


@pytest.mark.parametrize(("option", "value"), [("draft_backend", "native"), ("draft_device", "cpu")])
def test_a_head_cannot_be_placed_apart_from_its_target(tmp_path, option, value):
    target, _ = write_pair(tmp_path / "mtp", "mtp")
    for pair in (target, "mtp+lookup"), (target, "layers:1"), write_pair(tmp_path, "dflash"):
        with pytest.raises(SpecraceError, match=f"runs on the target's back end and device; drop {option}"):
            Engine(*pair, **{option: value})
    assert Engine(target, **{option: value}).draft == "lookup"
    assert heads_of(Engine(target, f"mtp+{target}", **{option: value}))  # The option is for the model.


def test_a_head_that_is_too_big_for_memory(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("specrace.backends.native.head_ops.free_bytes", lambda *_: 1000)
    with pytest.raises(SpecraceError, match=r"head cannot draft for .*out of memory for its weights"):
        Engine(*write_pair(tmp_path, "dflash"))
    assert Engine(write_pair(tmp_path / "mtp", "mtp")[0]).draft == "lookup" and "out of memory" in caplog.text


def test_auto_takes_the_sibling_if_the_head_fails(tmp_path, monkeypatch, caplog):
    target, head = write_pair(tmp_path, "dflash", num_target_layers=36)
    monkeypatch.setattr("specrace.speculation.defaults.published_head", lambda *args: head)
    monkeypatch.setattr("specrace.speculation.defaults.small_sibling", lambda *args, chats: str(target))
    assert Engine(target).draft == str(target)
    assert f"Trying {target} in place of {head}: " in caplog.text and "name a small model" not in caplog.text


@pytest.mark.parametrize("kind", ["model", "gguf", "head", "gguf head"])
def test_a_cached_draft_starts_without_any_request(tmp_path, hub, kind):
    target, head = write_pair(tmp_path, "dflash")
    (tmp_path / "gguf").mkdir()
    write_family_gguf(tmp_path / "gguf/model-Q8_0.gguf", "qwen3_5_text")
    write_head(tmp_path / "gguf head", "dflash2_sliding_gguf")
    folder = {"model": target, "head": Path(head)}.get(kind, tmp_path / kind)
    hub.publish({path.name: path.read_bytes() for path in folder.iterdir()})
    Engine(target, MODEL)
    hub.requests.clear()
    assert drafts(Engine(target, MODEL, tree="chain:2")) and not hub.requests


def test_an_mtp_head_of_another_model_is_refused(tmp_path):
    _, head = write_pair(tmp_path, "mtp_gguf_apart")
    with pytest.raises(SpecraceError, match=r"head\.gguf cannot draft for .*number of layers is 4, not 10"):
        Engine(write_model(tmp_path / "llama", **TARGETS["llama"]), head)


def test_an_assistant_needs_a_gemma(tmp_path):
    _, head = write_pair(tmp_path, "assistant")
    with pytest.raises(SpecraceError, match="needs a Gemma 4"):
        Engine(write_model(tmp_path / "llama", **TARGETS["llama"]), head)


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (lambda tensors: tensors.pop("d2t"), "lacks the tensor d2t"),
        (lambda tensors: tensors.update(d2t=tensors["d2t"] + 50), "tokens that the target does not have"),
        (lambda tensors: tensors.update(d2t=np.float32(tensors["d2t"])), "not as integers"),
    ],
)
def test_a_bad_list_of_tokens(tmp_path, edit, reason):
    with pytest.raises(SpecraceError, match=reason):
        Engine(*write_pair(tmp_path, "eagle3_specforge", edit=edit))


def test_heads_run_at_q8_and_share_copies_of_the_targets_matrices(tmp_path):
    targets = random_tensors(CONFIG | TARGETS["qwen3"])
    embedding = np.float32(targets["model.embed_tokens.weight"])
    copies = {"embed_tokens.weight": embedding, "lm_head.weight": np.float32(targets.get("lm_head.weight", embedding))}
    (own,) = heads_of(Engine(*write_pair(tmp_path / "own", "dspark")))
    (shared,) = heads_of(
        Engine(*write_pair(tmp_path / "shared", "dspark", edit=lambda tensors: tensors.update(copies)))
    )
    num_weights = sum(each.size for each in head_tensors("dspark").values() if each.ndim == 2)
    assert own.weight_bytes == pytest.approx(1.0625 * num_weights, rel=0.01)
    assert own.weight_bytes - shared.weight_bytes == pytest.approx(1.0625 * 2 * embedding.size, abs=2)


@pytest.mark.parametrize("count", ["0", "2", "-1", "one", "", "9" * 5000])
def test_an_early_exit_needs_fewer_layers_than_the_target_has(tmp_path, count):
    with pytest.raises(SpecraceError, match="N in draft layers:N"):
        Engine(write_model(tmp_path, num_hidden_layers=2), f"layers:{count}")


def test_an_early_exit_is_the_model_with_fewer_layers(tmp_path):
    def keep_two(tensors):
        tensors.update({name: each for name, each in whole.items() if name in tensors})

    whole = random_tensors(CONFIG | {"num_hidden_layers": 4})
    target = write_model(tmp_path / "target", num_hidden_layers=4)
    short = write_model(tmp_path / "short", num_hidden_layers=2, edit=keep_two)
    engines = (Engine(target, draft, rule="rejection", draft_weights="stored") for draft in ("Layers:2", short))
    early, separate = (engine.generate([1, 2, 3], PARAMS) for engine in engines)
    assert early.token_ids == separate.token_ids and early.stats.accepted_tokens == separate.stats.accepted_tokens > 0


class TestPickles:
    @pytest.fixture(autouse=True)
    def torch(self):
        return pytest.importorskip("torch")

    @pytest.mark.parametrize("kind", PICKLED)
    def test_a_pickle_is_converted_once_and_then_needs_no_hub(self, tmp_path, hub, monkeypatch, torch, kind):
        target, _ = write_pair(tmp_path, kind)
        hub.publish({path.name: path.read_bytes() for path in (tmp_path / "head").iterdir()})
        assert drafts(Engine(target, MODEL, tree="chain:2"))
        hub.stop()
        monkeypatch.setattr(torch, "load", None)
        assert drafts(Engine(target, MODEL, tree="chain:2"))

    def test_a_changed_pickle_is_converted_again(self, tmp_path):
        Engine(*write_pair(tmp_path, "eagle3"))
        with pytest.raises(SpecraceError, match=r"lacks the tensor fc\.weight"):
            Engine(*write_pair(tmp_path, "eagle3", edit=lambda tensors: tensors.pop("fc.weight")))

    @pytest.mark.parametrize("blocked", ["specrace", "specrace/heads/1"])
    def test_a_file_in_the_place_of_the_folder_for_copies(self, tmp_path, monkeypatch, blocked):
        monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "assets"))
        (file := tmp_path / "assets" / blocked).parent.mkdir(parents=True)
        file.touch()
        with pytest.raises(SpecraceError, match=r"cannot convert .*assets.*set HF_HOME"):
            Engine(*write_pair(tmp_path, "eagle3"))

    def test_a_pickles_code_is_not_run(self, tmp_path):
        class MakesFolder:
            def __reduce__(self):
                return os.mkdir, (str(tmp_path / "made"),)

        pair = write_pair(tmp_path, "eagle3")
        (tmp_path / "head/pytorch_model.bin").write_bytes(pickle.dumps({"fc.weight": MakesFolder()}, protocol=2))
        with pytest.raises(SpecraceError, match="objects other than tensors"):
            Engine(*pair)
        assert not (tmp_path / "made").exists()

    @pytest.mark.parametrize(
        ("change", "reason"),
        [
            (lambda data: data[: len(data) // 2], "damaged"),
            (lambda data: b"", "damaged"),
            (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ],
    )
    def test_a_damaged_pickle(self, tmp_path, change, reason):
        pair, file = write_pair(tmp_path, "eagle3"), tmp_path / "head/pytorch_model.bin"
        file.write_bytes(change(file.read_bytes()))
        with pytest.raises(SpecraceError, match=reason):
            Engine(*pair)

    def test_a_target_is_never_read_from_a_pickle(self, tmp_path):
        with pytest.raises(SpecraceError, match="only pickle weights"):
            Engine(write_pair(tmp_path, "eagle3")[1], "none")
