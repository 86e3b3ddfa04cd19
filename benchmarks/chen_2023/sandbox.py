"""Runs a model's code with bubblewrap: no network, only the system's files to read, and limited time and memory."""

import secrets
import shutil
import subprocess
import sys
from pathlib import Path

from specrace import SpecraceError

_TIME_S = 10
_MEMORY_BYTES = 2**30
# The proof is printed only after the program's last line, so one that exits early has not passed.
_RUNNER = """
import os, resource, sys
for limit, most in ("AS", {memory_bytes}), ("CPU", {time_s}), ("FSIZE", 2**20), ("NPROC", 64), ("CORE", 0):
    resource.setrlimit(getattr(resource, "RLIMIT_" + limit), (most, most))
proof, report, program = input(), os.dup(1), sys.stdin.read()
os.dup2(2, 1)
exec(program, {{"__name__": "solution"}})
os.write(report, proof.encode())
"""


def check_sandbox() -> None:
    if shutil.which("bwrap") is None or not finishes("pass"):
        raise SpecraceError("--run-code needs Linux with a working bubblewrap (bwrap); install it, or drop the flag")


def finishes(program: str, time_s: int = _TIME_S) -> bool:
    """Return whether the program reaches its end without an exception."""
    command = [shutil.which("bwrap") or "bwrap", "--unshare-all", "--die-with-parent", "--new-session"]
    command += ["--cap-drop", "ALL", "--dev", "/dev"]
    for folder in "/usr", "/lib", "/lib64", sys.base_prefix:
        command += ["--ro-bind-try", folder, folder]
    runner, proof = _RUNNER.format(memory_bytes=_MEMORY_BYTES, time_s=time_s), secrets.token_hex()
    command += ["--remount-ro", "/dev", "--remount-ro", "/", str(Path(sys.executable).resolve()), "-I", "-c", runner]
    try:
        done = subprocess.run(
            command,
            input=f"{proof}\n{program}".encode(errors="replace"),
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={},
            timeout=time_s,
            check=False,
        )
    except subprocess.TimeoutExpired:
        return False
    return done.stdout == proof.encode()
