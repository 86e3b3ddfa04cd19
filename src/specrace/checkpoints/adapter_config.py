"""What PEFT's adapter_config.json says: which modules a LoRA adapter covers, and how it scales each."""

import math
import re
from collections.abc import Mapping
from typing import Any

from specrace.utils.checks import check_choice, check_float, check_int, invalid_value

# The other initialisations, such as PiSSA's and LoftQ's, also rewrite the base weights, which are not saved.
_PLAIN_INITIALISATIONS = (None, True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
# Each of these makes the model something other than its base with merged matrices.
_UNSUPPORTED = (
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "lora_bias",
    "megatron_config",
    "monteclora_config",
    "target_parameters",
    "trainable_token_indices",
)
_SUPPORTED_VARIANTS = ("use_dora", "use_rslora")  # PEFT names the switch of each new variant use_...


class AdapterConfig:
    """Refuses every setting that merging cannot honour. Modules go by their names in the base model."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        check_choice("peft_type", settings.get("peft_type"), ["LORA"])
        check_choice("task_type", settings.get("task_type") or "CAUSAL_LM", ["CAUSAL_LM"])
        for key, value in settings.items():
            if value and (key in _UNSUPPORTED or (key.startswith("use_") and key not in _SUPPORTED_VARIANTS)):
                raise invalid_value(key, value, "unset, as only plain LoRA, rsLoRA and DoRA can be merged")
        if (initialisation := settings.get("init_lora_weights")) not in _PLAIN_INITIALISATIONS:
            raise invalid_value("init_lora_weights", initialisation, "one that leaves the base weights as they are")
        for key in "rank_pattern", "alpha_pattern":
            if not isinstance(settings.get(key) or {}, Mapping):
                raise invalid_value(key, settings[key], "an object")
        self._settings = settings
        self.base_name = settings.get("base_model_name_or_path")
        self.base_revision = settings.get("revision")
        self.uses_dora = bool(settings.get("use_dora"))

    def covers(self, module: str) -> bool:
        if self._settings.get("ensure_weight_tying") and module == "lm_head":  # it shares the embedding's adapter
            return True
        if self._lists("exclude_modules", module):
            return False
        targets, layers = self._settings.get("target_modules"), self._settings.get("layers_to_transform")
        if targets in (None, "all-linear") or (isinstance(targets, list) and module in targets):
            return True
        if layers not in (None, []):
            layer = re.search(r"\.(\d+)\.", module)
            if layer is None or int(layer[1]) not in (layers if isinstance(layers, list) else [layers]):
                return False
        return self._lists("target_modules", module)

    def rank(self, module: str) -> int:
        return check_int("r", self._for_module(module, "r", "rank_pattern"), 1)

    def scale(self, module: str) -> float:
        alpha = check_float("lora_alpha", self._for_module(module, "lora_alpha", "alpha_pattern"), -1e9, 1e9)
        return alpha / (math.sqrt(self.rank(module)) if self._settings.get("use_rslora") else self.rank(module))

    def _lists(self, key: str, module: str) -> bool:
        """A setting lists modules by one regular expression, or by the endings of their names."""
        listed = self._settings.get(key) or []
        if isinstance(listed, str):
            return _matches(key, listed, module)
        if not isinstance(listed, list):
            raise invalid_value(key, listed, "a list of names, or a regular expression")
        return any(f".{module}".endswith(f".{ending}") for ending in listed)

    def _for_module(self, module: str, key: str, exceptions_key: str) -> object:
        for pattern, value in (self._settings.get(exceptions_key) or {}).items():
            if _matches(exceptions_key, rf"(.*\.)?({pattern})", module):
                return value
        return self._settings.get(key, 8)  # PEFT's default for both the rank and alpha


def _matches(key: str, pattern: str, module: str) -> bool:
    try:
        return re.fullmatch(pattern, module) is not None
    except re.error:
        raise invalid_value(f"a pattern in {key}", pattern, "a valid regular expression") from None
