"""Running a model through its own cache, which holds a single text: for ALiBi, recurrent layers and the unforeseen.

A chain of guesses takes one call, and the rejected ones are cropped. Any other feed is scored right too, but slowly: a
call for each branch and each sequence, and where the state cannot go back far enough, the text is read again.
"""

import copy
from collections.abc import Sequence
from typing import Any, Literal, Self

import torch
from transformers import DynamicCache

from specrace.backends.base import ForwardInput
from specrace.backends.token_cache import common_prefix_length
from specrace.backends.transformers.slots import Slots
from specrace.backends.transformers.wrapped import WrappedModel

# What a model's state is trusted with: going back; a prompt and then single tokens, as in `generate`; or nothing.
Trust = Literal["rollback", "steps", "none"]
_FEW_TOKENS, _MAX_CHAIN = 32, 256


class _ChainCache(Slots):
    def __init__(self, trust: Trust) -> None:
        super().__init__()
        self.state: Any = None  # the model's own cache
        self.read: list[int] = []  # what the state holds
        self.floor = 0  # the shortest length that it can go back to
        self.num_recorded = 0  # of a call's last tokens, how many can be taken back
        self._trust = trust

    def go_back(self, length: int) -> None:
        """To this length, or else to the start."""
        if length < self.floor or self.state is None:
            self.state, self.read, self.floor = None, [], 0
        elif self._trust == "rollback":
            self.state.crop(length - len(self.read))  # even by nothing: that drops what was recorded for going back
            del self.read[length:]
            self.floor = length

    def fork(self) -> Self:
        twin = super().fork()
        twin.state, twin.read = copy.deepcopy(self.state), list(self.read)
        return twin

    def _retain(self, num_slots: int, branch: Sequence[int]) -> None:
        super()._retain(num_slots, branch)
        self.go_back(common_prefix_length(self.read, self.tokens))


class ChainReader:
    def __init__(self, model: WrappedModel, trust: Trust) -> None:
        self._model = model
        self._trust = trust
        self._state_name = "state" if model.takes("state") else "cache"  # RWKV has a name of its own

    def new_cache(self) -> _ChainCache:
        return _ChainCache(self._trust)

    def read(self, feeds: Sequence[ForwardInput]) -> list[torch.Tensor]:
        with self._model.inferring():
            return [self._read_feed(feed) for feed in feeds]

    def _read_feed(self, feed: ForwardInput) -> torch.Tensor:
        cache = feed.cache
        assert isinstance(cache, _ChainCache)
        slots = cache.extend(feed.tokens, feed.parents)
        wanted = [slots[index] for index in feed.logits_indices]
        if not wanted and self._trust == "rollback":  # the others read a prompt at one go, when its end is wanted
            self._advance(cache, cache.text(slots[-1]), 1)
        rows: dict[int, torch.Tensor] = {}
        for tip in reversed(wanted):
            if tip not in rows:
                run = [tip]
                while (parent := cache.parents[run[-1]]) in wanted and parent not in rows:
                    run.append(parent)
                rows |= zip(reversed(run), self._advance(cache, cache.text(tip), len(run)), strict=True)
        return torch.stack([rows[slot] for slot in wanted]) if wanted else self._model.no_rows()

    def _advance(self, cache: _ChainCache, text: list[int], num_rows: int) -> torch.Tensor:
        """Bring the state to the end of the text, and return the logits of its last tokens."""
        start = min(common_prefix_length(cache.read, text), len(text) - num_rows)
        if self._trust != "rollback" and len(text) - start > 1:
            start = 0
        if start < len(cache.read):
            cache.go_back(start)
        start, floor, state = len(cache.read), cache.floor, cache.state
        cache.go_back(-1)  # a call that fails leaves the state half changed
        if self._trust == "rollback" and floor == start:
            # Recurrent layers step through the tokens whose states they record, which is too slow for a prompt.
            cache.num_recorded = _MAX_CHAIN if len(text) - start <= max(num_rows, _FEW_TOKENS) else num_rows
            state = DynamicCache(config=self._model.module.config) if state is None else state
            state.activate_past_recording(recurrent_states_to_keep=cache.num_recorded)

        device = self._model.device
        optional = {
            self._state_name: state,
            "use_cache": self._trust != "none",
            "position_ids": torch.arange(start, len(text), device=device)[None],
            "logits_to_keep": num_rows,
        }
        arguments = {name: value for name, value in optional.items() if self._model.takes(name)}
        output = self._model.module(input_ids=torch.tensor([text[start:]], device=device), **arguments)
        if self._trust != "none":
            cache.state, cache.read = output[self._state_name], text
            cache.floor = floor if len(text) - start <= cache.num_recorded else len(text) - cache.num_recorded
        logits: torch.Tensor = output.logits[0, -num_rows:]
        return logits
