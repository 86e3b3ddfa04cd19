"""The server under load, through OpenAI's client. Flags after the case go to `specrace serve`.

    python benchmarks/serving.py clients    # total tokens/s at 1 to 16 clients, against --draft none
    python benchmarks/serving.py steps      # the same ratio, with less noise
    python benchmarks/serving.py library    # one client, against the library
    python benchmarks/serving.py turns      # the first token of a second turn on 1,000 tokens, against a cold one
    python benchmarks/serving.py soak --model HuggingFaceTB/SmolLM2-135M-Instruct   # statuses and memory

Decoding is greedy and ignores EOS, prompts are never repeated to a server, and times include their prefill.
"""

import argparse
import itertools
import random
import re
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import openai

from specrace import Engine, SamplingParams
from specrace.config import EngineConfig
from specrace.engine.api import make_requests
from specrace.engine.core import EngineCore
from specrace.entrypoints.cli.engine_options import DEFAULT_MODEL
from specrace.speculation.speculative_config import LoadedModels

_TASKS = [
    "Explain the history of {}.",
    "Write a short story about {}.",
    "List some facts about {}.",
    "Describe {} to a child.",
]
_TOPICS = [
    "bridges",
    "honey",
    "chess",
    "volcanoes",
    "trains",
    "tea",
    "whales",
    "maps",
    "glass",
    "clocks",
    "rice",
    "comets",
    "paper",
    "jazz",
    "salt",
    "owls",
    "radio",
]


def chats() -> Iterator[list[Any]]:
    for index in itertools.count():
        yield [{"role": "user", "content": _TASKS[index % len(_TASKS)].format(_TOPICS[index % len(_TOPICS)])}]


