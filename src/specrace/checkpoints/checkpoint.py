"""A model's files, opened in two steps.

Opening reads the small files only, so the caller can refuse an unsupported or oversized model before gigabytes are
downloaded. Asking for the tensors fetches the weights. A model that is already on disk never touches the network.
"""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from specrace.checkpoints import layout
from specrace.checkpoints.adapter import Adapter
from specrace.checkpoints.layout import Folder
from specrace.checkpoints.resolve import gguf_files, is_gguf, model_folder, with_default_gguf
from specrace.checkpoints.tensors import StoredTensor, list_tensors
from specrace.errors import SpecraceError, UnreadableError

# Trainers save a config.json beside an adapter. These keys describe the weights as they were held in training.
_KEYS_OF_THE_WEIGHTS = ("quantization_config", "dtype", "torch_dtype", "vocab_size")
# A model without a generation config may have its settings in config.json. Old configs list every one of them, so those
# that are empty or have the value given here, which was transformers' default, say nothing.
_GENERATION_KEYS = dict.fromkeys(["temperature", "top_p", "typical_p", "repetition_penalty", "num_beams"], 1)
_GENERATION_KEYS |= {"top_k": 50, "encoder_repetition_penalty": 1}
_GENERATION_KEYS |= dict.fromkeys(
    [
        *("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "min_length", "no_repeat_ngram_size"),
        *("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty"),
    ],
    0,
)
# Tensors with these names play no part in predicting text, so a model may leave them unused.
_HARMLESS = (
    # Older releases of transformers saved these tables, which follow from the config.
    r"(^|\.)(inv_freq|cos_cached|sin_cached|position_ids|_float_tensor|masked_bias|causal_mask)$",
    r"\.(attn|attention)\.bias$",  # GPT-2 has this name for its causal mask.
    r"\._extra_state$",  # NVIDIA's Transformer Engine keeps training state here.
    r"\.(k|v|kv)_scale$",  # Such scales are for a cache in fp8, which we never use.
    # Some parts of a multimodal model read or write other things than text.
    r"(^|\.)(visual|(vision|audio|image|video)_\w+|embed_(vision|audio)|(multi_modal|mm)_projector)(\.|$)",
    # Extra heads serve multi-token prediction, reinforcement learning and sentence pairs.
    r"(^|\.)(mtp(_\w+)?|v_head|value_head|multiple_choice_head|pooler|seq_relationship)\.",
)


class BaseCheckpoint:
    """What a model in safetensors, a GGUF model and a draft head have in common."""

    name: str
    config_name = layout.CONFIG  # Messages use this word for the place of the settings.
    has_interleaved_heads = False
    is_gguf = False
    opening: Sequence[object] = ()  # Every chat starts with these messages.

    def check_type(self, tensor: StoredTensor) -> None:
        if not tensor.has_supported_type:
            raise UnreadableError(f"{self.name} stores {tensor.name} as {tensor.dtype}; use a bf16, fp16 or fp32 copy")


class Checkpoint(BaseCheckpoint):
    """A model's settings and weights, and the adapter to merge into them, if any. Make one with `Checkpoint.open`.

    An adapter lies beside its base model, or in a folder of its own, whose settings then override the base's.
    """

    def __init__(self, folder: Folder) -> None:
        self.name = folder.name
        self.adapter = Adapter(folder) if folder.has_adapter else None
        self.base = folder if self.adapter is None or folder.has_model_weights else self.adapter.open_base()
        self._folders = [folder] if self.base is folder else [self.base, folder]
        configs = [source.settings(layout.CONFIG) for source in self._folders]
        generation_configs = [source.settings(layout.GENERATION_CONFIG) for source in self._folders]
        self.all_configs = configs + generation_configs  # Each of them may name end-of-turn tokens.
        overrides = {key: value for key, value in configs[-1].items() if key not in _KEYS_OF_THE_WEIGHTS}
        self.config = _with_rope_theta(configs[0] | overrides)
        self.generation_config = generation_configs[0] | generation_configs[-1] or {
            key: self.config[key] for key, off in _GENERATION_KEYS.items() if (self.config.get(key) or off) != off
        }
        self.shard_map = self.base.shard_map()
        self.weight_files = self.base.shards() or [layout.WEIGHTS]
        self._refuse_missing([file for file in self.base.on_hub(self.weight_files) if file not in self.base.files])

    @classmethod
    def open(cls, name: str | os.PathLike[str]) -> "Checkpoint":
        """Open a folder or, if there is none of that name, a hub id. A path object always means a folder."""
        return cls(model_folder(name))

    @property
    def folder(self) -> Path:
        """Return the base model's folder."""
        return self.base.path

    @property
    def adapter_folder(self) -> Path | None:
        """Return the adapter's folder, if it has one of its own."""
        return self._folders[1].path if len(self._folders) > 1 else None

    @property
    def has_weights(self) -> bool:
        """Return whether every weight file of the base model is on disk already."""
        return not self.base.absent(self.weight_files)

    @property
    def needs_download(self) -> bool:
        return bool(self.base.on_hub(self.weight_files))

    def files(self) -> list[Path]:
        """Return the path of every file that is read, whether or not it has been downloaded yet."""
        paths = [self.folder / file for file in self.weight_files]
        for folder in self._folders:
            paths += [folder.path / file for file in layout.SMALL_FILES if file in folder.files]
            paths += sorted(folder.path.glob("additional_chat_templates/*.jinja"))
        return paths if self.adapter is None else [*paths, self.adapter.weights_file]

    def download(self) -> None:
        self.base.download(self.weight_files)

    def tensors(self, *, allows_stale_copies: bool = True) -> dict[str, StoredTensor]:
        """Return the base model's tensors by name, downloading them if need be. Only the files' headers are read.

        If two shards hold one name, the index decides. A reader that takes the last shard's copy instead passes False
        for `allows_stale_copies`, so that it is refused where that would be the wrong one.
        """
        self.download()
        self._refuse_missing(self.base.absent(self.weight_files))

        shards = {file: list_tensors(self.folder / file) for file in self.weight_files}
        for name, file in self.shard_map.items():
            if name not in shards[file]:
                raise SpecraceError(f"{self.folder / file} lacks {name}, which the index puts there; download it again")
        tensors: dict[str, StoredTensor] = {}
        for file, shard in shards.items():
            for name, tensor in shard.items():
                if name not in tensors or self.shard_map.get(name) == file:
                    tensors[name] = tensor
                elif name not in self.shard_map or not allows_stale_copies:
                    raise SpecraceError(
                        f"{self.name} has {name} in both {tensors[name].path.name} and {file}; save the model again"
                    )
        return tensors

    def mtp_tensors(self) -> dict[str, StoredTensor]:
        """Return those of a head for multi-token prediction."""
        return {name: tensor for name, tensor in self.tensors().items() if name.startswith("mtp.")}

    def _refuse_missing(self, missing: list[str]) -> None:
        if missing and self.shard_map:
            raise SpecraceError(f"{self.base.name} lacks {missing[0]}, a shard in its index; get a complete copy")
        if missing:
            raise layout.no_weights(self.base.name)


def model_files(name: str | os.PathLike[str]) -> list[Path]:
    """Return every file that makes up a model, in a fixed order, or raise the `SpecraceError` that loading would.

    These are the settings, the tokenizer and the weights, all parts of a split GGUF file, and an adapter with its
    base. The list is the same before and after the model is loaded, and a cached model never touches the network.

    A hub model's files lie in `snapshots/COMMIT/`. Its weights are not downloaded here, so those paths exist only once
    it has been loaded.
    """
    name = with_default_gguf(name)
    if not is_gguf(name):
        return Checkpoint.open(name).files()
    files = gguf_files(name)
    return files.paths + files.settings_paths


def is_harmless(tensor_name: str) -> bool:
    return any(re.search(pattern, tensor_name) for pattern in _HARMLESS)


def refuse_unused(tensor_names: Iterable[str], model_name: str, config_name: str) -> None:
    """A tensor that is left over usually means that the model would run wrongly.

    It is a bias that the config does not declare, a norm of another architecture, or a quantiser's scales.
    """
    if unused := sorted(name for name in tensor_names if not is_harmless(name)):
        others = f" and {len(unused) - 1} more" if len(unused) > 1 else ""
        raise SpecraceError(
            f"{model_name} has the tensor {unused[0]}{others}, which the model in its {config_name} does not use, so "
            f"its text would be wrong; use weights and a {config_name} of the same model"
        )


def _with_rope_theta(config: dict[str, Any]) -> dict[str, Any]:
    """Keep the base of RoPE when `rope_scaling` overrides the `rope_parameters` in which transformers 5 saves it.

    That happens when a user adds the lines from a model card that turn on YaRN.
    """
    parameters = config.get("rope_parameters")
    if config.get("rope_scaling") and isinstance(parameters, Mapping) and "rope_theta" in parameters:
        return {"rope_theta": parameters["rope_theta"]} | config
    return config
