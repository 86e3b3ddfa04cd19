"""Finding the arguments that `generate` withholds from a callable.

`generate` shows the prompt to its streamer, but passes neither that nor `assistant_model` on to `custom_generate`, even
if the callable's signature names them. So they are read from its frame, behind any wrappers that lie in between.
"""

import inspect
import sys
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any


def arguments_of_generate(generation_config: object) -> Mapping[str, Any]:
    """Return the local variables of the `generate` call that we are serving, or nothing if we were called directly."""
    for variables in _generate_calls(inspect.currentframe()):
        return variables
    # A wrapper may have handed us to another thread. Each call has its own copy of the config, which identifies it.
    others = (variables for frame in sys._current_frames().values() for variables in _generate_calls(frame))
    return next((variables for variables in others if variables.get("generation_config") is generation_config), {})


def _generate_calls(frame: FrameType | None) -> Iterator[Mapping[str, Any]]:
    """Yield the variables of each `generate` on a stack that was given a callable, the innermost first."""
    while frame is not None:
        if frame.f_code.co_name == "generate" and callable(frame.f_locals.get("custom_generate")):
            yield frame.f_locals
        frame = frame.f_back
