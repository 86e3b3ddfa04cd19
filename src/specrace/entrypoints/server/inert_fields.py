"""Fields of OpenAI, vLLM, llama.cpp and Ollama that are accepted although the server does nothing with them.

Many clients send every setting that they know, whatever its value. A field belongs here only if ignoring it cannot
make a reply wrong.
"""

import json
from typing import Any

from specrace.entrypoints.server.errors import ApiError

# These are accepted with any value.
HINTS = (
    # A provider's records.
    *("user", "safety_identifier", "metadata", "store", "request_id", "session_id"),
    # Caching, scheduling and the pace of a stream.
    *("service_tier", "priority", "keep_alive", "id_slot", "n_keep", "cache_prompt", "n_cache_reuse"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "stream_interval", "sse_ping_interval"),
    *("timings_per_token", "return_progress", "speculative.n_max", "speculative.n_min", "speculative.p_min"),
    # A wish that no model is bound by.
    "verbosity",
    # Settings of features that NEUTRAL_VALUES keeps switched off.
    *("mirostat_tau", "mirostat_eta", "dynatemp_exponent", "xtc_threshold", "adaptive_decay"),
    *("dry_base", "dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers", "spaces_between_special_tokens"),
)

# These are accepted only with a value that asks for what the server does anyway.
NEUTRAL_VALUES: dict[str, list[Any]] = {
    # llama.cpp's
    "typical_p": [1],
    "tfs_z": [1],
    "top_n_sigma": [-1, 0],
    "dynatemp_range": [0],
    "xtc_probability": [0],
    "dry_multiplier": [0],
    "mirostat": [0],
    "adaptive_target": [-1],
    "min_keep": [0, 1],
    "penalize_nl": [True],
    "n_probs": [0],
    "post_sampling_probs": [False],
    "return_tokens": [False],
    "n_indent": [0],
    "t_max_predict_ms": [0, -1],
    "grammar": [""],
    "lora": [[]],
    "reasoning_format": ["auto", "deepseek"],
    "thinking_budget_tokens": [-1],
    # vLLM's
    "use_beam_search": [False],
    "length_penalty": [1],
    "bad_words": [[]],
    "skip_special_tokens": [True],
    "include_stop_str_in_output": [False],
    "return_tokens_as_token_ids": [False],
    "include_reasoning": [True],
    "thinking_token_budget": [-1],
    # OpenAI's
    "functions": [[]],
}


def without_inert_fields(data: dict[str, Any]) -> dict[str, Any]:
    """Return the other fields. Raises a ApiError if one of NEUTRAL_VALUES switches its feature on."""
    for name, neutral in NEUTRAL_VALUES.items():
        if data.get(name) is not None and data[name] not in neutral:
            message = f"{name} is not supported with this value; drop it, or set it to {json.dumps(neutral[0])}"
            raise ApiError(400, message, param=name, code="unsupported_parameter")
    return {name: value for name, value in data.items() if name not in HINTS and name not in NEUTRAL_VALUES}


def add_to_schema(schema: dict[str, Any]) -> None:
    """List these fields in the JSON schema of a body."""
    note = {"description": "Accepted, with no effect."}
    schema["properties"] |= dict.fromkeys(HINTS, note)
    schema["properties"] |= {name: note | {"enum": neutral} for name, neutral in NEUTRAL_VALUES.items()}
