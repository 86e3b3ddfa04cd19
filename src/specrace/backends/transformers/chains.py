"""Runs a model through its own cache, which holds a single text. ALiBi, recurrent layers and unusual models need this.

A chain of guesses takes one call, and the rejected ones are cropped. Any other input gets the right results too, but
slowly: each branch and each sequence takes a call, and a state that cannot roll back far enough is computed again.
"""

import copy
from collections.abc import Sequence
from typing import Any, Literal, Self

import torch
from transformers import DynamicCache

from specrace.backends.base import ForwardInput, RunnerOutput
from specrace.backends.slot_table import SlotTable
from specrace.backends.token_cache import common_prefix_length
from specrace.backends.transformers.wrapped_model import WrappedModel

# A model's cache can roll back; or takes a prompt and then single tokens, as in `generate`; or cannot be used at all.
CacheSupport = Literal["rollback", "steps", "none"]
_FEW_TOKENS, _MAX_CHAIN = 32, 256


class _ChainCache(SlotTable):
    """`state` is the model's own cache, which holds the tokens in `computed` and can roll back to `min_length`."""

    def __init__(self, support: CacheSupport) -> None:
        super().__init__()
        self.state: Any = None
        self.computed: list[int] = []
        self.min_length = 0
        self.num_recorded = 0  # A call can be rolled back by this many tokens.
        self._support = support

    def roll_back(self, length: int) -> None:
        """Crop the state to this length, or drop it if it cannot go back that far."""
        if length < self.min_length or self.state is None:
            self.state, self.computed, self.min_length = None, [], 0
        elif self._support == "rollback":
            self.state.crop(length - len(self.computed))  # Cropping no tokens still frees the recorded states.
            del self.computed[length:]
            self.min_length = length

    def fork(self) -> Self:
        clone = super().fork()
        clone.state, clone.computed = copy.deepcopy(self.state), list(self.computed)
        return clone

    def _retain(self, num_slots: int, branch: Sequence[int]) -> None:
        super()._retain(num_slots, branch)
        self.roll_back(common_prefix_length(self.computed, self.tokens))


class ChainRunner:
    def __init__(self, model: WrappedModel, support: CacheSupport) -> None:
        self._model = model
        self._support = support
        self._state_name = "state" if "state" in model.argument_names else "cache"  # RWKV has a name of its own.

    def new_cache(self) -> _ChainCache:
        return _ChainCache(self._support)

    def forward(self, inputs: Sequence[ForwardInput], taps: Sequence[int] = ()) -> list[RunnerOutput]:
        with self._model.inference_mode():
            return [self._forward_one(*request[:4], taps) for request in inputs]

    def _forward_one(
        self, cache: object, tokens: Sequence[int], parents: Sequence[int], indices: Sequence[int], taps: Sequence[int]
    ) -> RunnerOutput:
        """Split the slots whose results are needed into chains, and run each chain in one call."""
        assert isinstance(cache, _ChainCache)
        slots, model = cache.extend(tokens, parents), self._model
        with_logits = [slots[index] for index in indices]
        pending = set(slots if taps else with_logits)
        if not pending and self._support == "rollback":  # The others compute a prompt at one go, with its last chunk.
            pending.add(slots[-1])
        logits, hidden = dict[int, torch.Tensor](), dict[int, torch.Tensor]()
        while pending:
            chain = [max(pending)]  # The chain runs backwards from its last slot.
            while cache.parents[chain[-1]] in pending:
                chain.append(cache.parents[chain[-1]])
            pending.difference_update(chain)
            num_logits = max((count for count, slot in enumerate(chain, 1) if slot in with_logits), default=1)
            output = self._advance(cache, cache.text(chain[0]), len(chain), num_logits, taps)
            logits.update(zip(chain, output.logits.unbind()[::-1], strict=False))
            hidden.update(zip(chain, () if output.hidden is None else output.hidden.unbind()[::-1], strict=False))
        no_logits = torch.empty((0, model.vocab_size), dtype=model.dtype, device=model.device)
        return RunnerOutput(
            torch.stack([logits[slot] for slot in with_logits]) if with_logits else no_logits,
            torch.stack([hidden[slot] for slot in slots]) if taps else None,
        )

    def _advance(
        self, cache: _ChainCache, text: list[int], num_rows: int, num_logits: int, taps: Sequence[int]
    ) -> RunnerOutput:
        """Bring the state to the end of the text, in a call that computes at least its last `num_rows` tokens.

        Return the logits of the last `num_logits` tokens, and the hidden states of all that were computed.
        """
        start, model = min(common_prefix_length(cache.computed, text), len(text) - num_rows), self._model
        if self._support != "rollback" and len(text) - start > 1:
            start = 0
        if start < len(cache.computed):
            cache.roll_back(start)
        start, min_length, state = len(cache.computed), cache.min_length, cache.state
        cache.roll_back(-1)  # A call that fails leaves the state half changed, so the cache must not keep it.
        if self._support == "rollback" and min_length == start:
            # Recurrent layers step through the tokens whose states they record, which is too slow for a prompt.
            cache.num_recorded = _MAX_CHAIN if len(text) - start <= max(num_logits, _FEW_TOKENS) else num_logits
            state = DynamicCache(config=model.module.config) if state is None else state
            state.activate_past_recording(recurrent_states_to_keep=cache.num_recorded)

        tokens = torch.tensor([text[start:]], device=model.device)
        positions = torch.arange(start, len(text), device=model.device)[None]
        options = model.supported(position_ids=positions, logits_to_keep=num_logits, use_cache=self._support != "none")
        options |= model.supported(**{self._state_name: state}) | model.asking_for(taps)
        output = model.module(input_ids=tokens, **options)
        if self._support != "none":
            cache.state, cache.computed = output[self._state_name], text
            cache.min_length = min_length if len(text) - start <= cache.num_recorded else len(text) - cache.num_recorded
        return RunnerOutput(output.logits[0, -num_logits:], model.hidden_states(output, taps, len(text) - start))
