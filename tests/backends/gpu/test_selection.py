"""Which back end, devices and kernels a model gets. The devices are made up, and test_check.py has real ones."""

import logging
import subprocess
import sys
from types import SimpleNamespace

import pytest
from support.checking import as_a_new_process, gpu_named, own_verdicts, pretend_machine
from support.gguf_models import write_gguf
from support.tiny import write_model

from specrace.backends import gpu
from specrace.backends.gpu import devices, may_have_gpu, verdicts
from specrace.backends.gpu.child import InconclusiveError
from specrace.backends.gpu.tuning import ROWS, Speed, table_from
from specrace.backends.loader import LoadConfig, PendingModel, load_configs
from specrace.config import EngineConfig
from specrace.engine.loading import pull_model
from specrace.errors import DeviceError, SpecraceError

WRONG = DeviceError("its logits differ from the CPU's")


@pytest.fixture(autouse=True)
def assets(tmp_path, monkeypatch):
    with own_verdicts(tmp_path, monkeypatch) as folder:
        yield folder


@pytest.fixture(autouse=True)
def machine(monkeypatch):
    return pretend_machine(monkeypatch)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def to_transformers(monkeypatch):
    """The transformers back end takes any device, and tells why it was chosen."""
    pytest.importorskip("transformers")
    monkeypatch.setattr(
        "specrace.backends.transformers.torch_loader.NamedModelLoader",
        lambda config, source: SimpleNamespace(reason=config.reason, info=SimpleNamespace(checkpoint=None)),
    )


def chosen(model, **options):
    pending = PendingModel(model, LoadConfig(**options))
    return list(pending.loader._tunings) if pending.backend_name == "gpu" else pending.backend_name


def tuning_of(model):
    return PendingModel(model, LoadConfig(device="cuda:0")).loader._tunings["cuda:0"]


def failing(condition):
    return lambda function, *arguments: WRONG if function == "check_model" and condition(arguments[2]) else None


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ["cuda:0"]),
        ({"weights": "q8", "insists_on_weights": True}, ["cuda:0"]),
        ({"backend": "gpu"}, ["cuda:0"]),
        ({"device": "cuda"}, ["cuda:0"]),
        ({"device": "opencl"}, ["opencl:0"]),
        ({"device": "opencl:0, cuda:1,opencl:0"}, ["opencl:0", "cuda:1"]),
        ({"device": "cpu"}, "native"),
        ({"backend": "native"}, "native"),
    ],
)
def test_only_the_devices_that_are_used_are_checked(model, machine, monkeypatch, options, expected):
    monkeypatch.setattr("specrace.backends.native.native_loader._has_cuda", lambda: True)
    machine.devices.append(gpu_named("cuda:1"))
    assert chosen(model, **options) == expected
    assert machine.checked() == (sorted(expected) if expected != "native" else [])
    assert set(machine.opened) <= set(expected)


@pytest.mark.parametrize("device", [None, "cuda"])
def test_a_kind_gives_more_gpus_while_the_model_does_not_fit(model, machine, device):
    machine.devices = [gpu_named("cuda:0", total_bytes=2**20), gpu_named("cuda:1"), gpu_named("cuda:2")]
    assert chosen(model, device=device) == machine.checked() == ["cuda:0", "cuda:1"]


def test_a_gpu_with_its_own_memory_comes_first(model, machine):
    machine.devices = [gpu_named("opencl:0", shares_host_memory=True), gpu_named("opencl:1")]
    assert chosen(model) == chosen(model, device="opencl") == ["opencl:1"]


def test_a_processor_under_opencl_is_used_only_on_request(model, machine, caplog):
    machine.devices = [gpu_named(f"opencl:{index}", is_gpu=False) for index in range(2)]
    assert chosen(model) == "native" and not machine.checked() and not caplog.text
    assert chosen(model, device="opencl") == chosen(model, backend="gpu") == ["opencl:0"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"device": "cuda:1"}, r"device is 'cuda:1'; it must be one that exists \(.* cpu, cuda:0, opencl:0\)"),
        ({"device": "cuda:0,opencl:7"}, "device is 'opencl:7'"),
        *(
            ({"device": name}, f"device is '{name}'; it must be cpu, .*finds cpu, cuda:0, opencl:0")
            for name in ("gpu", "", "opencl:", "cuda:-1", "cuda:0,", "cuda:0,cpu")
        ),
        ({"device": "opencl", "dtype": "float16"}, "device opencl needs the gpu back end, but dtype needs"),
        ({"device": "cuda:0,cuda:1", "backend": "transformers"}, "needs the gpu back end, but backend transformers"),
        ({"device": "opencl", "backend": "native"}, "backend native was asked for, but device opencl is no CPU"),
        ({"device": "cpu", "backend": "gpu"}, "backend gpu was asked for, but it does not run on device cpu"),
    ],
)
def test_options_that_do_not_fit_are_refused_before_any_check(model, machine, options, cause):
    with pytest.raises(SpecraceError, match=cause):
        chosen(model, **options)
    assert not machine.checked()


