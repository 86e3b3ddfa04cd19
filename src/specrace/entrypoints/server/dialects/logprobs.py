"""Log-probabilities as OpenAI's API reports them, with the `text_offset` of each token.

An offset is the index of the character that holds the token's first byte, so the tokens that share a character share
an offset. A token that adds no text, such as EOS, has the offset of whatever follows it.
"""

import codecs
from collections import deque
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from specrace.outputs import Chunk, Logprob
from specrace.tokenizer import TextStream, Tokenizer

_LEAST_LOGPROB = -9999.0  # OpenAI writes this for minus infinity, which JSON lacks.


def finite(logprob: Logprob) -> float:
    return max(logprob.logprob, _LEAST_LOGPROB)


def encoded_offsets(text: str, tokenizer: Tokenizer, *, add_special_tokens: bool) -> list[int]:
    """Return the offsets of the tokens that `text` is encoded to. Decoding them need not give the text back."""
    offsets, previous_end = [], 0
    for (start, end), is_inserted in tokenizer.spans(text, add_special_tokens=add_special_tokens):
        # An inserted token such as BOS has no span, and some tokenizers leave leading spaces out of a token's span.
        follows_on = is_inserted or (start > previous_end and not text[previous_end:start].strip(" "))
        offsets.append(previous_end if follows_on else start)
        previous_end = max(previous_end, end)
    return offsets


class DecodedOffsets:
    """Finds, one token at a time, the offsets of tokens in the text that they decode to after `previous_ids`."""

    def __init__(self, tokenizer: Tokenizer, previous_ids: Sequence[int], start: int) -> None:
        """The text begins at index `start`."""
        self._vocabulary = tokenizer.vocabulary
        self._stream = TextStream(tokenizer, previous_ids, [], continues_prompt=True)
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._num_chars = start
        self._waiting: list[bytes] = []  # These are the bytes of each token whose offset depends on later tokens.

    def push(self, token_id: int) -> list[int]:
        """Return the offsets that this token settles: its own and those of waiting tokens, or none yet."""
        token, data = self._vocabulary.visible_token(token_id), self._vocabulary.token_bytes(token_id) or b""
        piece = self._stream.push(token_id)
        if token is None or self._vocabulary.fallback_byte(token) is not None:
            self._waiting.append(data)
            return []
        if self._vocabulary.is_byte_level:
            # The token's first byte either completes the last character that it yields, or starts an unfinished one.
            num_complete = len(self._utf8.decode(data[:1]))
            num_before = num_complete if self._utf8.getstate()[0] else num_complete - 1
            self._utf8.decode(data[1:])
        else:
            num_before = max(len(piece) - len(data.decode()), 0)  # These came from the waiting byte tokens.
        offsets = [*self._settle(num_before), self._num_chars + num_before]
        self._num_chars += len(piece)
        return offsets

    def flush(self) -> list[int]:
        """Return the offsets of the tokens that still wait at the end of the text."""
        return self._settle(len(self._stream.flush()))

    def _settle(self, num_chars: int) -> list[int]:
        """Return the offsets of the waiting tokens, which together gave this many characters."""
        run, self._waiting = self._waiting, []
        data = b"".join(run)
        try:
            num_dropped = len(data.decode()) - num_chars  # SentencePiece drops the space that starts a text.
            num_begun = accumulate(int(byte & 0xC0 != 0x80) for byte in data)  # Continuation bytes begin nothing.
            char_of_byte = [max(count - 1 - num_dropped, 0) for count in num_begun]
        except UnicodeDecodeError:  # Each byte of the run then decodes to U+FFFD.
            char_of_byte = list(range(len(data)))
        char_of_byte.append(num_chars)
        starts = list(accumulate(map(len, run), initial=0))[:-1]
        return [self._num_chars + char_of_byte[start] for start in starts]


class LogprobTable:
    """Builds the `logprobs` of one choice, in parts that add up to the same table however a stream cuts them.

    A token's row waits until the text has reached its offset. Until then, a stop string may still cut the text short.
    """

    def __init__(self, finder: DecodedOffsets, num_chars: int) -> None:
        self._finder = finder
        self._num_chars = num_chars  # The client has been sent this much text.
        self._rows: deque[tuple[str, Logprob | None]] = deque()
        self._offsets: deque[int] = deque()  # The last rows may have none yet.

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
            # Tokens that are parts of characters have the same text. The likeliest comes last, and so is kept.
            "top_logprobs": [each and {top.text: finite(top) for top in (each, *each.top[::-1])} for _, each in rows],
            "text_offset": offsets,
        }
