"""Makes a `Model` on the transformers back end, from a name or from a model that is loaded already."""

import contextlib
import dataclasses
import json
import re
import weakref
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedModel,
)

from specrace.backends.loader import LoadConfig, ModelInfo
from specrace.backends.model import Model, Progress, eos_token_ids, named_eos_token_ids
from specrace.backends.resources import HOST, Device, Resources
from specrace.backends.transformers import parallel
from specrace.backends.transformers.memory import is_out_of_memory
from specrace.backends.transformers.probe import choose_runner
from specrace.backends.transformers.torch_backend import TransformersBackend
from specrace.backends.transformers.torch_lora import merge_adapter
from specrace.backends.transformers.torch_tokenizer import NoTokenizer, any_tokenizer, folder_tokenizer
from specrace.backends.transformers.wrapped_model import WrappedModel, input_device
from specrace.checkpoints import Checkpoint, layout
from specrace.checkpoints.checkpoint import refuse_unused
from specrace.errors import SpecraceError, first_line
from specrace.models.families import text_config
from specrace.tokenizer import Tokenizer
from specrace.utils.checks import check_int, invalid_value
from specrace.utils.extras import require_extra
from specrace.utils.temporary_files import temporary_folder


class _TorchLoader:
    """What both loaders have."""

    backend_class = TransformersBackend
    info: ModelInfo
    _load_config: LoadConfig

    def memory(self) -> Mapping[Device, int]:
        return {}  # transformers decides where the weights go, and in which dtype.

    def _finish(self, module: Any, generation_config: dict[str, Any], all_configs: Sequence[object]) -> Model:
        """Probe the loaded module, and put the back end on top of it."""
        load_config, name, tokenizer, follow = self._load_config, self.info.name, self.info.tokenizer, None
        self.info = self.info._replace(num_weights=_num_active_weights(module))
        if load_config.threads is not None:
            torch.set_num_threads(load_config.threads)
        wrapped = WrappedModel(module)
        choice = choose_runner(wrapped, name, compile=load_config.compile)
        if load_config.tensor_parallel:
            choice = choice._replace(runner=(runner := parallel.ParallelRunner(choice.runner)))
            follow = runner.follow if self.info.is_follower else None
        config = {"eos_token_id": getattr(wrapped.config, "eos_token_id", None)}
        backend = TransformersBackend(wrapped, choice, compile=load_config.compile)
        return Model(
            name,
            backend,
            tokenizer,
            generation_config,
            eos_token_ids(name, tokenizer, generation_config, config),
            choice.why_no_trees,
            follow,
            _memory_of(wrapped.device),
            named_eos_token_ids(all_configs),
            backend.prepare_taps,
        )


