"""A model's chat template: the Jinja program that lays a conversation out as the text the model was trained on.

Templates are compiled on first use, so a broken one doesn't stand in the way of raw prompts.
"""

import functools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from jinja2 import Template, TemplateSyntaxError, meta
from jinja2.exceptions import SecurityError

from specrace.errors import SpecraceError
from specrace.tokenizer.messages import Message, json_copy, normalize_messages
from specrace.tokenizer.sandbox import Clock, LimitedEnvironment, RejectedChatError, TemplateLimitError, render_limited

_USE_RAW = "pass a string, or --raw"


class TemplateFailure(SpecraceError):
    """The template cannot render this chat, though it might render the same chat in another form."""


class ChatTemplate:
    def __init__(
        self, model_name: str, sources: Mapping[str, str], tokens_by_role: Mapping[str, str], clock: Clock
    ) -> None:
        self._model_name = model_name
        self._sources = {name: sources[name] for name in ("default", "tool_use") if name in sources}
        self._tokens_by_role = tokens_by_role
        self._clock = clock
        self._environment = LimitedEnvironment(clock)
        self._compiled: dict[str, Template] = {}

    def with_source(self, source: str) -> "ChatTemplate":
        """Return a template of the user's own. A syntax error is refused at once."""
        try:
            self._environment.parse(source)
        except TemplateSyntaxError as error:
            fault = f"a syntax error in line {error.lineno} ({error.message})"
            raise SpecraceError(f"the given chat template has {fault}; correct it") from None
        return ChatTemplate(self._model_name, {"default": source}, self._tokens_by_role, self._clock)

    def with_clock(self, clock: Clock) -> "ChatTemplate":
        return ChatTemplate(self._model_name, self._sources, self._tokens_by_role, clock)

    @functools.cached_property
    def variables(self) -> set[str]:
        """A template reads these variables, which is more than mentioning their names."""
        with self._explain_errors():
            trees = map(self._environment.parse, self._sources.values())
            return {variable for tree in trees for variable in meta.find_undeclared_variables(tree)}

    @property
    def is_harmony(self) -> bool:
        """In gpt-oss's Harmony format, a reply is several messages, each with a header that names its channel."""
        return all(map(self.mentions, ("<|start|>", "<|channel|>", "<|message|>", "<|end|>")))

    def mentions(self, text: str) -> bool:
        """Return whether the text occurs anywhere in a template's source."""
        return any(text in source for source in self._sources.values())

    def render(self, messages: object, template_kwargs: Mapping[str, Any]) -> str:
        return self.render_normalized(normalize_messages(messages), check_variables(template_kwargs))

    def render_normalized(self, messages: list[Message], template_variables: Mapping[str, Any]) -> str:
        """Render messages and variables that are known to be plain JSON data."""
        variables = {
            **self._tokens_by_role,
            "tools": None,
            "documents": None,
            "add_generation_prompt": True,
            **template_variables,
            "messages": messages,
        }
        name = "tool_use" if variables["tools"] is not None and "tool_use" in self._sources else "default"
        if name not in self._sources:
            raise SpecraceError(f"{self._model_name} has no chat template; {_USE_RAW}, or use an instruct model")
        with self._explain_errors():
            if name not in self._compiled:
                self._compiled[name] = self._environment.compile_limited(self._sources[name])
            return render_limited(self._compiled[name], variables)

    @contextmanager
    def _explain_errors(self) -> Iterator[None]:
        template = f"the chat template of {self._model_name}"
        try:
            yield
        except RejectedChatError as error:
            raise TemplateFailure(f"{template} refuses this chat ({error}); change the messages") from error
        except TemplateLimitError as error:
            raise SpecraceError(f"{template} was stopped because {error}; shorten the chat, or {_USE_RAW}") from None
        except TemplateSyntaxError as error:
            raise SpecraceError(
                f"{template} has a syntax error in line {error.lineno} ({error.message}); {_USE_RAW}"
            ) from error
        except SecurityError as error:
            raise TemplateFailure(f"{template} does what the sandbox forbids ({error}); {_USE_RAW}") from error
        except Exception as error:  # A template is a program, and may fail in any way.
            raise TemplateFailure(
                f"{template} failed ({type(error).__name__}: {error}); check the messages, or {_USE_RAW}"
            ) from error


def check_variables(template_kwargs: object) -> dict[str, Any]:
    """Return a copy of the user's template variables that holds only JSON data."""
    if not isinstance(template_kwargs, Mapping):
        raise SpecraceError('the template arguments have no names; pass a dict such as {"enable_thinking": False}')
    if "messages" in template_kwargs:
        raise SpecraceError("the template argument 'messages' would replace the chat; remove it")
    return dict(json_copy(template_kwargs, "the template arguments"))
