"""Matches a caller's regular expressions in a child process.

Python's matcher can backtrack for hours, and no thread can be interrupted. A process ends when its time is up.
"""

import json
import subprocess
import sys
from contextlib import suppress

_PROGRAM = """
import json, re, signal, sys
signal.setitimer(signal.ITIMER_PROF, float(sys.argv[1]))
for line in sys.stdin:
    try:
        print(json.dumps(bool(re.search(*json.loads(line)))), flush=True)
    except (re.error, OverflowError, RecursionError):
        print("null", flush=True)
"""


class PatternMatcher:
    """The process starts with the first search, and all searches share its allowance of processor time."""

    def __init__(self, max_seconds: float) -> None:
        self._command = [sys.executable, "-I", "-S", "-W", "ignore", "-c", _PROGRAM, str(max_seconds)]
        self._process: subprocess.Popen[bytes] | None = None

    def search(self, pattern: str, text: str) -> bool | None:
        """Return None for a pattern that Python cannot read. Raise TimeoutError once the allowance is spent."""
        if self._process is None:
            # In a session of its own, it does not get the Ctrl-C that is meant for its parent.
            pipe = subprocess.PIPE
            self._process = subprocess.Popen(self._command, stdin=pipe, stdout=pipe, start_new_session=True)
        assert self._process.stdin is not None and self._process.stdout is not None
        with suppress(BrokenPipeError):
            self._process.stdin.write(json.dumps([pattern, text]).encode() + b"\n")
            self._process.stdin.flush()
        if not (answer := self._process.stdout.readline()):
            raise TimeoutError
        is_found: bool | None = json.loads(answer)
        return is_found

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.communicate()
