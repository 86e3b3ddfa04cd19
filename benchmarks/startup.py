"""Time from starting `specrace generate` to its first text, and its peak memory. Arguments are passed on to it.

python benchmarks/startup.py --weights q4
"""

import os
import statistics
import subprocess
import sys
import time

COMMAND = [sys.executable, "-m", "specrace", "generate", "Why is the sky blue?", "--seed", "0", "--max-tokens", "32"]


def run_once() -> tuple[float, int]:
    started = time.perf_counter()
    with subprocess.Popen([*COMMAND, *sys.argv[1:]], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout is not None
        if not process.stdout.read(1):
            sys.exit("the command failed; run it by itself to see why")
        first_text_s = time.perf_counter() - started
        process.stdout.read()
        _, _, usage = os.wait4(process.pid, 0)
    return first_text_s, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def main() -> None:
    run_once()  # This brings the files into the page cache.
    times_s, peaks = zip(*(run_once() for _ in range(5)), strict=True)
    print(f"first text after {statistics.median(times_s):.2f} s ({min(times_s):.2f} to {max(times_s):.2f})")
    print(f"peak memory {max(peaks) / 1e9:.3f} GB")


if __name__ == "__main__":
    main()
