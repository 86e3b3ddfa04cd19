"""Which back end a model gets, and the options that place it."""

import json
import subprocess
import sys

import pytest
import torch
from support.engines import pretend_gpu
from support.families import tiny_model
from support.tiny import write_model, write_tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer

from specrace import Engine, SamplingParams, SpecraceError
from specrace.backends.native.native_backend import NativeBackend
from specrace.backends.transformers.torch_backend import TransformersBackend
from specrace.engine.api import core_of
from specrace.entrypoints.cli import app

PARAMS = SamplingParams(temperature=0.8, seed=1, max_tokens=20, ignore_eos=True)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("llama"), dtype="F32")


@pytest.fixture(scope="module")
def bloom(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bloom")
    tiny_model("bloom").save_pretrained(folder)
    write_tokenizer(folder)
    return folder


@pytest.fixture
def no_gpu(monkeypatch):
    pretend_gpu(monkeypatch, False)


def backends(engine):
    return type(core_of(engine).target.backend), type(next(iter(core_of(engine).models.draft_models), None))


@pytest.mark.usefixtures("no_gpu")
def test_auto_takes_native_where_it_can_and_the_two_models_may_differ(llama, bloom):
    plain = Engine(llama, "none").generate("hello", PARAMS).token_ids
    native, on_torch = NativeBackend, TransformersBackend
    for draft, options, expected in [
        (llama, {}, (native, native)),
        (bloom, {}, (native, on_torch)),
        (llama, {"backend": "transformers"}, (on_torch, on_torch)),
        (llama, {"dtype": torch.float32, "draft_backend": "native"}, (on_torch, native)),
        (llama, {"backend": "native", "draft_backend": "transformers", "dtype": "bf16"}, (native, on_torch)),
    ]:
        engine = Engine(llama, draft, tree="chain:3", **options)
        assert backends(engine) == expected and engine.generate("hello", PARAMS).token_ids == plain
    assert backends(Engine(bloom, llama)) == (on_torch, native)


def test_auto_takes_transformers_for_a_gpu_unless_the_cpu_is_asked_for(llama, monkeypatch):
    pretend_gpu(monkeypatch, True)
    assert backends(Engine(llama, llama)) == (TransformersBackend, TransformersBackend)
    assert backends(Engine(llama, llama, device="cpu")) == (NativeBackend, NativeBackend)
    assert backends(Engine(llama, "none", weights="q8"))[0] is NativeBackend


def test_devices_and_dtypes_are_honoured(llama, device):
    engine = Engine(
        llama, llama, tree="chain:3", backend="transformers", device=device, draft_device="cpu", dtype="bfloat16"
    )
    target, draft = (
        each._model for each in (core_of(engine).target.backend, next(iter(core_of(engine).models.draft_models), None))
    )
    assert (target.device.type, draft.device.type, target.dtype) == (device, "cpu", torch.bfloat16)
    assert engine.generate("hello", PARAMS).stats.accepted_tokens


def test_a_device_map_may_leave_layers_on_the_disk(llama, tmp_path):
    places = dict.fromkeys(["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
    engine = Engine(llama, llama, device_map=places | {"model.layers.1": "disk"}, tree="dynamic:6")
    assert core_of(engine).target.backend._model.module.model.layers[1].mlp.up_proj.weight.is_meta
    expected = Engine(llama, "none").generate("hello", PARAMS).token_ids
    assert engine.generate("hello", PARAMS).token_ids == expected
    assert Engine(llama, llama, tree="chain:3", device_map="auto").generate("hello", PARAMS).token_ids == expected


def test_a_loaded_model_finds_its_tokenizer_or_takes_one(llama):
    expected, model = Engine(llama, "none").generate("hello", PARAMS).text, AutoModelForCausalLM.from_pretrained(llama)
    assert Engine(model, "none").generate("hello", PARAMS).text == expected
    model.name_or_path = ""
    with pytest.raises(SpecraceError, match="came without a tokenizer"):
        Engine(model, "none").generate("hello", PARAMS)
    for tokenizer in (llama, AutoTokenizer.from_pretrained(llama)):
        assert Engine(model, llama, tokenizer=tokenizer).generate("hello", PARAMS).text == expected


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"backend": "native", "dtype": "float16"}, "backend native was asked for, but dtype needs"),
        ({"backend": "transformers", "weights": "q8"}, "weights q8 needs the native or the gpu back end"),
        ({"backend": "transformers", "draft": "self"}, "only the native and gpu back ends"),
        ({"device": "tpu"}, "device is 'tpu'"),
        ({"device": "cuda:99"}, "device is 'cuda:99'"),
        ({"draft_device": "gpu", "draft": "model"}, "device is 'gpu'"),
        ({"dtype": "int8"}, "dtype is 'int8'"),
        ({"device": "cpu", "device_map": "auto"}, "device_map is 'auto'"),
        ({"device_map": "everywhere"}, "transformers cannot load"),
        ({"compile": "yes"}, "compile is 'yes'"),
        ({"tokenizer": 5}, "tokenizer is 5"),
        ({"model": torch.nn.Linear(2, 2)}, "Linear is not a causal language model"),
        ({"model": tiny_model("llama"), "dtype": "float16"}, "stays where and as it is"),
        ({"draft": tiny_model("llama"), "draft_device": "cpu"}, "a loaded draft stays where it is"),
        ({"model": tiny_model("llama"), "backend": "native"}, "a loaded model needs transformers"),
    ],
)
def test_options_that_do_not_fit_are_refused(llama, options, cause):
    options = {"model": llama, "draft": "none"} | options
    with pytest.raises(SpecraceError, match=cause):
        Engine(**options | ({"draft": llama} if options["draft"] == "model" else {}))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"edit": lambda tensors: tensors.pop("model.norm.weight")}, "lacks the tensor model.norm.weight"),
        ({"edit": lambda tensors: tensors["model.norm.weight"].fill(float("nan"))}, "non-finite"),
        ({"model_type": "xlm"}, "not a causal language model"),
        ({"model_type": "t5"}, "not a causal language model"),
        ({"model_type": "own", "auto_map": {"AutoConfig": "code.Config"}}, "transformers cannot load"),
    ],
)
def test_damaged_and_foreign_models_are_refused(tmp_path, changes, cause):
    (write_model(tmp_path, **changes) / "code.py").write_text("raise SystemExit('the code of a repository was run')")
    with pytest.raises(SpecraceError, match=cause):
        Engine(tmp_path, "none", backend="transformers")


