"""From the reasoning effort that a client asks for to the nearest that the model's chat template takes."""

from typing import Any
from weakref import WeakKeyDictionary

from specrace.structured.chat_prompt import render_chat
from specrace.tokenizer.chat_template import ChatTemplate, TemplateFailure

_LEVELS = ("none", "minimal", "low", "medium", "high", "xhigh", "max", "ultra")
_USUAL_LEVELS = ("low", "medium", "high")  # Every API has these.
_NO_LEVEL = "sample_effort"

_known_levels: WeakKeyDictionary[ChatTemplate, list[str]] = WeakKeyDictionary()


def effort_variables(effort: str, template: ChatTemplate) -> dict[str, Any]:
    """Return the template's variables for an effort. A word that is not on the scale leaves the template's default."""
    variables: dict[str, Any] = {"enable_thinking": effort != "none"} if "enable_thinking" in template.variables else {}
    levels = [level for level in template_levels(template) if level != "none" or effort == "none"]
    if levels and effort in _LEVELS:  # Of two that are equally near, the higher one is taken.
        wanted = _LEVELS.index(effort)
        variables["reasoning_effort"] = min(reversed(levels), key=lambda level: abs(_LEVELS.index(level) - wanted))
    return variables


def is_refused(effort: object, template: ChatTemplate) -> bool:
    """Return whether the template takes some efforts, and fails with this word."""
    levels = template_levels(template) if isinstance(effort, str) else []
    return bool(levels) and effort not in levels and _render(template, str(effort)) is None


def template_levels(template: ChatTemplate) -> list[str]:
    """Return the efforts that the template takes, lowest first."""
    if template not in _known_levels:
        _known_levels[template] = _probe(template) if "reasoning_effort" in template.variables else []
    return _known_levels[template]


def _probe(template: ChatTemplate) -> list[str]:
    """A template does not declare its levels. What it does with a word that is no level shows how to find them."""
    prompts = {level: prompt for level in _LEVELS if (prompt := _render(template, level)) is not None}
    if (fallback := _render(template, _NO_LEVEL)) is None:  # The template refuses what it does not know.
        return list(prompts)
    levels = {level for level in prompts if template.mentions(f"'{level}'") or template.mentions(f'"{level}"')}
    if _NO_LEVEL in fallback.lower():  # The template prints any word, as gpt-oss's does.
        levels.update(_USUAL_LEVELS)
    elif all(prompts[level] != fallback for level in levels):  # The template has a level that it gives no name.
        levels.add("low" if "medium" in levels else "medium")
    return [level for level in prompts if level in levels]


def _render(template: ChatTemplate, effort: str) -> str | None:
    variables = {"reasoning_effort": effort, "enable_thinking": True}
    try:
        return render_chat(template, [{"role": "user", "content": "Hello"}], (), variables).text
    except TemplateFailure:
        return None
