"""The transformers back end against transformers' own `generate`, on the same loaded models.

    python benchmarks/against_transformers.py --limit 7
    python benchmarks/against_transformers.py --device cuda --compile

Decoding is greedy and ignores EOS. The modes take turns on each prompt, and a time includes reading the prompt.
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from specrace import Engine, SamplingParams, analysis
from specrace.prompt_files import read_prompts

Mode = Callable[[list[int], int], list[int]]  # from a prompt and a length to the output


def of_transformers(model: Any, **options: Any) -> Mode:
    def run(prompt: list[int], length: int) -> list[int]:
        ids = torch.tensor([prompt], device=model.device)
        output = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=length, **options)
        return list(output[0, len(prompt) :].tolist())

    return run


def of_specrace(engine: Engine) -> Mode:
    def run(prompt: list[int], length: int) -> list[int]:
        engine.clear_cache()
        return engine.generate(prompt, SamplingParams(temperature=0, max_tokens=length, ignore_eos=True)).token_ids

    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompts", default=analysis.BUILT_IN_PROMPTS)
    parser.add_argument("--limit", type=int)
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--compile", action="store_true")
    args = parser.parse_args()

    target, draft = (
        AutoModelForCausalLM.from_pretrained(name, device_map=args.device) for name in (args.model, args.draft)
    )
    for model in (target, draft):
        model.generation_config.update(do_sample=False, eos_token_id=None)
    engine = Engine(target, draft, compile=args.compile)
    modes = {
        "transformers, plain": of_transformers(target),
        "specrace, plain": of_specrace(Engine(target, "none", compile=args.compile)),
        "transformers, assisted": of_transformers(target, assistant_model=draft),
        "specrace": of_specrace(engine),
    }
    encode = engine._pair.target.tokenizer.encode_chat
    prompts = [encode([{"role": "user", "content": each.text}]) for each in read_prompts(args.prompts)[: args.limit]]
    for run in modes.values():
        run(encode([{"role": "user", "content": "Describe a river."}]), 16)

    times_s = dict.fromkeys(modes, 0.0)
    for index, prompt in enumerate(prompts):
        for name in list(modes)[:: -1 if index % 2 else 1]:
            started = time.perf_counter()
            output = modes[name](prompt, args.max_tokens)
            times_s[name] += (elapsed_s := time.perf_counter() - started)
            assert len(output) == args.max_tokens
            print(f"prompt {index}, {name}: {len(output) / elapsed_s:.2f} tokens/s", flush=True)
    for name, total_s in times_s.items():
        print(f"{name:<24}{len(prompts) * args.max_tokens / total_s:8.2f} tokens/s")
    print(f"plain over plain: {times_s['transformers, plain'] / times_s['specrace, plain']:.2f}")
    print(f"specrace over assisted: {times_s['transformers, assisted'] / times_s['specrace']:.2f}")


if __name__ == "__main__":
    main()
