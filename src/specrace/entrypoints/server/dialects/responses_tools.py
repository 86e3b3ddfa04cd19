"""The tools of a request to the Responses API, as the functions of a chat.

The client runs functions, custom tools and its own search for tools. The other kinds are hosted by OpenAI, or known to
its models without a schema. Agents declare those by default, so they are left out, and the model never calls them.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from specrace.entrypoints.server.api_errors import ApiError
from specrace.entrypoints.server.dialects import custom_tools
from specrace.entrypoints.server.dialects.entries import Entry
from specrace.entrypoints.server.replies import Json

SEARCH = "tool_search"  # The model calls the client's search for tools by this name.
_DEFAULT_NAMESPACE = "functions"


class Tool(NamedTuple):
    function: Json  # The model is shown this.
    call: Json  # The item for a call has these fields: its type, and what names the tool.


class Toolbox:
    """The tools that are on offer at the end of a conversation, whose items may add and remove some."""

    def __init__(self, declared: list[Entry]) -> None:
        self._known: dict[str, Tool] = {}
        self._removed: set[str] = set()
        for tool in _tools(declared):
            if self._known.setdefault(name := tool.function["name"], tool) is not tool:
                raise ApiError(400, f"tools has two that are named {name[:128]}; rename one", param="tools")

    @property
    def offered(self) -> dict[str, Tool]:
        return {name: tool for name, tool in self._known.items() if name not in self._removed}

    def add(self, given: list[Entry]) -> None:
        for tool in _tools(given):
            self._known[tool.function["name"]] = tool
            self._removed.discard(tool.function["name"])

    def update(self, changes: Entry) -> None:
        """Apply the `tools` of a configuration_update."""
        if changes.fields.get("replace") is not None:
            self._removed = set(self._known)
        self._removed.update(self._named(changes.parts("remove")))
        additions = changes.parts("replace") + changes.parts("add")
        self.add([entry.child("definition") for entry in additions if "definition" in entry.fields])
        references = [entry.child("reference") for entry in additions if "definition" not in entry.fields]
        self._removed.difference_update(self._named(references))

    def choice(self, given: str | Json) -> str | Json:
        if isinstance(given, str):
            return given
        choice = Entry(given, "tool_choice")
        if choice.kind() in ("function", "custom"):
            return _named_function(function_name(choice))
        if choice.kind() != "allowed_tools":
            raise choice.refusal("only a function or a custom tool can be chosen")
        allowed = list(map(_named_function, self._named(choice.parts("tools"))))
        return {"type": "allowed_tools", "allowed_tools": {"mode": choice.get("mode", str, "auto"), "tools": allowed}}

    def _named(self, references: list[Entry]) -> list[str]:
        names = [function_name(entry) for entry in references if entry.kind() in ("function", "custom")]
        spaces = {entry.get("name", str) for entry in references if entry.kind() == "namespace"}
        if spaces:
            names += [name for name, tool in self._known.items() if tool.call.get("namespace") in spaces]
        return names + [SEARCH] * (SEARCH in self._known and any(entry.kind() == SEARCH for entry in references))


def function_name(entry: Entry, namespace: str = "") -> str:
    """Chat templates know no namespaces, so the model sees a function's namespace as the start of its name."""
    namespace, name = namespace or entry.get("namespace", str, ""), entry.get("name", str)
    return name if namespace in ("", _DEFAULT_NAMESPACE) else f"{namespace}__{name}"


def search_result(found: list[Entry]) -> str:
    names = [tool.function["name"] for tool in _tools(found)]
    return f"These tools are available: {', '.join(names)}." if names else "No tools were found."


def _tools(given: Iterable[Entry], namespace: str = "") -> Iterator[Tool]:
    for tool in given:
        match tool.kind():
            case "namespace" if not namespace:
                yield from _introduced(_tools(tool.parts("tools"), tool.get("name", str)), tool)
            case "function" | "custom" as kind:
                is_custom = kind == "custom"
                own = (
                    custom_tools.as_function(tool) if is_custom else tool.subset("description", "parameters", "strict")
                )
                name = function_name(tool, namespace)
                call = {"type": "custom_tool_call" if is_custom else "function_call", "name": tool.get("name", str)}
                yield Tool(
                    {"name": name} | own | {"name": name}, call | ({"namespace": namespace} if namespace else {})
                )
            case "tool_search" if tool.fields.get("execution") == "client":
                function = {"name": SEARCH} | tool.subset("description", "parameters")
                yield Tool(function, {"type": "tool_search_call", "execution": "client"})


def _introduced(tools: Iterator[Tool], namespace: Entry) -> Iterator[Tool]:
    """A namespace's description, such as an MCP server's instructions, opens that of its first tool."""
    for index, tool in enumerate(tools):
        if index == 0 and (about := namespace.get("description", str, "")):
            tool.function["description"] = f"{about}\n\n{tool.function.get('description', '')}".rstrip()
        yield tool


def _named_function(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}
