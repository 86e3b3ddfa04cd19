"""Timed samples, each saved as soon as it is made, so that a run can be stopped and resumed.

The results file is JSON Lines: a header with the format's version and the settings, and then a line per sample.
"""

import argparse
import functools
import hashlib
import json
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass

from tasks import Problem, Setting

from specrace import SamplingParams, SpecraceError
from specrace.analysis.hardware import processor_name
from specrace.config import EngineConfig
from specrace.engine.api import engine_over
from specrace.engine.core import EngineCore
from specrace.errors import errors_about
from specrace.speculation.rules.verifier import verifier_for
from specrace.speculation.speculative_config import LoadedModels

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Sample:
    setting: str
    index: int
    k: int
    seed: int
    problem: str  # This digest reveals a resumed run that has other data.
    text: str
    decoded_tokens: int  # This and the next two fields count from after the first token.
    target_calls: int
    decode_s: float


class Sampler:
    def __init__(self, args: argparse.Namespace, problems: Mapping[str, Sequence[Problem]], **fixed: object) -> None:
        """`fixed` holds sampling parameters that replace the settings' own."""
        self._args, self._problems, self._fixed = args, problems, fixed
        self._header = {"format_version": FORMAT_VERSION, "processor": processor_name(), "fixed": fixed}
        self._header |= {name: getattr(args, name) for name in ("model", "draft", "rule", "seed")}
        verifier_for(args.rule)
        self._done = {(each.setting, each.index, each.k): each for each in self._resume()}

    def problem(self, setting: Setting, index: int) -> Problem:
        problems = self._problems[setting.task]
        return problems[index % len(problems)]

    def samples(self, setting: Setting, lookaheads: Sequence[int]) -> dict[int, list[Sample]]:
        """Return the samples by lookahead K, where 0 is plain decoding. The Ks take turns, since speed drifts."""
        for index in range(self._args.samples):
            digest = _digest(self.problem(setting, index).row)
            for k in lookaheads[:: -1 if index % 2 else 1]:
                if (setting.name, index, k) not in self._done:
                    self._add(self._make(setting, index, k, digest))
                elif self._done[setting.name, index, k].problem != digest:
                    raise SpecraceError(f"{self._args.results} was made from other data; name a new --results file")
        return {k: [self._done[setting.name, index, k] for index in range(self._args.samples)] for k in lookaheads}

    @functools.cached_property
    def _core(self) -> EngineCore:
        """Load the models and check every problem, so that a bad one cannot end a long run halfway."""
        core = EngineCore.load(EngineConfig(model=self._args.model, draft=self._args.draft))
        for problems in self._problems.values():
            for problem in problems[: self._args.samples]:
                with errors_about(problem.where):
                    core.make_request(problem.prompt, None)
        engine_over(core).generate([0], SamplingParams(max_tokens=8, ignore_eos=True))  # First calls allocate buffers.
        return core

    def _make(self, setting: Setting, index: int, k: int, digest: str) -> Sample:
        seed = int(_digest([self._args.seed, setting.name, index, k]), 16)
        params = SamplingParams(**{**setting.sampling, **self._fixed, "seed": seed})
        models = self._core.models if k else LoadedModels(self._core.target)
        core = EngineCore(models, EngineConfig(rule=self._args.rule, tree=f"chain:{k}"))
        # Only decoding is timed, so the lookaheads may share the target's prefill of a prompt.
        core.scheduler.prefix_cache = self._core.scheduler.prefix_cache
        done = engine_over(core).generate(self.problem(setting, index).prompt, params)
        stats = done.stats
        print(f"{setting.name}, sample {index + 1}, K = {k}: {stats.tokens_per_s:.1f} tokens/s", file=sys.stderr)
        return Sample(
            setting.name, index, k, seed, digest, done.text, stats.new_tokens - 1, stats.target_calls, stats.decode_s
        )

    def _add(self, sample: Sample) -> None:
        self._append(asdict(sample))
        self._done[sample.setting, sample.index, sample.k] = sample

    def _append(self, fields: Mapping[str, object]) -> None:
        with self._args.results.open("a") as file:
            file.write(json.dumps(fields) + "\n")

    def _resume(self) -> list[Sample]:
        path = self._args.results
        data = path.read_bytes() if path.exists() else b""
        *lines, cut_short = data.split(b"\n")
        if not lines and json.dumps(self._header).encode().startswith(cut_short):
            path.write_text(json.dumps(self._header) + "\n")
            return []
        try:
            header, samples = dict(json.loads(lines[0])), [Sample(**json.loads(line)) for line in lines[1:]]
            int(header["format_version"])
        except (ValueError, TypeError, LookupError):
            raise SpecraceError(f"{path} is not a results file, or is damaged; name a new one") from None
        if changed := [name for name, value in self._header.items() if header.get(name) != value]:
            raise SpecraceError(
                f"{path} was made with another {changed[0]} ({header.get(changed[0])}); name a new file"
            )
        os.truncate(path, len(data) - len(cut_short))
        return samples


def _digest(value: object) -> str:
    return hashlib.blake2b(json.dumps(value).encode(), digest_size=6).hexdigest()
