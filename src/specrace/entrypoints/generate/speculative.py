"""`model.generate(..., custom_generate=Speculative(draft=...))`.

`generate` merges the config, prepares the processors and criteria, and then calls this object in place of its loop.
"""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from specrace.backends.load_config import load_configs
from specrace.config import EngineConfig
from specrace.engine.core import EngineCore
from specrace.entrypoints.generate.caller import arguments_of_generate
from specrace.errors import SpecraceError
from specrace.outputs import Stats
from specrace.speculation.drafters.user_drafter import Drafter
from specrace.speculation.speculative_config import SpeculativeConfig
from specrace.utils.extras import require_extra

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module


class Speculative:
    """The arguments are Engine's. Keep the object: it loads the draft on first use, and learns as it goes."""

    def __init__(
        self,
        draft: "str | os.PathLike[str] | Module | Drafter | None" = "auto",
        *,
        tree: str | Sequence[Sequence[int]] = "auto",
        draft_weights: str = "q8",
        draft_backend: str | None = None,
        draft_device: object = None,
        compile: bool = False,
        tokenizer: object = None,
    ) -> None:
        require_extra("Speculative", "transformers", "torch")
        self.stats: list[Stats] = []  # of the last call, by row
        self._config = EngineConfig(
            draft=draft,
            tree=tree,
            draft_weights=draft_weights,
            draft_backend=draft_backend,
            draft_device=draft_device,
            compile=compile,
            tokenizer=tokenizer,
        )
        SpeculativeConfig(self._config)  # These two calls refuse bad options now, and not at the first `generate`.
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
        from specrace.entrypoints.generate import checks, rows

        withheld = arguments_of_generate(generation_config)
        streamer = withheld.get("streamer") if streamer is None else streamer
        try:
            if assistant_model is not None or withheld.get("assistant_model") is not None:
                raise SpecraceError("assistant_model is not used by Speculative; pass it as Speculative(draft=...)")
            prompts = checks.plain_prompts(model, input_ids, generation_config, model_kwargs)
            core = self._core_for(model)
            batch = rows.Batch(model, input_ids, logits_processor, stopping_criteria, generation_config, streamer)
            self.stats = batch.run(core, prompts)
        finally:
            if streamer is not None:
                streamer.end()
        return batch.output()

    def _core_for(self, model: Any) -> EngineCore:
        from specrace.entrypoints.generate.rows import ProcessedRace

        if self._core is None or self._made_for != (model, model.device, model.dtype):
            self._core = EngineCore.load(replace(self._config, model=model, rule=ProcessedRace()))
            self._made_for = model, model.device, model.dtype
        self._core.clear_cache(keep_sources=True)  # The weights may have been trained since, or an adapter switched.
        return self._core
