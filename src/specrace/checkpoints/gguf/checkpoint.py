"""A GGUF model, with the attributes of a `Checkpoint`."""

import dataclasses
import os
import re

from specrace.checkpoints.gguf import settings
from specrace.checkpoints.gguf.file_names import find_files
from specrace.checkpoints.gguf.header import read_header
from specrace.checkpoints.gguf.tensors import GgufTensor
from specrace.errors import SpecraceError

_MODEL_PARTS = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_LAYER_PARTS = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
_TENSOR_NAME = re.compile(r"(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)")


class GgufCheckpoint:
    """Settings and weights share a file, so opening a hub model downloads all of it."""

    has_weights = True
    needs_download = False
    config_name = "header"
    adapter = None

    def __init__(self, name: str | os.PathLike[str]) -> None:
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
        self.config = settings.model_config(self.name, self.metadata, self._tensors)
        self.generation_config = settings.generation_config(self.metadata)
        self.all_configs = [self.config]

    def tensors(self) -> dict[str, GgufTensor]:
        """Every weight under its Hugging Face name, with its rows in that order."""
        return dict(self._translated(each) for each in self._tensors.values() if each.name != "rope_freqs.weight")

    def _translated(self, tensor: GgufTensor) -> tuple[str, GgufTensor]:
        match = _TENSOR_NAME.fullmatch(tensor.name)
        layer, part, kind = match.groups() if match else (None, "", "")
        if part not in (_MODEL_PARTS if layer is None else _LAYER_PARTS):
            raise SpecraceError(
                f"{self.name} has the unsupported tensor {tensor.name}; use a Llama, Mistral, Qwen2 or Qwen3 model"
            )
        if layer is None:
            return f"{_MODEL_PARTS[part]}.{kind}", tensor
        if self.metadata["general.architecture"] == "llama" and part in ("attn_q", "attn_k"):
            head_dim = self.config["head_dim"] or self.config["hidden_size"] // self.config["num_attention_heads"]
            tensor = dataclasses.replace(tensor, interleaved_rows=head_dim)
        return f"model.layers.{layer}.{_LAYER_PARTS[part]}.{kind}", tensor
