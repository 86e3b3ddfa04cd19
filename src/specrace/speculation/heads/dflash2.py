"""DFlash 2 is DFlash with two cheap ways for a block's rows to agree with each other.

A short convolution over the block comes before and after each sublayer, with kernels that depend on the row. A selector
then scores a row's few best tokens again, by how well each follows the node's token.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from specrace.backends.base import ForwardInput
from specrace.backends.head_ops import Rows, Sublayer
from specrace.models.dense import size
from specrace.models.spec import Place, Shapes
from specrace.speculation.drafters.source import Frontier
from specrace.speculation.heads.dflash import DFlashHead, read_dflash
from specrace.speculation.heads.head import HeadSource
from specrace.speculation.heads.spec import HeadSpec, TargetShape
from specrace.utils.checks import invalid_value

_NAMES = {
    "predecessors": ("candidate_selector.predecessor_codebook", "selector_predecessor"),
    "successors": ("candidate_selector.successor_codebook", "selector_successor"),
    "selector": ("candidate_selector.hidden_projection", "selector_hidden"),
}


def read_dflash2(config: dict[str, Any], target: TargetShape) -> HeadSpec:
    if "speculators_model_type" in config:
        config = {"sliding_window_non_causal": True} | config
    spec = read_dflash(config, target, is_dspark=False)
    width, num_outputs, rank = spec.model.hidden_size, spec.parts["lm_head"][0], size(config, "selector_rank")
    kernel_size, group_size = size(config, "conv_kernel_size", most=spec.block_size), size(config, "conv_group_size")
    if width % group_size:
        raise invalid_value("conv_group_size", group_size, "a divisor of the hidden size")
    parts: Shapes = {"predecessors": (target.vocab_size, rank), "successors": (num_outputs, rank)}
    parts["selector"] = (rank, width)
    names = dict(_NAMES)
    for sublayer in _sublayers(spec):
        (base, projection), layer = _roles(sublayer), sublayer.layer
        own, in_gguf = ("attention", "attn") if sublayer.is_attention else ("mlp", "ffn")
        names[base] = f"layers.{layer}.{own}_conv.base_kernel", f"blk.{layer}.{in_gguf}_conv_base"
        names[projection] = f"layers.{layer}.{own}_conv.kernel_projection", f"blk.{layer}.{in_gguf}_conv_proj"
        parts |= {base: (2, kernel_size, width), projection: (2 * kernel_size * width // group_size, width)}
    return spec._replace(
        method="dflash2",
        model=spec.model._replace(tensor_names={**spec.model.tensor_names, **names}),
        parts=spec.parts | parts,
        num_candidates=size(config, "selector_top_k", most=num_outputs),
    )


def _sublayers(spec: HeadSpec) -> list[Sublayer]:
    return [Sublayer(*each) for each in itertools.product(range(len(spec.model.layers)), (True, False))]


def _roles(sublayer: Sublayer) -> tuple[str, str]:
    """Return the roles of the base kernels, and of the matrix that yields what each row adds to them."""
    half = "attention" if sublayer.is_attention else "mlp"
    return f"{half}_kernels_{sublayer.layer}", f"{half}_kernel_projection_{sublayer.layer}"


class _Convolutions:
    """The two convolutions around one sublayer. A row's change to a kernel is shared by a group of channels."""

    def __init__(self, head: HeadSource, sublayer: Sublayer) -> None:
        base, projection = _roles(sublayer)
        self.norm = head.norm("attention_norm" if sublayer.is_attention else "mlp_norm", sublayer.layer)
        self._projection, self._block_size = head.linear(projection, is_output=True), head.spec.block_size
        kernels = np.stack([side.read_floats() for side in head.tensors[Place(base)]])
        self._shape = 2, kernels.shape[1], self._projection.num_outputs // (2 * kernels.shape[1])
        self._base = head.ops.from_host(kernels.reshape(*self._shape, -1))

    def kernels(self, normed: Rows) -> Rows:
        """The result is [block, row, before or after the sublayer, distance, group, channel]."""
        return self._base + self._projection(normed).reshape(-1, self._block_size, *self._shape, 1)


def _convolve(rows: Rows, kernels: Rows) -> Rows:
    """The kernels are [block, row, distance, group, channel]. No row reaches back beyond the start of its block."""
    values = rows.reshape(kernels[:, :, 0].shape)
    result = kernels[:, :, 0] * values
    for distance in range(1, kernels.shape[2]):
        result[:, distance:] += kernels[:, distance:, distance] * values[:, :-distance]
    return result.reshape(rows.shape)


class DFlash2Head(DFlashHead):
    def _load_parts(self) -> None:
        super()._load_parts()
        self._convolutions = {sublayer: _Convolutions(self, sublayer) for sublayer in _sublayers(self.spec)}
        self._predecessors, self._successors, self._selector = (self.linear(role, is_output=True) for role in _NAMES)

    def _run(self, inputs: Sequence[ForwardInput], embeddings: Rows) -> Rows:
        hidden, lengths = embeddings, [len(entry.cache) for entry in inputs]
        for sublayer, convolutions in self._convolutions.items():
            normed = convolutions.norm(hidden)
            kernels = convolutions.kernels(normed)
            output = self._layers.run_sublayer(inputs, sublayer, _convolve(normed, kernels[:, :, 0]))
            hidden = hidden + _convolve(output, kernels[:, :, 1])
            for entry, length in zip(inputs, lengths, strict=True):
                entry.cache.trim(length)
        blocks = hidden.reshape(len(inputs), self.spec.block_size, -1)
        return self.ops.join([block[self.spec.first_guessing_row :] for block in blocks])

    def _block_scores(self, frontier: Frontier, block: Rows) -> Rows:
        """Only a row's candidates keep their scores. The selector's view of the row follows them."""
        scores = self.ops.to_host(super()._block_scores(frontier, block))
        place = max(0, scores.shape[1] - self.spec.num_candidates)
        lowest = np.partition(scores, place)[:, place, None]
        candidates = self.ops.from_host(np.where(scores < lowest, np.float32(-np.inf), scores))
        return self.ops.join([candidates, self._selector(block)], 1)

    def _after_tokens(self, rows: Rows, tokens: Sequence[int], panels: NDArray[np.int32] | None) -> Rows:
        rank = self._selector.num_outputs
        return rows[:, :-rank] + self._successors(self._predecessors.look_up(tokens) * rows[:, -rank:], panels)
