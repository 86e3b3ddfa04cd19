"""Everything private that we use of transformers. When a new release of it breaks specrace, look here first.

This module imports neither torch nor transformers.
"""

import inspect
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import FrameType
from typing import Any


def has_own_attention_code(model: Any) -> bool:
    """Return whether the model bypasses the attention functions that are registered with transformers."""
    return not model._can_set_attn_implementation()


@contextmanager
def using_attention(model: Any, config: Any, sdpa_name: str) -> Iterator[None]:
    """Switch the text model, whose config is given, to a registered variant of SDPA, or else to eager attention.

    The public `set_attn_implementation` checks and visits every submodule, which is too slow to do for each call.
    """
    own = config._attn_implementation_internal
    if own != "eager":
        config._attn_implementation_internal = sdpa_name if model._supports_sdpa else "eager"
    try:
        yield
    finally:
        config._attn_implementation_internal = own


def is_users_cache(cache: object) -> bool:
    """Return whether the caller of `generate` passed this cache. Otherwise `generate` made it."""
    return getattr(cache, "_is_user_defined", False)


def pad_token_id(generation_config: Any) -> int:
    """Return the token with which `generate` would pad the rows that have ended."""
    return int(generation_config._pad_token_tensor or 0)


def arguments_of_generate(generation_config: object) -> Mapping[str, Any]:
    """Return the local variables of the `generate` call that we are serving, or nothing if we were called directly.

    `generate` shows the prompt to its streamer, but passes neither that nor `assistant_model` on to `custom_generate`,
    even if the callable's signature names them. So they are read from its frame, behind any wrappers in between.
    """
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
