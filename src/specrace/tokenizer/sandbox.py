"""The Jinja dialect that chat templates are written in.

A template is a program downloaded with a model, so it runs in Jinja's sandbox. Its authors tried it under
transformers, so the whitespace rules, tags and helpers here behave as they do there.
"""

import json
from collections.abc import Callable
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from specrace.tokenizer.template_limits import LimitedEnvironment

Clock = Callable[[], datetime]


class TemplateRefusal(Exception):
    """The template itself objects to the conversation."""


def make_environment(clock: Clock) -> LimitedEnvironment:
    environment = LimitedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.filters["_set_field"] = _set_field
    environment.globals.update(
        raise_exception=_refuse,
        strftime_now=lambda format: clock().strftime(format),
        # Functions in place of Jinja's classes, whose unbound methods the sandbox doesn't check.
        dict=lambda *args, **kwargs: dict(*args, **kwargs),
        namespace=_make_namespace,
    )
    return environment


def compile_template(environment: LimitedEnvironment, source: str) -> Template:
    return environment.compile_limited(_AllowSettingFields().visit(environment.parse(source)))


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


def _refuse(reason: object) -> NoReturn:
    raise TemplateRefusal(reason)
