"""Oclgrind, which simulates a device thread by thread, finds no race, uninitialised read or access out of bounds."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

DRIVER = Path("/usr/lib/oclgrind/liboclgrind-rt-icd.so")
CHECKS = {"DATA_RACES": 1, "UNINITIALIZED": 1, "UNIFORM_WRITES": 1, "MAX_ERRORS": 5, "GLOBAL_MEM_SIZE": 2 * 10**9}

pytestmark = pytest.mark.skipif(
    not (DRIVER.exists() and shutil.which("clang")) and "SPECRACE_TEST_DEVICE" not in os.environ,
    reason="needs Debian's packages oclgrind and clang",
)


def run(folder, *arguments):
    """Return the exit status, and all that was reported apart from the compiler's count of loops left rolled."""
    (folder / "oclgrind.icd").write_text(str(DRIVER))
    env = os.environ | {f"OCLGRIND_{name}": str(value) for name, value in CHECKS.items()}
    env |= {"OCL_ICD_VENDORS": str(folder), "PYOPENCL_NO_CACHE": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, Path(__file__).with_name("under_oclgrind.py"), *map(str, arguments)]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    return done.returncode, re.sub(r"\d+ warnings? generated.\n", "", done.stderr)


@pytest.mark.parametrize(
    ("model", "variant", "threads"),
    [
        ("granite", "tile 8", 32),
        ("granite", "relay 4x8", 256),
        ("qwen3_5_moe_text", "plain", 64),
        ("lfm2_moe", "plain", 64),
        ("gemma4_text", "plain", 32),
        ("gpt_oss", "relay 16x2", 32),
        ("gguf", "relay 1x8", 32),
    ],
)
def test_every_kernel_is_clean(tmp_path, model, variant, threads):
    assert run(tmp_path, model, variant, threads) == (0, "")


@pytest.mark.parametrize(
    ("report", "edit"),
    [
        (
            "data race",
            (
                "attention.cl",
                "if (THREAD < HEADS) w->masses[THREAD] = fold(w->lanes + THREAD * 32)",
                "w->masses[0] = fold(w->lanes)",
            ),
        ),
        ("Uninitialized", ("attention.cl", "w->places[p] = place;", "")),
        ("Invalid read", ("arithmetic.h", "norm[i]", "norm[i + 1]")),
    ],
)
def test_a_planted_fault_is_found(tmp_path, report, edit):
    assert report in run(tmp_path, "granite", "plain", 32, *edit)[1]
