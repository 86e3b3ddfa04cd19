"""specrace as a contestant: run_specrace.py MODEL [WEIGHTS]"""

import functools
import sys

from protocol import Stopwatch, serve

from specrace import Engine, SamplingParams
from specrace.config import EngineConfig
from specrace.engine.api import engine_over
from specrace.engine.core import EngineCore
from specrace.speculation.speculative_config import LoadedModels


def main(model: str, weights: str = "stored") -> None:
    loaded = EngineCore.load(EngineConfig(model=model, weights=weights)).models
    by_draft = {
        "auto": loaded,
        "none": LoadedModels(loaded.target),
        "lookup": LoadedModels(loaded.target, "lookup", source_names=("lookup",)),
    }

    @functools.cache
    def engine_for(draft: str, tree: str, temperature: float) -> Engine:
        """Each setting gets its own engine, so that its planner learns only from that setting."""
        return engine_over(EngineCore(by_draft[draft], EngineConfig(tree=tree)))

    def generate(
        prompt: list[int],
        max_tokens: int,
        stopwatch: Stopwatch,
        draft: str = "auto",
        tree: str = "auto",
        temperature: float = 0,
    ) -> None:
        engine = engine_for(draft, tree, temperature)
        for _ in engine.stream(prompt, SamplingParams(temperature=temperature, seed=0, max_tokens=max_tokens)):
            stopwatch.tick()
        engine.clear_cache()

    serve(generate)


if __name__ == "__main__":
    main(*sys.argv[1:])
