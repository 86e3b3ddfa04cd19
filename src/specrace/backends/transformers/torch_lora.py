"""Merges an adapter into a loaded model's parameters, in place and a few rows at a time."""

from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from specrace.checkpoints.adapter import Adapter, Change
from specrace.checkpoints.checkpoint import is_harmless
from specrace.checkpoints.tensors import to_floats

_SLICE_WEIGHTS = 2**20


@torch.no_grad()
def merge_adapter(adapter: Adapter, model: Any) -> None:
    """Change the model's parameters in place. Tied embeddings become two matrices if the adapter makes them differ."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    names = {module: f"{name}.weight" for name, module in model.named_modules()}
    embedding_name, head_name = names[embedding], names.get(head, "")
    tied = head is not None and head.weight is embedding.weight
    changes = _by_own_names(adapter.changes((embedding_name, head_name) if tied else ()), model)

    new_embedding = changes.get(embedding_name, Change()).replacement
    shape = embedding.weight.shape if new_embedding is None else new_embedding.shape
    if shape[1:] == embedding.weight.shape[1:] and shape[0] != len(embedding.weight):  # Tokens were added.
        if head is not None and changes.get(head_name, Change()).replacement is None:
            raise adapter.merge_error(f"it resizes {embedding_name} but not {head_name}")
        model.resize_token_embeddings(shape[0], mean_resizing=False)
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    unties = tied and (embedding_name in changes or head_name in changes)
    if unties:
        head.weight = torch.nn.Parameter(head.weight.clone())

    tensors = model.state_dict(keep_vars=True)
    for name, change in changes.items():
        tensor = tensors.get(name)
        if tensor is None and is_harmless(name):
            continue
        # GPT-2's layers store a column per output. Like PEFT, go by their type and not by fan_in_fan_out.
        transposed = tensor is not None and isinstance(model.get_submodule(name.rpartition(".")[0]), Conv1D)
        adapter.check_fits(name, change, None if tensor is None else tuple(tensor.shape), transposed=transposed)
        if tensor.is_meta:
            raise adapter.merge_error(f"device_map leaves {name} off the devices")
        _apply(change, tensor, transposed=transposed)
    if unties and head.weight.device == embedding.weight.device and torch.equal(head.weight, embedding.weight):
        head.weight = embedding.weight


def _by_own_names(changes: dict[str, Change], model: Any) -> dict[str, Change]:
    """Return the changes under the model's names. A multimodal model's adapter may use another prefix for them."""
    known = model.state_dict().keys()

    def own_name(name: str) -> str:
        text_only = name.replace("language_model.", "", 1)
        nested = name.replace("language_model.model.", "model.language_model.", 1)
        return next((spelling for spelling in (name, text_only, nested) if spelling in known), name)

    return {own_name(name): change for name, change in changes.items()}


def _apply(change: Change, tensor: torch.Tensor, *, transposed: bool) -> None:
    if change.replacement is not None and tensor.ndim < 2:
        tensor.copy_(torch.from_numpy(change.replacement.read_floats()))
    elif change.replacement is not None:
        for start, rows in _slices(tensor):
            rows.copy_(torch.from_numpy(to_floats(change.replacement.read_rows(start, start + len(rows)))))
    if change.lora is not None:
        merge_rows = change.lora.read()
        for start, rows in _slices(tensor.T if transposed else tensor):
            rows.copy_(torch.from_numpy(merge_rows(start, rows.to("cpu", torch.float32).numpy())))


def _slices(matrix: torch.Tensor) -> list[tuple[int, torch.Tensor]]:
    """Return views of a few rows, each with the index of its first row."""
    step = max(1, _SLICE_WEIGHTS // matrix[0].numel())
    return [(start, matrix.detach()[start : start + step]) for start in range(0, len(matrix), step)]
