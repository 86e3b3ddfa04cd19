"""A GGUF model: the headers of its files are read at once, even from the hub, and its tensors a few rows at a time."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from specrace.checkpoints.checkpoint import BaseCheckpoint
from specrace.checkpoints.gguf.header import GgufTensor, Header, read_header
from specrace.checkpoints.gguf.metadata import (
    ROPE_TENSORS,
    GgufLayout,
    control_token_id,
    generation_config,
    model_config,
)
from specrace.checkpoints.gguf.ollama import from_ollama
from specrace.checkpoints.gguf.types import refused_types
from specrace.checkpoints.layout import Folder
from specrace.checkpoints.other_apps import OllamaBlobs
from specrace.checkpoints.resolve import gguf_files, other_quantisations
from specrace.checkpoints.tensors import StoredTensor, unique_keys
from specrace.errors import SpecraceError

_BLOCK = re.compile(r"blk\.(\d{1,9})\.")


class GgufCheckpoint(BaseCheckpoint):
    """Opening reads only the files' headers, also from the hub, so a model can be refused before `download`.

    `layouts` describe the families that the file may belong to, by model type.
    """

    config_name = "header"
    adapter = None
    is_gguf = True

    def __init__(self, name: str | os.PathLike[str], layouts: Mapping[str, GgufLayout]) -> None:
        self.name = os.fspath(name)
        self._files = gguf_files(name)
        headers = [read_header(self._files.folder, part) for part in self._files.parts]
        self.metadata = headers[0].metadata
        if self.metadata.get("split.count", 0) not in (0, len(headers)):
            raise SpecraceError(
                f"{self.name} is one of {self.metadata['split.count']} parts; "
                "keep them together, under names that end like -00001-of-00002.gguf"
            )
        try:
            tensors = _joined(headers)
        except ValueError as error:
            raise SpecraceError(f"the parts of {self.name} do not match ({error}); download them all again") from None
        self.metadata, self._tensors = from_ollama(self.metadata, tensors)
        self._refused_types = refused_types(self._tensors.values())
        self.config = model_config(self.name, self.metadata, self._tensors, layouts)
        self.has_interleaved_heads = layouts[self.config["model_type"]].interleaved
        self.generation_config = generation_config(self.metadata)
        self.all_configs = [self.config]
        if isinstance(self._files.folder, OllamaBlobs):
            self._use_ollama_settings(self._files.folder)

    @property
    def needs_download(self) -> bool:
        return bool(self._files.folder.on_hub(self._files.parts))

    @property
    def location(self) -> tuple[Folder, list[str]]:
        """The folder or hub revision that holds the model, and the names of its parts there."""
        return self._files

    def files(self) -> list[Path]:
        return self._files.paths

    def download(self) -> None:
        self._files.folder.download(self._files.parts)

    def check_type(self, tensor: StoredTensor) -> None:
        if fault := self._refused_types.get(tensor.dtype):
            advice = other_quantisations(self.name, self._files.paths[0])
            raise SpecraceError(f"{self.name} stores {tensor.name} as {tensor.dtype}, {fault}; {advice}")

    def tensors(self) -> dict[str, StoredTensor]:
        """Return the weights by name, without those that are settings or a head for multi-token prediction."""
        weights = (name for name in self._tensors if name not in ROPE_TENSORS and not self._is_in_mtp_head(name))
        return {name: self._tensors[name] for name in weights}

    def mtp_tensors(self) -> dict[str, StoredTensor]:
        """Return those of a head for multi-token prediction, which is the block after the last, renamed to 0."""
        block = f"blk.{self.config['num_hidden_layers']}."
        return {
            name.replace(block, "blk.0."): tensor for name, tensor in self._tensors.items() if name.startswith(block)
        }

    def _use_ollama_settings(self, blobs: OllamaBlobs) -> None:
        """Parameters such as `num_ctx` only size Ollama's buffers, whereas our cache grows with the text."""
        params, self.opening = blobs.params(), blobs.opening()
        self.generation_config = generation_config(self.metadata, params)
        given = {"max_tokens": params.get("num_predict"), "seed": params.get("seed")}  # -1 and -2 stand for none.
        self.generation_config["request_defaults"] = {
            name: own for name, own in given.items() if own not in (None, -1, -2)
        }
        if isinstance(stops := params.get("stop"), list):
            # A control token ends the turn, which clients are told differently from a stop string.
            ids = [control_token_id(self.metadata, stop) for stop in stops]
            self.generation_config["stop_strings"] = [stop for stop, id in zip(stops, ids, strict=True) if id is None]
            ends = [*(self.config["eos_token_id"] or ()), *(id for id in ids if id is not None)]
            self.config["eos_token_id"] = ends or None

    def _is_in_mtp_head(self, tensor_name: str) -> bool:
        block = _BLOCK.match(tensor_name)
        num_blocks = self.metadata[f"{self.metadata['general.architecture']}.block_count"]
        return block is not None and self.config["num_hidden_layers"] <= int(block[1]) < num_blocks


def _joined(parts: Sequence["Header"]) -> dict[str, "GgufTensor"]:
    """Return the tensors of all parts by name, or raise ValueError if they are not the parts of one file."""
    first = parts[0].metadata
    for index, part in enumerate(parts):
        expected = first | {"split.no": index}
        for key, value in part.metadata.items():
            # Only the first part's settings are read, so no other may say anything else about the model.
            is_read = key.startswith(("split.", "tokenizer.", f"{first.get('general.architecture')}."))
            if is_read and value is not expected.get(key) and value != expected.get(key):
                raise ValueError(f"part {index + 1} has the wrong {key}")
    tensors = unique_keys((tensor.name, tensor) for part in parts for tensor in part.tensors)
    if len(parts) > 1 and first.get("split.tensors.count", len(tensors)) != len(tensors):
        raise ValueError(f"they hold {len(tensors)} tensors of {first['split.tensors.count']}")
    return tensors
