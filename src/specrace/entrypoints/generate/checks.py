"""What `generate` may be asked for and we cannot honour."""

from collections.abc import Mapping
from typing import Any

import torch

from specrace.errors import SpecraceError

_MODES = ("greedy_search", "sample", "assisted_generation")
_UNDERSTOOD = ("attention_mask", "position_ids", "cache", "use_cache", "logits_to_keep")


def plain_prompts(model: Any, input_ids: torch.Tensor, config: Any, model_kwargs: Mapping[str, Any]) -> list[list[int]]:
    """Each row without its padding, if that is all there is to the input."""
    if (mode := config.get_generation_mode().value) not in _MODES:
        raise _unsupported(mode.replace("_", " "))
    if model.config.is_encoder_decoder:
        raise _unsupported("an encoder-decoder model")
    for name in ("output_attentions", "output_hidden_states"):
        if getattr(config, name):
            raise _unsupported(name)
    if config.cache_implementation == "quantized":
        raise _unsupported("a quantized cache")
    if getattr(model_kwargs.get("cache"), "_is_user_defined", False):
        raise _unsupported("a cache of your own")
    for name, value in model_kwargs.items():
        if name not in _UNDERSTOOD and not _says_nothing(model, name, value):
            raise _unsupported(name)

    mask = model_kwargs.get("attention_mask")
    is_real = torch.ones_like(input_ids, dtype=torch.bool) if mask is None else mask.bool().to(input_ids.device)
    if is_real.shape != input_ids.shape or (is_real[:, :-1] & ~is_real[:, 1:]).any() or not is_real[:, -1].all():
        raise SpecraceError('Speculative takes padding only on the left; set the tokenizer\'s padding_side to "left"')
    positions = model_kwargs.get("position_ids")
    if positions is not None and ((positions.to(input_ids.device) != is_real.cumsum(1) - 1) & is_real).any():
        raise _unsupported("position_ids of your own")
    return [row[real].tolist() for row, real in zip(input_ids, is_real, strict=True)]


def _says_nothing(model: Any, name: str, value: Any) -> bool:
    if name.endswith("token_type_ids") and value is not None:  # they mark images, except that GPT-2 embeds them
        return model.config.get_text_config(decoder=True) is not model.config and not value.any()
    return value is None or value is False or (isinstance(value, Mapping) and not any(value.values()))


def _unsupported(what: str) -> SpecraceError:
    return SpecraceError(f"Speculative cannot honour {what}; drop it, or drop custom_generate")
