"""The exact law of the real engine's output, found by following every way that its random numbers can fall.

Each random number starts as a region of possible values. Whenever the engine asks something of it, the region is split
by the answer, and the run takes one part. Runs are repeated until all parts have been taken. A number that is read
twice keeps its region, so noise that is shared, rightly or wrongly, is shared here too.
"""

import itertools
from collections import defaultdict
from unittest import mock

import numpy as np

from specrace.sampling.host_logits import HostLogits
from specrace.sampling.noise import Noise
from specrace.speculation.trees.optimal import node_weight

NEGLIGIBLE = 1e-9


def exact_law(run):
    """The probability of each value that `run()` can return."""
    law, scripts = defaultdict(float), [[]]
    while scripts:
        world = World(scripts.pop(), scripts)
        with (
            mock.patch.object(Noise, "flip", lambda *args: World.flip(world, *args)),  # noqa: B023
            mock.patch.object(Noise, "choose", lambda *args: World.choose(world, *args)),  # noqa: B023
            mock.patch.object(HostLogits, "gumbel_top_k", lambda *args, **kw: World.gumbel_top_k(world, *args, **kw)),  # noqa: B023
        ):
            outcome = run()
        law[outcome] += world.probability
    return dict(law)


class World:
    real_finishers = HostLogits.gumbel_top_k

    def __init__(self, script, other_scripts):
        self.script, self.other_scripts, self.num_forks = script, other_scripts, 0
        self.probability = 1.0
        self.regions = {}

    def fork(self, key, parts):
        """`parts` holds (size, region, answer)."""
        whole = sum(size for size, _, _ in parts)
        parts = [part for part in parts if part[0] > NEGLIGIBLE * whole]
        if self.num_forks == len(self.script):
            self.other_scripts += [[*self.script, index] for index in range(1, len(parts))]
            self.script.append(0)
        size, self.regions[key], answer = parts[self.script[self.num_forks]]
        self.num_forks += 1
        self.probability *= size / whole
        return answer

    def flip(self, noise, chance, *key):
        chance = min(chance, 1)
        return self.choose(noise, [chance, 1 - chance], *key) == 0

    def choose(self, noise, weights, *key):
        low, high = self.regions.get((noise.key, key), (0, 1))
        edges = np.clip(np.cumsum([0, *weights]) / sum(weights), low, high)
        return self.fork((noise.key, key), [(b - a, (a, b), i) for i, (a, b) in enumerate(itertools.pairwise(edges))])

    def gumbel_top_k(self, logits, row, draw, count):
        """Three exponentials, over their sum, are uniform on a triangle, and each order of finishing is a polygon."""
        speeds = logits.probabilities(row, draw).astype(float)
        key, runners, parts = (draw.noise.key, draw.position), np.flatnonzero(speeds).tolist(), []
        for leaders in itertools.permutations(runners, min(count, len(runners))):
            polygon = self.regions.get(key, np.eye(3))
            for place, leader in enumerate(leaders):
                for other in {*runners} - {*leaders[: place + 1]}:
                    polygon = clipped(polygon, np.eye(3)[other] / speeds[other] - np.eye(3)[leader] / speeds[leader])
            parts.append((area(polygon), polygon, polygon))
        # The real kernel decides, from a point within the part that was taken.
        gumbels = -np.log(np.mean(self.fork(key, parts), axis=0)).astype(np.float32)
        gumbels = np.pad(gumbels, (0, max(len(speeds) - 3, 0)))  # Any further tokens must be impossible.
        with mock.patch.object(Noise, "gumbel", lambda *_: gumbels):
            return World.real_finishers(logits, row, draw, count)


def clipped(polygon, normal):
    """The part of a convex polygon where the product with `normal` is positive."""
    result = []
    for start, end in zip(polygon, [*polygon[1:], *polygon[:1]], strict=True):
        before, after = start @ normal, end @ normal
        if before > 0:
            result.append(start)
        if (before > 0) != (after > 0):
            result.append(start + (end - start) * before / (before - after))
    return result


def area(polygon):
    edges = zip(polygon, [*polygon[1:], *polygon[:1]], strict=True)
    return abs(sum(start[0] * end[1] - start[1] * end[0] for start, end in edges))


def expected_tokens(shape, acceptance):
    """Return the expected number of tokens per target call, if the ranks of accepted guesses are independent."""
    return 1 + sum(node_weight(node, acceptance) for node in shape.nodes)
