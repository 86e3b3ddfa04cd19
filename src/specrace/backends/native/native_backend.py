"""The back-end contract on top of the compiled decoder: one call into C++ per forward pass."""

from collections.abc import Iterator, Sequence

import numpy as np

from specrace import _native
from specrace.backends.base import Cache, Drafts, ForwardInput, ForwardOutput
from specrace.errors import OutOfMemoryError
from specrace.models.spec import ModelSpec
from specrace.sampling.host_logits import HostLogits
from specrace.utils.isa import sampler_kernels

_MAX_ROWS = 4096  # The decoder takes no more in one call.


class NativeBackend:
    """It follows `Backend`. Hidden states are fp32 NumPy arrays, and are batch-invariant like the logits."""

    drafts: Drafts = "trees"
    rounding = 0.0

    def __init__(
        self, spec: ModelSpec, model: _native.Model, isa: str, pool: _native.ThreadPool, weight_bytes: int
    ) -> None:
        self.vocab_size = spec.vocab_size
        self.num_layers = len(spec.layers)
        self.hidden_size = spec.hidden_size
        self.max_positions = spec.max_positions
        self.weight_bytes = weight_bytes
        self._decoder = _native.Decoder(model, isa, pool)
        self.cache_bytes_per_token = self._decoder.cache_bytes_per_token
        self._kernels = sampler_kernels(isa)
        self._logits = np.empty((0, self._decoder.logits_stride), np.float32)

    def new_cache(self) -> Cache:
        return self._decoder.new_cache()

    def forward(
        self, inputs: Sequence[ForwardInput], vocab_size: int | None = None, *, taps: Sequence[int] = ()
    ) -> Sequence[ForwardOutput]:
        num_rows = sum(len(each.logits_indices) for each in inputs)
        num_tokens = sum(len(each.tokens) for each in inputs) if taps else 0
        try:
            if num_rows > len(self._logits):
                self._logits = np.empty((num_rows, self._decoder.logits_stride), np.float32)
            hidden = np.empty((num_tokens, len(taps), self.hidden_size), np.float32) if taps else None
            row = token = 0
            for call in _split_into_calls(inputs):
                call_hidden = None if hidden is None else hidden[token:].reshape(-1)
                self._decoder.forward(call, self._logits[row:].reshape(-1), taps, call_hidden)
                for each in call:
                    row, token = row + len(each.logits_indices), token + len(each.tokens)
        except MemoryError:
            raise OutOfMemoryError("out of memory for the cache; use a shorter text, or --weights q4") from None
        num_columns = min(vocab_size or self.vocab_size, self.vocab_size)
        outputs, row, token = [], 0, 0
        for each in inputs:
            logits = HostLogits(self._logits[row : row + len(each.logits_indices), :num_columns], self._kernels)
            outputs.append(ForwardOutput(logits, None if hidden is None else hidden[token : token + len(each.tokens)]))
            row, token = row + len(each.logits_indices), token + len(each.tokens)
        return outputs


def _split_into_calls(inputs: Sequence[ForwardInput]) -> Iterator[list[ForwardInput]]:
    """Split inputs among as few calls as the decoder allows. A row's logits are the same in any call."""
    call: list[ForwardInput] = []
    room = _MAX_ROWS
    for each in inputs:
        while len(each.tokens) > room:
            cache, tokens, parents, indices = each
            if room:
                call.append(ForwardInput(cache, tokens[:room], parents[:room], [row for row in indices if row < room]))
            yield call
            each = ForwardInput(cache, tokens[room:], parents[room:], [row - room for row in indices if row >= room])
            call, room = [], _MAX_ROWS
        call.append(each)
        room -= len(each.tokens)
    yield call
