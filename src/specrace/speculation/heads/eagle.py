"""EAGLE, EAGLE-3 and MTP heads, which guess one token per step from a hidden state and the token after it.

Row i pairs the hidden state of token i with token i + 1, and guesses token i + 2. Along the text, the hidden states are
the target's. A guess has none yet, so its row takes the output of its parent's row.
"""

from collections.abc import Sequence
from typing import Any

from specrace.backends.base import ForwardInput, Logits
from specrace.backends.head_ops import Rows
from specrace.models.dense import flag, size, with_attention
from specrace.models.spec import AttentionSpec, ModelSpec, Shapes
from specrace.speculation.drafters.source import Frontier
from specrace.speculation.heads.context import CachingHead, Context, Level, last_states
from specrace.speculation.heads.spec import HeadSpec, TargetShape, llama_layers, require_equal, vocabulary_parts

_AUX_LAYERS = "eagle_aux_hidden_state_layer_ids"
_EAGLE3_NAMES = {
    "fc": ("fc",),
    "joined_norm": ("input_norm", "enc.output_norm"),
    "embedding_norm": ("midlayer.input_layernorm", "layers.0.input_layernorm", "blk.0.attn_norm"),
    "hidden_norm": ("midlayer.hidden_norm", "layers.0.hidden_norm", "blk.0.attn_norm_2"),
}
MTP_MODEL_TYPES = ("qwen3_5_text", "qwen3_5_moe_text")
_MTP_NAMES = {
    "fc": ("mtp.fc", "blk.0.nextn.eh_proj"),
    "embedding_norm": ("mtp.pre_fc_norm_embedding", "blk.0.nextn.enorm"),
    "hidden_norm": ("mtp.pre_fc_norm_hidden", "blk.0.nextn.hnorm"),
    "final_norm": ("mtp.norm", "blk.0.nextn.shared_head_norm"),
    "embedding": ("mtp.embed_tokens", "blk.0.nextn.embed_tokens"),
    "lm_head": ("mtp.shared_head.head", "blk.0.nextn.shared_head_head"),
}


def read_eagle(config: dict[str, Any], target: TargetShape) -> HeadSpec:
    """EAGLE (Li et al. 2024) has no norm before its attention or at its end. Its checkpoints also serve EAGLE-2."""
    model = llama_layers(config, target, {"fc": ("fc",)})
    require_equal("hidden size", model.hidden_size, target.hidden_size)
    width, layers = model.hidden_size, (model.layers[0]._replace(has_input_norm=False), *model.layers[1:])
    parts: Shapes = {"fc": (width, 2 * width), "embedding": (model.vocab_size, width)}
    return HeadSpec("eagle", model._replace(layers=layers), parts, (target.num_layers,), optional=("embedding",))


def read_eagle3(config: dict[str, Any], target: TargetShape) -> HeadSpec:
    """EAGLE-3 (Li et al. 2025) comes in five dialects."""
    taps, is_speculators = _taps(config, target), "speculators_model_type" in config
    tap_norms = [f"tap_norm_{index}" for index in range(len(taps) * flag(config, "fc_norm"))]
    names = _EAGLE3_NAMES | {role: (f"fc_norm.{index}",) for index, role in enumerate(tap_norms)}
    model = llama_layers(config, target, names)
    width = model.hidden_size
    require_equal("hidden size", size(config, "target_hidden_size", width), target.hidden_size)
    model = with_attention(model, [0], input_size=2 * width)
    names = dict(model.tensor_names)
    if len(model.layers) == 1:
        names = {role: (stored[0].replace("layers.{}", "midlayer"), *stored) for role, stored in names.items()}
    model = model._replace(
        layers=(model.layers[0]._replace(has_input_norm=False), *model.layers[1:]), tensor_names=names
    )

    parts, num_draft_tokens = vocabulary_parts(config, model)
    parts |= {"fc": (width, len(taps) * target.hidden_size), "embedding_norm": (width,), "hidden_norm": (width,)}
    parts |= dict.fromkeys(tap_norms, (target.hidden_size,))
    if flag(config, "norm_before_fc"):
        parts["joined_norm"] = (len(taps) * target.hidden_size,)
    # For speculators, `norm_output` says what a node's children get. For SpecForge, it says whether there is a norm.
    if is_speculators or config.get("norm_output") is not False:
        parts["final_norm"] = (width,)
    shared = ("embedding",) if num_draft_tokens else ("embedding", "lm_head")
    return HeadSpec(
        "eagle3",
        model,
        parts,
        taps,
        optional=shared if width == target.hidden_size else (),
        num_draft_tokens=num_draft_tokens,
        normed_residual=flag(config, "norm_before_residual"),
        passes_normed=is_speculators and flag(config, "norm_output"),
    )