def test_without_the_extra_a_named_gpu_asks_for_it_and_cuda_goes_to_transformers(
    model, machine, monkeypatch, tmp_path, to_transformers
):
    monkeypatch.setattr(devices, "is_installed", lambda kind: False)
    for module in gpu, devices:
        monkeypatch.setattr(module, "has_extra", lambda: False)
    write_gguf(tmp_path / "model.gguf")
    for source, device in (model, "opencl"), (tmp_path / "model.gguf", "cuda"):
        with pytest.raises(SpecraceError, match=rf'device {device} needs .*pip install "specrace\[gpu\]"'):
            chosen(source, device=device)
    assert chosen(model, device="cuda") == "transformers"
    assert chosen(tmp_path / "model.gguf") == "native" and not machine.calls


def test_cuda_goes_to_transformers_if_only_that_can_do_it(model, machine, tmp_path, to_transformers):
    def reason(source, **options):
        pending = PendingModel(source, LoadConfig(device="cuda:0", **options))
        assert pending.backend_name == "transformers" and not machine.checked()
        return pending.loader.reason

    assert "dtype" in reason(model, dtype="float16") and "compile" in reason(model, compile=True)
    assert "asked for" in reason(model, backend="transformers")
    assert "gpt2" in reason(write_model(tmp_path, model_type="gpt2"))
    machine.devices = [gpu_named("opencl:0")]  # torch for ROCm calls this one cuda:0.
    assert "NVIDIA" in reason(model)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"device": "opencl"}, ["opencl:0"]),
        ({"device": "opencl", "draft_device": "cuda:0"}, ["cuda:0"]),
        ({"backend": "gpu", "draft_device": "cpu"}, "native"),
        ({"backend": "native", "draft_device": "opencl"}, ["opencl:0"]),
        ({"device": "cuda", "draft_backend": "native"}, "native"),
    ],
)
def test_a_draft_follows_the_target_unless_it_is_placed(model, options, expected):
    _, draft = load_configs(EngineConfig(model=model, **options))
    assert chosen(model, **vars(draft)) == expected


@pytest.mark.parametrize(
    ("step", "error", "cause"),
    [
        ("list_devices", DeviceError("it hung"), "the cuda driver cannot list its devices: it hung"),
        ("time_variant", DeviceError("it crashed"), r"cuda:0 \(Card\) failed its check: it crashed"),
        ("check_model", WRONG, r"cuda:0 \(Card\) failed its check: its logits differ"),
        ("check_model", InconclusiveError("too little memory"), "could not be checked: too little memory"),
    ],
)
def test_a_failure_is_an_error_if_named_and_otherwise_one_notice(
    model, machine, monkeypatch, caplog, step, error, cause
):
    monkeypatch.setattr("specrace.backends.native.native_loader._has_cuda", lambda: True)
    machine.fault = lambda function, *_: error if function == step else None
    with pytest.raises(SpecraceError, match=cause) as raised:
        chosen(model, device="cuda:0")
    assert chosen(model) == chosen(model) == "native" and not machine.opened
    [notice] = [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]
    assert notice.startswith("Running on the CPU, as ") and str(raised.value).partition(";")[0] in notice

    machine.fault = lambda *_: None
    as_a_new_process()
    is_remembered = step != "list_devices" and isinstance(error, DeviceError)
    assert chosen(model) == ("native" if is_remembered else ["cuda:0"])


def test_a_card_that_fails_under_cuda_may_pass_under_opencl(model, machine, caplog):
    machine.fault = lambda function, *call: WRONG if function == "check_model" and call[0] == "cuda:0" else None
    assert chosen(model) == ["opencl:0"] and "Running on opencl:0, as cuda:0 (Card) failed" in caplog.text


@pytest.mark.parametrize("cpu", [Speed(1e15, 1), Speed(1, 1e15)])
def test_a_slower_gpu_is_used_only_on_request(model, machine, caplog, cpu):
    machine.cpu = cpu
    assert chosen(model) == "native" and "cuda:0 (Card) is no faster than the CPU" in caplog.text
    assert chosen(model, device="cuda") == ["cuda:0"]


