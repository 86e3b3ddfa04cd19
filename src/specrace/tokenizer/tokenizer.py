"""A model's tokenizer: the ids that its own files prescribe, and its chat template."""

import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

from specrace.checkpoints.resolve import gguf_files, is_gguf, tokenizer_folder
from specrace.errors import SpecraceError, errors_about
from specrace.tokenizer import from_gguf
from specrace.tokenizer.chat_template import ChatTemplate, check_variables
from specrace.tokenizer.control_tokens import ESCAPE, EscapedEncoder
from specrace.tokenizer.from_json import ModelFiles, load_tokenizer
from specrace.tokenizer.messages import normalize_messages
from specrace.tokenizer.sandbox import Clock
from specrace.tokenizer.vocabulary import STAND_IN, Vocabulary

_REPLY, _FOLLOW_UP = "The first answer", "The second question"
_ONE_TURN = [{"role": "user", "content": "The first question"}, {"role": "assistant", "content": _REPLY}]
# Some templates leave the last turn open. Others close earlier turns with a token that also occurs within a reply,
# so a turn that is not the last is only the second choice.
_CHATS = _ONE_TURN, [*_ONE_TURN, {"role": "user", "content": _FOLLOW_UP}]
_ENDS_OF_CALLS = ("<|call|>", "<|tool_response>")  # With these, gpt-oss and Gemma 4 hand over to their tools.
_NO_TOOLS: list[object] = []  # Some templates fail without a list of tools.


