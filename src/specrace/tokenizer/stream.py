"""One request's text, produced token by token: ids -> detokenizer -> stop scanner -> text to show.

The engine pushes an accepted run of tokens one at a time and ends at the token that sets `stopped`. So where a
reply ends doesn't depend on how many tokens a step accepted.

A token's text depends on its neighbours in two ways. A character's bytes may be spread over several tokens, and
SentencePiece drops the space that starts a text. Each detokenizer keeps just the state that this takes.

The `DecodeStream` of tokenizers is not used. For each token it decodes everything since the last whole character again,
and it raises when a stray byte changes text that it has already returned. Sampling does produce stray bytes.
"""

import codecs
import sys
from collections.abc import Collection, Mapping, Sequence

from specrace.errors import SpecraceError
from specrace.tokenizer.tokenizer import Tokenizer
from specrace.tokenizer.vocabulary import STAND_IN, Vocabulary, byte_level_bytes

_FIRST_PLACEHOLDER = 0xD800  # Decoded text never contains a surrogate.
_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class TextStream:
    """The pieces from `push` and `flush` join into the decoding of the pushed ids, cut at the first stop string.

    Text that `continues_prompt` keeps a leading space. A chat reply is a text of its own, and SentencePiece
    drops the space that starts one. Stop strings are looked for in the new text only, and only after its first
    `min_tokens` tokens. With `includes_stop`, the cut comes after the stop string.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_ids: Sequence[int],
        stops: Sequence[str],
        *,
        continues_prompt: bool,
        min_tokens: int = 0,
        skips_special: bool = True,
        includes_stop: bool = False,
    ) -> None:
        self.skips_special, self.includes_stop = skips_special, includes_stop
        self._vocabulary = tokenizer.vocabulary
        self.shown_token = self._vocabulary.visible_token if skips_special else self._vocabulary.token
        tokens_before = map(self.shown_token, reversed(prompt_ids) if continues_prompt else ())
        self._detokenizer: ByteLevelDetokenizer | PieceDetokenizer = ByteLevelDetokenizer()
        if not self._vocabulary.is_byte_level:
            self._detokenizer = PieceDetokenizer(self._vocabulary, next(filter(None, tokens_before), None))
        named = self._vocabulary.special_tokens_in(stops)
        self._scanner = StopScanner(stops, named, skips_special=skips_special, includes_stop=includes_stop)
        self._num_tokens_to_skip = min_tokens

    @property
    def stopped(self) -> bool:
        """Return whether a stop string is complete. From then on, `push` and `flush` return nothing."""
        return self._scanner.stopped

    @property
    def stop_string(self) -> str | None:
        """Return the stop string that was met, as the caller wrote it."""
        return self._scanner.stop_string

    @property
    def may_be_at_stop(self) -> bool:
        """Return whether what follows the text shown so far is a stop string, or may be the start of one."""
        return self.stopped or bool(self._scanner.held)

    @property
    def num_chars_held(self) -> int:
        """Return how many whole characters have been pushed and not yet shown."""
        return self._scanner.num_chars_held + len(self._detokenizer.pending_tail(sys.maxsize))

    @property
    def looks_for_stops(self) -> bool:
        """Return False while the next token is among the first `min_tokens`."""
        return not self._num_tokens_to_skip

    def narrow_stops(self, *, as_text: Collection[str], as_tokens: Collection[str]) -> None:
        """Match only these of the stop strings from here on, as plain text and by the special tokens they name."""
        self._scanner.narrow(as_text, as_tokens)

    def release(self) -> str:
        """Stop holding back the whole characters that byte tokens have spelt, and return what is safe to show."""
        if not self._detokenizer.pending_tail(1):
            return ""
        return self._scanner.push(self._detokenizer.flush()) if self.looks_for_stops else self._detokenizer.flush()

    def push(self, token_id: int) -> str:
        """Return the text that this token makes safe to show. Skipped tokens and unknown ids have none."""
        token = self.shown_token(token_id)
        if self._num_tokens_to_skip:
            self._num_tokens_to_skip -= 1
            return "" if token is None else self._detokenizer.push(token)
        if placeholder := self._scanner.placeholders.get(token_id):
            return self._scanner.push(self._detokenizer.flush() + placeholder)
        if token is None or self.stopped:
            return ""
        text = self._scanner.push(self._detokenizer.push(token))
        # Llama 2 spells "\n" as a byte token, which is held back. As a stop string it must still end the reply here.
        if self._scanner.would_end_in_stop(self._detokenizer.pending_tail(self._scanner.max_stop_chars)):
            text += self.flush()
        return text

    def flush(self) -> str:
        """End the reply, and return all that was held back, with U+FFFD for an unfinished character."""
        return self._scanner.push(self._detokenizer.flush()) + self._scanner.flush()


class StopScanner:
    """Finds stop strings in text that arrives in pieces.

    Text that has been shown can't be taken back, so a tail that may grow into a stop string is held until the next
    pieces decide. That tail is all the state there is, and it is shorter than the longest stop string.

    A reply usually skips special tokens, but a stop string may name one, as "<|im_end|>" and "\\n<|user|>" do. Each
    token that is named gets a placeholder character, which the scanner matches like any other and never returns.
    """

    def __init__(
        self,
        stops: Sequence[str],
        special_tokens: Mapping[int, str],
        *,
        skips_special: bool = True,
        includes_stop: bool = False,
    ) -> None:
        if "" in stops:
            raise SpecraceError("an empty stop string would end every reply at once; remove it")
        self.placeholders = {token: chr(code) for code, token in enumerate(special_tokens, _FIRST_PLACEHOLDER)}
        self._without_placeholders = {
            ord(char): None if skips_special else special_tokens[token] for token, char in self.placeholders.items()
        }
        self._includes_stop = includes_stop
        with_placeholders = list(stops)
        for token in sorted(special_tokens, key=lambda token: -len(special_tokens[token])):
            with_placeholders = [
                stop.replace(special_tokens[token], self.placeholders[token]) for stop in with_placeholders
            ]
        # A model may also spell a special token letter by letter.
        self._as_written = dict(zip([*with_placeholders, *stops], [*stops, *stops], strict=True))
        self._stops = tuple(self._as_written)
        self.held = ""  # The held tail has not been returned yet, and may contain placeholders.
        self.max_stop_chars = max(map(len, stops), default=0)
        self.stop_string: str | None = None

    @property
    def stopped(self) -> bool:
        return self.stop_string is not None

    @property
    def num_chars_held(self) -> int:
        return len(self._visible(self.held))

    def narrow(self, as_text: Collection[str], as_tokens: Collection[str]) -> None:
        forms = self._as_written.items()
        self._stops = tuple(form for form, stop in forms if stop in (as_text if form == stop else as_tokens))

    def push(self, piece: str) -> str:
        """Return the new text that is sure to lie before any stop string."""
        if self.stopped:
            return ""
        text = self.held + piece
        if found := [(text.index(stop), stop) for stop in self._stops if stop in text]:
            start, stop = min(found)
            self.stop_string, self.held = self._as_written[stop], ""
            return self._visible(text[: start + len(stop) * self._includes_stop])
        cut = min((start_of_partial_match(text, stop) for stop in self._stops), default=len(text))
        self.held = text[cut:]
        return self._visible(text[:cut])

    def would_end_in_stop(self, piece: str) -> bool:
        return (self.held + piece).endswith(self._stops)

    def flush(self) -> str:
        """Return the held tail, now that nothing can complete it."""
        held, self.held = self.held, ""
        return self._visible(held)

    def _visible(self, text: str) -> str:
        return text.translate(self._without_placeholders)


def start_of_partial_match(text: str, stop: str) -> int:
    """Return the start of the longest suffix of `text` that is a prefix of `stop`, or else the length of `text`."""
    for start in range(max(0, len(text) - len(stop) + 1), len(text)):
        if text[start] == stop[0] and stop.startswith(text[start:]):
            return start
    return len(text)


class ByteLevelDetokenizer:
    """Every token is a string of bytes (GPT-2, SmolLM2, Llama 3, Qwen), so this is incremental UTF-8 decoding."""

    def __init__(self) -> None:
        self._utf8 = _Utf8Decoder(errors="replace")

    def push(self, token: str) -> str:
        """Return the new text that no later token can change."""
        return self._utf8.decode(byte_level_bytes(token))

    def pending_tail(self, num_chars: int) -> str:
        """Return the last characters held back, if they are whole and only a later token could spoil them."""
        return ""

    def flush(self) -> str:
        """Return all that was held back, as it reads if the text ends here."""
        return self._utf8.decode(b"", final=True)


class PieceDetokenizer:
    """Tokens are pieces of text (Llama 2, Mistral), each decoded after the one before it to get its spacing right.

    Characters that have no piece come as tokens like <0xE2>. One bad byte turns a whole run of those into U+FFFD,
    good characters included, so a run is held back until it ends. The methods mean the same as above.
    """

    def __init__(self, vocabulary: Vocabulary, previous_token: str | None) -> None:
        """`previous_token` is None at the start of a text."""
        self._vocabulary = vocabulary
        is_byte = previous_token is not None and vocabulary.fallback_byte(previous_token) is not None
        self._start_run([] if previous_token is None else [STAND_IN if is_byte else previous_token])

    def push(self, token: str) -> str:
        self._run.append(token)
        if (byte := self._vocabulary.fallback_byte(token)) is None:  # A piece ends the run.
            text = self._run_text()
            self._start_run([token])
            return text
        try:
            self._chars.extend(self._utf8.decode(bytes([byte])))
        except UnicodeDecodeError:
            self._is_valid = False
        return ""

    def pending_tail(self, num_chars: int) -> str:
        unfinished_char, _ = self._utf8.getstate()
        if not (num_chars and self._chars and self._is_valid) or unfinished_char:
            return ""
        # Near the run's start, ask the real decoder: it may drop a leading space.
        return self._run_text() if len(self._chars) <= num_chars else "".join(self._chars[-num_chars:])

    def flush(self) -> str:
        text = self._run_text()
        self._start_run([STAND_IN] if self._run else self._context)
        return text

    def _start_run(self, context: list[str]) -> None:
        self._context = context  # The run is decoded after this token, if there is one.
        self._run: list[str] = []
        self._chars: list[str] = []  # The run spells these characters, for as long as it is valid UTF-8.
        self._utf8, self._is_valid = _Utf8Decoder(), True

    def _run_text(self) -> str:
        shown = self._vocabulary.decode(self._context)
        return self._vocabulary.decode(self._context + self._run)[len(shown) :]
