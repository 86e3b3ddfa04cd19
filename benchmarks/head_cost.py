"""What one step of a draft head costs, against one call of its target. Weights may be random, as only time counts.

    python benchmarks/head_cost.py MODEL.gguf mtp
    python benchmarks/head_cost.py MODEL.gguf benchmarks/shapes/qwen3-1.7B-eagle3.json --random-weights FOLDER

With --random-weights, the draft is only a head's config. The head is then written to FOLDER, and loaded from there.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from specrace import Engine, SamplingParams
from specrace.backends.loader import LoadConfig, PendingModel
from specrace.config import EngineConfig
from specrace.engine.api import core_of, engine_over
from specrace.engine.core import EngineCore
from specrace.speculation.heads.loading import method_of, read_head_spec
from specrace.speculation.heads.spec import TargetShape
from specrace.speculation.speculative_config import LoadedModels

DEPTH, NUM_TOKENS = 3, 40


def write_random_head(folder: Path, config_file: Path, model: str) -> None:
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(config_file.read_text())
    config, target = json.loads(config_file.read_text()), PendingModel(model, LoadConfig(backend="native")).info.spec
    assert target is not None
    shape = TargetShape(target.vocab_size, target.hidden_size, len(target.layers), target)
    spec = read_head_spec(str(method_of(config, has_tokenizer=False)), config, shape)
    rng, tensors = np.random.default_rng(0), {}
    for (role, layer), size in spec.shapes.items():
        if role not in spec.optional:
            values = rng.standard_normal(size, np.float32) * size[-1] ** -0.5 + (len(size) == 1)
            tensors[f"{spec.model.name(role, layer)}.weight"] = values.astype(np.float16)
    offsets = {"d2t": np.arange(spec.num_draft_tokens)} if spec.num_draft_tokens else {}
    save_file(tensors | offsets, folder / "model.safetensors")


def timed(function: Callable[..., Any], times_s: list[float]) -> Callable[..., Any]:
    def wrapper(*args: Any) -> Any:
        started_s, result = time.perf_counter(), function(*args)
        times_s.append(time.perf_counter() - started_s)
        return result

    return wrapper


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("draft")
    parser.add_argument("--random-weights", type=Path, metavar="FOLDER")
    parser.add_argument("--context", type=int, default=200)
    args = parser.parse_args()
    if args.random_weights:
        write_random_head(args.random_weights, Path(args.draft), args.model)

    engine = Engine(args.model, args.random_weights or args.draft, tree=f"chain:{DEPTH}")
    core, steps_s, calls_s = core_of(engine), list[float](), list[float]()
    plain = engine_over(EngineCore(LoadedModels(core.target), EngineConfig()))
    # This times a whole step: the head's layers, its logits, and drawing the candidates.
    core._drafter._expand = timed(core._drafter._expand, steps_s)  # type: ignore[method-assign]
    prompt = np.random.default_rng(0).integers(core.target.backend.vocab_size, size=args.context).tolist()
    params = SamplingParams(temperature=0, max_tokens=NUM_TOKENS, ignore_eos=True)
    streams = engine.stream(prompt, params), plain.stream(prompt, params)
    for _ in range(NUM_TOKENS - DEPTH - 1):
        next(streams[0])
        timed(next, calls_s)(streams[1])
    call_s = statistics.median(calls_s)
    print(f"a plain call takes {call_s * 1e3:.1f} ms")
    for name, samples in ("a round's first step", steps_s[::DEPTH]), ("a later step", steps_s[1::DEPTH]):
        print(f"{name} takes {statistics.median(samples) * 1e3:.2f} ms, or {statistics.median(samples) / call_s:.1%}")


if __name__ == "__main__":
    main()
