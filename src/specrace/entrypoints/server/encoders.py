"""Models for embeddings and reranking."""

from specrace.checkpoints.downloads import Task
from specrace.errors import SpecraceError


def memory_needed(name: str) -> int:
    return 0


def download(name: str) -> None:
    pass


class Encoder:
    max_length: int

    def __init__(self, name: str, task: Task, threads: int | None) -> None:
        raise SpecraceError(f"{name} is a model for {task}, which cannot be served")

    def is_alive(self) -> bool:
        return False

    def close(self) -> None:
        pass
