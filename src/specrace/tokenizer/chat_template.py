"""A model's chat template: the Jinja program that lays a conversation out as the text the model was trained on.

Templates are compiled on first use, so a broken one doesn't stand in the way of raw prompts.
"""

import functools
import itertools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

from jinja2 import Template, TemplateSyntaxError, meta, nodes
from jinja2.exceptions import SecurityError

from specrace.errors import SpecraceError
from specrace.tokenizer.control_tokens import ControlTokens, without_marks
from specrace.tokenizer.from_json import named_templates
from specrace.tokenizer.messages import Message, json_copy, normalize_messages
from specrace.tokenizer.sandbox import Clock, LimitedEnvironment, RejectedChatError, TemplateLimitError, render_limited
from specrace.tokenizer.vocabulary import Vocabulary
from specrace.utils.checks import invalid_value
from specrace.utils.user_files import read_json, read_text

_USE_RAW = "pass a string, or --raw"
_SAMPLE_ROLES = ["user", "user assistant user", "system user", "user assistant tool"]
_JSON_KEY = re.compile(r"""["']chat_template["']\s*:""")


class TemplateFailure(SpecraceError):
    """The template cannot render this chat, though it might render the same chat in another form."""


@dataclass(eq=False)
class ChatTemplate:
    model_name: str
    sources: Mapping[str, str]  # Of these, only "default" and "tool_use" are kept.
    tokens_by_role: Mapping[str, str]
    vocabulary: Vocabulary
    clock: Clock
    opening: Sequence[Message] = ()  # The model's own system message and first turns, as Ollama keeps them.

    def __post_init__(self) -> None:
        self.sources = {name: self.sources[name] for name in ("default", "tool_use") if name in self.sources}
        self._environment = LimitedEnvironment(self.clock)
        self._compiled: dict[tuple[str, bool], Template] = {}  # The keys say whether its tokens are marked.

    def with_source(self, source: str) -> "ChatTemplate":
        """Return a template of the user's own. A syntax error is refused at once."""
        try:
            self._environment.parse(source)
        except TemplateSyntaxError as error:
            fault = f"a syntax error in line {error.lineno} ({error.message})"
            raise SpecraceError(f"the given chat template has {fault}; correct it") from None
        return replace(self, sources={"default": source})

    def with_opening(self, chat: list[Message]) -> list[Message]:
        """Put the model's own messages first. The chat's system message, if it has one, replaces the model's."""
        system = chat[:1] if chat[0]["role"] == "system" else []
        opening = [dict(message) for message in self.opening if not (system and message["role"] == "system")]
        return [*system, *opening, *chat[len(system) :]]

    @functools.cached_property
    def variables(self) -> set[str]:
        """A template reads these variables, which is more than mentioning their names."""
        with self._explain_errors():
            trees = map(self._environment.parse, self.sources.values())
            return {variable for tree in trees for variable in meta.find_undeclared_variables(tree)}

    @functools.cached_property
    def control_tokens(self) -> ControlTokens:
        texts, samples = list(self.tokens_by_role.values()), []
        for source in self.sources.values():
            with suppress(TemplateSyntaxError, RecursionError):  # Whoever renders that template hears of it.
                texts += [getattr(node, field) for node, field in _texts_in(self._environment.parse(source))]
        for roles, tools in itertools.product(_SAMPLE_ROLES, [None, ()] if "default" in self.sources else [()]):
            chat = [{"role": role, "content": "a"} for role in roles.split()]
            with suppress(TemplateFailure):
                samples.append(self.render(chat, {"tools": tools}))
        return ControlTokens(self.vocabulary, "\0".join([*texts, ""]), samples)

    @property
    def is_harmony(self) -> bool:
        """In gpt-oss's Harmony format, a reply is several messages, each with a header that names its channel."""
        return all(map(self.mentions, ("<|start|>", "<|channel|>", "<|message|>", "<|end|>")))

    def mentions(self, text: str) -> bool:
        """Return whether the text occurs anywhere in a template's source."""
        return any(text in source for source in self.sources.values())

    def render(self, messages: object, template_kwargs: Mapping[str, Any]) -> str:
        """Render a chat of our own, in which nothing is escaped."""
        return self.render_normalized(normalize_messages(messages), check_variables(template_kwargs))

    def render_escaped(self, messages: list[Message], template_variables: Mapping[str, Any]) -> str:
        """Render what `control_tokens` has escaped, to the text that `Tokenizer.encode_escaped` takes."""
        text = self.render_normalized(messages, template_variables)
        marked = self.render_normalized(messages, template_variables, marks_tokens=True)
        return self.control_tokens.escape_pieced_together(text, marked)

    def render_normalized(
        self, messages: list[Message], template_variables: Mapping[str, Any], *, marks_tokens: bool = False
    ) -> str:
        """Render messages and variables that are known to be plain JSON data."""
        variables = {
            **self.tokens_by_role,
            "tools": None,
            "documents": None,
            "add_generation_prompt": True,
            **template_variables,
            "messages": messages,
        }
        name = "tool_use" if variables["tools"] is not None and "tool_use" in self.sources else "default"
        if name not in self.sources:
            raise SpecraceError(f"{self.model_name} has no chat template; {_USE_RAW}, or use an instruct model")
        if marks_tokens:
            variables = self.control_tokens.mark_whole(variables)
        with self._explain_errors():
            if (name, marks_tokens) not in self._compiled:
                tree = self._environment.parse(self.sources[name])
                for node, field in _texts_in(tree) if marks_tokens else ():
                    setattr(node, field, self.control_tokens.mark_whole(getattr(node, field)))
                self._compiled[name, marks_tokens] = self._environment.compile_limited(tree)
            return render_limited(self._compiled[name, marks_tokens], variables)

    @contextmanager
    def _explain_errors(self) -> Iterator[None]:
        template = f"the chat template of {self.model_name}"
        try:
            yield
        except RejectedChatError as error:
            reason = without_marks(str(error))
            raise TemplateFailure(f"{template} refuses this chat ({reason}); change the messages") from error
        except TemplateLimitError as error:
            raise SpecraceError(f"{template} was stopped because {error}; shorten the chat, or {_USE_RAW}") from None
        except TemplateSyntaxError as error:
            raise SpecraceError(
                f"{template} has a syntax error in line {error.lineno} ({error.message}); {_USE_RAW}"
            ) from error
        except SecurityError as error:
            raise TemplateFailure(f"{template} does what the sandbox forbids ({error}); {_USE_RAW}") from error
        except Exception as error:  # A template is a program, and may fail in any way.
            cause = f"{type(error).__name__}: {without_marks(str(error))}"
            raise TemplateFailure(f"{template} failed ({cause}); check the messages, or {_USE_RAW}") from error


