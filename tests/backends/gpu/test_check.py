"""The check at load, with real child processes and kernels. Faults reach a child through a sitecustomize module."""

import os
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from support import gpu
from support.checking import as_a_new_process, keep_variants, own_verdicts
from support.family_configs import FAMILY_CONFIGS
from support.family_gguf import GGUF_FAMILIES, MIXED, write_family_gguf
from support.family_models import write_family
from support.head_checkpoints import KINDS, PICKLED, write_pair
from support.native import ISAS, score_text, some_tokens
from support.simulated_cuda import simulated
from support.tiny import write_model

from specrace import Engine, _native
from specrace.backends.gpu import check, child, devices, programs, verdicts
from specrace.backends.gpu.child import Child, InconclusiveError
from specrace.backends.gpu.miniature import miniature_of
from specrace.backends.gpu.recording import Gpu
from specrace.backends.gpu.variants import Tuning
from specrace.backends.loader import LoadConfig, PendingModel
from specrace.backends.native.head_ops import HostLinear
from specrace.errors import DeviceError, SpecraceError

EDITING = """
from specrace.backends.gpu.runtime import Program
source = Program.source
def edited(program):
    text = source(program)
    {}
    return text
Program.source = edited
"""
CONTRACTING = "text = text.replace('FP_CONTRACT OFF', 'FP_CONTRACT ON')"
IN_ATTENTION = "if program.file == 'attention.cl': "
IN_A_TILE = "if dict(program.macros).get('PLAIN') == 0 and dict(program.macros)['HAS_FLOATS']: "
_PAIR = "fused(weights[i + {}], x.{}, fused(weights[i + {}], x.{}, own[r]))"


@pytest.fixture(autouse=True)
def assets(tmp_path, monkeypatch):
    with own_verdicts(tmp_path, monkeypatch) as folder:
        yield folder


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def plant(tmp_path, monkeypatch):
    def plant(code):
        (folder := tmp_path / "planted").mkdir()
        (folder / "sitecustomize.py").write_text(code)
        monkeypatch.syspath_prepend(folder)

    return plant


def replacing(old, new):
    return f"text = text.replace({old!r}, {new!r})"


def tuning_of(model):
    gpu.require_device()
    return PendingModel(model, LoadConfig(device=gpu.DEVICE)).loader._tunings[gpu.DEVICE]


def miniature_for(path):
    with gpu.trusting():
        loader = PendingModel(path, LoadConfig(device=gpu.DEVICE)).loader
    return miniature_of(loader._spec, loader._formats)


@pytest.mark.parametrize("isa", ISAS)
def test_the_cpu_gives_the_pinned_digests(isa):
    operations = _native.RowOperations(isa, _native.ThreadPool(1), 32)

    def multiply(matrix, rows):
        return HostLinear(matrix, operations)(rows)

    assert {format.name: check.digest_of_products(format, multiply) for format in _native.Format} == check.DIGESTS


@pytest.mark.parametrize("format", _native.Format)
def test_the_device_gives_the_pinned_digests(format):
    check.check_products(Gpu(gpu.require_device(), gpu.USUAL), format)
    check.check_look_up(Gpu(gpu.require_device(), gpu.USUAL), format)


@pytest.mark.parametrize("family", FAMILY_CONFIGS)
def test_the_trials_compile_every_program_of_a_model_and_give_finite_logits(tmp_path, monkeypatch, family):
    runtime, compiled = gpu.require_device(), set()
    monkeypatch.setattr(runtime, "compile", compiled.add)
    monkeypatch.setattr(runtime, "record", lambda launches: compiled.update(own.program for own in launches) or int)
    if family in GGUF_FAMILIES:
        write_family_gguf(path := tmp_path / "model.gguf", family, "Q4_K", MIXED | {"blk.1.ffn_up": "Q5_K"}, True)
    else:
        path = write_family(tmp_path, family)
    tuning = Tuning({1: "relay 1x8", 8: "relay 4x8", 16: "tile 32"}, {4: "plain", 8: "tile 8"}, 64)
    score_text(gpu.load(path, tuning=tuning), some_tokens(9))
    used, miniature = set(compiled), miniature_for(path)
    compiled.clear()
    for trial in verdicts.trials_of(tuning):
        check.logits_of(check.on_device(miniature, runtime, trial))
    assert used and used <= compiled
    for model in miniature, miniature.unrounded():
        logits = check.logits_of(check.on_cpu(model))
        assert np.isfinite(logits).all() and len(np.unique(logits)) > 0.9 * logits.size


@pytest.mark.filterwarnings("ignore:overflow")  # No kernel runs here, so whatever is read from the device is arbitrary.
@pytest.mark.parametrize("weights", ["stored", "q8"])
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind not in PICKLED])
def test_the_programs_of_a_head_are_checked_too(tmp_path, monkeypatch, kind, weights):
    runtime, compiled, miniatures = gpu.require_device(), set(), []
    monkeypatch.setattr(runtime, "compile", compiled.add)
    monkeypatch.setattr(runtime, "record", lambda launches: compiled.update(own.program for own in launches) or int)

    def trusted_tunings(names, spec, formats, *_, **__):
        miniatures.append(miniature_of(spec, formats))
        return dict.fromkeys(names, gpu.USUAL)

    monkeypatch.setattr(devices, "trusted_tunings", trusted_tunings)
    Engine(*write_pair(tmp_path, kind), device=gpu.DEVICE, draft_weights=weights, threads=1).close()
    used = set(compiled)
    compiled.clear()
    for miniature in {repr(own): own for own in miniatures}.values():
        check.logits_of(check.on_device(miniature, runtime, gpu.USUAL))
        compiled.update(programs.look_up(gpu.USUAL.threads, format) for format in miniature.formats.values())
        assert np.isfinite(check.logits_of(check.on_cpu(miniature))).all()
    assert len(miniatures) > 1 and used <= compiled


