"""A chat's messages and settings. Every turn sends them all, and the engine finds the earlier turns in its cache."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from specrace.entrypoints.cli import console
from specrace.entrypoints.cli.chatting.chat_sampling import for_conversation, say_sampling
from specrace.errors import SpecraceError
from specrace.sampling.params import SamplingParams
from specrace.structured.thinking import hides_thinking_tags

if TYPE_CHECKING:
    from specrace.engine.core import EngineCore

Message = dict[str, Any]


@dataclass(kw_only=True)
class Conversation:
    core: "EngineCore"
    params: SamplingParams  # Only the user's own settings are here, from flags and from /set.
    variables: dict[str, Any]  # These are the chat template's.
    messages: list[Message]
    show_drafts: bool

    @property
    def opening(self) -> list[Message]:
        """This holds the system message, if there is one."""
        return [message for message in self.messages[:1] if message["role"] in ("system", "developer")]

    def show_sampling(self, *, only_active: bool = True) -> None:
        say_sampling(self.params, self.core.target.generation_config, only_active=only_active)

    def clear(self) -> None:
        self.messages = self.opening
        console.say("The chat is cleared")

    def answer(self, line: str) -> bool:
        """Print the reply to a message, and keep both. If that fails or falls short, say why and return False."""
        try:
            return self._take_turn({"role": "user", "content": console.typed_text(line, "the message")})
        except console.OutputError:
            raise
        except SpecraceError as error:
            console.error(f"{error}. The chat is as it was before this message; /clear starts again")
            return False

    def _take_turn(self, question: Message) -> bool:
        core = self.core
        reply = console.ReplyPrinter(show_drafts=self.show_drafts, by_parts=hides_thinking_tags(core.target.tokenizer))
        try:
            params = for_conversation(self.params, core.target.generation_config)
            request = core.make_request([*self.messages, question], params, self.variables)
            console.say_stats(reply.print(core.stream([request])))
        except KeyboardInterrupt:
            console.say("Stopped")
            self.messages += [question, reply.message] if reply.text else []
            return True
        self.messages += [question, reply.message]
        if request.is_cut_short:
            console.say_cut_short()
        return not request.is_cut_short
