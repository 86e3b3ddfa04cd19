"""The text that the model gets for the parts of a message, in every dialect.

Agents resend their whole history, so a part that was refused there would be refused on every later turn. A part that
the model cannot read therefore becomes a placeholder. Only a user who has just attached one is told, by an error.
"""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from specrace.entrypoints.server.dialects.entries import Entry

TEXT_KINDS = ("text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal")
SYSTEM_ROLES = ("system", "developer")
MEDIA = dict.fromkeys(["image", "image_url", "input_image", "computer_screenshot"], "An image")
MEDIA |= dict.fromkeys(["audio", "audio_url", "input_audio"], "A recording")
MEDIA |= dict.fromkeys(["video", "video_url", "input_video", "input_video_reference"], "A video")
MEDIA |= dict.fromkeys(["document", "file", "input_file", "container_upload"], "A file")

# Claude Code opens its system prompt with this line for Anthropic. The line varies, which defeats the prefix cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n?")


def placeholder(kind: str) -> str:
    what = MEDIA.get(kind) or f"An item of type {kind[:64]}"
    return f"[{what} was left out here. You cannot see it.]"


def text_of(part: Entry) -> str:
    kind = part.kind()
    return part.get("refusal" if kind == "refusal" else "text", str) if kind in TEXT_KINDS else placeholder(kind)


def without_billing_line(text: str) -> str:
    return _BILLING_LINE.sub("", text)


def latest_from_user(roles: Sequence[str]) -> int | None:
    """Return the index of the message that the user has just sent, or None if the agent is going on by itself.

    System messages and the start of the reply may follow that message.
    """
    spoken = [index for index, role in enumerate(roles) if role not in SYSTEM_ROLES]
    if spoken and roles[spoken[-1]] == "assistant":
        spoken.pop()
    return spoken[-1] if spoken and roles[spoken[-1]] == "user" else None


def follows_result(roles: Sequence[str], index: int) -> bool:
    return [role for role in roles[:index] if role not in SYSTEM_ROLES][-1:] == ["tool"]


def refuse_unreadable(parts: Iterable[Entry]) -> None:
    for part in parts:
        if part.kind() not in TEXT_KINDS:
            raise part.refusal("this server cannot read what is not text, so remove it")


def with_note_on_tools(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Tell the model that all of a request's tools were left out, or it would make up what they might have found."""
    note = {"role": "system", "content": "No tools are available, not even web search. Say so if the task needs one."}
    start = next((index for index, message in enumerate(messages) if message.get("role") not in SYSTEM_ROLES), 0)
    return [*messages[:start], note, *messages[start:]]