def test_a_sound_device_passes_once_from_any_working_directory(model, monkeypatch, tmp_path):
    keep_variants(monkeypatch, "plain")
    (tmp_path / "numpy.py").write_text("raise SystemExit(1)")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", ["", str(tmp_path), *sys.path])
    tuning = tuning_of(model)
    assert not tuning.has_plain_attention
    as_a_new_process()
    monkeypatch.setattr(verdicts, "check_model", None)
    monkeypatch.setattr(verdicts, "time_variant", None)
    assert tuning_of(model) == tuning


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (
            "if dict(program.macros).get('HAS_FLOATS'): " + replacing("step ^ f.has_bf16_factors", "step"),
            "its products in bf16 differ",
        ),
        (CONTRACTING, "its products in q4_k differ"),
        (IN_ATTENTION + replacing("kept + turned", "fused(own, own_angles[pair], turned)"), "its logits differ"),
    ],
    ids=["reordering", "contraction", "one fused sum in RoPE"],
)
def test_a_device_with_other_arithmetic_is_refused(model, monkeypatch, plant, edit, cause):
    if "CONTRACT" in edit and not gpu.DEVICE.startswith("opencl"):
        pytest.skip("only OpenCL heeds this pragma")
    keep_variants(monkeypatch, "plain")
    plant(EDITING.format(edit))
    with pytest.raises(SpecraceError, match=f"failed its check: .*{cause}"):
        tuning_of(model)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (replacing(_PAIR.format(3, "w", 2, "z"), _PAIR.format(2, "z", 3, "w")), "its products in bf16 differ"),
        ("text += 'not C'", "fail|compile"),
        ("import os; os.abort()", "it crashed"),
    ],
    ids=["reordering", "no build", "crash"],
)
def test_a_variant_that_fails_is_dropped(model, monkeypatch, plant, fault, cause):
    keep_variants(monkeypatch, "plain", "tile 8")
    plant(EDITING.format(IN_A_TILE + fault))
    assert set(tuning_of(model).floats.values()) == {"plain"}
    [verdict] = verdicts._KNOWN.values()
    assert list(verdict.faults) == ["tile 8 (floats)"] and re.search(cause, verdict.faults["tile 8 (floats)"])
    assert "tile 8" in verdict.seconds["quantized"]


@pytest.mark.parametrize(("fault", "cause"), [("time.sleep(600)", "it hung"), ("os.abort()", "it crashed")])
def test_a_driver_that_fails_to_list_its_devices_never_enters_our_process(model, plant, tmp_path, fault, cause):
    plant(
        "import os, time; from specrace.backends.gpu import drivers\n"
        f"drivers.list_devices = lambda kind: {fault} if kind == 'opencl' else []"
    )
    script = (
        "import sys; from specrace.backends import gpu, loader; from specrace.backends.gpu import child, devices\n"
        f"sys.path.insert(0, {str(tmp_path / 'planted')!r})\n"
        "gpu.may_have_gpu, child.TIME_LIMIT_S, devices.is_installed = lambda: True, 8, 'opencl'.__eq__\n"
        f"print(loader.PendingModel({str(model)!r}, loader.LoadConfig()).backend_name, 'pyopencl' in sys.modules)"
    )
    gpu.require_device("opencl:0")
    done = subprocess.run([sys.executable, "-c", script], text=True, capture_output=True, check=True)
    assert done.stdout == "native False\n"
    assert f"Running on the CPU, as the opencl driver cannot list its devices: {cause}" in done.stderr


def test_a_child_that_hangs_is_ended_and_the_next_call_gets_another(monkeypatch):
    monkeypatch.setattr(child, "TIME_LIMIT_S", 600)
    with Child() as own:
        first = own.call(os.getpid)
        with pytest.raises(DeviceError, match="it hung"):
            own.call(time.sleep, 600, share_of_limit=1e-4)
        with pytest.raises(ProcessLookupError):
            os.kill(first, 0)
        assert own.call(os.getpid) not in (first, os.getpid())


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        ((bytearray, 2**62), "too little memory"),
        ((signal.raise_signal, signal.SIGKILL), "killed"),
        ((os.stat, "/no/such/file"), "No such file"),
    ],
)
def test_failures_that_are_not_the_devices_are_told_apart(call, cause):
    with Child() as own, pytest.raises(InconclusiveError, match=cause):
        own.call(*call)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_child_ends_with_its_parent_even_if_it_hangs():
    script = (
        "import os, sys, threading, time; from specrace.backends.gpu.child import Child\n"
        "own = Child(); print(own.call(os.getpid), flush=True)\n"
        "threading.Timer(0.2, os._exit, [0]).start(); own.call(time.sleep, 600)"
    )
    status = Path(f"/proc/{int(subprocess.check_output([sys.executable, '-c', script]))}/status")
    for _ in range(600):  # Only a child that lives on takes this long.
        with suppress(OSError):
            if "zombie" not in status.read_text():
                time.sleep(0.1)
                continue
        return
    pytest.fail("the child lives on")


def test_a_child_that_cannot_start_says_nothing_about_the_device(plant):
    plant("import os; os._exit(3)")
    with Child() as own, pytest.raises(InconclusiveError, match="did not start"):
        own.call(int)


@simulated
def test_the_cuda_dialect_passes_on_tensor_cores():
    tuning = Tuning({1: "tensor tile 64"}, {1: "tile 8"}, 64)
    for format in _native.Format["q4_k"], _native.Format.bf16:
        check.check_products(Gpu(check.opened("cuda:0"), tuning), format)
