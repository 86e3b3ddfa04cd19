"""What /v1/models says of the served model."""

import calendar
import time
from contextlib import suppress

from specrace.engine.core import EngineCore
from specrace.entrypoints.server.replies import Json
from specrace.errors import SpecraceError
from specrace.sampling.params import MODEL_SET_FIELDS, SamplingParams, conversational_sampling, with_defaults
from specrace.speculation.speculative_config import LoadedModels


def model_card(name: str, core: EngineCore) -> Json:
    """Describe the model to OpenAI's clients, to Anthropic's, and to the chat page."""
    now, tokenizer = time.gmtime(), core.target.tokenizer
    card = {"id": name, "object": "model", "created": calendar.timegm(now), "owned_by": "specrace"}
    card |= {"type": "model", "display_name": name, "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", now)}
    card |= {
        "max_model_len": core.max_length,
        "drafter": _kinds_of_drafters(core.models),
        "keeps_text": core.verifier.keeps_text,
    }
    with suppress(SpecraceError):  # A faulty generation config or template is reported to the requests that need it.
        defaults = with_defaults(SamplingParams(), core.target.generation_config)
        card["default_sampling"] = {field: getattr(defaults, field) for field in MODEL_SET_FIELDS}
        card["chat_sampling"] = card["default_sampling"] | conversational_sampling(core.target.generation_config)
        card["has_thinking_switch"] = any(map(tokenizer.template_uses, ("enable_thinking", "reasoning_effort")))
    return card


def _kinds_of_drafters(models: LoadedModels) -> str | None:
    """Their names may be paths on this machine, which clients must not learn."""
    parts = {"a draft model": models.draft_models, "a trained head": models.heads, "a corpus": models.corpora}
    kinds = [kind for kind, each in parts.items() if each]
    own = [] if models.user_drafter is None else [type(models.user_drafter).__name__]
    return " and ".join([*kinds, *own, *models.source_names]) or None
