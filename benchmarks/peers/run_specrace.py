"""specrace as a contestant: run_specrace.py MODEL [WEIGHTS]"""

import functools
import sys

from protocol import Stopwatch, serve

from specrace import Engine, SamplingParams
from specrace.engine.loading import Pair
from specrace.speculation.speculative_config import Strategy


def main(model: str, weights: str = "stored") -> None:
    both = Engine(model, weights=weights)._pair
    pairs = {"auto": both, "none": Pair(both.target), "lookup": Pair(both.target, wants_lookup=True)}

    @functools.cache
    def engine_for(draft: str, tree: str, temperature: float) -> Engine:  # each with a planner of its own
        return Engine._from_pair(pairs[draft], Strategy("race", tree))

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
