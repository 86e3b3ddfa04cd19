"""What a target call costs by its number of rows, beside the speed at which this machine can read memory at all.

python benchmarks/call_cost.py --rows 1 4 12 32 --context 200
"""

import argparse
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from specrace.analysis.replay import prefill
from specrace.config import EngineConfig
from specrace.engine.core import EngineCore
from specrace.utils.machine import usable_cores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--weights", default="stored")
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 4, 8, 12, 16, 24, 32, 64])
    parser.add_argument("--context", type=int, default=200)
    parser.add_argument("--repeats", type=int, default=15)
    args = parser.parse_args()

    backend = EngineCore.load(EngineConfig(model=args.model, draft="none", weights=args.weights)).target.backend
    kv_cache = prefill(backend, [position % backend.vocab_size for position in range(args.context + 1)])

    # For comparison, as many threads read as much memory as the weights take, with NumPy's vectorised maximum.
    parts = [np.ones(backend.weight_bytes // 8 // usable_cores(), np.int64) for _ in range(usable_cores())]
    times_s: dict[int, list[float]] = {rows: [] for rows in [0, *args.rows]}
    with ThreadPoolExecutor(len(parts)) as threads:
        for _ in range(args.repeats):
            for rows, samples in times_s.items():
                time.sleep(0.005)  # This lets the engine's threads stop spinning.
                started = time.perf_counter()
                if rows:
                    parents = [args.context + (node - 1) // 2 for node in range(rows)]  # This is a binary tree.
                    backend.forward([kv_cache.input_for(range(rows), parents, range(rows))])
                else:
                    list(threads.map(np.max, parts))
                samples.append(time.perf_counter() - started)
                kv_cache.cache.trim(args.context)

    first = times_s[args.rows[0]]
    print(f"rows      ms   GB/s   time against {args.rows[0]} row(s); all are medians")
    for rows, samples in times_s.items():
        median_s = statistics.median(samples)
        ratio = statistics.median(own / other for own, other in zip(samples, first, strict=True))
        print(f"{rows or 'read':>4} {median_s * 1e3:7.1f} {backend.weight_bytes / median_s / 1e9:6.1f}   {ratio:.2f}")


if __name__ == "__main__":
    main()
