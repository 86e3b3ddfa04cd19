"""DFlash and DSpark, which guess a block of positions in one pass over the text's last token and some masks.

Every layer attends to keys and values that are made straight from the target's hidden states. A row's distribution does
not depend on the earlier guesses, so it serves all nodes of one depth, and the tree builder makes DDTree's tree from
them. DSpark adds to it a bias of low rank that depends on the node's token.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from specrace.backends.base import ForwardInput, Logits
from specrace.backends.head_ops import Rows
from specrace.models.dense import factor, flag, size, with_attention
from specrace.models.spec import MAX_SIZE, AttentionSpec, ModelSpec
from specrace.speculation.drafters.source import Frontier
from specrace.speculation.heads.context import CachingHead, Context
from specrace.speculation.heads.spec import HeadSpec, TargetShape, llama_layers, require_equal, vocabulary_parts
from specrace.utils.checks import check_choice, check_int

_NAMES = {
    "fc": ("fc",),
    "hidden_norm": ("hidden_norm", "enc.output_norm"),
    "markov_embedding": ("markov_head.markov_w1", "markov_w1"),
    "markov_output": ("markov_head.markov_w2", "markov_w2"),
}
_MAX_BLOCK_SIZE = 64


def read_dflash(config: dict[str, Any], target: TargetShape, *, is_dspark: bool) -> HeadSpec:
    """Every row of DSpark's block guesses the token after its own. DFlash's masks guess their own, as a rule."""
    model = _with_block_attention(llama_layers(config, target, _NAMES), config)
    width, taps = model.hidden_size, _taps(config, target, len(model.layers))
    require_equal("hidden size", width, target.hidden_size)
    parts, num_draft_tokens = vocabulary_parts(config, model)
    parts |= {"fc": (width, len(taps) * width), "hidden_norm": (width,), "final_norm": (width,)}
    if config.get("markov_rank"):
        check_choice("markov_head_type", config.get("markov_head_type", "vanilla"), ["vanilla"])
        rank = size(config, "markov_rank")
        parts |= {"markov_embedding": (model.vocab_size, rank), "markov_output": (parts["lm_head"][0], rank)}
    model = model._replace(
        embedding_scale=factor(config, "input_embedding_scale", 1),
        logit_scale=factor(config, "output_multiplier", 1),
        logit_cap=factor(config, "final_logit_softcapping", 0) if config.get("final_logit_softcapping") else 0,
    )
    first_guessing_row = 0 if flag({"sample_from_anchor": is_dspark} | config, "sample_from_anchor") else 1
    block_size = config.get("block_size", 8 if "speculators_model_type" in config else 16)
    return HeadSpec(
        "dspark" if is_dspark else "dflash",
        model,
        parts,
        taps,
        optional=("embedding",) if num_draft_tokens else ("embedding", "lm_head"),
        num_draft_tokens=num_draft_tokens,
        block_size=check_int("block_size", block_size, 1 + first_guessing_row, _MAX_BLOCK_SIZE),
        mask_token=check_int("mask_token_id", config.get("mask_token_id"), 0, model.vocab_size - 1),
        first_guessing_row=first_guessing_row,
    )


def _with_block_attention(model: ModelSpec, config: dict[str, Any]) -> ModelSpec:
    """Unless the config says otherwise, full layers see the whole block, and sliding ones are causal."""
    is_speculators = "speculators_model_type" in config
    for index, layer in enumerate(model.layers):
        assert isinstance(layer.mixer, AttentionSpec)
        is_causal = layer.mixer.window < MAX_SIZE and not flag(config, "sliding_window_non_causal")
        if config.get("is_causal") is not None:
            is_causal = flag(config, "is_causal")
        model = with_attention(model, [index], sees_whole_block=not is_causal, has_block_window=is_speculators)
    return model


def _taps(config: dict[str, Any], target: TargetShape, num_layers: int) -> tuple[int, ...]:
    if (ids := config.get("aux_hidden_state_layer_ids")) is not None:
        return target.taps("aux_hidden_state_layer_ids", ids)
    if (ids := config.get("target_layer_ids")) is None:
        spread = [round(1 + index * (target.num_layers - 4) / max(num_layers - 1, 1)) for index in range(num_layers)]
        ids = spread if num_layers > 1 else [target.num_layers // 2]
    return target.taps("target_layer_ids", ids, shift=1, allows_last=True)


class DFlashHead(CachingHead):
    def _load_parts(self) -> None:
        self.block_size = self.spec.num_depths
        self._fc, self._hidden_norm = self.linear("fc"), self.norm("hidden_norm")
        self._embedding, self._final_norm = self.own_or_shared("embedding"), self.norm("final_norm")
        self._lm_head = self.own_or_shared("lm_head")
        self._markov = [self.linear(role, is_output=True) for role in self.spec.parts if role.startswith("markov")]

    def expand(self, frontiers: Sequence[Frontier]) -> Sequence[Logits]:
        if frontiers[0].nodes[0] == 0:
            self._guess_blocks(frontiers)
        return list(map(self._logits, frontiers))

    def _store(self, state: Context, hidden: Rows, text: Sequence[int]) -> None:
        self._store_all([state], hidden, [len(hidden)])

    def _store_all(self, states: Sequence[Context], hidden: Rows, counts: Sequence[int]) -> None:
        inputs = [state.chain([0] * count) for state, count in zip(states, counts, strict=True)]
        self._layers.store(inputs, self._hidden_norm(self._fc(hidden)))

    def _guess_blocks(self, frontiers: Sequence[Frontier]) -> None:
        """Note the scores for each depth in `by_node[0]`."""
        spec, states = self.spec, [frontier.state for frontier in frontiers]
        for frontier in frontiers:
            frontier.state.cut(len(frontier.text) - 1)
        waiting = [state.waiting for state in states]
        self._store_all(states, self.ops.join(waiting), list(map(len, waiting)))
        masks, rows = [spec.mask_token] * (spec.block_size - 1), range(spec.first_guessing_row, spec.block_size)
        inputs = [frontier.state.chain([frontier.text[-1], *masks], rows) for frontier in frontiers]
        embeddings = self._embedding.look_up([token for entry in inputs for token in entry.tokens])
        hidden = self._final_norm(self._run(inputs, embeddings * spec.model.embedding_scale))
        for index, frontier in enumerate(frontiers):
            frontier.state.mark_stored()
            frontier.state.by_node[0] = self._block_scores(
                frontier, hidden[index * len(rows) : (index + 1) * len(rows)]
            )

    def _run(self, inputs: Sequence[ForwardInput], embeddings: Rows) -> Rows:
        return self._layers.run(inputs, embeddings)

    def _block_scores(self, frontier: Frontier, block: Rows) -> Rows:
        model = self.spec.model
        return self._lm_head(block, self._panels_for([frontier]), model.logit_scale, model.logit_cap)

    def _logits(self, frontier: Frontier) -> Logits:
        if not (nodes := self._nodes_with_rows(frontier)):
            return self._no_logits
        tree, panels = frontier.tree, self._panels_for([frontier])
        rows = frontier.state.by_node[0][[tree.depths[node] for node in nodes]]
        return self._as_logits(self._after_tokens(rows, [tree.tokens[node] for node in nodes], panels), panels)

    def _after_tokens(self, rows: Rows, tokens: Sequence[int], panels: NDArray[np.int32] | None) -> Rows:
        """Return the scores of nodes with these tokens, from the rows that `_block_scores` gave for their depths."""
        if not self._markov:
            return rows
        embedding, output = self._markov
        return rows + output(embedding.look_up(tokens), panels)
