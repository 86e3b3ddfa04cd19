"""Starts the parts, keeps them to their time, and prints the table."""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import gpu_check
from gpu_check import bits
from gpu_check.run import Result, Run
from specrace.backends.gpu.variants import VARIANTS
from specrace.utils.machine import usable_cores

# Each part must end by this share of the time. It may use what the earlier ones have left.
DEADLINES = {"8B": 0.65, "head": 0.7, "1.7B": 0.8, "digests": 0.89, "sanitizer": 0.98}
TOOLS = "memcheck", "racecheck"
EXACT_ROWS = {
    "8B logits": ("8B at Q4_K_M: logits against the CPU's", "equal"),
    "1.7B logits": ("1.7B in bf16: logits against the CPU's", "equal"),
    "digests": ("Pinned digests, with the device's tuning", "equal"),
    "variants": ("Pinned digests, with each variant", "equal"),
    **{tool: (f"Those under compute-sanitizer's {tool}", "no error") for tool in TOOLS},
}
ROWS = EXACT_ROWS | {
    "kernels": ("The kernels that those reach", "all"),
    "decoding": ("8B: plain decoding", "200 tokens/s"),
    "prefill": ("8B: prefill of 512 tokens", "6,000 tokens/s"),
    "rows": ("8B: a call of 16 rows against one row", "at most 1.5x"),
    "context": ("8B: 8,000 tokens of context against 200", "at most 1.4x"),
    "head": ("8B: an EAGLE-3 head's step against a call", "at most 12%"),
    "round": ("8B: all of a round but its forward passes", "at most 15%"),
    "transformers": ("1.7B against transformers' generate", "3x"),
    "launches": ("8B: launches in a layer", "at most 8"),
    "host": ("8B: the host's time for a call, without graphs", "under 2 ms"),
}


