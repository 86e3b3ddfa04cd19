"""The time to verify a receipt, against a prefill of as many tokens and against writing the reply."""

import argparse
import statistics
import time
from collections.abc import Callable

from specrace import Engine, SamplingParams
from specrace.entrypoints.cli.engine_options import DEFAULT_MODEL


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()

    engine = Engine(args.model, "none", reuse=False)
    params = SamplingParams(seed=1, temperature=0.8, top_p=0.95, max_tokens=args.tokens, ignore_eos=True, receipt=True)
    done = engine.generate("Once upon a time", params)
    receipt = done.receipt
    assert receipt is not None
    text = receipt["prompt_token_ids"] + done.token_ids

    def timed(work: Callable[[], object]) -> float:
        started = time.perf_counter()
        assert work()
        return time.perf_counter() - started

    pairs = [
        (timed(lambda: engine.verify(receipt)), timed(lambda: engine.generate(text, SamplingParams(max_tokens=1))))
        for _ in range(args.repeats)
    ]
    ratios = [verify_s / prefill_s for verify_s, prefill_s in pairs]
    verify_s = statistics.median(verify_s for verify_s, _ in pairs)
    print(
        f"verify: {verify_s:.2f} s, {statistics.median(ratios):.2f}x a prefill ({min(ratios):.2f} to {max(ratios):.2f})"
    )
    print(f"plain decoding: {done.stats.decode_s:.2f} s")


if __name__ == "__main__":
    main()
