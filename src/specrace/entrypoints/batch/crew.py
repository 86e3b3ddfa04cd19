"""How many workers a cluster gets, and how many threads each of them has."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from specrace.errors import SpecraceError


class Crew(NamedTuple):
    num_workers: int
    num_threads: int  # of each, which reserves as many CPUs
    num_gpus: float  # of each


def plan_crew(
    nodes: Sequence[Mapping[str, float]], num_workers: int | None, num_threads: int | None, num_gpus: float
) -> Crew:
    """`nodes` are Ray's resources. Ray would wait for ever for a worker that fits nowhere, so that is refused."""

    def room_by_node(threads: int) -> list[int]:
        by_cpus = [node.get("CPU", 0) // threads for node in nodes]
        by_gpus = [node.get("GPU", 0) / num_gpus for node in nodes] if num_gpus else by_cpus
        return [int(min(room)) for room in zip(by_cpus, by_gpus, strict=True)]

    room = room_by_node(num_threads or 1)
    if num_workers is None:
        # On CPUs, a second copy of the model would only share the node's memory bandwidth with the first.
        num_workers = max(1, sum(room) if num_gpus else sum(map(bool, room)))
    if sum(room) < num_workers:
        cpus, gpus = (sum(node.get(kind, 0) for node in nodes) for kind in ("CPU", "GPU"))
        raise SpecraceError(
            f"the cluster ({cpus:g} CPUs, {gpus:g} GPUs) has room for {sum(room)} of {num_workers} workers; "
            "lower --ray-workers, --threads or --ray-gpus, or add nodes"
        )
    if num_threads is None:
        num_threads = 1
        while sum(room_by_node(num_threads + 1)) >= num_workers:
            num_threads += 1
    return Crew(num_workers, num_threads, num_gpus)
