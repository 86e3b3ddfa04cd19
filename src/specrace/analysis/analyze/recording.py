"""What `analyze` measures at each token: the target writes a text once, and every draft reads it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from specrace.analysis.analyze import channel, distances
from specrace.analysis.analyze.ranks import race_rank, rejection_rank
from specrace.analysis.replay import Step, replay
from specrace.backends.base import Backend
from specrace.engine.core import EngineCore
from specrace.engine.request import Request
from specrace.sampling.params import SamplingParams
from specrace.speculation.rules.rule import Weights

_DISTANCES = {
    "kl_bits": distances.kl_divergence,
    "total_variation": distances.total_variation,
    "harmonic_mean_bound": distances.harmonic_mean_bound,
    "race_formula": distances.race_acceptance,
}


@dataclass
class Recording:
    """One draft along one text, less the first token, which comes with the prompt and is never guessed."""

    ranks: dict[str, list[int]] = field(default_factory=lambda: {"race": [], "rejection": []})
    code_ranks: list[int] = field(default_factory=list)
    sums: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))

    def __len__(self) -> int:
        return len(self.code_ranks)

    def add(self, target: Weights, step: Step, token: int, random: np.random.Generator) -> None:
        draft, rank = step.probabilities(len(target)), race_rank(step, token)
        self.ranks["race"].append(rank)
        is_greedy = step.draw.settings.greedy  # and then both rules draft the best tokens in order
        self.ranks["rejection"].append(rank if is_greedy else rejection_rank(target, draft, token, random))
        self.code_ranks.append(channel.code_rank(step, token, len(target)))
        either = (target > 0) | (draft > 0)
        for name, distance in _DISTANCES.items():
            self.sums[name] += distance(target[either], draft[either])
        self.sums["target_entropy_bits"] += distances.entropy(target)


def record(core: EngineCore, drafts: Mapping[str, Backend], request: Request) -> dict[str, Recording]:
    """The engine's rule must be the race, whose noise the drafts then share."""
    prompt, target = list(request.tokens), core.target.backend
    output = [chunk.token_id for chunk in core.stream([request])]
    replays = [replay(target, prompt, output[:-1], request.params, target.vocab_size, core.scheduler.prefix_cache)]
    replays += [replay(draft, prompt, output[:-1], request.params, target.vocab_size) for draft in drafts.values()]
    recordings, random = {name: Recording() for name in drafts}, _generator(request.params, prompt)
    for index, (token, target_step, *draft_steps) in enumerate(zip(output, *replays, strict=True)):
        if index:
            weights = target_step.probabilities(target.vocab_size)
            for recording, step in zip(recordings.values(), draft_steps, strict=True):
                recording.add(weights, step, token, random)
    return recordings


def _generator(params: SamplingParams, prompt: Sequence[int]) -> np.random.Generator:
    return np.random.default_rng([(params.seed or 0) % 2**64, *prompt])
