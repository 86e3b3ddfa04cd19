"""The fixed tree that gives the most tokens per target call (Kobus & Gündüz 2025, Algorithm 3).

The acceptance distribution R gives the chance that the output is the draft's first candidate, its second, and so on. If
ranks are independent, a node is reached with the product of R along its path, and a round gives one token plus the sum
of those weights. `acceptance` lists the first values of R; later ranks are never drafted.
"""

import heapq
import itertools
import logging
import math
import os
from collections.abc import Sequence

import numpy as np

from specrace.errors import SpecraceError
from specrace.speculation.trees.fixed import FixedShape, Ranks
from specrace.utils.checks import check_float, invalid_value
from specrace.utils.user_files import read_json

ANALYSIS_FORMAT = "specrace-analysis"
_log = logging.getLogger("specrace")
_REMEDY = "write one with `specrace analyze --output FILE`"


def node_weight(node: Ranks, acceptance: Sequence[float]) -> float:
    return math.prod(acceptance[rank - 1] if rank <= len(acceptance) else 0.0 for rank in node)


def optimal(size: int, acceptance: Sequence[float]) -> FixedShape:
    decreases = all(earlier >= later for earlier, later in itertools.pairwise(acceptance))
    return by_priority_queue(size, acceptance) if decreases else by_subtree_sizes(size, acceptance)


def by_priority_queue(size: int, acceptance: Sequence[float]) -> FixedShape:
    """Add the heaviest node again and again. It is optimal if no node outweighs its earlier sibling."""
    queue: list[tuple[float, Ranks]] = [(-acceptance[0], (1,))]
    nodes = []
    for _ in range(size):
        _, node = heapq.heappop(queue)
        nodes.append(node)
        for successor in (*node, 1), (*node[:-1], node[-1] + 1):  # The node's first child and next sibling.
            if successor[-1] <= len(acceptance):
                heapq.heappush(queue, (-node_weight(successor, acceptance), successor))
    return FixedShape(nodes)


def by_subtree_sizes(size: int, acceptance: Sequence[float]) -> FixedShape:
    """Use dynamic programming, as Sequoia does (Chen et al. 2024), since a light sibling may hide a heavy one."""
    chances = np.array(acceptance[:size])
    # best[j, n]: the most weight that n nodes can have as a root's children of rank above j, and their descendants.
    best = np.zeros((len(chances) + 1, size + 1))
    best[-1, 1:] = -np.inf
    below = np.zeros(best.shape, int)  # How many of the n then go under the first of those children.
    for count in range(1, size + 1):
        splits = chances[:, None] * (1 + best[0, :count]) + best[1:, :count][:, ::-1]
        best[:-1, count], below[:-1, count] = splits.max(axis=1), splits.argmax(axis=1)

    nodes: list[Ranks] = []
    pending: list[tuple[Ranks, int]] = [((1,), size)]
    while pending:
        node, count = pending.pop()
        if count:
            nodes.append(node)
            num_below = int(below[node[-1] - 1, count])
            pending += ((*node[:-1], node[-1] + 1), count - 1 - num_below), ((*node, 1), num_below)
    return FixedShape(nodes)


class Acceptance:
    """R as users give it: as numbers, or in a file that `specrace analyze` wrote. Checking it needs no model."""

    def __init__(self, given: object, rule: str) -> None:
        self._path = os.fspath(given) if isinstance(given, str | os.PathLike) else None
        self._by_draft = {"": _checked("acceptance", given)} if self._path is None else _read(self._path, rule)

    def of(self, draft: str) -> list[float]:
        if len(self._by_draft) == 1:  # a folder may have moved since
            ((name, acceptance),) = self._by_draft.items()
            if self._path is not None and name != draft:
                _log.warning("%s was made with draft %s, not %s, so its tree may not suit", self._path, name, draft)
            return acceptance
        if draft not in self._by_draft:
            raise SpecraceError(f"{self._path} does not cover draft {draft}; use one of {', '.join(self._by_draft)}")
        return self._by_draft[draft]


def _read(path: str, rule: str) -> dict[str, list[float]]:
    document = read_json(path, _REMEDY)
    if not isinstance(document, dict) or document.get("format") != ANALYSIS_FORMAT:
        raise SpecraceError(f"{path} is not an analysis; {_REMEDY}")
    if document.get("format_version") not in (1, 2):
        raise invalid_value(f"the format version of {path}", document.get("format_version"), "1 or 2; upgrade specrace")
    if rule not in ("race", "rejection"):
        raise SpecraceError(f"{path} covers rules race and rejection, not {rule}; leave it out to measure that rule")
    try:
        drafts = [draft for draft in document["drafts"] if rule in draft["rules"]]
        found = {str(draft["name"]): draft["rules"][rule]["acceptance"] for draft in drafts}
    except (KeyError, TypeError):
        found = {}
    if not found:
        raise SpecraceError(f"{path} has no acceptance distribution for rule {rule}; {_REMEDY}")
    return {name: _checked(f"the acceptance in {path}", values) for name, values in found.items()}


def _checked(name: str, values: object) -> list[float]:
    values = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(values, Sequence) or not values:
        raise invalid_value(name, values, "a list of each rank's probability, or a file from `specrace analyze`")
    chances = [check_float(f"a probability in {name}", value, 0, 1) for value in values]
    if sum(chances) > 1 + 1e-6:
        raise SpecraceError(f"{name} adds up to {sum(chances):.6g}; probabilities may add up to at most 1")
    return chances
