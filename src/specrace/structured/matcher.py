"""Tracks one request's place in its grammar. This implements the `Grammar` contract with llguidance.

An illegal token would leave llguidance's matcher in an error state for good, so each is checked before it goes in.
"""

import functools
import re
from collections.abc import Iterable, Sequence

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

from specrace.backends.token_cache import common_prefix_length
from specrace.sampling.grammar import ForcedToken, GrammarError

_MAX_FORCED_BYTES = 4096


class Matcher:
    def __init__(self, compiled: LLMatcher, tokenizer: LLTokenizer) -> None:
        self._compiled = compiled
        self._tokenizer = tokenizer
        self._eos_tokens = frozenset(tokenizer.eos_tokens)
        self._matcher = compiled.deep_copy()
        self._tokens: list[int] = []  # The matcher has consumed these.
        self._num_committed = 0  # This many of them are output, and the rest are guesses.

    @functools.cached_property
    def for_drafting(self) -> "Matcher":
        return Matcher(self._compiled, self._tokenizer)

    def is_open(self, output: Sequence[int], path: Sequence[int]) -> bool:
        self._raise_if_failed()
        start = min(self._num_committed, len(output))
        wanted = [*output[start:], *path]
        num_shared = common_prefix_length(self._tokens[start:], wanted)
        if num_extra := len(self._tokens) - start - num_shared:
            self._matcher.rollback(num_extra)
            del self._tokens[-num_extra:]
        for token in wanted[num_shared:]:
            if token in self._eos_tokens or not self._accepts(token) or not self._matcher.consume_token(token):
                break
            self._tokens.append(token)
        self._num_committed = min(len(output), len(self._tokens))
        self._raise_if_failed()
        return len(self._tokens) == len(output) + len(path) and not self._matcher.is_stopped()

    def ends_with(self, output: Sequence[int], token: int) -> bool:
        if self.is_open(output, [token]):
            return False
        if not self._matcher.is_accepting() or (len(self._tokens) == len(output) and token not in self._eos_tokens):
            raise GrammarError(f"the rule gave token {token}, which the grammar forbids; use rule race")
        return True

    def allowed(self, output: Sequence[int], path: Sequence[int]) -> NDArray[np.bool_] | None:
        if not self.is_open(output, path):
            return None
        self._forced_text()
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._raise_if_failed()
        return np.unpackbits(bits, bitorder="little").view(np.bool_)

    def filter_tokens(
        self, output: Sequence[int], path: Sequence[int], tokens: Iterable[int]
    ) -> tuple[list[int], ForcedToken | None]:
        if not self.is_open(output, path):
            return [], None
        text = self._forced_text()
        if certain := self._matcher.compute_ff_tokens():
            return [], ForcedToken(certain[0], is_certain=True)
        # The end of a forced text may share a token with what follows, so there llguidance leaves a choice.
        likely = self._tokenizer.tokenize_bytes(text) if text else []
        return list(filter(self._accepts, tokens)), ForcedToken(likely[0], is_certain=False) if likely else None

    def _forced_text(self) -> bytes:
        """Return the text that must come next. llguidance tokenises it anew at each token, so its length is limited."""
        text = self._matcher.compute_ff_bytes()
        if len(text) > _MAX_FORCED_BYTES:
            raise GrammarError(f"the schema dictates more than {_MAX_FORCED_BYTES} bytes in a row; shorten that part")
        return text

    def _accepts(self, token: int) -> bool:
        return not self._matcher.is_stopped() and self._matcher.validate_tokens([token]) == 1

    def _raise_if_failed(self) -> None:
        if self._matcher.is_error():
            cause = cause_of(self._matcher.get_error())
            raise GrammarError(f"the grammar cannot go on with this reply ({cause}); simplify the schema")


def cause_of(error: str) -> str:
    """Return llguidance's message in plain words, without its place in a grammar that the user never saw."""
    error = error.replace("NoExtensionBias", "no text fits it").replace("regex parse error:", "a bad regex")
    error = re.sub(r"oneOf constraints are not supported.*", "the options of a oneOf may overlap", error)
    return re.sub(r"^at \d+\(\d+\): |failed to compile JSON schema: ", "", error.strip().partition("\n")[0])[:300]