class NamedModelLoader(_TorchLoader):
    """Reads only the small files until `load`. As on the native back end, no pickle or repository's code is run."""

    def __init__(self, load_config: LoadConfig, checkpoint: Checkpoint) -> None:
        self._load_config, self._checkpoint, self.name = load_config, checkpoint, checkpoint.name
        self._device = _checked_device(load_config.device)
        if load_config.device_map is not None:
            require_extra("device_map", "accelerate", "torch")
        with self._plain_errors(), _staged(checkpoint) as folder:
            config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        # transformers lists Mistral 3 only among the models that read images, although its text model is causal.
        is_listed = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING
        self._model_class = AutoModelForCausalLM if is_listed else AutoModelForImageTextToText
        if not (is_listed or config.model_type == "mistral3") or not _is_causal(config):
            raise SpecraceError(f"{self.name} is a {config.model_type} model, not a causal language model; use one")
        num_layers = getattr(config.get_text_config(decoder=True), "num_hidden_layers", 1)
        check_int(f"num_hidden_layers of {self.name}", num_layers, 1, 4096)  # Building more might never end.
        if load_config.tokenizer is None:
            tokenizer = folder_tokenizer(checkpoint.folder, checkpoint.base.name, self.name, checkpoint.adapter_folder)
        else:
            tokenizer = any_tokenizer(load_config.tokenizer)
        if checkpoint.adapter is not None:
            if load_config.tensor_parallel:
                raise checkpoint.adapter.merge_error("tensor parallelism splits the weights")
            if checkpoint.config.get("quantization_config"):
                raise checkpoint.adapter.merge_error(f"its base model {checkpoint.base.name} is stored quantised")
            checkpoint.adapter.changes()  # A damaged adapter is refused before its base is downloaded.
        if checkpoint.has_weights:
            checkpoint.tensors()  # A truncated file is refused now, also by `models pull`.
        if load_config.tensor_parallel:
            parallel.check_shardable(self.name, config)
        is_follower = load_config.tensor_parallel and parallel.rank() > 0
        model_type = config.get_text_config(decoder=True).model_type
        self.info = ModelInfo(self.name, model_type, tokenizer, checkpoint, is_follower=is_follower)

    def load(self, resources: Resources, progress: Progress) -> Model:
        load_config, checkpoint = self._load_config, self._checkpoint
        checkpoint.tensors(allows_stale_copies=False)
        options: dict[str, Any] = {"device_map": load_config.device_map}
        if load_config.tensor_parallel:
            options = {"distributed_config": parallel.distributed_config(self._device)}
        elif load_config.device_map is None and self._device.type != "cpu":
            require_extra("a GPU", "accelerate", "torch")
            options = {"device_map": self._device}
        progress(self.name, 0.0)
        with self._plain_errors(), contextlib.ExitStack() as staging:
            loaded: Any = self._model_class.from_pretrained(
                staging.enter_context(_staged(checkpoint)),
                dtype=load_config.dtype or "auto",
                use_safetensors=True,
                trust_remote_code=False,
                output_loading_info=True,
                **options,
            )
            module, report = loaded
            if any(weights.is_meta for weights in module.parameters()):  # Each call reads those from the folder.
                weakref.finalize(module, staging.pop_all().close)
        if report["missing_keys"]:  # transformers would fill them with random numbers.
            raise SpecraceError(f"{self.name} lacks the tensor {min(report['missing_keys'])}; get a complete copy")
        unused = [name for name in report["unexpected_keys"] if not _is_mtp_head(name, module.config)]
        refuse_unused(unused, self.name, checkpoint.config_name)
        if checkpoint.adapter is not None:
            with self._plain_errors():
                merge_adapter(checkpoint.adapter, module)
        model = self._finish(module, checkpoint.generation_config, checkpoint.all_configs)
        progress(self.name, 1.0)
        return model

    @contextlib.contextmanager
    def _plain_errors(self) -> Iterator[None]:
        """Keep transformers' progress bars and reports off the terminal, and put its errors into one line."""
        logs = transformers.utils.logging
        verbosity, had_bars = logs.get_verbosity(), logs.is_progress_bar_enabled()
        logs.set_verbosity_error()
        logs.disable_progress_bar()
        try:
            yield
        except SpecraceError:
            raise
        except Exception as error:
            if is_out_of_memory(error):
                raise SpecraceError(f"out of memory while loading {self.name}; try --device-map auto") from None
            raise SpecraceError(
                f"transformers cannot load {self.name} ({first_line(error)}); "
                "load it in Python yourself, and pass the model to Engine"
            ) from error
        finally:
            logs.set_verbosity(verbosity)
            if had_bars:
                logs.enable_progress_bar()


