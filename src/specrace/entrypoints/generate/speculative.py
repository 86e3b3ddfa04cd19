"""`model.generate(..., custom_generate=Speculative(draft=...))`.

`generate` merges the config, prepares the processors and criteria, and then calls this object in place of its loop.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from specrace.backends.loader import load_configs
from specrace.backends.transformers.internals import arguments_of_generate, is_users_cache
from specrace.config import EngineConfig
from specrace.engine.core import EngineCore
from specrace.errors import SpecraceError
from specrace.outputs import Stats
from specrace.speculation.speculative_config import SpeculativeConfig
from specrace.utils.extras import require_extra

if TYPE_CHECKING:
    from torch import Tensor

    from specrace.engine.api import Draft

_MODES = ("greedy_search", "sample", "assisted_generation")
_KNOWN_ARGUMENTS = ("attention_mask", "position_ids", "cache", "use_cache", "logits_to_keep")


class Speculative:
    """Pass this to `model.generate` as `custom_generate`, to decode speculatively. The arguments are `Engine`'s.

    Keep the object between calls, because it loads the draft on first use and learns from each call. `stats` holds the
    last call's statistics, one for each row.
    """

    def __init__(
        self,
        draft: "Draft | Sequence[Draft] | None" = "auto",
        *,
        tree: str | Sequence[Sequence[int]] = "auto",
        draft_weights: str = "q8",
        draft_backend: str | None = None,
        draft_device: object = None,
        compile: bool = False,
        tokenizer: object = None,
    ) -> None:
        require_extra("Speculative", "transformers", "torch")
        self.stats: list[Stats] = []
        self._config = EngineConfig(
            draft=draft,
            tree=tree,
            draft_weights=draft_weights,
            draft_backend=draft_backend,
            draft_device=draft_device,
            compile=compile,
            tokenizer=tokenizer,
        )
        SpeculativeConfig(self._config)  # Refuse bad options now, and not at the first `generate`.
        load_configs(self._config)
        self._core: EngineCore | None = None
        self._made_for: object = None

    def __call__(
        self,
        model: Any,
        input_ids: "Tensor",
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        streamer: Any = None,
        assistant_model: Any = None,
        **model_kwargs: Any,
    ) -> Any:
        """`generate` calls this in place of its decoding loop. The result is what that loop would return."""
        from specrace.entrypoints.generate.generate_call import GenerateCall, ProcessedRace  # Needs torch.

        withheld = arguments_of_generate(generation_config)
        streamer = withheld.get("streamer") if streamer is None else streamer
        try:
            if assistant_model is not None or withheld.get("assistant_model") is not None:
                raise SpecraceError("assistant_model is not used by Speculative; pass it as Speculative(draft=...)")
            prompts = _prompts(model, input_ids, generation_config, model_kwargs)
            if self._core is not None and self._made_for != (model, model.device, model.dtype):
                self._core.close()  # The next engine's draft may need the memory.
                self._core = None
            if self._core is None:
                self._made_for = model, model.device, model.dtype
                self._core = EngineCore.load(replace(self._config, model=model, rule=ProcessedRace()))
            self._core.clear_cache(keep_sources=True)  # The weights may have been trained, or an adapter switched.
            call = GenerateCall(self._core, input_ids, generation_config, streamer)
            self.stats = call.run(prompts, model, logits_processor, stopping_criteria)
        finally:
            if streamer is not None:
                streamer.end()
        return call.output()


def _prompts(model: Any, input_ids: "Tensor", config: Any, model_kwargs: Mapping[str, Any]) -> list[list[int]]:
    """Return each row without its padding. Refuse whatever else `generate` was asked for, if we cannot honour it."""
    if (mode := config.get_generation_mode().value) not in _MODES:
        raise _unsupported(mode.replace("_", " "))
    if model.config.is_encoder_decoder:
        raise _unsupported("an encoder-decoder model")
    for name in ("output_attentions", "output_hidden_states"):
        if getattr(config, name):
            raise _unsupported(name)
    if config.cache_implementation == "quantized":
        raise _unsupported("a quantized cache")
    if is_users_cache(model_kwargs.get("cache")):
        raise _unsupported("a cache of your own")
    for name, value in model_kwargs.items():
        if name not in _KNOWN_ARGUMENTS and not _has_no_effect(model, name, value):
            raise _unsupported(name)

    mask = model_kwargs.get("attention_mask")
    is_real = (input_ids.new_ones(input_ids.shape) if mask is None else mask.to(input_ids.device)).bool()
    if is_real.shape != input_ids.shape or (is_real[:, :-1] & ~is_real[:, 1:]).any() or not is_real[:, -1].all():
        raise SpecraceError('Speculative takes padding only on the left; set the tokenizer\'s padding_side to "left"')
    positions = model_kwargs.get("position_ids")
    if positions is not None and ((positions.to(input_ids.device) != is_real.cumsum(1) - 1) & is_real).any():
        raise _unsupported("position_ids of your own")
    return [row[real].tolist() for row, real in zip(input_ids, is_real, strict=True)]


def _has_no_effect(model: Any, name: str, value: Any) -> bool:
    if name.endswith("token_type_ids") and value is not None:  # They mark images, except that GPT-2 embeds them.
        return model.config.get_text_config(decoder=True) is not model.config and not value.any()
    return value is None or value is False or (isinstance(value, Mapping) and not any(value.values()))


def _unsupported(what: str) -> SpecraceError:
    return SpecraceError(f"Speculative cannot honour {what}; drop it, or drop custom_generate")
