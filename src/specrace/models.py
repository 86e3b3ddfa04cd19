"""A model that is ready to run, whichever back end runs it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from specrace.backends.contract import Backend
from specrace.checks import whole_number
from specrace.machine import usable_memory_bytes
from specrace.text import Tokenizer

Progress = Callable[[str, float], None]  # a model's name, and the share of it that is loaded


@dataclass(frozen=True)
class Model:
    name: str
    backend: Backend
    tokenizer: Tokenizer
    generation_config: Mapping[str, Any]
    eos_token_ids: frozenset[int]
    limitation: str = ""  # why its back end takes no trees
    follow: Callable[[], None] | None = None  # under tensor parallelism, the work of every rank but the first
    free_bytes: Callable[[], int | None] = usable_memory_bytes  # where its keys and values go


def eos_token_ids(name: str, tokenizer: Tokenizer, *configs: Mapping[str, Any]) -> frozenset[int]:
    """Those of the first config that names any, or else the tokenizer's."""
    listed = [config.get("eos_token_id") for config in configs] + [tokenizer.eos_token_id, []]
    ids = next(each for each in listed if each is not None)
    where = f"an eos_token_id in the config of {name}"
    return frozenset(whole_number(where, each, 0) for each in (ids if isinstance(ids, list) else [ids]))