def _texts_in(tree: nodes.Template) -> list[tuple[nodes.Node, str]]:
    """Return each node that holds a text, with the name of the field that holds it."""
    strings = [(node, "value") for node in tree.find_all(nodes.Const) if isinstance(node.value, str)]
    return [*strings, *((node, "data") for node in tree.find_all(nodes.TemplateData))]


def check_variables(template_kwargs: object) -> dict[str, Any]:
    """Return a copy of the user's template variables that holds only JSON data."""
    if not isinstance(template_kwargs, Mapping):
        raise SpecraceError('the template arguments have no names; pass a dict such as {"enable_thinking": False}')
    if "messages" in template_kwargs:
        raise SpecraceError("the template argument 'messages' would replace the chat; remove it")
    return dict(json_copy(template_kwargs, "the template arguments"))


def read_template(given: object) -> str:
    """Return a user's own template, given its source, its file, or a JSON file with a `chat_template`."""
    if isinstance(given, str) and _is_jinja(given):
        return given
    if not isinstance(given, str | os.PathLike) or not os.path.exists(given):  # noqa: PTH110
        raise invalid_value("chat_template", given, "a Jinja template, or the path of a file that holds one")
    source = read_text(given)
    if _JSON_KEY.search(source):  # Even if it is faulty JSON, it must not be taken for the template itself.
        stored = read_json(given)
        templates = named_templates(stored.get("chat_template")) if isinstance(stored, dict) else None
        source = (templates or {}).get("default", "")
    if not _is_jinja(source):
        raise SpecraceError(f"{given} holds no Jinja template; give one, or JSON with one as its chat_template")
    return source


def _is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text
