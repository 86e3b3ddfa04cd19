"""Speed ratios between our own settings. They decode in step, so that a drifting machine slows all alike.

python benchmarks/lockstep.py worst PROMPTS --limit 2 --max-tokens 256
"""

import argparse
import bisect
import inspect
import random
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from specrace import Budget, Drafter, DraftRequest, SamplingParams, Stats, TokenTree
from specrace.analysis.hardware import peak_memory_bytes
from specrace.config import EngineConfig
from specrace.engine.core import EngineCore
from specrace.entrypoints.input_files.prompt_files import read_prompts
from specrace.speculation.speculative_config import LoadedModels

FIXED_TREES = [
    "chain:2",
    "chain:3",
    "chain:4",
    "chain:5",
    "dynamic:3",
    "dynamic:5",
    "dynamic:7",
    "dynamic:15",
    "optimal:15",
]
FILE = "".join(inspect.getsourcelines(bisect)[0][:60])


class Useless(Drafter):
    """Guesses random tokens, after an optional delay."""

    def __init__(self, delay_s: float = 0) -> None:
        self._delay_s = delay_s

    def propose(self, requests: Sequence[DraftRequest], budgets: Sequence[Budget]) -> list[TokenTree]:
        time.sleep(self._delay_s)
        trees = [TokenTree(request.tokens[-1]) for request in requests]
        for tree in trees:
            tree.add_chain(random.sample(range(1000, 2000), 8))
        return trees


class Setting(NamedTuple):
    models: LoadedModels
    params: SamplingParams
    tree: str = "auto"


def settings_for(case: str, models: LoadedModels, params: SamplingParams) -> dict[str, Setting]:
    """Return the settings that a case compares. Ratios are to the first."""
    plain = Setting(LoadedModels(models.target), params)
    if case == "trees":
        return {tree: Setting(models, params, tree) for tree in ["auto", *FIXED_TREES]}
    if case == "rewrite":
        return {"plain": plain, "auto": Setting(models, replace(params, prediction=FILE))}
    if case == "worst":
        params = replace(params, temperature=1.5, ignore_eos=True)
        return {
            "plain": plain._replace(params=params),
            "auto": Setting(models, params),
            "useless": Setting(LoadedModels(models.target, user_drafter=Useless()), params),
            "useless, slow": Setting(LoadedModels(models.target, user_drafter=Useless(0.1)), params),
        }
    return {"plain": plain, "auto": Setting(models, params)}


def texts_for(case: str, prompts: Sequence[str], limit: int) -> list[str]:
    if case == "rewrite":
        return [f"Rename the variable `lo` to `low` in this file, and reply with the whole file.\n\n```\n{FILE}```"]
    return list(prompts[:limit])


def run_in_step(cores: Mapping[str, EngineCore], settings: Mapping[str, Setting], text: str) -> dict[str, Stats]:
    chat, (first, *_) = [{"role": "user", "content": text}], cores.values()
    for core in cores.values():
        core.clear_cache()
        if not core.models.heads:  # The target then prefills the prompt only once. A head needs its hidden states.
            core.scheduler.prefix_cache = first.scheduler.prefix_cache
    request = first.make_request(chat, SamplingParams(max_tokens=1))
    list(first.stream([request]))
    num_tokens, prefill_s = request.stats.prompt_tokens, request.stats.prefill_s
    print(f"a prompt of {num_tokens} tokens, prefilled at {num_tokens / prefill_s:.0f} a second")
    streams = [core.stream([core.make_request(chat, settings[name].params)]) for name, core in cores.items()]
    *_, last_chunks = zip(*streams, strict=True)
    done = [chunk.completion for chunk in last_chunks if chunk.completion]
    assert all(each.token_ids == done[0].token_ids for each in done), "the texts differ"
    return {name: each.stats for name, each in zip(settings, done, strict=True)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", choices=["usual", "trees", "worst", "rewrite"])
    parser.add_argument("prompts")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--weights", default="stored")
    parser.add_argument("--draft", default="auto")
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--limit", type=int, default=7)
    parser.add_argument("--max-tokens", type=int, default=128)
    args = parser.parse_args()

    models = EngineCore.load(EngineConfig(model=args.model, draft=args.draft, weights=args.weights)).models
    params = SamplingParams(temperature=args.temperature, seed=0, max_tokens=args.max_tokens)
    settings = settings_for(args.case, models, params)
    cores = {name: EngineCore(each.models, EngineConfig(tree=each.tree)) for name, each in settings.items()}
    prompts = read_prompts(args.prompts)
    texts = texts_for(args.case, [each.text for each in prompts], args.limit)
    runs = [run_in_step(cores, settings, text) for text in texts]

    tokens, first_s = sum(next(iter(run.values())).new_tokens - 1 for run in runs), None
    print(f"{'':14} tokens/s  ratio  tokens a call  ms a round: drafting, target, rest")
    for name in settings:
        calls, decode_s, draft_s, target_s = (
            sum(getattr(run[name], field) for run in runs)
            for field in ("target_calls", "decode_s", "draft_s", "target_s")
        )
        first_s = first_s or decode_s
        parts = ", ".join(f"{each / calls * 1e3:.1f}" for each in (draft_s, target_s, decode_s - draft_s - target_s))
        print(f"{name:14} {tokens / decode_s:8.1f} {first_s / decode_s:6.2f} {tokens / calls:14.2f}  {parts}")
    if args.case == "usual":
        by_category = defaultdict[object, list[dict[str, Stats]]](list)
        for prompt, run in zip(prompts, runs, strict=False):
            by_category[prompt.category].append(run)
        for category, own in by_category.items():
            plain_s, auto_s = (sum(run[name].decode_s for run in own) for name in settings)
            print(f"{category}: {plain_s / auto_s:.2f}")
    print(f"{tokens} tokens each, the same in all; peak memory {peak_memory_bytes() / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