def _taps(config: dict[str, Any], target: TargetShape) -> tuple[int, ...]:
    """The dialects differ in whether an id names a layer's input or its output."""
    usual = [2, target.num_layers // 2, target.num_layers - 3]
    if (ids := config.get("target_layer_ids")) is not None:
        return target.taps("target_layer_ids", ids, shift=1, allows_last=True)
    # Some configs in SpecForge's form name the usual layers by their inputs.
    if config.get(_AUX_LAYERS) in (None, usual):
        return target.taps("the usual layers", usual)
    return target.taps(_AUX_LAYERS, config[_AUX_LAYERS], shift="speculators_model_type" not in config)


def read_mtp(target: ModelSpec) -> HeadSpec:
    """The head for multi-token prediction inside Qwen3.5 and its successors is one more layer of the model's kind."""
    layer = next(layer for layer in reversed(target.layers) if isinstance(layer.mixer, AttentionSpec))
    names = {
        role: tuple(name.replace("model.layers.", "mtp.layers.") for name in stored)
        for role, stored in target.tensor_names.items()
    }
    width = target.hidden_size
    parts: Shapes = {"fc": (width, 2 * width)}
    parts |= dict.fromkeys(["embedding_norm", "hidden_norm", "final_norm"], (width,))
    parts |= dict.fromkeys(["embedding", "lm_head"], (target.vocab_size, width))
    model = target._replace(layers=(layer,), tensor_names=names | _MTP_NAMES, ties_embeddings=False)
    return HeadSpec("mtp", model, parts, (len(target.layers),), optional=("embedding", "lm_head"))


class EagleHead(CachingHead):
    """EAGLE and MTP merge a row's embedding and hidden state with one matrix. MTP norms both first."""

    def _load_parts(self) -> None:
        self._final_norm, self._lm_head = self.norm("final_norm"), self.own_or_shared("lm_head")
        self._fc, self._embedding = self.linear("fc"), self.own_or_shared("embedding")
        self._embedding_norm, self._hidden_norm = self.norm("embedding_norm"), self.norm("hidden_norm")

    def expand(self, frontiers: Sequence[Frontier]) -> Sequence[Logits]:
        return self._score(self._lm_head, frontiers, last_states(frontiers, self._step))

    def _store(self, state: Context, hidden: Rows, text: Sequence[int]) -> None:
        next_tokens = text[state.num_stored + 1 : state.num_stored + 1 + len(hidden)]
        self._run([state.chain(next_tokens)], self._from_target(hidden))

    def _step(self, levels: list[Level]) -> tuple[Rows, Rows]:
        """All trees have their roots expanded in the same step."""
        are_roots = levels[0].nodes == [0]
        inputs, parts = zip(*map(_root_input if are_roots else _guess_input, levels), strict=True)
        hidden = self.ops.join([rows for part in parts for rows in part])
        states = self._run(inputs, self._from_target(hidden) if are_roots else hidden)
        for level in levels if are_roots else ():
            level.frontier.state.mark_stored()
        normed = self._final_norm(states)
        return normed, normed if self.spec.passes_normed else states

    def _from_target(self, hidden: Rows) -> Rows:
        return hidden

    def _run(self, inputs: Sequence[ForwardInput], hidden: Rows) -> Rows:
        return self._layers.run(inputs, self._fc(self._side_by_side(inputs, self._hidden_norm(hidden))))

    def _side_by_side(self, inputs: Sequence[ForwardInput], normed_hidden: Rows) -> Rows:
        embeddings = self._embedding.look_up([token for entry in inputs for token in entry.tokens])
        return self.ops.join([self._embedding_norm(embeddings), normed_hidden], 1)


class Eagle3Head(EagleHead):
    """EAGLE-3's matrix merges the taps. Its first attention reads the normed embedding and hidden state together."""

    def _load_parts(self) -> None:
        super()._load_parts()
        self._joined_norm = self.norm("joined_norm")
        self._tap_norms = [self.norm(f"tap_norm_{index}") for index in range(len(self.spec.taps))]

    def _from_target(self, hidden: Rows) -> Rows:
        taps = self._joined_norm(hidden).reshape(len(hidden), len(self._tap_norms), -1)
        return self._fc(self.ops.join([norm(taps[:, index]) for index, norm in enumerate(self._tap_norms)], 1))

    def _run(self, inputs: Sequence[ForwardInput], hidden: Rows) -> Rows:
        normed = self._hidden_norm(hidden)
        residual = normed if self.spec.normed_residual else hidden
        return self._layers.run(inputs, residual, self._side_by_side(inputs, normed))


def _root_input(level: Level) -> tuple[ForwardInput, list[Rows]]:
    """The root's row is the last of those whose hidden states wait."""
    state, text = level.frontier.state, level.frontier.text
    state.cut(len(text) - 1)
    state.slots = {0: len(text) - 2 - state.first}
    return state.chain(text[state.num_stored + 1 :], [len(state.waiting) - 1]), [state.waiting]


def _guess_input(level: Level) -> tuple[ForwardInput, list[Rows]]:
    state = level.frontier.state
    state.slots |= {node: slot for slot, node in enumerate(level.nodes, len(state.cache))}
    parent_slots = [state.slots[parent] for parent in level.parents]
    hidden = [state.by_node[parent] for parent in level.parents]
    return ForwardInput(state.cache, level.tokens, parent_slots, range(len(level.nodes))), hidden
