"""Scoring a forest in one call, for models whose only state is keys and values."""

import inspect
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from transformers.cache_utils import get_layer_types_and_kwargs

from specrace.backends.base import ForwardInput
from specrace.backends.transformers.attention import taking_tree_masks
from specrace.backends.transformers.forest import CHUNKED, SLIDING, Forest, lay_out
from specrace.backends.transformers.pool import Pool, PoolCache, PoolView
from specrace.backends.transformers.wrapped import WrappedModel

# Every row is compared with every column, if only to be masked. Beyond this many, a second call is cheaper.
_MAX_COLUMNS = 8192
_FIRST_CAPACITY = 512
_Inputs = tuple[torch.Tensor, torch.Tensor, dict[str, torch.Tensor]]  # tokens, positions, and a mask by kind of layer


def why_no_trees(model: WrappedModel) -> str | None:
    """What can be told without running it."""
    kinds, _ = get_layer_types_and_kwargs(model.config)
    if others := sorted(set(kinds) - {"full_attention", SLIDING, CHUNKED, "dummy"}):
        return f"its {others[0]} layers ignore a tree's mask"
    if not model.takes("position_ids") or getattr(model.config, "alibi", False):
        return "it takes no positions"
    if not model.module._can_set_attn_implementation():
        return "it has attention code of its own"
    # A trial is too short to reach a window's edge, and some configs carry a window over from another architecture.
    if SLIDING in kinds and "sliding_window_causal_mask" not in _source_of(model.module.get_decoder()):
        return "its config has a sliding window that its masks do not draw"
    return None


def _source_of(module: torch.nn.Module) -> str:
    return inspect.getsource(sys.modules[type(module).__module__])


class TreeReader:
    def __init__(self, model: WrappedModel) -> None:
        self._model = model
        self._pool = Pool(_FIRST_CAPACITY)
        self._kinds, settings = get_layer_types_and_kwargs(model.config)
        self._windows = {kind: each.get("sliding_window") for kind, each in zip(self._kinds, settings, strict=True)}
        self._windows.pop("dummy", None)  # such a layer borrows another's keys and values
        self._view = PoolView(self._pool, self._kinds)

    def new_cache(self) -> PoolCache:
        return PoolCache(self._pool)

    def read(self, feeds: Sequence[ForwardInput]) -> list[torch.Tensor]:
        with self._model.inferring(), taking_tree_masks(self._model.module, self._model.config):
            return [rows for group in _groups(feeds) for rows in self._read_together(group)]

    def _read_together(self, feeds: Sequence[ForwardInput]) -> Sequence[torch.Tensor]:
        parts, wanted, num_rows = [], list[int](), 0
        for cache, tokens, parents, indexes in feeds:
            assert isinstance(cache, PoolCache)
            parts.append((cache, cache.extend(tokens, parents)))
            cache.take_columns()
            wanted += [num_rows + index for index in indexes]
            num_rows += len(tokens)
        logits = self._logits(lay_out(parts, self._windows), wanted or [num_rows - 1])
        return logits[: len(wanted)].split_with_sizes([len(feed.logits_indices) for feed in feeds])

    def _logits(self, forest: Forest, wanted: Sequence[int]) -> torch.Tensor:
        # We ask for a number of last rows, and not for a tensor of indexes. accelerate would move that to the first
        # device, from where it cannot index the hidden states on the last.
        num_rows = len(forest.tokens)
        options = {"logits_to_keep": num_rows - min(wanted)} if self._model.takes("logits_to_keep") else {}
        tokens, positions, masks = self._to_device(self._view, forest)
        logits = self._forward(self._view, tokens, positions, masks, **options)
        return logits[[row - num_rows for row in wanted]]

    def _to_device(self, view: PoolView, forest: Forest) -> _Inputs:
        def moved(array: np.ndarray) -> torch.Tensor:
            return torch.from_numpy(np.ascontiguousarray(array)).to(self._model.device)

        view.written = moved(forest.columns)
        view.seen = {kind: moved(sight.columns) for kind, sight in forest.sights.items()}
        # Masks are added to the scores. Eager attention would add a boolean one too, and be silently wrong.
        dtype, masks = self._model.dtype, {}
        for kind, sight in forest.sights.items():
            masks[kind] = moved(~sight.visible[None, None]).to(dtype).mul_(torch.finfo(dtype).min)
        return moved(forest.tokens[None]), moved(forest.positions[None]), masks

    def _forward(
        self,
        view: PoolView,
        tokens: torch.Tensor,
        positions: torch.Tensor,
        masks: dict[str, torch.Tensor],
        **options: Any,
    ) -> torch.Tensor:
        mask = dict(masks) if len(masks) > 1 else next(iter(masks.values()))
        output = self._model.module(
            input_ids=tokens, position_ids=positions, attention_mask=mask, cache=view, use_cache=True, **options
        )
        logits: torch.Tensor = output.logits[0]
        return logits


def _groups(feeds: Sequence[ForwardInput]) -> Iterator[list[ForwardInput]]:
    group, num_columns = list[ForwardInput](), 0
    for feed in feeds:
        size = len(feed.cache) + len(feed.tokens)
        if group and num_columns + size > _MAX_COLUMNS:
            yield group
            group, num_columns = [], 0
        group.append(feed)
        num_columns += size
    yield group
