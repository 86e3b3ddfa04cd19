"""What /v1/models says of the served model."""

import calendar
import time
from contextlib import suppress

from specrace.engine.core import EngineCore
from specrace.entrypoints.server.efforts import template_levels
from specrace.entrypoints.server.protocol import Json
from specrace.errors import SpecraceError
from specrace.sampling.params import MODEL_SET_FIELDS, SamplingParams, conversational_sampling, with_defaults
from specrace.speculation.speculative_config import LoadedModels

# Codex takes the start of its system prompt from the catalog, and rejects an entry that has none.
_CODEX_INSTRUCTIONS = """You are a coding agent in the user's repository. You work through the given tools.
- Read the relevant files before you change them, and follow any AGENTS.md that applies to them.
- Edit files with apply_patch. Make the smallest change that solves the task, in the style of the code around it.
- Run the tests or the program to check your work.
- Leave the user's own changes alone. Do not commit, or run a command that destroys data, unless you are asked to.
- Go on until the task is done. Then say briefly what you did, and what you could not do or check."""


def model_card(name: str, core: EngineCore) -> Json:
    """Describe the model to OpenAI's clients, to Anthropic's, and to the chat page."""
    now, tokenizer = time.gmtime(), core.target.tokenizer
    card: Json = {"id": name, "object": "model", "created": calendar.timegm(now), "owned_by": "specrace"}
    card |= {"type": "model", "display_name": name, "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", now)}
    card |= {
        "lifecycle": "active",
        # The names are vLLM's, OpenRouter's and Anthropic's. A prompt and its reply share one limit.
        **dict.fromkeys(["max_model_len", "context_length", "max_input_tokens", "max_tokens"], core.max_length),
        "drafter": _kinds_of_drafters(core.models),
        "keeps_text": core.verifier.is_drafter_invariant,
    }
    with suppress(SpecraceError):  # A faulty generation config or template is reported to the requests that need it.
        defaults = with_defaults(SamplingParams(), core.target.generation_config)
        card["default_sampling"] = {field: getattr(defaults, field) for field in MODEL_SET_FIELDS}
        card["chat_sampling"] = card["default_sampling"] | conversational_sampling(core.target.generation_config)
        card["has_thinking_switch"] = any(map(tokenizer.template_uses, ("enable_thinking", "reasoning_effort")))
    return card


def model_list(card: Json, core: EngineCore) -> Json:
    """List the model for OpenAI's clients and Anthropic's in `data`, and for Codex in `models`."""
    name, levels = card["id"], []
    with suppress(SpecraceError):
        levels = template_levels(core.target.tokenizer.chat_template)
    for_codex = {
        "slug": name,
        "display_name": name,
        "context_window": core.max_length,
        "max_context_window": core.max_length,
        "input_modalities": ["text"],
        "supported_reasoning_levels": [{"effort": level, "description": ""} for level in levels],
        "base_instructions": _CODEX_INSTRUCTIONS,
        "apply_patch_tool_type": "freeform",
        # Codex demands the rest.
        "shell_type": "unified_exec",
        "truncation_policy": {"mode": "bytes", "limit": 10_000},
        "visibility": "list",
        "priority": 0,
        "supported_in_api": True,
        "support_verbosity": False,
        "experimental_supported_tools": [],
    }
    page = {"has_more": False, "first_id": name, "last_id": name}
    return {"object": "list", "data": [card], "models": [for_codex]} | page


def _kinds_of_drafters(models: LoadedModels) -> str | None:
    """Their names may be paths on this machine, which clients must not learn."""
    parts = {"a draft model": models.draft_models, "a trained head": models.heads, "a corpus": models.corpora}
    kinds = [kind for kind, loaded in parts.items() if loaded]
    own = [] if models.user_drafter is None else [type(models.user_drafter).__name__]
    return " and ".join([*kinds, *own, *models.source_names]) or None