def test_an_interrupted_check_leaves_no_verdict(model, machine):
    machine.fault = lambda function, *_: KeyboardInterrupt() if function == "check_model" else None
    with pytest.raises(KeyboardInterrupt):
        chosen(model)
    machine.fault = lambda *_: None
    as_a_new_process()
    assert chosen(model) == ["cuda:0"]


def test_each_bucket_of_rows_gets_its_fastest_variant_and_each_is_tried(model, machine):
    tuning = tuning_of(model)
    expected = dict.fromkeys([1, 2, 4], "relay 1x8") | {8: "relay 4x8"} | dict.fromkeys(ROWS[4:], "tile 32")
    assert tuning == (expected, expected, 256, False)
    trials = [call[3] for call in machine.calls if call[0] == "check_model"]
    assert {trial.quantized[1] for trial in trials} == {trial.floats[1] for trial in trials} == {*expected.values()}


def test_variants_that_nearly_tie_are_not_both_taken():
    seconds = {"a": [1.0] * 4 + [1.05] * 4, "b": [1.2] * 4 + [1.0] * 4}
    assert set(table_from(seconds).values()) == {"a"}
    assert list(table_from(seconds | {"c": [9] * 7 + [0.5]}).values()) == ["a"] * 7 + ["c"]


@pytest.mark.parametrize(
    ("condition", "changes"),
    [
        (lambda trial: not trial.has_plain_attention, {"has_plain_attention": True}),
        (lambda trial: trial.threads == 256, {"threads": 64}),
        (lambda trial: trial.floats[1] != "plain", {"floats": dict.fromkeys(ROWS, "plain")}),
        (
            lambda trial: trial.quantized[1] == "tile 32",
            {"quantized": dict.fromkeys([1, 2, 4], "relay 1x8") | dict.fromkeys(ROWS[3:], "relay 4x8")},
        ),
    ],
)
def test_only_what_fails_with_a_model_is_dropped(model, machine, tmp_path, condition, changes):
    usual = tuning_of(model)
    machine.fault = failing(condition)
    assert tuning_of(write_model(tmp_path, dtype="F16")) == usual._replace(**changes)
    assert tuning_of(model) == usual


def test_a_verdict_holds_until_the_driver_the_release_or_the_kernels_change(model, machine, monkeypatch, caplog):
    def is_checked():
        as_a_new_process()
        caplog.clear()
        with caplog.at_level(logging.INFO, "specrace"):
            assert chosen(model) == ["cuda:0"]
        checked = bool(machine.checked())
        assert checked == ("Checking" in caplog.text)
        return checked

    assert is_checked() and not is_checked()
    machine.devices[0] = gpu_named("cuda:0", driver="driver 2")
    assert is_checked() and not is_checked()
    for name in "release", "_sources_digest":
        monkeypatch.setattr(verdicts, name, lambda: "another")
        assert is_checked() and not is_checked()


@pytest.mark.parametrize(
    "damage", [lambda text: text[:-9], lambda text: text.replace(b"256", b"128"), lambda _: b"\xff"]
)
def test_a_damaged_verdict_costs_only_time(model, machine, assets, damage):
    expected = tuning_of(model)
    [file] = [path for path in assets.rglob("*") if path.is_file()]
    file.write_bytes(damage(file.read_bytes()))
    machine.checked()
    as_a_new_process()
    assert tuning_of(model) == expected and machine.checked()


def test_a_cache_that_cannot_be_written_costs_one_check_in_each_process(model, machine, assets):
    assets.write_text("not a folder")
    assert chosen(model) == machine.checked() == ["cuda:0"]
    assert chosen(model) == ["cuda:0"] and not machine.checked()


def test_pulling_a_model_looks_at_no_device(model, machine):
    assert list(pull_model(str(model), with_draft=True)) and not machine.calls


def test_without_a_sign_of_a_gpu_nothing_is_imported_or_started(model):
    script = (
        "import subprocess, sys; from specrace.backends import gpu, loader\n"
        "gpu.may_have_gpu, subprocess.Popen = lambda: False, None\n"
        f"loader.PendingModel({str(model)!r}, loader.LoadConfig(insists_on_weights=True))\n"
        "print([name for name in sys.modules if name.startswith(('specrace.backends.gpu.', 'pyopencl', 'cuda'))])"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


@pytest.mark.parametrize(("file", "expected"), [("null", False), ("nvidiactl", True), ("dri/renderD128", True)])
def test_a_driver_shows_by_its_files(monkeypatch, tmp_path, file, expected):
    monkeypatch.setattr(sys, "platform", "linux")
    (tmp_path / "dri").mkdir()
    (tmp_path / file).touch()
    assert may_have_gpu(tmp_path) == expected
