"""OpenVINO GenAI as a contestant, greedy: run_openvino.py TARGET_FOLDER [DRAFT_FOLDER | lookup]

It caches prompts, so contestants that share this command have no valid prompt times.
"""

import sys

import numpy as np
import openvino
import openvino_genai
from protocol import Stopwatch, serve


class Ticker(openvino_genai.StreamerBase):  # type: ignore[misc]
    stopwatch: Stopwatch

    def write(self, tokens: int | list[int]) -> object:
        self.stopwatch.tick(np.size(tokens))
        return openvino_genai.StreamingStatus.RUNNING

    def end(self) -> None:
        pass


def main(target: str, draft: str | None = None) -> None:
    drafting = {}
    if draft == "lookup":
        drafting["prompt_lookup"] = True
    elif draft:
        drafting["draft_model"] = openvino_genai.draft_model(draft, "CPU")
    pipeline, ticker = openvino_genai.LLMPipeline(target, "CPU", **drafting), Ticker()

    def generate(prompt: list[int], max_tokens: int, stopwatch: Stopwatch, **options: object) -> None:
        config = pipeline.get_generation_config()
        config.update_generation_config(max_new_tokens=max_tokens, do_sample=False, **options)
        ticker.stopwatch = stopwatch
        pipeline.generate(openvino.Tensor(np.array([prompt], np.int64)), config, ticker)

    serve(generate)


if __name__ == "__main__":
    main(*sys.argv[1:])
