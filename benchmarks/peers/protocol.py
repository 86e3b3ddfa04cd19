"""How `compare.py` talks to an engine that lives in another virtual environment: a line of JSON each way."""

import json
import os
import sys
import time
from collections.abc import Callable


class Stopwatch:
    """One clock for all engines, so that none is judged by its own statistics."""

    def __init__(self) -> None:
        self._started = time.perf_counter()
        self._first = self._last = 0.0
        self._num_tokens = 0

    def tick(self, num_tokens: int = 1) -> None:
        self._last = time.perf_counter()
        self._first = self._first or self._last
        self._num_tokens += num_tokens

    def result(self) -> dict[str, float]:
        prefill_s, decode_s = self._first - self._started, self._last - self._first
        return {"new_tokens": self._num_tokens, "prefill_s": prefill_s, "decode_s": decode_s}


def serve(generate: Callable[..., None]) -> None:
    """Call `generate(prompt, max_tokens, stopwatch, **options)` for each request."""
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # What an engine prints must not be taken for a reply.
    for line in sys.stdin:
        request, stopwatch = json.loads(line), Stopwatch()
        generate(request["prompt"], request["max_tokens"], stopwatch, **request["options"])
        print(json.dumps(stopwatch.result()), file=replies)
