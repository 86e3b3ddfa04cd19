"""A model that is ready to run, whichever back end runs it."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from specrace.backends.base import Backend
from specrace.backends.resources import HOST, Device
from specrace.errors import errors_about
from specrace.sampling.logit_rules import LogitRules
from specrace.tokenizer import Tokenizer
from specrace.utils.checks import check_int

Progress = Callable[[str, float], None]  # Called with a model's name, and the share of the model that is loaded.


@dataclass(frozen=True)
class Model:
    """A back end, with what the model's files say about its text.

    Raw text ends at `eos_token_ids`. A chat also ends at `other_eos_token_ids`, which the other configs name.
    `why_no_trees` says why the back end takes no trees. `device` holds the KV cache. Under tensor parallelism, every
    rank but the first has `follow`, which repeats the first rank's calls.
    `prepare_taps` is told which hidden states an engine will ask for, so that a compiled model can get ready.
    """

    name: str
    backend: Backend
    tokenizer: Tokenizer
    generation_config: Mapping[str, Any]
    eos_token_ids: frozenset[int]
    why_no_trees: str = ""
    follow: Callable[[], None] | None = None
    device: Device = HOST
    other_eos_token_ids: frozenset[int] = frozenset()
    prepare_taps: Callable[[Sequence[int]], None] = lambda taps: None
    gpus: Sequence[str] = ()  # Reports name these beside the processor.
    files: Sequence[Path] = ()  # Our own back ends say what they read, and give its `file_identity` from before that.
    file_identity: str = ""

    @functools.cached_property
    def chat_eos_token_ids(self) -> frozenset[int]:
        """Return every token that any of the model's files names as the end of a turn.

        The files of fine-tunes often disagree, and a chat that misses the right token goes on to invent turns.
        """
        return self.eos_token_ids | self.other_eos_token_ids | self.tokenizer.end_of_turn_ids()

    @functools.cached_property
    def logit_rules(self) -> LogitRules:
        """Return what the generation config bans, forces or biases in raw text."""
        with errors_about(f"the generation settings of {self.name}"):
            return LogitRules.read(self.generation_config, self.eos_token_ids)


def is_loaded(model: object) -> bool:
    """Return whether this is a PyTorch model, without importing torch."""
    return hasattr(model, "named_parameters")


def eos_token_ids(name: str, tokenizer: Tokenizer, *configs: Mapping[str, Any]) -> frozenset[int]:
    """Return the ids of the first config that names any, as transformers does, or else the tokenizer's."""
    listed = [config.get("eos_token_id") for config in configs] + [tokenizer.eos_token_id, []]
    ids = next(entry for entry in listed if entry is not None)
    where = f"an eos_token_id in the config of {name}"
    return frozenset(check_int(where, token, 0) for token in (ids if isinstance(ids, list) else [ids]))


def named_eos_token_ids(configs: Iterable[object]) -> frozenset[int]:
    """Return the ids of all the configs, and of the text models within. Values such as null and -1 name no token."""
    found: set[int] = set()
    for config in configs:
        if isinstance(config, Mapping):
            ids = config.get("eos_token_id")
            found.update(
                token for token in (ids if isinstance(ids, list) else [ids]) if type(token) is int and token >= 0
            )
            found |= named_eos_token_ids([config.get("text_config")])
    return frozenset(found)
