"""The Jinja dialect that chat templates are written in, with limits on what they may do.

A template is a program downloaded with a model, so it runs in Jinja's sandbox. Its authors tried it under
transformers, so the whitespace rules, tags and helpers here behave as they do there.

Jinja's sandbox limits neither time nor size, and a thread cannot be interrupted from outside. So a template is
rewritten to check its own limits. It looks at the clock in every loop and call, and at the size of every text or list
that it builds with an operator, a filter or a call.
"""

import json
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextvars import ContextVar
from datetime import datetime
from typing import Any, NamedTuple, NoReturn

from jinja2 import Template, nodes, pass_context
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

_MAX_SECONDS = 2  # This is processor time, so a busy machine refuses no more than an idle one.
_SPARE_CHARS = 2**20
_CHARS_PER_INPUT_CHAR = 4
_MAX_INTEGER_BITS = 4096
Clock = Callable[[], datetime]


class TemplateLimitError(Exception):
    """The template has run for too long, or has built too large a value."""


class RejectedChatError(Exception):
    """The template itself has rejected the chat, by calling `raise_exception`."""


class _Limits(NamedTuple):
    deadline_s: float  # It is in processor time, which takes a system call to read.
    earliest_s: float  # The deadline cannot pass before this time on the monotonic clock, which is cheap to read.
    max_chars: int


_limits: ContextVar[_Limits] = ContextVar("template_limits")


class LimitedEnvironment(ImmutableSandboxedEnvironment):
    """A sandbox whose templates must be made with `compile_limited` and run with `render_limited`."""

    intercepted_binops = frozenset(["+", "*", "**"])

    def __init__(self, clock: Clock) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag])
        self.filters |= {"tojson": _to_json, "_set_field": _set_field, "_timed": _timed, "_sized": _sized}
        self.globals.update({"raise_exception": _reject, "strftime_now": lambda format: clock().strftime(format)})
        # Functions replace Jinja's classes, because the sandbox does not check the unbound methods of a class.
        self.globals.update({"dict": lambda *args, **kwargs: dict(*args, **kwargs), "namespace": _make_namespace})
        self._is_safe: dict[tuple[type, str], bool] = {}

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """Jinja's answer depends only on the type and the name, and working it out takes much of a long chat's time."""
        if isinstance(obj, Namespace):  # A template may give it any number of names.
            return not attr.startswith("_")
        if (key := (type(obj), attr)) not in self._is_safe:
            self._is_safe[key] = super().is_safe_attribute(obj, attr, value)
        return self._is_safe[key]

    @staticmethod
    def concat(pieces: Iterable[str]) -> str:
        """Jinja joins the output of a macro or a block with this. Its size is checked before it is built."""
        kept, num_chars = [], 0
        for piece in pieces:
            kept.append(piece)
            num_chars += len(piece)
            _check_size(num_chars)
        return "".join(kept)

    def compile_limited(self, tree: nodes.Template) -> Template:
        """The tree comes from `parse`, and is changed."""
        tree = _AllowSettingFields().visit(tree)
        return self.from_string(_AddChecks().visit(tree).set_environment(self))

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        _check_time()
        return _sized(context, super().call(context, function, *args, **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        """Refuse a product or a power before it is computed, since one step could take all the memory."""
        if isinstance(left, int) and isinstance(right, int):
            num_bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if num_bits > _MAX_INTEGER_BITS:
                raise TemplateLimitError(f"it computed a number of more than {_MAX_INTEGER_BITS} bits")
        elif operator == "*":
            for sequence, count in (left, right), (right, left):
                if isinstance(sequence, Sized) and isinstance(count, int):
                    _check_size(len(sequence) * count)
        return _sized(context, super().call_binop(context, operator, left, right))


def render_limited(template: Template, variables: Mapping[str, Any]) -> str:
    """The template gets a copy of the variables, which must be JSON data."""
    encoded = json.dumps(variables, ensure_ascii=False)
    max_chars = _SPARE_CHARS + _CHARS_PER_INPUT_CHAR * len(encoded)
    _limits.set(_Limits(time.thread_time() + _MAX_SECONDS, time.monotonic() + _MAX_SECONDS, max_chars))
    return LimitedEnvironment.concat(template.generate(json.loads(encoded)))


class _AddChecks(NodeTransformer):
    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        node.iter = _through("_timed", node.iter)
        return node

    def visit_Concat(self, node: nodes.Concat | nodes.Filter) -> nodes.Node:
        self.generic_visit(node)
        # The filter of a block has no operand, and must stay a filter without one.
        return node if isinstance(node, nodes.Filter) and node.node is None else _through("_sized", node)

    visit_Filter = visit_Concat


def _through(filter_name: str, node: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, filter_name, [], [], None, None, lineno=node.lineno)


# These filters take the context so that Jinja does not run them while it compiles, when no limits are set.
@pass_context
def _timed(context: Context, items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _check_time()
        yield item


@pass_context
def _sized(context: Context, value: Any) -> Any:
    if isinstance(value, str | list | tuple):
        _check_size(len(value))
    return value


def _check_time() -> None:
    limits = _limits.get()
    if time.monotonic() > limits.earliest_s and time.thread_time() > limits.deadline_s:
        raise TemplateLimitError(f"it ran for more than {_MAX_SECONDS} seconds")


def _check_size(size: int) -> None:
    if size > (max_chars := _limits.get().max_chars):
        raise TemplateLimitError(f"it built more than {max_chars} characters or items")


class _AllowSettingFields(NodeTransformer):
    """Templates written for llama.cpp may `set message.content`. Jinja itself allows that only on a namespace."""

    def visit_Assign(self, node: nodes.Assign) -> nodes.Node:
        if not isinstance(node.target, nodes.NSRef):
            return node
        arguments = [nodes.Const(node.target.attr), node.node]
        assignment = nodes.Filter(nodes.Name(node.target.name, "load"), "_set_field", arguments, [], None, None)
        return nodes.ExprStmt(assignment).set_lineno(node.lineno)


def _set_field(target: object, name: str, value: object) -> None:
    if not isinstance(target, Namespace | dict):
        raise TypeError(f"only a namespace or a dict has fields to set, such as {name!r}")
    target[name] = value


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it this way)

    def parse(self, parser: Parser) -> nodes.Node:
        parser.stream.skip()
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _PublicNamespace(Namespace):
    """Python gives meaning to names that start with an underscore, so a template may not set them."""

    def __setitem__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            raise SecurityError(f"a namespace may not hold {name!r}")
        super().__setitem__(name, value)


def _make_namespace(*args: Any, **kwargs: Any) -> Namespace:
    namespace = _PublicNamespace()
    for name, value in dict(*args, **kwargs).items():
        namespace[name] = value
    return namespace


def _to_json(value: object, ensure_ascii: bool = False, **layout: Any) -> str:
    # Jinja's own filter sorts keys and escapes HTML, which is not what models were trained on.
    if unknown := layout.keys() - {"indent", "separators", "sort_keys"}:
        raise TypeError(f"tojson has no option {min(unknown)!r}")
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _reject(reason: object) -> NoReturn:
    raise RejectedChatError(reason)
