"""Times several engines or settings on the same token ids, taking turns on every prompt.

    python benchmarks/peers/compare.py CONTESTANTS.toml PROMPTS --limit 28

Each table of the TOML file is a contestant: a shell `command` that starts one of the run_*.py scripts, and options for
that script's `generate`. Contestants with the same command share a process. Ratios are to the first contestant.

The peers' settings won short sweeps of drafts, draft lengths and thresholds. The TOML files expect a folder
`peers` with:

  ik, ik-avx2             a folder each with ik_llama.cpp's `llama-server`, of which the second is limited to AVX2
  llama-python            a virtual environment with llama-cpp-python
  1.7B-bf16.gguf, 1.7B-Q4_K_M.gguf, 360M-bf16.gguf, 135M-Q8_0.gguf
                          the SmolLM2 Instruct models, quantised by `llama-quantize`
  granite-bf16.gguf, granite-Q4_K_M.gguf
                          the same for granite-3.1-1b-a400m-instruct
  qwen3.5-Q4_K_M.gguf, gemma4-Q4_K_M.gguf
                          random weights, from benchmarks/random_model.py
"""

import argparse
import json
import subprocess
import sys
import time
import tomllib
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

from specrace.entrypoints.input_files.prompt_files import read_prompts
from specrace.tokenizer import open_tokenizer

WARM_UP = list(range(1000, 1100))


def ask(process: "subprocess.Popen[str]", prompt: list[int], max_tokens: int, options: object) -> dict[str, float]:
    assert process.stdin and process.stdout
    time.sleep(0.3)  # This lets the last engine's threads stop spinning.
    print(json.dumps({"prompt": prompt, "max_tokens": max_tokens, "options": options}), file=process.stdin, flush=True)
    figures: dict[str, float] = json.loads(process.stdout.readline() or sys.exit(f"{process.args!r} has failed"))
    return figures


def report(totals: dict[str, Counter[str]], prompts: list[list[int]]) -> None:
    print(f"{'tokens/s':28}{'decoding':>16}{'with the prompt':>16}{'prefill':>16}")
    first = None
    for name, total in totals.items():
        rates = [
            (total["new_tokens"] - len(prompts)) / total["decode_s"],
            total["new_tokens"] / (total["prefill_s"] + total["decode_s"]),
            sum(map(len, prompts)) / total["prefill_s"],
        ]
        first = first or rates
        print(f"{name:28}" + "".join(f"{a:9.1f} {a / b:5.2f}x" for a, b in zip(rates, first, strict=True)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("contestants", type=Path)
    parser.add_argument("prompts")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--limit", type=int, default=28)
    parser.add_argument("--max-tokens", type=int, default=128)
    args = parser.parse_args()

    tokenizer = open_tokenizer(args.tokenizer)
    chats = [[{"role": "user", "content": each.text}] for each in read_prompts(args.prompts)[: args.limit]]
    prompts = [tokenizer.encode_chat(chat) for chat in chats]
    contestants = tomllib.loads(args.contestants.read_text())
    totals = {name: Counter[str]() for name in contestants}
    with ExitStack() as stack:
        by_command, processes = {}, {}
        for name, options in contestants.items():
            if (command := options.pop("command")) not in by_command:
                process = subprocess.Popen(
                    command, shell=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
                )
                by_command[command] = stack.enter_context(process)
            processes[name] = by_command[command]
            ask(processes[name], WARM_UP, 16, options)
        for index, prompt in enumerate(prompts):
            for name in list(contestants)[:: -1 if index % 2 else 1]:
                figures = ask(processes[name], prompt, args.max_tokens, contestants[name])
                totals[name].update(figures)
                print(json.dumps({"prompt": index, "name": name} | figures), file=sys.stderr)
    report(totals, prompts)


if __name__ == "__main__":
    main()