class Parts:
    def __init__(self, run: Run, limit_s: float) -> None:
        self.run, self.started_s, self._limit_s, self.has_crashed = run, time.monotonic(), limit_s, False

    def command(self, *arguments: object) -> list[str]:
        return [sys.executable, "-m", "gpu_check.parts", str(self.run.folder), *map(str, arguments)]

    def start(self, title: str, deadline: float, commands: Sequence[list[str]]) -> list[tuple[int | None, str]]:
        """Run commands side by side. Return each one's output, and its status unless it ran out of time."""
        print(f"{time.monotonic() - self.started_s:4.0f} s  {title}", file=sys.stderr, flush=True)
        self.run.remember("run", self.run)
        logs, children = [self.run.folder / f"{index}.log" for index in range(len(commands))], []
        try:
            for command, log in zip(commands, logs, strict=True):
                with log.open("w") as file:
                    children.append(
                        subprocess.Popen(
                            command, stdin=subprocess.DEVNULL, stdout=file, stderr=file, start_new_session=True
                        )
                    )
            for child in children:
                with suppress(subprocess.TimeoutExpired):
                    child.wait(max(0, self.started_s + deadline * self._limit_s - time.monotonic()))
            statuses = [child.poll() for child in children]
        finally:
            for child in children:
                if child.poll() is None:
                    os.killpg(child.pid, signal.SIGKILL)
                    with suppress(subprocess.TimeoutExpired):  # A hung driver may not let it go.
                        child.wait(2)
        return [(status, log.read_text(errors="replace")) for status, log in zip(statuses, logs, strict=True)]

    def do(self, title: str, deadline: float, *parts: Sequence[object]) -> None:
        for status, log in self.start(title, deadline, [self.command(*part) for part in parts]):
            self.note_end(title, status, log)

    def note_end(self, title: str, status: int | None, log: str) -> None:
        if status is None:
            self.run.report("notes", f"The part '{title}' ran out of time; --minutes gives it more.")
        elif status:
            self.has_crashed = True
            self.run.report(
                "notes", "\n    ".join([f"The part '{title}' ended with status {status}:", *log.splitlines()[-20:]])
            )

    def do_all(self, wanted: Sequence[str]) -> None:
        """Whatever is timed has the device and the processors to itself.

        The variants come first, since they compile side by side what the check at load would compile in turn.
        """
        self.do("opening the device", 0.15, ["device"])
        if not (info := self.run.recall("device")):
            return
        self.run.device = info.name
        large = ["8B", "head"] if "head" in wanted else ["8B"] * ("8B" in wanted)
        models = [["write", *names] for names in (large, ["1.7B"] * ("1.7B" in wanted)) if names]
        count = max(1, min(usable_cores() // 2, info.total_bytes // 2**31, 8))
        shards = range(count if "digests" in wanted else 0)
        self.do("weights and variants", 0.33, *models, *(("cases", "variants", shard, count) for shard in shards))
        for name in ("8B", "head", "1.7B"):
            if name in wanted:
                self.do(name, DEADLINES[name], [name])
        if shards:
            self.do("digests", DEADLINES["digests"], *(("cases", "digests", shard, count) for shard in shards))
        if "sanitizer" in wanted:
            self.sanitize(max(1, count // 2))

    def sanitize(self, count: int) -> None:
        folders = os.environ.get("PATH", ""), f"{os.environ.get('CUDA_HOME', '/usr/local/cuda')}/bin"
        program = shutil.which("compute-sanitizer", path=os.pathsep.join(folders))
        if not (program and str(self.run.device).startswith("cuda")):
            for tool in TOOLS:
                self.run.report(tool, "skipped: " + ("it needs a cuda device" if program else "it is not installed"))
            return
        shards = [(tool, shard) for tool in TOOLS for shard in range(count)]
        # The bindings look for functions that a driver may lack, which would count as errors.
        commands = [
            [program, "--tool", tool, "--report-api-errors", "no", *self.command("cases", tool, shard, count)]
            for tool, shard in shards
        ]
        for (tool, _), (status, log) in zip(
            shards, self.start("sanitizer", DEADLINES["sanitizer"], commands), strict=True
        ):
            text, is_clean = bits.sanitizer_verdict(log)
            if is_clean is False:
                self.run.report(tool, text, False)
                self.run.report("notes", "\n    ".join([f"The {tool} tool says:", *log.splitlines()[:20]]))
            elif is_clean is None and status is not None:
                self.run.report(tool, f"skipped: {text}")
            if "does not support" not in text:
                self.note_end(tool, status, log)


def result_of(run: Run, row: str) -> Result:
    """A row with many cases passes only when all of them have been run."""
    if not (results := run.results(row)):
        return Result(row, "not run")
    if row == "kernels":
        return bits.kernels_reached(run)
    if row not in ("digests", "variants", *TOOLS):
        return results[0]
    if faults := [result.text for result in results if result.is_met is False]:
        return Result(row, "\n    ".join([f"{len(faults)} failed:", *faults[:12]]), False)
    if skipped := [result for result in results if result.is_met is None]:
        return skipped[0]
    total = len(bits.cases(run, row))
    return Result(row, f"{len(results)} of {total} models passed", len(results) == total or None)


def print_table(run: Run) -> None:
    if info := run.recall("device"):
        print(f"\n{info.name}: {info.label}, {info.total_bytes / 1e9:.0f} GB; {info.driver}")
        print("The weights are random, so the texts are nonsense. The absolute bars are for an H100.")
        if not info.is_gpu:
            print("This OpenCL driver runs on the CPU, so its timings are not GPU speeds.")
        if run.is_tiny:
            print("With --tiny, the shapes and texts are far smaller than the rows say, so the timings mean nothing.")
        print(f"\n{'':<48}{'Bar':<16}{'':<8}Measured")
        for row, (title, bar) in ROWS.items():
            _, text, is_met = result_of(run, row)
            verdict = {True: "met", False: "FAILED" if row in EXACT_ROWS else "missed", None: "-"}[is_met]
            print(f"{title:<48}{bar:<16}{verdict:<8}{text}")
    print("", *(result.text for result in run.results("notes")), sep="\n")


def exit_status(run: Run, wanted: Sequence[str], *, has_crashed: bool) -> int:
    if any(result.is_met is False for row in EXACT_ROWS for result in run.results(row)):
        return 1
    needed = {"8B": "8B logits", "1.7B": "1.7B logits", "digests": "digests"}
    is_complete = run.recall("device") and all(run.results(row) for part, row in needed.items() if part in wanted)
    return 0 if is_complete and not has_crashed else 2


def main() -> int:
    parser = argparse.ArgumentParser(
        "gpu_check", description=gpu_check.__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", help="cuda[:N] or opencl[:N]; by default cuda:0, or else opencl:0")
    parser.add_argument("--parts", nargs="+", choices=DEADLINES, default=list(DEADLINES))
    parser.add_argument("--minutes", type=float, default=8, help="the time limit for all parts together")
    parser.add_argument("--profile", action="store_true", help="also time each kind of launch of the 8B shape")
    parser.add_argument(
        "--variant", choices=VARIANTS, metavar="NAME", help="use it, without the check at load or tuning"
    )
    parser.add_argument("--models", type=Path, metavar="FOLDER", help="keep the random weights here for the next run")
    parser.add_argument("--tiny", action="store_true", help="shrink everything, to try this program without a GPU")
    args = parser.parse_args()
    if args.profile and "8B" not in args.parts:
        parser.error("--profile needs the part 8B")
    if not args.minutes > 0:
        parser.error("--minutes must be above 0")

    os.environ["HF_HUB_OFFLINE"] = "1"
    for number in (signal.SIGTERM, signal.SIGHUP):  # These too must end the parts and remove the files.
        signal.signal(number, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as folder:
        run = Run(Path(folder), args.models or Path(folder), args.device, args.variant, args.tiny, args.profile)
        run.models.mkdir(parents=True, exist_ok=True)
        parts = Parts(run, 60 * args.minutes)
        try:
            parts.do_all(args.parts)
        except KeyboardInterrupt:
            return 130
        finally:
            print_table(run)
            print(f"\nThis took {time.monotonic() - parts.started_s:.0f} s.")
        return exit_status(run, args.parts, has_crashed=parts.has_crashed)


if __name__ == "__main__":
    sys.exit(main())