@contextmanager
def serving(*flags: str) -> Iterator[tuple[openai.OpenAI, int]]:
    command = [sys.executable, "-m", "specrace", "serve", "--port=0", "--served-model-name=m", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(found[0] for line in process.stderr or [] if (found := re.search(r"http://\S+", line)))
            client = openai.OpenAI(base_url=url, api_key="none", max_retries=0)
            streamed(client, [{"role": "user", "content": "Hello."}], 16)
            yield client, process.pid
        finally:
            process.terminate()


def streamed(client: openai.OpenAI, messages: list[Any], length: int) -> tuple[str, float]:
    """Return the text, and the time to its first token."""
    started = time.perf_counter()
    stream = client.chat.completions.create(
        model="m", messages=messages, max_tokens=length, temperature=0, stream=True, extra_body={"ignore_eos": True}
    )
    pieces = [(chunk.choices[0].delta.content or "", time.perf_counter() - started) for chunk in stream]
    return "".join(text for text, _ in pieces), pieces[0][1]


def wave_s(client: openai.OpenAI, batch: list[list[Any]], length: int) -> float:
    started = time.perf_counter()
    with ThreadPoolExecutor(len(batch)) as threads:
        list(threads.map(lambda messages: streamed(client, messages, length), batch))
    return time.perf_counter() - started


def clients(args: argparse.Namespace, flags: list[str]) -> None:
    with serving(*flags) as (speculative, _), serving(*flags, "--draft=none") as (plain, _):
        source, one_plain = chats(), 0.0
        print("clients  speculative  plain  ratio  over one plain stream")
        for count in args.clients:
            times_s = {speculative: 0.0, plain: 0.0}
            for repeat in range(args.repeats):
                batch = list(itertools.islice(source, count))
                for client in list(times_s)[:: -1 if repeat % 2 else 1]:
                    times_s[client] += wave_s(client, batch, args.max_tokens)
            ours, theirs = (args.repeats * count * args.max_tokens / each for each in times_s.values())
            one_plain = one_plain or theirs
            print(f"{count:7}  {ours:11.1f}  {theirs:5.1f}  {ours / theirs:5.2f}  {ours / one_plain:5.2f}", flush=True)


def steps(args: argparse.Namespace, flags: list[str]) -> None:
    """Run `clients` without HTTP. The two cores take turns step by step, so a drift in speed affects both alike."""
    speculative, source = EngineCore.load(EngineConfig(model=args.model)), chats()
    cores = speculative, EngineCore(LoadedModels(speculative.target), EngineConfig())
    params = SamplingParams(temperature=0, max_tokens=args.max_tokens, ignore_eos=True)
    for core in cores:
        list(core.stream([core.make_request([{"role": "user", "content": "Hello."}], replace(params, max_tokens=16))]))
    for count in args.clients:
        times_s = dict.fromkeys(cores, 0.0)
        for _ in range(args.repeats):
            prompts = list(itertools.islice(source, count))
            runs = {core: core.run([make_requests(core, prompts, params, None)]) for core in times_s}
            while runs:
                behind, started = min(runs, key=times_s.__getitem__), time.perf_counter()
                if next(runs[behind], None) is None:
                    del runs[behind]
                times_s[behind] += time.perf_counter() - started
        ours_s, plain_s = times_s.values()
        print(f"{count:2} requests: {plain_s / ours_s:.3f} times the speed of --draft none", flush=True)


def library(args: argparse.Namespace, flags: list[str]) -> None:
    engine, times_s = Engine(args.model), {"library": 0.0, "server": 0.0}
    engine.generate([{"role": "user", "content": "Hello."}], SamplingParams(temperature=0, max_tokens=16))
    with serving(*flags) as (client, _):
        for index, messages in enumerate(itertools.islice(chats(), 4 * args.repeats)):
            for mode in list(times_s)[:: -1 if index % 2 else 1]:
                started = time.perf_counter()
                if mode == "server":
                    streamed(client, messages, args.max_tokens)
                else:
                    engine.generate(
                        messages, SamplingParams(temperature=0, max_tokens=args.max_tokens, ignore_eos=True)
                    )
                times_s[mode] += time.perf_counter() - started
    print(f"the server has {times_s['library'] / times_s['server']:.3f} times the library's speed")


def turns(args: argparse.Namespace, flags: list[str]) -> None:
    def opening(seed: int) -> list[Any]:
        return [{"role": "user", "content": "Count the owls: " + " ".join(random.Random(seed).choices(_TOPICS, k=950))}]

    with serving(*flags) as (client, _):
        for repeat in range(args.repeats):
            text, _ = streamed(client, opening(2 * repeat), 16)
            rest = [{"role": "assistant", "content": text}, {"role": "user", "content": "Are you sure? Count again."}]
            warm_s, cold_s = (streamed(client, opening(seed) + rest, 1)[1] for seed in (2 * repeat, 2 * repeat + 1))
            print(f"second turn {warm_s:.2f} s, cold {cold_s:.2f} s: {cold_s / warm_s:.1f} times sooner", flush=True)


def soak(args: argparse.Namespace, flags: list[str]) -> None:
    with serving(*flags) as (client, pid), ThreadPoolExecutor(16) as threads:

        def one(index: int) -> str:
            rng = random.Random(index)
            messages: list[Any] = [{"role": "user", "content": " ".join(rng.choices(_TOPICS, k=rng.randint(1, 8)))}]
            fields: dict[str, Any] = {"model": "m", "messages": messages, "max_tokens": rng.randint(1, 16)}
            if index % 10 == 1:
                fields["response_format"] = {"type": "json_object"}
            try:
                if index % 5:
                    client.chat.completions.create(**fields, temperature=rng.choice([0, 0.8, 0.8, -1]))
                    return "200"
                with client.chat.completions.create(model="m", messages=messages, stream=True) as stream:
                    next(stream)
                    return "cancelled"
            except openai.APIStatusError as error:
                return str(error.status_code)

        outcomes = Counter[str]()
        for count, outcome in enumerate(threads.map(one, range(args.requests)), 1):
            outcomes[outcome] += 1
            if count % (args.requests // 10) == 0:
                resident_mb = int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * 4096 / 1e6
                print(f"{count} requests: {resident_mb:.0f} MB, {dict(outcomes)}", flush=True)


def main() -> None:
    cases = {case.__name__: case for case in (clients, steps, library, turns, soak)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", choices=cases)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 2, 4, 8, 16])
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--requests", type=int, default=2000)
    args, flags = parser.parse_known_args()
    cases[args.case](args, ["--model", args.model, *flags])


if __name__ == "__main__":
    main()
