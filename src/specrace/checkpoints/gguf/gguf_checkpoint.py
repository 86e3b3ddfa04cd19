"""A GGUF model, with the same attributes as a `Checkpoint`."""

import dataclasses
import os
import re
from collections.abc import Mapping

from specrace.checkpoints.gguf.file_names import find_files
from specrace.checkpoints.gguf.gguf_file import GgufTensor, read_header
from specrace.checkpoints.gguf.metadata import GgufLayout, generation_config, model_config
from specrace.errors import SpecraceError

_TENSOR_NAME = re.compile(r"(?:blk\.(\d+)\.)?(.+)\.(weight|bias)")


class GgufCheckpoint:
    """Settings and weights share a file, so opening a hub model downloads all of it.

    `layouts` describe the families that the file may belong to, by model type.
    """

    has_weights = True
    needs_download = False
    config_name = "header"
    adapter = None

    def __init__(self, name: str | os.PathLike[str], layouts: Mapping[str, GgufLayout]) -> None:
        self.name = os.fspath(name)
        headers = [read_header(path) for path in find_files(name)]
        self.metadata = headers[0].metadata
        if self.metadata.get("split.count", 0) not in (0, len(headers)):
            raise SpecraceError(
                f"{self.name} is one of {self.metadata['split.count']} parts; "
                "keep them together, under names that end like -00001-of-00002.gguf"
            )
        self._tensors = {tensor.name: tensor for header in headers for tensor in header.tensors}
        for tensor in self._tensors.values():
            if not tensor.is_readable:
                raise SpecraceError(
                    f"{self.name} stores {tensor.name} as {tensor.dtype}, which is unsupported; "
                    "use a file such as Q4_K_M, Q6_K, Q8_0 or BF16"
                )
        self.config = model_config(self.name, self.metadata, self._tensors, layouts)
        self._layout = layouts[self.config["model_type"]]
        self.generation_config = generation_config(self.metadata)
        self.all_configs = [self.config]

    def tensors(self) -> dict[str, GgufTensor]:
        """Return every weight under its safetensors name, and with its rows in the same order as there."""
        return dict(self._translated(each) for each in self._tensors.values() if each.name != "rope_freqs.weight")

    def _translated(self, tensor: GgufTensor) -> tuple[str, GgufTensor]:
        match = _TENSOR_NAME.fullmatch(tensor.name)
        layer, part, kind = match.groups() if match else (None, "", "")
        for role, (name, gguf_name) in self._layout.tensor_names.items():
            if gguf_name == (part if layer is None else "blk.{}." + part):
                if role in self._layout.interleaved:
                    default = self.config["hidden_size"] // self.config["num_attention_heads"]
                    tensor = dataclasses.replace(tensor, interleaved_rows=self.config["head_dim"] or default)
                return f"{name.format(layer)}.{kind}", tensor
        raise SpecraceError(f"{self.name} has the unsupported tensor {tensor.name}; use the model's safetensors files")
