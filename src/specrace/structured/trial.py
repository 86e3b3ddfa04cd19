"""Compiling a grammar first in a process that can be stopped, as a thread cannot.

llguidance limits most of its work, but a few dozen patterns or a large multipleOf can keep it busy for minutes. The
allowance is processor time, so a busy machine refuses no more than an idle one.
"""

import functools
import os
import subprocess
import sys

from specrace.errors import SpecraceError

_ALLOWANCE_S = 1.0
_HARMLESS_CHARS = 2000
_COSTLY_KEYWORDS = ('"pattern', '"multipleOf"')
_PROGRAM = f"""
import signal, sys
from llguidance import LLMatcher, LLTokenizer
grammar = sys.stdin.buffer.read().decode()
signal.setitimer(signal.ITIMER_PROF, {_ALLOWANCE_S})
LLMatcher(LLTokenizer("byte"), grammar, log_level=0).compute_bitmask()
"""


@functools.lru_cache(64)
def compiles_in_time(grammar: str) -> bool:
    """The grammar must name no tokens. One that is refused in time counts too."""
    if len(grammar) <= _HARMLESS_CHARS and not any(keyword in grammar for keyword in _COSTLY_KEYWORDS):
        return True
    trial = subprocess.run(
        [sys.executable, "-S", "-P", "-c", _PROGRAM],
        input=grammar.encode(),
        capture_output=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        check=False,
    )
    if trial.returncode > 0:
        cause = trial.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise SpecraceError(f"the trial of a grammar could not run ({cause}); reinstall llguidance")
    return trial.returncode == 0
