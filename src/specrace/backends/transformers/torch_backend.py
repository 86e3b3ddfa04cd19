"""The back-end contract on top of a `Reader`."""

import logging
from collections.abc import Callable, Sequence

import torch

from specrace.backends.base import Cache, ForwardInput, ForwardOutput, Logits
from specrace.backends.transformers.device_logits import DeviceLogits, DeviceSampler
from specrace.backends.transformers.memory import reporting_out_of_memory
from specrace.backends.transformers.probe import Choice, cause_of_fallback
from specrace.backends.transformers.wrapped import WrappedModel
from specrace.sampling.host_logits import HostLogits
from specrace.utils.isa import chosen_isa, sampler_kernels

_log = logging.getLogger("specrace")


def sampler_for(device: torch.device, *, compile: bool) -> Callable[[torch.Tensor], Logits]:
    """Logits are sampled where they lie."""
    if device.type != "cpu":
        return DeviceSampler(device, compile=compile).logits
    kernels = sampler_kernels(chosen_isa())
    return lambda rows: HostLogits(rows.to("cpu", torch.float32).numpy(), kernels)


def row_tensor(logits: Logits, row: int) -> torch.Tensor:
    return logits.tensor[row] if isinstance(logits, DeviceLogits) else torch.from_numpy(logits.row(row))


class TransformersBackend:
    def __init__(self, model: WrappedModel, choice: Choice, *, compile: bool) -> None:
        self.vocab_size = model.vocab_size
        self.max_positions = model.max_positions
        if choice.drafts != "trees":  # only the tree reader can cross that line
            self.max_positions = model.long_rope_start or model.max_positions
        self.drafts = choice.drafts
        self.rounding = model.rounding
        self.weight_bytes = sum(weights.nbytes for weights in model.module.parameters())
        self.cache_bytes_per_token = model.cache_bytes_per_token
        try:
            self.logits_of = sampler_for(model.device, compile=compile)
        except Exception as error:
            if not compile:
                raise
            _log.warning("Sampling without compiling: %s", cause_of_fallback(error))
            self.logits_of = sampler_for(model.device, compile=False)
        self._reader = choice.reader
        self._device = model.device

    def new_cache(self) -> Cache:
        return self._reader.new_cache()

    @reporting_out_of_memory()
    def forward(
        self, inputs: Sequence[ForwardInput], vocab_size: int | None = None, *, taps: Sequence[int] = ()
    ) -> Sequence[ForwardOutput]:
        logits = [self.logits_of(rows[:, :vocab_size]) for rows in self._reader.read(inputs)]
        if self._device.type != "cpu":
            # Callers time this call. Without the wait, they would measure only how long it takes to queue the work.
            torch.accelerator.synchronize(self._device)
        return list(map(ForwardOutput, logits))
