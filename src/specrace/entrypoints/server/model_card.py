"""What /v1/models says of the served models."""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from specrace.backends.loader import ModelInfo, PendingModel, load_configs
from specrace.checkpoints.downloads import no_downloads
from specrace.engine.core import EngineCore
from specrace.entrypoints.server.catalog import ModelEntry
from specrace.entrypoints.server.efforts import template_levels
from specrace.entrypoints.server.protocol import Json
from specrace.errors import SpecraceError
from specrace.models.families import text_config
from specrace.sampling.params import MODEL_SET_FIELDS, SamplingParams, conversational_sampling, with_defaults
from specrace.speculation.rules.verifier import verifier_for
from specrace.speculation.speculative_config import LoadedModels
from specrace.tokenizer import Tokenizer
from specrace.tokenizer.chat_template import read_template

# These are vLLM's, OpenRouter's and Anthropic's names. A prompt and its reply share one limit.
_LENGTH_FIELDS = ("max_model_len", "context_length", "max_input_tokens", "max_tokens")
# Codex takes the start of its system prompt from the catalog, and rejects an entry that has none.
_CODEX_INSTRUCTIONS = """You are a coding agent in the user's repository. You work through the given tools.
- Read the relevant files before you change them, and follow any AGENTS.md that applies to them.
- Edit files with apply_patch. Make the smallest change that solves the task, in the style of the code around it.
- Run the tests or the program to check your work.
- Leave the user's own changes alone. Do not commit, or run a command that destroys data, unless you are asked to.
- Go on until the task is done. Then say briefly what you did, and what you could not do or check."""


def short_card(entry: ModelEntry, *, is_loaded: bool) -> Json:
    """Name the model to OpenAI's clients and to Anthropic's."""
    created_at = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(entry.modified_s))
    card: Json = {"id": entry.name, "object": "model", "created": int(entry.modified_s), "owned_by": "specrace"}
    card |= {"type": "model", "display_name": entry.name, "created_at": created_at, "lifecycle": "active"}
    return card | {"task": entry.task, "is_loaded": is_loaded}


def loaded_card(entry: ModelEntry, core: EngineCore) -> Json:
    details = _details(entry, core.target.tokenizer, core.target.generation_config, core.max_length)
    return short_card(entry, is_loaded=True) | details | {"drafter": _kinds_of_drafters(core.models)}


def unloaded_card(entry: ModelEntry, info: ModelInfo) -> Json:
    assert info.checkpoint is not None
    context = (
        info.spec.max_positions if info.spec else text_config(info.checkpoint.config).get("max_position_embeddings")
    )
    max_length = min(filter(None, [context, entry.config.max_model_len]), default=None)
    details = _details(entry, info.tokenizer, info.checkpoint.generation_config, max_length)
    return short_card(entry, is_loaded=False) | details


def read_info(entry: ModelEntry) -> ModelInfo:
    """Read a model's small files. No GPU is checked for this."""
    config, _ = load_configs(replace(entry.config, backend="auto", device="cpu", device_map=None))
    with no_downloads():
        info = PendingModel(entry.config.model, config).info
    if entry.config.chat_template is not None:
        info.tokenizer.use_template(read_template(entry.config.chat_template))
    return info


def model_list(cards: Sequence[Json]) -> Json:
    """List the models for OpenAI's clients and Anthropic's in `data`, and for Codex in `models`."""
    for_codex = [
        {
            "slug": card["id"],
            "display_name": card["id"],
            "context_window": card.get("max_model_len"),
            "max_context_window": card.get("max_model_len"),
            "input_modalities": ["text"],
            "supported_reasoning_levels": [
                {"effort": level, "description": ""} for level in card.get("reasoning_efforts", ())
            ],
            "base_instructions": _CODEX_INSTRUCTIONS,
            "apply_patch_tool_type": "freeform",
            # Codex demands the rest.
            "shell_type": "unified_exec",
            "truncation_policy": {"mode": "bytes", "limit": 10_000},
            "visibility": "list",
            "priority": priority,
            "supported_in_api": True,
            "support_verbosity": False,
            "experimental_supported_tools": [],
        }
        for priority, card in enumerate(cards)
        if card["task"] == "text"
    ]
    page = {"has_more": False, "first_id": cards[0]["id"], "last_id": cards[-1]["id"]}
    return {"object": "list", "data": cards, "models": for_codex} | page


def _details(entry: ModelEntry, tokenizer: Tokenizer, generation: Mapping[str, Any], max_length: int | None) -> Json:
    card: Json = dict.fromkeys(_LENGTH_FIELDS, max_length)
    card["keeps_text"] = verifier_for(entry.config.rule).is_drafter_invariant
    with suppress(SpecraceError):  # A faulty generation config or template is reported to the requests that need it.
        chosen = {name: value for name, value in entry.defaults.sampling.items() if name in MODEL_SET_FIELDS}
        defaults = with_defaults(SamplingParams(**chosen), generation)
        card["default_sampling"] = {field: getattr(defaults, field) for field in MODEL_SET_FIELDS}
        card["chat_sampling"] = card["default_sampling"] | conversational_sampling(generation) | chosen
        card["has_thinking_switch"] = any(map(tokenizer.template_uses, ("enable_thinking", "reasoning_effort")))
        card["reasoning_efforts"] = template_levels(tokenizer.chat_template)
    return card


def _kinds_of_drafters(models: LoadedModels) -> str | None:
    """Their names may be paths on this machine, which clients must not learn."""
    parts = {"a draft model": models.draft_models, "a trained head": models.heads, "a corpus": models.corpora}
    kinds = [kind for kind, loaded in parts.items() if loaded]
    own = [] if models.user_drafter is None else [type(models.user_drafter).__name__]
    return " and ".join([*kinds, *own, *models.source_names]) or None