class LoadedModelLoader(_TorchLoader):
    """Wraps a model that the caller has loaded. The model stays on its devices and in its dtype."""

    def __init__(self, load_config: LoadConfig, module: object) -> None:
        module = getattr(module, "_orig_mod", module)  # Undo torch.compile.
        if not isinstance(module, PreTrainedModel) and hasattr(module, "get_base_model"):
            if getattr(getattr(module, "active_peft_config", None), "is_prompt_learning", False):
                raise SpecraceError("prompt-learning adapters are not supported; use LoRA, or no adapter")
            module = module.get_base_model()  # PEFT's other adapters lie within this model.
        if not isinstance(module, PreTrainedModel) or not module.can_generate() or not _is_causal(module.config):
            raise SpecraceError(f"{type(module).__name__} is not a causal language model; use AutoModelForCausalLM")
        self._module, self._load_config = module, load_config
        name = module.name_or_path or type(module).__name__
        model_type = module.config.get_text_config(decoder=True).model_type
        tokenizer = self._own_tokenizer(name) if load_config.tokenizer is None else any_tokenizer(load_config.tokenizer)
        checkpoint = self._own_checkpoint() if model_type.startswith("qwen3_5") else None
        self.info = ModelInfo(name, model_type, tokenizer, checkpoint, draft_device=str(input_device(module)))

    def load(self, resources: Resources, progress: Progress) -> Model:
        generation_config = self._module.generation_config.to_diff_dict()
        config = self._module.config
        configs = [self._stated_eos(section) for section in (config, config.get_text_config(decoder=True))]
        return self._finish(self._module, generation_config, configs)

    def _stated_eos(self, config: Any) -> dict[str, Any]:
        """Return the config's EOS, unless it is only its class's default, like Llama's 2, and an ordinary token."""
        ids = getattr(config, "eos_token_id", None)
        is_default = isinstance(ids, int) and ids == getattr(type(config), "eos_token_id", None)
        return {} if is_default and ids not in self.info.tokenizer.vocabulary.special_tokens else {"eos_token_id": ids}

    def _own_checkpoint(self) -> Checkpoint | None:
        """transformers does not load an MTP head. Return the files that the model came from, if they are still here."""
        with contextlib.suppress(SpecraceError):
            checkpoint = Checkpoint.open(self._module.name_or_path or "")
            stored, config = text_config(checkpoint.config), self._module.config.get_text_config(decoder=True)
            is_alike = all(stored.get(key) == getattr(config, key) for key in ("hidden_size", "num_hidden_layers"))
            return checkpoint if is_alike and checkpoint.has_weights else None
        return None

    def _own_tokenizer(self, name: str) -> Tokenizer:
        with contextlib.suppress(SpecraceError):
            if self._module.name_or_path:
                return any_tokenizer(self._module.name_or_path)
        return NoTokenizer(name)


def _memory_of(device: torch.device) -> Device:
    if device.type == "cuda":
        return Device(str(device), lambda: torch.cuda.mem_get_info(device)[0], empty_cache=torch.cuda.empty_cache)
    return dataclasses.replace(HOST, empty_cache=torch.mps.empty_cache) if device.type == "mps" else HOST


def _is_causal(config: Any) -> bool:
    """XLM and XLNet count as causal in transformers, but they generate by filling in a mask token."""
    if getattr(config, "is_encoder_decoder", False) or config.model_type in ("xlm", "xlnet"):
        return False
    return getattr(config, "is_causal", None) is not False


def _is_mtp_head(tensor_name: str, config: Any) -> bool:
    """DeepSeek-V3 and GLM-4.5 store their heads for multi-token prediction as layers after the last."""
    config, layer = config.get_text_config(decoder=True), re.search(r"\.layers\.(\d+)\.", tensor_name)
    num_heads = getattr(config, "num_nextn_predict_layers", None) or getattr(config, "num_mtp_layers", None) or 0
    return bool(num_heads) and layer is not None and 0 <= int(layer[1]) - config.num_hidden_layers < num_heads


def _checked_device(name: str | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda", "mps"):
        raise invalid_value("device", name, "cpu, cuda, cuda:N or mps")
    if (device.index or 0) >= (count := getattr(torch, device.type).device_count()):
        raise invalid_value("device", name, f"one that exists, and torch {torch.__version__} finds {count} of its kind")
    return device


@contextlib.contextmanager
def _staged(checkpoint: Checkpoint) -> Iterator[Path]:
    """Yield a temporary folder with the settings as we have read them, and with links to the weights.

    Given the model's own folder, transformers would fail on a byte order mark, miss an adapter's settings, and attach
    the adapter a second time if PEFT happened to be installed.
    """
    settings = {layout.CONFIG: checkpoint.config}
    if checkpoint.generation_config:
        settings[layout.GENERATION_CONFIG] = checkpoint.generation_config
    if checkpoint.shard_map:
        settings[layout.INDEX] = {"metadata": {}, "weight_map": checkpoint.shard_map}
    with temporary_folder() as folder:
        for file, values in settings.items():
            (folder / file).write_text(json.dumps(values))
        for file in checkpoint.weight_files:
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (folder / file).symlink_to(checkpoint.folder / file)
        yield folder


def _num_active_weights(module: Any) -> int:
    """Count the weights that one token uses. transformers holds a layer's experts in tensors of three dimensions."""
    config = module.config.get_text_config()
    per_token = getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", None)
    return sum(
        tensor.numel() // len(tensor) * (per_token or len(tensor))
        if tensor.ndim == 3 and ".experts." in name
        else tensor.numel()
        for name, tensor in module.named_parameters()
    )
