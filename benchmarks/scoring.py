"""What the prefix cache saves in scoring, through the server. Other flags go to `specrace serve`.

    python benchmarks/scoring.py options                 # a second option after 1,000 tokens, against the first
    python benchmarks/scoring.py lm-eval --before SRC    # five-shot multiple choice, against another checkout's src/

Each time is given on the clock, and as the server's processor time, which needs Linux. lm-eval's includes its start.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest import mock

from serving import serving

NAMES, THINGS = ["Ada", "Ben", "Cleo", "Dev", "Eva", "Finn"], ["lamp", "kite", "drum", "vase", "coat", "book"]
PLACES = ["attic", "garden shed", "kitchen", "cellar", "hall", "spare room"]


def timed(work: Callable[[], object], pid: int) -> tuple[float, float]:
    def cpu_s() -> float:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    started_s, started_cpu_s = time.perf_counter(), cpu_s()
    work()
    return time.perf_counter() - started_s, cpu_s() - started_cpu_s


def report(times: dict[str, list[tuple[float, float]]]) -> None:
    medians = [[statistics.median(column) for column in zip(*runs, strict=True)] for runs in times.values()]
    for name, (clock_s, cpu_s) in zip(times, medians, strict=True):
        print(
            f"{name:7}{clock_s:8.2f} s {medians[0][0] / clock_s:5.1f}x, CPU {cpu_s:.2f} s {medians[0][1] / cpu_s:.1f}x"
        )


def options(args: argparse.Namespace, flags: list[str]) -> None:
    times: dict[str, list[tuple[float, float]]] = {"first": [], "second": []}
    with serving(*flags) as (client, pid):
        for seed in range(args.repeats):
            tokens = random.Random(seed).choices(range(100, 10_000), k=1010)
            for runs, option in zip(times.values(), [tokens[1000:1005], tokens[1005:]], strict=True):
                body = {"model": "m", "prompt": tokens[:1000] + option, "max_tokens": 1, "logprobs": 1, "echo": True}
                runs.append(timed(partial(client.post, "/completions", body=body, cast_to=bytes), pid))
    report(times)


def question(seed: int) -> dict[str, object]:
    draw = random.Random(seed)
    names, things, places = (draw.sample(words, 4) for words in (NAMES, THINGS, PLACES))
    story = " ".join(map("{} left the {} in the {}.".format, names, things, places))
    label = draw.randrange(4)
    return {
        "question": f"{story}\nQuestion: Where is the {things[label]}?\nAnswer: In the",
        "places": places,
        "label": label,
    }


def write_task(folder: Path, num_questions: int, sampler: str) -> None:
    files = {"train": str(folder / "train.jsonl"), "test": str(folder / "test.jsonl")}
    for file, seeds in zip(files.values(), [range(100), range(100, 100 + num_questions)], strict=True):
        Path(file).write_text("".join(json.dumps(question(seed)) + "\n" for seed in seeds))
    task = {"task": "places", "dataset_path": "json", "dataset_kwargs": {"data_files": files}, "test_split": "test"}
    task |= {"fewshot_split": "train", "fewshot_config": {"sampler": sampler}, "output_type": "multiple_choice"}
    task |= {"doc_to_text": "question", "doc_to_choice": "places", "doc_to_target": "label"}
    (folder / "places.yaml").write_text(json.dumps(task))


def lm_eval(args: argparse.Namespace, flags: list[str]) -> None:
    """An earlier checkout may lack /tokenizer_info, so it gets the tokenizer from the hub."""
    sides = {"before": ({"PYTHONPATH": args.before}, f"huggingface,tokenizer={args.model}"), "now": ({}, "remote")}
    times: dict[str, list[tuple[float, float]]] = {name: [] for name in sides}
    scores = []
    for name in [*sides] * args.repeats:
        environment, tokenizer = sides[name]
        with (
            mock.patch.dict(os.environ, environment),
            serving(*flags) as (client, pid),
            tempfile.TemporaryDirectory() as folder,
        ):
            write_task(Path(folder), args.questions, args.sampler)
            command = [args.lm_eval, "--model=local-completions", "--tasks=places", "--num_fewshot=5", "--log_samples"]
            command += [f"--model_args=model=m,base_url={client.base_url}completions,tokenizer_backend={tokenizer}"]
            command += [f"--include_path={folder}", f"--output_path={folder}/results"]
            times[name].append(timed(partial(subprocess.run, command, check=True, stdout=sys.stderr), pid))
            (samples,) = Path(folder).rglob("samples_*.jsonl")
            scores.append([json.loads(line)["resps"] for line in samples.read_text().splitlines()])
    report(times)
    if any(other != scores[0] for other in scores):
        sys.exit("the scores differ")
    print(f"All options of {len(scores[0])} questions have equal scores.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=["options", "lm-eval"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--before", default="", metavar="SRC")
    parser.add_argument("--lm-eval", default="lm_eval", metavar="PROGRAM")
    parser.add_argument("--questions", type=int, default=50)
    parser.add_argument(
        "--sampler", default="first_n", help="first_n keeps the shots, as MMLU does; default draws them"
    )
    args, flags = parser.parse_known_args()
    if args.case == "lm-eval" and not args.before:
        parser.error("lm-eval needs --before")
    (options if args.case == "options" else lm_eval)(args, [*flags, "--model", args.model])


if __name__ == "__main__":
    main()
