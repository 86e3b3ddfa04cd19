"""A GGUF model, with the same attributes as a `Checkpoint`."""

import dataclasses
import os
import re
from collections.abc import Mapping

from specrace.checkpoints.gguf.file_names import locate, other_quantisations
from specrace.checkpoints.gguf.gguf_file import GgufTensor, read_header
from specrace.checkpoints.gguf.metadata import GgufLayout, generation_config, model_config
from specrace.errors import SpecraceError

_TENSOR_NAME = re.compile(r"(?:blk\.(\d+)\.)?(.+)\.(weight|bias)")


class GgufCheckpoint:
    """Opening reads only the files' headers, also from the hub, so a model can be refused before `download`.

    `layouts` describe the families that the file may belong to, by model type.
    """

    config_name = "header"
    adapter = None

    def __init__(self, name: str | os.PathLike[str], layouts: Mapping[str, GgufLayout]) -> None:
        self.name = os.fspath(name)
        self._files = locate(name)
        headers = [read_header(path, self._files.snapshot) for path in self._files.paths]
        self.metadata = headers[0].metadata
        if self.metadata.get("split.count", 0) not in (0, len(headers)):
            raise SpecraceError(
                f"{self.name} is one of {self.metadata['split.count']} parts; "
                "keep them together, under names that end like -00001-of-00002.gguf"
            )
        self._tensors = {tensor.name: tensor for header in headers for tensor in header.tensors}
        self.config = model_config(self.name, self.metadata, self._tensors, layouts)
        self._layout = layouts[self.config["model_type"]]
        self.generation_config = generation_config(self.metadata)
        self.all_configs = [self.config]

    @property
    def needs_download(self) -> bool:
        return self._files.needs_download

    def download(self) -> None:
        self._files.download()

    def check_types(self) -> None:
        """Refuse a tensor of an unsupported type. Call this last, because another quantisation cures no other fault."""
        for tensor in self._tensors.values():
            if not tensor.has_supported_type:
                raise SpecraceError(
                    f"{self.name} stores {tensor.name} as {tensor.dtype}, which is unsupported; "
                    + other_quantisations(self.name, self._files.paths[0])
                )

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
