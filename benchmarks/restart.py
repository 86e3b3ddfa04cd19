"""Time to the first token of a long prompt in a new process, without and with the prefix cache on disk.

python benchmarks/restart.py --tokens 7700

Each time is given from the request, and from the start of the process, which adds Python's start and the loading.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import specrace
from specrace import Engine, SamplingParams
from specrace.tokenizer import open_tokenizer

QUESTIONS = "\n\nWhat does this code do?", "\n\nName one class that this code defines."


def answer(job: dict[str, Any]) -> dict[str, Any]:
    engine = Engine(**job["options"])
    asked_s = time.time()
    chunks = engine.stream([{"role": "user", "content": job["prompt"]}], SamplingParams(seed=0, max_tokens=16))
    first, first_s = next(chunks), time.time()
    done = [first, *chunks][-1].completion
    assert done is not None
    times = {"request_s": first_s - asked_s, "process_s": first_s - job["started_s"], "reply_s": time.time() - asked_s}
    return times | {"text": done.text, "tokens": done.stats.prompt_tokens, "cached": done.stats.cached_tokens}


def in_new_process(prompt: str, **options: object) -> dict[str, Any]:
    job = json.dumps({"prompt": prompt, "options": options, "started_s": time.time()})
    command = [sys.executable, __file__, "--child"]
    return dict(json.loads(subprocess.run(command, input=job, text=True, stdout=subprocess.PIPE, check=True).stdout))


def drop_from_page_cache(folder: str) -> None:
    for path in Path(folder).iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--draft", default="auto")
    parser.add_argument("--tokens", type=int, default=7700, help="about how long the prompt is")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--repeats", type=int, default=3, help="how many restarts to take the median of")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        return print(json.dumps(answer(json.load(sys.stdin))))

    source = "".join(file.read_text() for file in sorted(Path(specrace.__file__).parent.glob("engine/*.py")))
    tokenizer = open_tokenizer(args.model)
    document = "".join(map(tokenizer.token_text, tokenizer.encode_fragment(source)[: args.tokens - 40]))
    same, other = (document + question for question in QUESTIONS)
    options = {"model": args.model, "draft": args.draft, "threads": args.threads}
    in_new_process("Hello", **options)  # This brings the weights into the page cache.
    with tempfile.TemporaryDirectory() as folder:
        runs = {"no --cache-dir": [in_new_process(same, **options)]}
        options["cache_dir"] = folder
        runs["empty folder"] = [in_new_process(same, **options)]
        runs["restart"] = [in_new_process(same, **options) for _ in range(args.repeats)]
        if hasattr(os, "posix_fadvise"):
            drop_from_page_cache(folder)
            runs["restart, files not in memory"] = [in_new_process(same, **options)]
        if len({run["text"] for each in runs.values() for run in each}) > 1:
            sys.exit("the texts differ")
        runs["restart, another question"] = [in_new_process(other, **options)]
        num_bytes = sum(file.stat().st_size for file in Path(folder).iterdir())

    cold = runs["no --cache-dir"][0]
    print(f"{cold['tokens']} tokens of prompt, {num_bytes / 1e6:.0f} MB on disk")
    print(f"{'':30}{'cached':>7}{'first token':>18}{'from the start':>18}{'16 tokens':>18}")
    for name, each in runs.items():
        medians = {key: statistics.median(run[key] for run in each) for key in ("request_s", "process_s", "reply_s")}
        cells = (f"{time_s:9.2f} s {cold[key] / time_s:5.1f}x" for key, time_s in medians.items())
        print(f"{name:30}{each[0]['cached']:7}{''.join(cells)}")
    return None


if __name__ == "__main__":
    main()
