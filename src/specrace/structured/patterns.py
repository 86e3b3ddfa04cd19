"""Matches a caller's regular expressions and formats.

llguidance matches those that it can, so that they mean the same to the check as to the grammar. The rest, such as
look-arounds, go to Python's matcher in a child process: it can backtrack for hours, and no thread can be interrupted.
"""

import functools
import json
import re
import subprocess
import sys
import time
from contextlib import suppress

from llguidance import LLMatcher, LLTokenizer

_BYTES = LLTokenizer("byte")
# Compiling cannot be interrupted, and llguidance takes 10 ms to ignore the case of each wide class, such as \S.
_IGNORES_CASE = re.compile(r"\(\?[A-Za-z]*i")
_MAX_CHARS, _MAX_CHARS_IF_IGNORING_CASE = 10_000, 100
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
    """All searches share an allowance of processor time. The process starts if one needs it, and has as much again."""

    def __init__(self, max_seconds: float) -> None:
        self._command = [sys.executable, "-I", "-S", "-W", "ignore", "-c", _PROGRAM, str(max_seconds)]
        self._process: subprocess.Popen[bytes] | None = None
        self._deadline_s = time.thread_time() + max_seconds

    def check_time(self) -> None:
        if time.thread_time() > self._deadline_s:
            raise TimeoutError

    def fits_grammar(self, keyword: str, value: str, text: str) -> bool | None:
        """Return whether a grammar with this `pattern` or `format` allows the text, or None if it cannot tell."""
        self.check_time()
        if len(value) > (_MAX_CHARS_IF_IGNORING_CASE if _IGNORES_CASE.search(value) else _MAX_CHARS):
            return None
        matcher = _compiled(keyword, value).deep_copy()
        spelt = json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f").encode(errors="replace")
        num_allowed = matcher.try_consume_tokens(list(spelt))
        return None if matcher.is_error() else num_allowed == len(spelt)

    def search(self, pattern: str, text: str) -> bool | None:
        """Return None for a pattern that neither matcher can read. Raise TimeoutError once the allowance is spent."""
        if (fits := self.fits_grammar("pattern", pattern, text)) is not None:
            return fits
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


@functools.lru_cache(256)
def _compiled(keyword: str, value: str) -> LLMatcher:
    return LLMatcher(_BYTES, f"start: %json {json.dumps({'type': 'string', keyword: value})}", log_level=0)
