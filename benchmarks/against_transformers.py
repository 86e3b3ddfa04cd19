"""The transformers back end against transformers' own `generate`, on the same loaded models.

    python benchmarks/against_transformers.py --limit 7
    python benchmarks/against_transformers.py --device cuda --compile

Decoding is greedy and ignores EOS. The modes take turns on each prompt, and speeds count from the first token on.
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from specrace import Engine, SamplingParams, analysis
from specrace.entrypoints.input_files.prompt_files import read_prompts
from specrace.tokenizer import open_tokenizer

# A mode takes a prompt and a length, and returns how many tokens it timed and their seconds.
Mode = Callable[[list[int], int], tuple[int, float]]


class Clock:
    """A streamer for transformers, which shows it the prompt and then each round's tokens."""

    def __init__(self) -> None:
        self.counts: list[int] = []
        self.times_s: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.counts.append(tokens.numel())
        self.times_s.append(time.perf_counter())

    def end(self) -> None:
        pass


def of_transformers(model: Any, **options: Any) -> Mode:
    def run(prompt: list[int], length: int) -> tuple[int, float]:
        ids, clock = torch.tensor([prompt], device=model.device), Clock()
        model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=length, streamer=clock, **options)
        return sum(clock.counts[2:]), clock.times_s[-1] - clock.times_s[1]

    return run


def of_specrace(engine: Engine) -> Mode:
    def run(prompt: list[int], length: int) -> tuple[int, float]:
        engine.clear_cache()
        stream = engine.stream(prompt, SamplingParams(temperature=0, max_tokens=length, ignore_eos=True))
        times_s = [time.perf_counter() for _ in stream]
        return len(times_s) - 1, times_s[-1] - times_s[0]

    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompts", default=analysis.BUILT_IN_PROMPTS)
    parser.add_argument("--limit", type=int)
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--compile", action="store_true")
    args = parser.parse_args()

    target, draft = (
        AutoModelForCausalLM.from_pretrained(name, device_map=args.device, dtype=args.dtype)
        for name in (args.model, args.draft)
    )
    for model in (target, draft):
        model.generation_config.update(do_sample=False, eos_token_id=None)
    modes = {
        "transformers, plain": of_transformers(target),
        "specrace, plain": of_specrace(Engine(target, "none", compile=args.compile)),
        "transformers, assisted": of_transformers(target, assistant_model=draft),
        "specrace": of_specrace(Engine(target, draft, compile=args.compile)),
    }
    encode = open_tokenizer(args.model).encode_chat
    prompts = [encode([{"role": "user", "content": each.text}]) for each in read_prompts(args.prompts)[: args.limit]]
    for run in modes.values():
        run(encode([{"role": "user", "content": "Describe a river."}])[-8:], 16)

    counts, times_s = dict.fromkeys(modes, 0), dict.fromkeys(modes, 0.0)
    for index, prompt in enumerate(prompts):
        for name in list(modes)[:: -1 if index % 2 else 1]:
            count, elapsed_s = modes[name](prompt, args.max_tokens)
            counts[name] += count
            times_s[name] += elapsed_s
            print(f"prompt {index}, {name}: {count / elapsed_s:.2f} tokens/s", flush=True)
    speeds = {name: counts[name] / times_s[name] for name in modes}
    for name, speed in speeds.items():
        print(f"{name:<24}{speed:8.2f} tokens/s")
    print(f"plain over plain: {speeds['specrace, plain'] / speeds['transformers, plain']:.2f}")
    print(f"specrace over assisted: {speeds['specrace'] / speeds['transformers, assisted']:.2f}")


if __name__ == "__main__":
    main()
