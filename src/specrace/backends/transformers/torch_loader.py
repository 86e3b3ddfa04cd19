"""From a model's name, or a model that is loaded already, to something that runs on PyTorch."""

import contextlib
import logging
import os
import re
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import transformers
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM, PreTrainedModel

from specrace.backends.load_config import LoadConfig
from specrace.backends.model import Model, Progress, eos_token_ids, named_eos_token_ids
from specrace.backends.transformers import parallel
from specrace.backends.transformers.memory import is_out_of_memory
from specrace.backends.transformers.probe import choose_reader
from specrace.backends.transformers.staging import staged_model
from specrace.backends.transformers.text import NoTokenizer, any_tokenizer, checkpoint_tokenizer
from specrace.backends.transformers.torch_backend import TransformersBackend
from specrace.backends.transformers.torch_lora import merge_adapter
from specrace.backends.transformers.wrapped import WrappedModel
from specrace.checkpoints import Checkpoint
from specrace.checkpoints.unused import refuse_unused
from specrace.errors import SpecraceError, first_line
from specrace.models.yarn import yarn_context_length
from specrace.tokenizer import Tokenizer
from specrace.utils.checks import check_int, invalid_value
from specrace.utils.extras import require_extra

_log = logging.getLogger("specrace")


class NamedModelLoader:
    """Only the small files have been read. As for the native back end, no pickle or repository's code is ever run."""

    def __init__(self, name: str | os.PathLike[str], load_config: LoadConfig, tokenizer: Tokenizer | None) -> None:
        self._checkpoint = checkpoint = Checkpoint.open(name)
        self._load_config = load_config
        self._device = checked_device(load_config.device)
        self.name = checkpoint.name
        if load_config.device_map is not None:
            require_extra("device_map", "accelerate", "torch")
        with self._explaining(), staged_model(checkpoint) as folder:
            config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING or not _is_causal(config):
            raise SpecraceError(f"{self.name} is a {config.model_type} model, not a causal language model; use one")
        num_layers = getattr(config.get_text_config(decoder=True), "num_hidden_layers", 1)
        check_int(f"num_hidden_layers of {self.name}", num_layers, 1, 4096)  # or building them might never end
        self.model_type: str = config.get_text_config(decoder=True).model_type
        self.tokenizer = tokenizer or checkpoint_tokenizer(checkpoint)
        if checkpoint.adapter is not None:
            if load_config.tensor_parallel:
                raise checkpoint.adapter.refusal("tensor parallelism splits the weights")
            if checkpoint.config.get("quantization_config"):
                raise checkpoint.adapter.refusal(f"its base model {checkpoint.base.name} is stored quantised")
            checkpoint.adapter.changes()  # a damaged adapter is refused before its base is downloaded
        if load_config.tensor_parallel:
            parallel.check_shardable(self.name, config)
        self.is_follower = load_config.tensor_parallel and parallel.rank() > 0
        self.num_weights = 0  # until it is loaded

    def device_for(self, draft: LoadConfig) -> str | None:
        return draft.device

    def load(self, threads: int | None, progress: Progress | None) -> Model:
        load_config, checkpoint = self._load_config, self._checkpoint
        if checkpoint.needs_download:
            _log.info("Downloading %s", self.name)
        checkpoint.tensors()
        options: dict[str, Any] = {"device_map": load_config.device_map}
        if load_config.tensor_parallel:
            options = {"distributed_config": parallel.join(self._device)}
        elif load_config.device_map is None and self._device.type != "cpu":
            require_extra("a GPU", "accelerate", "torch")
            options = {"device_map": self._device}
        if progress is not None:
            progress(self.name, 0.0)
        with self._explaining(), contextlib.ExitStack() as staging:
            loaded: Any = AutoModelForCausalLM.from_pretrained(
                staging.enter_context(staged_model(checkpoint)),
                dtype=load_config.dtype or "auto",
                use_safetensors=True,
                trust_remote_code=False,
                output_loading_info=True,
                **options,
            )
            module, report = loaded
            if any(weights.is_meta for weights in module.parameters()):  # those are read from the folder at each call
                weakref.finalize(module, staging.pop_all().close)
        if report["missing_keys"]:  # transformers would fill them with random numbers
            raise SpecraceError(f"{self.name} lacks the tensor {min(report['missing_keys'])}; get a complete copy")
        unused = [name for name in report["unexpected_keys"] if not _predicts_further_tokens(name, module.config)]
        refuse_unused(unused, self.name, checkpoint.config_name)
        if checkpoint.adapter is not None:
            with self._explaining():
                merge_adapter(checkpoint.adapter, module)
        self.num_weights = module.num_parameters()
        model = _model(
            self.name,
            module,
            self.tokenizer,
            checkpoint.generation_config,
            checkpoint.all_configs,
            load_config,
            threads,
        )
        if progress is not None:
            progress(self.name, 1.0)
        return model

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        """transformers' bars and reports stay off the terminal, and its errors become one line."""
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


