"""A simulated clock, for tests of `tree="auto"`.

That planner drafts only if the clock says that it pays. With tiny models on a real clock it seldom does, so a test of
speculation could pass without a single guess.
"""

from contextlib import contextmanager
from unittest.mock import patch

from specrace.engine.api import core_of

_CALL_S, _ROW_S, _READING_S = 1.0, 0.002, 0.001


@contextmanager
def where_drafting_pays(engine):
    """Within this, the engine's target takes a second a call, and all else takes little. Every run is the same."""
    backend, now_s = core_of(engine).target.backend, 0.0
    real_score = backend.forward

    def score(feeds, vocab_size=None, *, taps=()):
        nonlocal now_s
        now_s += _CALL_S + _ROW_S * sum(len(feed.tokens) for feed in feeds)
        return real_score(feeds, vocab_size, taps=taps)

    def read_clock():
        nonlocal now_s
        now_s += _READING_S
        return now_s

    with patch.object(backend, "forward", score), patch("time.perf_counter", read_clock):
        yield engine
