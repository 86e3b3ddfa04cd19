"""One request's text, produced token by token: ids -> detokenizer -> stop scanner -> text to show.

The engine pushes an accepted run of tokens one at a time and ends at the token that sets `stopped`. So where a
reply ends doesn't depend on how many tokens a step accepted.
"""

import sys
from collections.abc import Sequence

from specrace.tokenizer.detokenizer import make_detokenizer
from specrace.tokenizer.stops import StopScanner, special_tokens_in
from specrace.tokenizer.tokenizer import Tokenizer


class TextStream:
    """The pieces from `push` and `flush` join into the decoding of the pushed ids, cut at the first stop string.

    Text that `continues_prompt` keeps a leading space. A chat reply is a text of its own, and SentencePiece
    drops the space that starts one. Stop strings are looked for in the new text only, and only after its first
    `min_tokens` tokens.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_ids: Sequence[int],
        stops: Sequence[str],
        *,
        continues_prompt: bool,
        min_tokens: int = 0,
    ) -> None:
        self._vocabulary = tokenizer.vocabulary
        tokens_before = map(self._vocabulary.visible_token, reversed(prompt_ids) if continues_prompt else ())
        self._detokenizer = make_detokenizer(self._vocabulary, next(filter(None, tokens_before), None))
        self._scanner = StopScanner(stops, special_tokens_in(stops, self._vocabulary))
        self._num_tokens_to_skip = min_tokens

    @property
    def stopped(self) -> bool:
        """Whether a stop string is complete. From then on, `push` and `flush` return nothing."""
        return self._scanner.stopped

    @property
    def may_be_at_stop(self) -> bool:
        """Whether what follows the text shown so far is a stop string, or may be the start of one."""
        return self._scanner.may_have_begun

    @property
    def num_chars_held(self) -> int:
        """How many whole characters have been pushed and not yet shown."""
        return self._scanner.num_chars_held + len(self._detokenizer.unsettled_tail(sys.maxsize))

    def push(self, token_id: int) -> str:
        """The text that this token makes safe to show. Special tokens and unknown ids have none."""
        token = self._vocabulary.visible_token(token_id)
        if self._num_tokens_to_skip:
            self._num_tokens_to_skip -= 1
            return "" if token is None else self._detokenizer.push(token)
        if placeholder := self._scanner.placeholders.get(token_id):
            return self._scanner.push(self._detokenizer.flush() + placeholder)
        if token is None or self.stopped:
            return ""
        text = self._scanner.push(self._detokenizer.push(token))
        # Llama 2 spells "\n" as a byte token, which is held back. As a stop string it must still end the reply here.
        if self._scanner.would_end_in_stop(self._detokenizer.unsettled_tail(self._scanner.max_stop_chars)):
            text += self.flush()
        return text

    def flush(self) -> str:
        """At the end of the reply: all that was held back, with U+FFFD for an unfinished character."""
        return self._scanner.push(self._detokenizer.flush()) + self._scanner.flush()