def test_a_model_that_transformers_refuses_only_once_it_is_read_keeps_the_native_error(tmp_path, no_gpu, caplog):
    write_model(tmp_path, edit=lambda tensors: tensors.pop("model.norm.weight"))
    with pytest.raises(SpecraceError) as native:
        Engine(tmp_path, "none", backend="native")
    with pytest.raises(SpecraceError) as chosen:
        Engine(tmp_path, "none")
    assert chosen.value.args == native.value.args and "transformers" not in caplog.text


def test_without_torch_the_extra_is_named_and_native_still_runs(llama, bloom):
    hide = "import sys; sys.modules['torch'] = None; from specrace.entrypoints.cli import main; main()"
    command = [sys.executable, "-c", hide, "generate", "hi", "--max-tokens=2", "--draft=lookup", "--model"]
    assert subprocess.run([*command, llama], capture_output=True).returncode == 0
    refused = subprocess.run([*command, bloom], capture_output=True, text=True)
    assert refused.returncode == 1 and "'bloom'" in refused.stderr and 'pip install "specrace[torch]"' in refused.stderr


@pytest.mark.parametrize("command", ["bench", "analyze", "audit"])
def test_the_study_commands_run_on_this_back_end(llama, bloom, command, tmp_path, capsys):
    (tmp_path / "prompts.txt").write_text("hello there\nand again\n")
    flags = ["--model", bloom, "--draft", llama, "--backend=transformers", "--device=cpu", "--dtype=float32", "--json"]
    flags += [
        "--prompts",
        tmp_path / "prompts.txt",
        "--max-tokens=12",
        *(["--tokens=60", "--tree=chain:2"] * (command == "audit")),
    ]
    assert app.run([command, *map(str, flags)]) == 0, capsys.readouterr().err
    assert "format_version" in json.loads(capsys.readouterr().out)
