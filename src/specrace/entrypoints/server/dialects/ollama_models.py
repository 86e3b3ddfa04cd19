"""What Ollama's /api/tags, /api/ps and /api/show say of the models. These functions read files, and no weights."""

import hashlib
import json
import math
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime

from specrace.backends.loader import ModelInfo
from specrace.backends.resources import HOST
from specrace.checkpoints.downloads import no_downloads
from specrace.engine.core import EngineCore
from specrace.entrypoints.server.catalog import Catalog, ModelEntry
from specrace.entrypoints.server.encoders import Encoder
from specrace.entrypoints.server.protocol import Json
from specrace.errors import SpecraceError
from specrace.tokenizer.infill import InfillFormat
from specrace.utils.checks import without_nulls

_Loaded = Mapping[str, tuple[ModelEntry, EngineCore | Encoder]]
_NEVER = "2200-01-01T00:00:00Z"  # A model stays loaded until another needs its memory.
# Clients with strict types demand each of these, and a list of models does not open their files.
_NO_DETAILS: Json = dict.fromkeys(["parent_model", "format", "family", "parameter_size", "quantization_level"], "")
_NO_DETAILS["families"] = []


def all_models(catalog: Catalog, loaded: _Loaded) -> list[Json]:
    sizes = {model["name"]: model["size"] for model in running_models(loaded)}
    return [_listed(entry, entry.num_bytes or sizes.get(entry.name, 0)) for entry in catalog.entries()]


def running_models(loaded: _Loaded) -> list[Json]:
    models = []
    for entry, model in loaded.values():
        size, size_vram = entry.num_bytes, 0
        if isinstance(model, EngineCore):
            size = model.target.backend.weight_bytes
            size_vram = 0 if model.target.device == HOST else size
        state = {"size_vram": size_vram, "context_length": model.max_length, "expires_at": _NEVER}
        models.append(_listed(entry, size) | state)
    return models


def encoder_description(entry: ModelEntry) -> Json:
    return {"modified_at": _modified(entry), "details": _NO_DETAILS, "model_info": {}, "capabilities": [entry.task]}


def description(entry: ModelEntry, info: ModelInfo, card: Json) -> Json:
    assert info.checkpoint is not None
    family, tokenizer, weights_by_type = info.model_type, info.tokenizer, Counter[str]()
    with no_downloads(), suppress(SpecraceError, OSError):  # Loading the model will report what is wrong.
        for tensor in info.checkpoint.tensors().values():
            weights_by_type[tensor.dtype] += math.prod(tensor.shape)
    count = weights_by_type.total()
    details = {"format": "gguf" if info.checkpoint.is_gguf else "safetensors", "family": family, "families": [family]}
    details["parameter_size"] = f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.0f}M"
    details["quantization_level"] = max(weights_by_type, key=weights_by_type.__getitem__, default="")
    facts = {"general.architecture": family, "general.basename": entry.name, "general.parameter_count": count}
    facts[f"{family}.context_length"] = card["max_model_len"]
    parameters = without_nulls({"num_ctx": card["max_model_len"], **card.get("default_sampling", {})})
    lines = (f"{name.replace('repetition', 'repeat')} {json.dumps(value)}" for name, value in parameters.items())
    abilities = {"completion": True, "tools": tokenizer.has_chat_template, "thinking": _thinks(info, card)}
    abilities["insert"] = InfillFormat(tokenizer, 2**31).is_known
    opening = [*entry.defaults.opening, *tokenizer.chat_template.opening]
    template = tokenizer.chat_template.sources.get("default", "")
    return {
        "modified_at": _modified(entry),
        "details": _NO_DETAILS | details,
        "model_info": without_nulls(facts),
        "capabilities": [name for name, has in abilities.items() if has],
        "parameters": "\n".join(lines),
        "template": template + "{# .Suffix #}" * abilities["insert"],  # Continue looks for that word.
        "system": next((message["content"] for message in opening if message["role"] == "system"), ""),
    }


def _thinks(info: ModelInfo, card: Json) -> bool:
    """Some templates know thinking tags and have no switch for them."""
    return card.get("has_thinking_switch") or any(map(info.tokenizer.chat_template.mentions, ("<think>", "[THINK]")))


def _listed(entry: ModelEntry, size: int) -> Json:
    digest = hashlib.sha256(entry.name.encode(errors="replace")).hexdigest()  # Clients use it only as an id.
    names = {"name": entry.name, "model": entry.name, "digest": digest}
    return names | {"modified_at": _modified(entry), "size": size, "details": _NO_DETAILS}


def _modified(entry: ModelEntry) -> str:
    return datetime.fromtimestamp(entry.modified_s, UTC).isoformat()
