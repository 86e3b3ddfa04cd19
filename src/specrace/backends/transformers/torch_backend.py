"""The back-end contract on top of a `ModelRunner`."""

import logging
from collections.abc import Callable, Sequence

import torch

from specrace.backends.base import Cache, CacheSize, ForwardInput, ForwardOutput, Logits
from specrace.backends.head_ops import HeadOps
from specrace.backends.long_rope import with_both_sides
from specrace.backends.transformers.compiled import CompiledTreeRunner
from specrace.backends.transformers.device_logits import DeviceLogits, DeviceSampler
from specrace.backends.transformers.head_ops import TorchHeadOps
from specrace.backends.transformers.memory import reporting_out_of_memory
from specrace.backends.transformers.parallel import ParallelRunner
from specrace.backends.transformers.probe import RunnerChoice, cause_of_fallback
from specrace.backends.transformers.wrapped_model import WrappedModel
from specrace.errors import SpecraceError
from specrace.sampling.host_logits import HostLogits
from specrace.utils.isa import chosen_isa, sampler_kernels

_log = logging.getLogger("specrace")


def sampler_for(device: torch.device, *, compile: bool) -> Callable[[torch.Tensor], Logits]:
    """Return a function that turns a tensor of [row, token] into `Logits`, which sample on that device."""
    if device.type != "cpu":
        return DeviceSampler(device, compile=compile).logits
    kernels = sampler_kernels(chosen_isa())
    return lambda rows: HostLogits(rows.to("cpu", torch.float32).numpy(), kernels)


def row_tensor(logits: Logits, row: int) -> torch.Tensor:
    """Return a row of this back end's logits where it lies, without a copy."""
    return logits.tensor[row] if isinstance(logits, DeviceLogits) else torch.from_numpy(logits.row(row))


class TransformersBackend:
    """Hidden states are tensors in the model's dtype, on the device that takes the model's inputs.

    They are whatever transformers calls `hidden_states`. For a few old architectures, such as Mamba and RWKV, those
    start with the first layer's output and not with its input.
    """

    arithmetic_version: int | None = None

    def __init__(self, model: WrappedModel, choice: RunnerChoice, *, compile: bool) -> None:
        self._model = model
        self._runner, self.draft_support, _ = choice
        self.vocab_size = model.vocab_size
        self.num_layers: int = model.config.num_hidden_layers
        self.hidden_size: int = model.config.hidden_size
        self.max_positions = model.max_positions
        self.cache_size = CacheSize(model.cache_bytes_per_token)
        if (threshold := model.long_rope_start) and self.draft_support == "trees":
            self.cache_size = with_both_sides(self.cache_size, threshold)
        elif threshold:  # Only the tree runner can cross LongRoPE's threshold.
            self.max_positions = threshold
        self.logit_tolerance = model.logit_tolerance
        self.weight_bytes = sum(weights.nbytes for weights in model.module.parameters())
        try:
            self.logits_of = sampler_for(model.device, compile=compile)
        except Exception as error:
            if not compile:
                raise
            _log.warning("Sampling without compiling: %s", cause_of_fallback(error))
            self.logits_of = sampler_for(model.device, compile=False)

    def relative_weight_reads(self, num_rows: int) -> float:
        return 1  # The planner learns the cost of any experts from the clock.

    def new_cache(self) -> Cache:
        return self._runner.new_cache()

    @reporting_out_of_memory("use another draft, or drop --compile")
    def prepare_taps(self, taps: Sequence[int]) -> None:
        if isinstance(self._runner, CompiledTreeRunner):
            try:
                self._runner.prepare(tuple(taps))
            except Exception as error:  # A model may fail in any way.
                _log.warning("Calls for hidden states run without compiling: %s", cause_of_fallback(error))

    def head_ops(self, weights: str) -> HeadOps:
        if isinstance(self._runner, ParallelRunner):
            raise SpecraceError("tensor parallelism splits the embedding and the output layer; use --device-map auto")
        return TorchHeadOps(self._model, self.logits_of)

    @reporting_out_of_memory()
    def forward(
        self, inputs: Sequence[ForwardInput], vocab_size: int | None = None, *, taps: Sequence[int] = ()
    ) -> Sequence[ForwardOutput]:
        if not all(0 <= tap <= self.num_layers for tap in taps):
            raise ValueError(f"a tap must be from 0 to the number of layers, which is {self.num_layers}")
        results = self._runner.forward(inputs, taps)
        outputs = [ForwardOutput(self.logits_of(logits[:, :vocab_size]), hidden) for logits, hidden in results]
        if (device := self._model.device).type != "cpu":
            # Callers time this call. Without the wait, they would measure only how long it takes to queue the work.
            torch.accelerator.synchronize(device)
        return outputs
