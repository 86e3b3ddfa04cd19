"""Replies as a person reads them: how they are sampled and printed, and how a chat keeps them."""

import sys
from collections.abc import Generator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import click

from specrace.entrypoints.cli import console
from specrace.errors import SpecraceError
from specrace.outputs import Chunk
from specrace.sampling.params import MODEL_SET_FIELDS, SamplingParams, conversational_sampling, with_defaults

if TYPE_CHECKING:
    from specrace.engine.core import EngineCore
    from specrace.engine.request import Request

Message = dict[str, Any]
_CUT_SHORT = "the reply ran out of tokens before its JSON or tool call was whole; raise --max-tokens, or ask for less"
SETTINGS = (*MODEL_SET_FIELDS, "max_tokens", "seed")
_UNSET = {"max_tokens": "unlimited", "seed": "random"}


def for_conversation(params: SamplingParams, generation_config: Mapping[str, Any]) -> SamplingParams:
    """The user's settings come first, then the model's, and then a default for chats."""
    defaults = conversational_sampling(generation_config)
    return replace(params, **{name: value for name, value in defaults.items() if getattr(params, name) is None})


def say_sampling(params: SamplingParams, generation_config: Mapping[str, Any], *, only_active: bool = True) -> None:
    """Show the values that a conversation with the user's `params` runs on."""
    used = replace(with_defaults(for_conversation(params, generation_config), generation_config), seed=params.seed)
    values = {name: getattr(used, name) for name in SETTINGS}
    shown = [
        f"{name} {_UNSET[name] if value is None else value}"
        for name, value in values.items()
        if value or not only_active or not name.endswith("_penalty")
    ]
    remark = " (the model sets none, so these start from a default for chats)"
    console.say(f"Sampling: {', '.join(shown)}{remark if conversational_sampling(generation_config) else ''}")


class ReplyPrinter:
    """Prints a reply as it arrives. If that is interrupted, `text` holds what the user saw.

    For a model whose text has no tags between reasoning, content and calls, these parts are printed apart.
    """

    def __init__(self, core: "EngineCore", *, show_drafts: bool, raw: bool = False) -> None:
        from specrace.structured.output_spec import hides_thinking_tags  # The import brings in NumPy.

        self.text = ""
        self.message = {"role": "assistant", "content": ""}  # The message grows with the reply, for a chat's history.
        self._show_drafts = show_drafts
        self._by_parts = not raw and hides_thinking_tags(core.target.tokenizer)
        self._last_part = ""

    def print(self, chunks: Generator[Chunk, None, None]) -> None:
        with console.holding_log(), closing(chunks):
            try:
                for chunk in chunks:
                    text = self._take(chunk)
                    self.text += text
                    console.write(self._shown(text, is_drafted=chunk.drafted))
            except BaseException:
                with suppress(OSError, console.OutputError):  # The first failure is the one to report.
                    console.write("\n" if self.text else "")
                raise
            console.write("\n")

    def _take(self, chunk: Chunk) -> str:
        """Add the chunk to the message, and return its text to print."""
        if not self._by_parts:
            self.message["content"] += chunk.text
            return chunk.text
        parts, text = [("reasoning_content", chunk.reasoning), ("content", chunk.content)], ""
        for part, piece in [*parts, *(("", f"{call.name}({call.arguments})") for call in chunk.tool_calls)]:
            if piece:
                is_new_part = (self.text or text) and (part != self._last_part or not part)
                text += "\n\n" + piece if is_new_part else piece
                self._last_part, key = part, part or "content"
                self.message[key] = self.message.get(key, "") + piece
        return text

    def _shown(self, text: str, *, is_drafted: bool) -> str:
        text = console.escape_controls(text) if sys.stdout.isatty() else text
        return click.style(text, fg="green") if text and is_drafted and self._show_drafts else text


def say_outcome(request: "Request") -> None:
    completion = request.completion
    assert completion is not None
    stats = completion.stats
    parts = ["1 token" if stats.new_tokens == 1 else f"{stats.new_tokens} tokens"]
    if completion.finish_reason == "length":
        parts[0] += " (length limit)"
    if stats.target_calls:  # Rates are counted from the first token on.
        parts += [f"{stats.tokens_per_s:.1f} tokens/s", f"{stats.tokens_per_call:.2f} tokens per target call"]
    if stats.cached_tokens:
        parts.append(f"{stats.cached_tokens} of {stats.prompt_tokens} prompt tokens cached")
    if stats.lossy:
        parts.append("lossy rule (not the target's distribution)")
    console.say(", ".join([*parts, f"seed {completion.seed}"]))
    if request.is_cut_short:
        console.error(_CUT_SHORT)


@dataclass
class Conversation:
    """Every turn sends all the messages, and the engine finds the earlier turns in its cache."""

    core: "EngineCore"
    params: SamplingParams  # Only the user's own settings are here, from flags and from /set.
    variables: dict[str, Any]  # The chat template gets these.
    messages: list[Message]
    show_drafts: bool

    @property
    def opening(self) -> list[Message]:
        """Return a list with the system message, if there is one."""
        return [message for message in self.messages[:1] if message["role"] in ("system", "developer")]

    def show_sampling(self, *, only_active: bool = True) -> None:
        say_sampling(self.params, self.core.target.generation_config, only_active=only_active)

    def clear(self) -> None:
        self.messages = self.opening
        console.say("The chat is cleared")

    def answer(self, line: str) -> bool:
        """Print the reply to a message, and keep both. If that fails or falls short, say why and return False."""
        core = self.core
        reply = ReplyPrinter(core, show_drafts=self.show_drafts)
        try:
            question = {"role": "user", "content": console.typed_text(line, "the message")}
            params = for_conversation(self.params, core.target.generation_config)
            request = core.make_request([*self.messages, question], params, self.variables)
            reply.print(core.stream([request]))
            say_outcome(request)
        except KeyboardInterrupt:
            console.say("Stopped")
            self.messages += [question, reply.message] if reply.text else []
            return True
        except console.OutputError:
            raise
        except SpecraceError as error:
            console.error(f"{error}. The chat is as it was before this message; /clear starts again")
            return False
        self.messages += [question, reply.message]
        return not request.is_cut_short