class LoadedModelLoader:
    """The caller's model. It stays where and as it is."""

    def __init__(self, module: object, load_config: LoadConfig, tokenizer: Tokenizer | None) -> None:
        module = getattr(module, "_orig_mod", module)  # from torch.compile
        if not isinstance(module, PreTrainedModel) and hasattr(module, "get_base_model"):
            if getattr(getattr(module, "active_peft_config", None), "is_prompt_learning", False):
                raise SpecraceError(
                    "a learnt prompt lies outside the model, and would be lost; use LoRA, or no adapter"
                )
            module = module.get_base_model()  # PEFT's other adapters lie within it
        if not isinstance(module, PreTrainedModel) or not module.can_generate() or not _is_causal(module.config):
            raise SpecraceError(f"{type(module).__name__} is not a causal language model; use AutoModelForCausalLM")
        self._module = module
        self._load_config = load_config
        self.name = module.name_or_path or type(module).__name__
        self.model_type: str = module.config.get_text_config(decoder=True).model_type
        self.tokenizer = tokenizer or self._own_tokenizer()
        self.is_follower = False
        self.num_weights = module.num_parameters()

    def device_for(self, draft: LoadConfig) -> str | None:
        """A draft goes where its target is."""
        return draft.device or (None if draft.backend == "native" else str(WrappedModel(self._module).device))

    def load(self, threads: int | None, progress: Progress | None) -> Model:
        generation_config = self._module.generation_config.to_diff_dict()
        config = self._module.config
        configs = [self._stated_eos(each) for each in (config, config.get_text_config(decoder=True))]
        return _model(self.name, self._module, self.tokenizer, generation_config, configs, self._load_config, threads)

    def _stated_eos(self, config: Any) -> dict[str, Any]:
        """A class's default, such as Llama's 2, may come from no file, and be an ordinary token of this model."""
        ids = getattr(config, "eos_token_id", None)
        is_default = isinstance(ids, int) and ids == getattr(type(config), "eos_token_id", None)
        return {} if is_default and ids not in self.tokenizer.vocabulary.special_tokens else {"eos_token_id": ids}

    def _own_tokenizer(self) -> Tokenizer:
        with contextlib.suppress(SpecraceError):
            if self._module.name_or_path:
                return any_tokenizer(self._module.name_or_path)
        return NoTokenizer(self.name)


def _is_causal(config: Any) -> bool:
    # XLM and XLNet generate by filling in a mask token.
    if getattr(config, "is_encoder_decoder", False) or config.model_type in ("xlm", "xlnet"):
        return False
    return getattr(config, "is_causal", None) is not False


def _predicts_further_tokens(tensor_name: str, config: Any) -> bool:
    """DeepSeek-V3 and GLM-4.5 store their heads for multi-token prediction as layers after the last."""
    config, layer = config.get_text_config(decoder=True), re.search(r"\.layers\.(\d+)\.", tensor_name)
    num_heads = getattr(config, "num_nextn_predict_layers", None) or getattr(config, "num_mtp_layers", None) or 0
    return bool(num_heads) and layer is not None and 0 <= int(layer[1]) - config.num_hidden_layers < num_heads


def checked_device(name: str | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda", "mps"):
        raise invalid_value("device", name, "cpu, cuda, cuda:N or mps")
    if (device.index or 0) >= (count := getattr(torch, device.type).device_count()):
        raise invalid_value(
            "device", name, f"one that torch {torch.__version__} can use, and it finds {count} of that kind"
        )
    return device


def _model(
    name: str,
    module: Any,
    tokenizer: Tokenizer,
    generation_config: dict[str, Any],
    all_configs: Sequence[Mapping[str, Any]],
    load_config: LoadConfig,
    threads: int | None,
) -> Model:
    if threads is not None:
        torch.set_num_threads(threads)
    wrapped = WrappedModel(module)
    wrapped.max_positions = yarn_context_length(wrapped.max_positions, getattr(wrapped.config, "rope_parameters", None))
    choice = choose_reader(wrapped, name, compile=load_config.compile)
    follow = None
    if load_config.tensor_parallel:
        choice = choice._replace(reader=(shared := parallel.SharedReader(choice.reader)))
        follow = shared.follow if shared.rank else None
    backend = TransformersBackend(wrapped, choice, compile=load_config.compile)
    eos = eos_token_ids(
        name, tokenizer, generation_config, {"eos_token_id": getattr(wrapped.config, "eos_token_id", None)}
    )
    return Model(
        name,
        backend,
        tokenizer,
        generation_config,
        eos,
        choice.limitation,
        follow,
        wrapped.free_bytes,
        other_eos_token_ids=named_eos_token_ids(all_configs),
    )