class Tokenizer:
    """The tokenizer in `source`, which is a folder or a GGUF file's metadata. Error messages call the model `name`.

    The files in an `adapter_folder` override those in `source`.
    """

    def __init__(self, source: Path | Mapping[str, Any], name: str, *, adapter_folder: Path | None = None) -> None:
        if isinstance(source, Mapping):
            loaded = from_gguf.build_tokenizer(source, name)
        else:
            loaded = load_tokenizer([ModelFiles(Path(folder), name) for folder in (source, adapter_folder) if folder])
        self._backend, tokens_by_role, templates, self._end_tokens = loaded
        self.name = name
        self.vocabulary = Vocabulary(self._backend)
        self.chat_template = ChatTemplate(name, templates, tokens_by_role, self.vocabulary, datetime.now)
        self._escaped_encoders: dict[frozenset[str], EscapedEncoder] = {}  # The keys are their control tokens.
        self.has_chat_template = "default" in templates
        eos_token = tokens_by_role.get("eos_token")
        self.eos_token_id: int | None = None if eos_token is None else self._backend.token_to_id(eos_token)

    def use_template(self, source: str) -> None:
        """Replace the chat template."""
        template = self.chat_template.with_source(source)
        if "messages" not in template.variables:
            raise SpecraceError("the given chat template never reads messages; give a Jinja template for transformers")
        self.chat_template, self.has_chat_template = template, True

    def use_opening(self, messages: Sequence[object]) -> None:
        """Start every chat with these messages."""
        with errors_about(f"the messages of {self.name}"):
            self.chat_template = replace(self.chat_template, opening=normalize_messages(messages))

    def use_clock(self, clock: Clock) -> None:
        """Some templates put today's date in the prompt. A fixed clock keeps a seed's text from changing daily."""
        self.chat_template = replace(self.chat_template, clock=clock)

    def end_of_turn_ids(self) -> frozenset[int]:
        """Return the ids that the tokenizer's files name as an end, and those that close a turn in its template."""
        ids = [self.eos_token_id, *map(self.vocabulary.token_id, self._end_tokens)]
        if self.has_chat_template:
            is_harmony = self.chat_template.is_harmony  # Harmony's <|end|> closes a message, and the reply goes on.
            ids.append(self.vocabulary.token_id("<|return|>") if is_harmony else self._closing_token_id())
            ids += map(self.vocabulary.token_id, filter(self.chat_template.mentions, _ENDS_OF_CALLS))
        return frozenset(token_id for token_id in ids if token_id is not None)

    def encode(self, text: str) -> list[int]:
        """Return the ids of raw text, with BOS first if the model expects one."""
        return self._encode(text, add_special_tokens=True)

    def encode_fragment(self, text: str) -> list[int]:
        """Return the ids of text that stands in the middle of a sequence."""
        return self._encode(text, add_special_tokens=False)

    def encode_chat(
        self, messages: Sequence[Mapping[str, Any]], template_kwargs: Mapping[str, Any] | None = None
    ) -> list[int]:
        """Return the ids of a chat, up to where the reply starts. `template_kwargs` become template variables."""
        chat = self.chat_template.with_opening(normalize_messages(messages))
        variables = {} if template_kwargs is None else check_variables(template_kwargs)
        control = self.chat_template.control_tokens
        text = self.chat_template.render_escaped(control.escape_messages(chat), control.escape(variables))
        return self.encode_escaped(text)

    def encode_escaped(self, text: str) -> list[int]:
        """Return the ids of a rendered chat, in which escaped control tokens are text. The template writes BOS."""
        control = self.chat_template.control_tokens
        if ESCAPE not in text and control.is_encoded_right(text, ids := self.encode_fragment(text)):
            return ids
        if control.tokens not in self._escaped_encoders:
            self._escaped_encoders[control.tokens] = EscapedEncoder(self._backend, control.tokens)
        with self._explain_errors(text):
            return self._escaped_encoders[control.tokens].encode(text)

    def spans(self, text: str, *, add_special_tokens: bool) -> list[tuple[tuple[int, int], bool]]:
        """Return each token's start and end in the text, and whether the tokenizer inserted it, as it does BOS."""
        [encoding] = self._backend.encode_batch([text], add_special_tokens=add_special_tokens)
        return list(zip(encoding.offsets, map(bool, encoding.special_tokens_mask), strict=True))

    def check_fits(self, vocab_size: int, model_name: str) -> None:
        """Refuse a model with too few ids. Added tokens don't count, as some models never got rows for theirs."""
        if (size := self._backend.get_vocab_size(with_added_tokens=False)) > vocab_size:
            raise SpecraceError(
                f"the tokenizer of {self.name} has {size} tokens and {model_name} only {vocab_size}; "
                "use the tokenizer of the model that it was made from"
            )

    def template_uses(self, variable: str) -> bool:
        """Return whether the chat template reads this variable. If not, passing it does nothing."""
        return variable in self.chat_template.variables

    def token_text(self, token_id: int) -> str:
        """Return a token as it reads in mid-text, special or not.

        Part of a character reads as U+FFFD, and an id without a token as the empty string.
        """
        token = self.vocabulary.token(token_id)
        return "" if token is None else self.vocabulary.decode([STAND_IN, token]).removeprefix(STAND_IN)

    def mismatch(self, other: "Tokenizer") -> str | None:
        """Return why the ids of `other` need translating into this one's, or None if they don't."""
        return self.vocabulary.mismatch(other.vocabulary)

    def _closing_token_id(self) -> int | None:
        """Render short chats to find the token that closes the assistant's turn. Return None if ordinary text does.

        Fine-tunes often bring a new template and leave the base model's `eos_token` in every config.
        """
        for chat, tools in itertools.product(_CHATS, (None, _NO_TOOLS)):
            try:
                text = self.chat_template.render(chat, {"add_generation_prompt": False, "tools": tools})
                closing = text.partition(_REPLY)[2].partition(_FOLLOW_UP)[0].strip().partition("\n")[0]
                ids = self.encode_fragment(closing)
            except SpecraceError:
                continue
            # The unknown token is an added one too, but its text is not in the line.
            spellings = {token_id: self.vocabulary.added_tokens.get(token_id, "").strip() for token_id in ids}
            added = [token_id for token_id, spelling in spellings.items() if spelling and spelling in closing]
            special = [token_id for token_id in added if token_id in self.vocabulary.special_tokens]
            if special:
                return special[0]
            if added:  # A fine-tune may have added its token without marking it as special.
                return added[-1]
        return None

    def _encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        with self._explain_errors(text):
            # The batch call skips character offsets, and lets other threads run during a long prompt.
            [encoding] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    @contextmanager
    def _explain_errors(self, text: str) -> Iterator[None]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise SpecraceError(
                f"the prompt holds the lone surrogate U+{ord(text[error.start]):04X}; pass valid Unicode text"
            ) from error
        try:
            yield
        except Exception as error:  # For example, a word is outside a vocabulary that has no unknown token.
            raise SpecraceError(f"{self.name} cannot encode the prompt ({error}); change the text") from error


def open_tokenizer(name: str | os.PathLike[str]) -> Tokenizer:
    """Load the tokenizer and chat template of a folder, a hub id or a GGUF file, without any weights."""
    if not is_gguf(name):
        return Tokenizer(tokenizer_folder(name), os.fspath(name))

    from specrace.checkpoints.gguf.header import read_header
    from specrace.checkpoints.gguf.ollama import from_ollama

    folder, parts = gguf_files(name)
    metadata, tensors = read_header(folder, parts[0])
    return Tokenizer(from_ollama(metadata, {tensor.name: tensor for tensor in tensors})[0], os.fspath(name))
