"""Medusa heads (Cai et al. 2024), each of which is some residual blocks and an output layer.

Each head guesses one depth of the tree from the target's last hidden state, whatever the guesses before it.
"""

from collections.abc import Collection, Sequence
from typing import Any

from specrace.backends.base import Logits
from specrace.backends.head_ops import Linear, Rows
from specrace.models.dense import size
from specrace.models.spec import ModelSpec, Shapes
from specrace.speculation.drafters.source import Frontier
from specrace.speculation.heads.context import LastStateHead
from specrace.speculation.heads.spec import HeadSpec, TargetShape


def read_medusa(config: dict[str, Any], target: TargetShape, tensor_names: Collection[str]) -> HeadSpec:
    """The published configs understate the number of heads, so the tensors decide."""
    depth, width = size(config, "medusa_num_layers", 1, 16), target.hidden_size
    num_heads = max(1, sum(name.endswith(f".{depth}.weight") for name in tensor_names))
    parts: Shapes = {}
    for head in range(num_heads):
        parts |= {f"{head}.{block}.linear": (width, width) for block in range(depth)}
        parts[f"{head}.{depth}"] = (target.vocab_size, width)
    model = ModelSpec(target.vocab_size, width, 0, (), False, 0, {role: (role,) for role in parts})
    return HeadSpec("medusa", model, parts, (target.num_layers,), block_size=num_heads)


class MedusaHead(LastStateHead):
    """Each of `_heads` lists its residual blocks, and then its output layer. It runs once its depth is asked for."""

    def _load_parts(self) -> None:
        self._heads: list[list[Linear]] = [[] for _ in range(self.spec.block_size)]
        for role in self.spec.parts:
            self._heads[int(role.partition(".")[0])].append(self.linear(role, is_output="linear" not in role))

    def expand(self, frontiers: Sequence[Frontier]) -> Sequence[Logits]:
        return list(map(self._logits, frontiers))

    def _logits(self, frontier: Frontier) -> Logits:
        by_depth: dict[int, Rows] = frontier.state.by_node
        if frontier.nodes[0] == 0:
            by_depth.clear()
        if not (depths := [frontier.tree.depths[node] for node in self._nodes_with_rows(frontier)]):
            return self._no_logits
        panels = self._panels_for([frontier])
        for depth in set(depths) - by_depth.keys():
            hidden, (*blocks, output) = frontier.state.hidden, self._heads[depth]
            for block in blocks:
                hidden = hidden + self.ops.silu(block(hidden))
            by_depth[depth] = output(hidden, panels)
        return self._as_logits(self.ops.join([by_depth[depth] for depth in depths]), panels)
