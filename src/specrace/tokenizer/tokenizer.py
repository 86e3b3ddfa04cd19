"""A model's tokenizer: the ids that its own files prescribe, and its chat template."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from specrace.errors import SpecraceError
from specrace.tokenizer import from_gguf
from specrace.tokenizer.chat_template import ChatTemplate, read_templates
from specrace.tokenizer.files import ModelFiles
from specrace.tokenizer.from_json import load_tokenizer
from specrace.tokenizer.sandbox import Clock
from specrace.tokenizer.turn_end import closing_token_id
from specrace.tokenizer.vocabulary import STAND_IN, Vocabulary


class Tokenizer:
    """Reads the tokenizer in `source`, a folder or a GGUF file's metadata; error messages call the model `name`.

    The files in an `adapter_folder` override those in `source`.

    Some templates put today's date in the prompt. A fixed `clock` keeps a seed's text the same from day to day.
    """

    def __init__(
        self,
        source: Path | Mapping[str, Any],
        name: str,
        *,
        adapter_folder: Path | None = None,
        clock: Clock = datetime.now,
    ) -> None:
        if isinstance(source, Mapping):
            loaded = from_gguf.build_tokenizer(source, name)
            templates = from_gguf.chat_templates(source)
        else:
            folders = [ModelFiles(Path(folder), name) for folder in (source, adapter_folder) if folder is not None]
            loaded, templates = load_tokenizer(folders), {}
            for files in folders:
                templates = read_templates(files, files.settings("tokenizer_config.json")) or templates
        self._backend, tokens_by_role, self._end_tokens = loaded
        self.chat_template = ChatTemplate(name, templates, tokens_by_role, clock)
        self.name = name
        self.vocabulary = Vocabulary(self._backend)
        self.has_chat_template = self.chat_template.exists
        eos_token = tokens_by_role.get("eos_token")
        self.eos_token_id: int | None = None if eos_token is None else self._backend.token_to_id(eos_token)

    def end_of_turn_ids(self) -> frozenset[int]:
        """Return the ids that the tokenizer's files name as an end, and the one that closes a turn in its template."""
        ids = [self.eos_token_id, *map(self.vocabulary.token_id, self._end_tokens)]
        if self.has_chat_template:
            ids.append(closing_token_id(self.chat_template, self.vocabulary, self.encode_fragment))
        return frozenset(each for each in ids if each is not None)

    def encode(self, text: str) -> list[int]:
        """The ids of raw text, after BOS if the model expects one."""
        return self._encode(text, add_special_tokens=True)

    def encode_fragment(self, text: str) -> list[int]:
        """The ids of text that stands in the middle of a sequence."""
        return self._encode(text, add_special_tokens=False)

    def encode_chat(
        self, messages: Sequence[Mapping[str, Any]], template_kwargs: Mapping[str, Any] | None = None
    ) -> list[int]:
        """The ids of a conversation, up to where the reply starts. `template_kwargs` become template variables."""
        text = self.chat_template.render(messages, {} if template_kwargs is None else template_kwargs)
        return self._encode(text, add_special_tokens=False)  # the template writes BOS itself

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
        """Whether the chat template reads this variable. If not, passing it does nothing."""
        return self.chat_template.uses(variable)

    def template_mentions(self, text: str) -> bool:
        return self.has_chat_template and self.chat_template.mentions(text)

    def token_text(self, token_id: int) -> str:
        """One token as it reads in mid-text. Special tokens show, part of a character is U+FFFD, no token is ""."""
        token = self.vocabulary.token(token_id)
        return "" if token is None else self.vocabulary.decode([STAND_IN, token]).removeprefix(STAND_IN)

    def mismatch(self, other: "Tokenizer") -> str | None:
        """Why the ids of `other` need translating into this one's, or None if they don't."""
        return self.vocabulary.mismatch(other.vocabulary)

    def _encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise SpecraceError(
                f"the prompt holds the lone surrogate U+{ord(text[error.start]):04X}; pass valid Unicode text"
            ) from error
        try:
            # The batch call skips character offsets, and lets other threads run during a long prompt.
            [encoding] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        except Exception as error:  # such as a word outside a vocabulary that has no unknown token
            raise SpecraceError(f"{self.name} cannot encode the prompt ({error}); change the text") from error
        return list(encoding.ids)
