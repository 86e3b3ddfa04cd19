"""Log-probabilities as OpenAI's API reports them."""

from collections import deque
from collections.abc import Sequence
from typing import Any

from specrace.entrypoints.server.offsets import DecodedOffsets
from specrace.outputs import Chunk, Logprob

_LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


def finite(logprob: Logprob) -> float:
    return max(logprob.logprob, _LEAST_LOGPROB)


class LogprobTable:
    """The `logprobs` of one choice of a completion, in parts that add up to the same table however they are cut.

    A token's row waits until the text has reached its offset. Until then, a stop string may still cut the text short.
    """

    def __init__(self, finder: DecodedOffsets, num_chars: int) -> None:
        self._finder = finder
        self._num_chars = num_chars  # of the text that the client has
        self._rows: deque[tuple[str, Logprob | None]] = deque()
        self._offsets: deque[int] = deque()  # of the first rows

    def add_prompt(self, first_token: str, logprobs: Sequence[Logprob], offsets: Sequence[int]) -> None:
        """A text's first token has no probability."""
        self._rows.extend([(first_token, None), *((each.text, each) for each in logprobs)])
        self._offsets.extend(offsets)

    def next_part(self, chunks: Sequence[Chunk], *, is_last: bool) -> dict[str, Any]:
        for chunk in chunks:
            assert chunk.logprob is not None
            self._rows.append((chunk.logprob.text, chunk.logprob))
            self._offsets.extend(self._finder.push(chunk.token_id))
            self._num_chars += len(chunk.text)
        if is_last:
            self._offsets.extend(self._finder.flush())
        offsets = []
        while self._offsets and (is_last or self._offsets[0] <= self._num_chars):
            offsets.append(min(self._offsets.popleft(), self._num_chars))
        rows = [self._rows.popleft() for _ in offsets]
        return {
            "tokens": [token for token, _ in rows],
            "token_logprobs": [each and finite(each) for _, each in rows],
            # Parts of characters all read alike. The likeliest of them comes last, and so stays.
            "top_logprobs": [each and {top.text: finite(top) for top in (each, *each.top[::-1])} for _, each in rows],
            "text_offset": offsets,
        }
