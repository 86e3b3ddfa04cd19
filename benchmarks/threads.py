"""The total speed of several threads on one engine, against that of one plain stream. The two take turns.

python benchmarks/threads.py --threads 4
"""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor

from specrace import Engine, SamplingParams
from specrace.analysis import BUILT_IN_PROMPTS
from specrace.entrypoints.input_files.prompt_files import read_prompts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--threads", type=int, default=4)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--max-tokens", type=int, default=128)
    args = parser.parse_args()

    engines = {"none": Engine(args.model, "none"), "auto": Engine(args.model)}
    texts = sorted((each.text for each in read_prompts(BUILT_IN_PROMPTS)), key=len)[: args.threads]
    params = SamplingParams(temperature=0, max_tokens=args.max_tokens, ignore_eos=True)

    def tokens_per_s(engine: Engine, count: int) -> float:
        """This includes the prefill, and no run gains from an earlier one."""
        engine.clear_cache()
        started = time.perf_counter()
        with ThreadPoolExecutor(count) as pool:
            list(pool.map(lambda text: engine.generate([{"role": "user", "content": text}], params), texts[:count]))
        return count * int(args.max_tokens) / (time.perf_counter() - started)

    for _ in range(args.repeats):
        one = tokens_per_s(engines["none"], 1)
        ratios = (
            f"{tokens_per_s(engine, args.threads) / one:.2f}x with draft {name}" for name, engine in engines.items()
        )
        print(f"One plain stream: {one:.1f} tokens/s. {args.threads} threads: {', '.join(ratios)}.", flush=True)


if __name__ == "__main__":
    main()
