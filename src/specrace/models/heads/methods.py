"""Recognises a draft head by its config."""

from collections.abc import Collection, Mapping
from typing import Any

from specrace.errors import SpecraceError
from specrace.models.heads.assistant import read_assistant
from specrace.models.heads.dflash import read_dflash
from specrace.models.heads.eagle import read_eagle, read_eagle3
from specrace.models.heads.medusa import read_medusa
from specrace.models.heads.spec import HeadSpec, TargetShape, flattened


def method_of(config: Mapping[str, Any], *, has_tokenizer: bool) -> str | None:
    """Return the method that a config names, which may be an unsupported one, or None for an ordinary model."""
    names, model_type = str(config.get("architectures")), config.get("model_type")
    signs = {
        str(config.get("speculators_model_type")): "speculators_model_type" in config,
        "assistant": model_type in ("gemma4_assistant", "gemma4_unified_assistant"),
        "dflash2": "DFlash2" in names,
        "dspark": "DSpark" in names,
        "dflash": "DFlash" in names or "dflash_config" in config,
        "eagle3": "Eagle3" in names or "draft_vocab_size" in config,
        "hydra": "hydra_num_heads" in config,
        "medusa": "medusa_num_heads" in config and (model_type in (None, "medusa") or not has_tokenizer),
        str(config.get("spd_type", "pard")): "pard_token" in config,
        # The first EAGLE has the config of a model with one layer.
        "eagle": model_type in ("llama", "qwen2") and config.get("num_hidden_layers") == 1 and not has_tokenizer,
    }
    return next((method for method, is_shown in signs.items() if is_shown), None)


def read_head_spec(
    method: str, config: Mapping[str, Any], target: TargetShape, tensor_names: Collection[str] = ()
) -> HeadSpec:
    """Raise SpecraceError, with a clause about the head, if it is unsupported or does not fit the target."""
    config = flattened(config)
    match method:
        case "eagle" if "speculators_model_type" not in config:
            return read_eagle(config, target)
        case "eagle3":
            return read_eagle3(config, target)
        case "dflash" | "dspark":
            return read_dflash(config, target, is_dspark=method == "dspark")
        case "assistant":
            return read_assistant(config, target)
        case "medusa":
            return read_medusa(config, target, tensor_names)
    raise SpecraceError(f"its method, {method}, is unsupported in this form")
