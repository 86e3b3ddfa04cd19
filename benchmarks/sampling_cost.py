"""The share of a round that goes to sampling, with a vocabulary of 150,000 tokens and top-p 0.95.

The models have the sizes of SmolLM2-1.7B and -135M but for the vocabulary. Their weights are random, so their
distributions are flat, which is the hardest case for top-p. It needs 5 GB in the temporary folder.
"""

import functools
import json
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from specrace import SamplingParams
from specrace.checkpoints import Checkpoint
from specrace.config import EngineConfig
from specrace.engine.api import engine_over
from specrace.engine.core import EngineCore
from specrace.sampling.host_logits import HostLogits
from specrace.speculation.speculative_config import LoadedModels

VOCAB_SIZE = 150_000


def write_random_model(like: str, folder: Path) -> Path:
    source = Checkpoint.open(like)
    folder.mkdir()
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(source.folder / name, folder / name)
    (folder / "config.json").write_text(json.dumps(source.config | {"vocab_size": VOCAB_SIZE}))
    shapes = {name: tensor.shape for name, tensor in source.tensors().items()}
    shapes["model.embed_tokens.weight"] = (VOCAB_SIZE, source.config["hidden_size"])
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * int(np.prod(shape))
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    encoded = json.dumps(header).encode()
    # The number of values is a prime, so that no row repeats.
    values = 0.02 * np.random.default_rng(0).standard_normal(10_000_019, np.float32)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        for index, shape in enumerate(shapes.values()):
            pool = np.roll(values, 7919 * index) if len(shape) == 2 else np.ones(1, np.float32)
            file.write(np.resize((pool.view(np.uint32) >> 16).astype("<u2"), shape).data)
    return folder


def timed(method: Callable[..., Any], log: list[float]) -> Callable[..., Any]:
    @functools.wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        started = time.perf_counter()
        result = method(*args, **kwargs)
        log.append(time.perf_counter() - started)
        return result

    return wrapper


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        target, draft = (
            write_random_model(f"HuggingFaceTB/SmolLM2-{size}-Instruct", Path(scratch, size))
            for size in ("1.7B", "135M")
        )
        loaded = EngineCore.load(EngineConfig(model=target, draft=draft)).models
    log: list[float] = []
    for name in ("gumbel_top_k", "top_k"):  # These do all the work on logits, including the drafter's and the noise.
        setattr(HostLogits, name, timed(getattr(HostLogits, name), log))

    params = SamplingParams(temperature=1, top_p=0.95, seed=0, max_tokens=128, ignore_eos=True)
    for label, models, tree in [
        ("plain", LoadedModels(loaded.target), "auto"),
        ("auto", loaded, "auto"),
        ("chain:4", loaded, "chain:4"),
    ]:
        log.clear()
        stats = engine_over(EngineCore(models, EngineConfig(tree=tree))).generate([1, 2, 3], params).stats
        share, round_ms = sum(log) / stats.decode_s, 1e3 * stats.decode_s / stats.target_calls
        print(f"{label:8} {share:.1%} of {round_ms:.0f} ms a round, at {stats.tokens_per_call:.2f} tokens per call")


if __name__ == "__main__":
    main()
