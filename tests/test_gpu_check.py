"""The program behind `make gpu-check`, with tiny shapes."""

import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.gpu import DEVICE, require_device

ROOT = Path(__file__).parent.parent
CLEAN = "========= COMPUTE-SANITIZER\n========= ERROR SUMMARY: 0 errors\n"
BAD_WRITE = "========= COMPUTE-SANITIZER\n========= Invalid __global__ write of size 4 bytes\n"
RACE = "========= RACECHECK SUMMARY: 2 hazards displayed (0 errors, 2 warnings)\n"
REFUSAL = "========= Error: Device not supported.\n========= ERROR SUMMARY: 1 error\n"


@pytest.fixture
def module(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return lambda name: importlib.import_module(f"gpu_check.{name}")


@pytest.fixture
def run(module, tmp_path):
    run = module("run").Run(tmp_path, tmp_path, DEVICE, "tile 8", True, False)
    run.remember("device", require_device().info)
    return run


def check(folder, *arguments):
    paths = [ROOT / "benchmarks", ROOT / "tests", *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths)), "TMPDIR": str(folder)}
    command = [sys.executable, "-m", "gpu_check", "--tiny", *arguments]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert not list(folder.glob("gpu-check-*")) and "Traceback" not in done.stderr
    return done


def test_it_fills_every_row(tmp_path):
    info = require_device().info
    done = check(tmp_path, "--device", DEVICE, "--variant", "tile 8", "--profile")
    assert done.returncode == 0, done.stdout
    assert info.label in done.stdout and info.driver in done.stdout and "weights are random" in done.stdout
    assert ("not GPU speeds" in done.stdout) != info.is_gpu
    assert "not run" not in done.stdout and "GB/s" in done.stdout
    assert len(re.findall(r" equal +met ", done.stdout)) == 4
    assert re.search(r"kernels that those reach +all +met ", done.stdout)
    assert re.search(r"launches in a layer +at most 8 +met ", done.stdout)


def test_a_missing_device_is_no_pass(tmp_path):
    done = check(tmp_path, "--device", "opencl:99")
    assert done.returncode == 2 and "opencl:99 cannot be opened" in done.stdout


def test_one_wrong_bit_fails_the_check(module, run, monkeypatch):
    bits, main = module("bits"), module("__main__")
    real = bits.logits_of

    def with_a_fault(backend, prompt):
        logits = real(backend, prompt)
        logits["step"].view(np.uint32)[0, 3] ^= hasattr(backend, "stages")
        return logits

    monkeypatch.setattr(bits, "logits_of", with_a_fault)
    bits.check_cases(run, "digests", "0", "2")
    assert "1 logits of the step differ" in main.result_of(run, "digests").text
    assert main.exit_status(run, ["digests"], has_crashed=False) == 1


def test_a_part_that_hangs_or_crashes_keeps_what_it_has_reported(module, run, monkeypatch, capsys):
    main = module("__main__")
    monkeypatch.setattr(main.Parts, "command", lambda self, code: [sys.executable, "-c", code])
    parts = main.Parts(run, 600)
    run.report("digests", "the first model", True)
    parts.do("hanging", 0, ["import time; time.sleep(600)"])
    assert not parts.has_crashed and main.result_of(run, "digests")[1:] == ("1 of 2 models passed", None)
    parts.do("crashing", 1, ["raise SystemExit('the driver is gone')"])
    main.print_table(run)
    printed = capsys.readouterr().out
    assert "'hanging' ran out of time" in printed and "the driver is gone" in printed and "1 of 2" in printed
    assert main.exit_status(run, ["digests"], has_crashed=parts.has_crashed) == 2


@pytest.mark.parametrize(
    ("log", "status", "text"),
    [
        (CLEAN, 0, "not run"),
        (BAD_WRITE, 1, "Invalid __global__ write"),
        (RACE, 1, "2 hazards"),
        (REFUSAL, 0, "skipped: compute-sanitizer does not support"),
        ("", 0, "skipped: compute-sanitizer gave no summary"),
    ],
)
def test_only_the_sanitizers_findings_fail_the_check(module, run, tmp_path, monkeypatch, log, status, text):
    """The stand-in runs no models, so even its clean summary is no pass."""
    (program := tmp_path / "compute-sanitizer").write_text(f"#!/bin/sh\nprintf '%s' '{log}'\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    main, run.device = module("__main__"), "cuda:0"
    (parts := main.Parts(run, 600)).sanitize(1)
    assert text in main.result_of(run, "memcheck").text
    assert main.exit_status(run, [], has_crashed=parts.has_crashed) == status
