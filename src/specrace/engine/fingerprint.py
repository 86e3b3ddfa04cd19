"""A name for all that decides a seed's text, apart from the request. OpenAI's API calls it `system_fingerprint`."""

import hashlib
import json
from contextlib import suppress

from specrace.checkpoints import model_files
from specrace.checkpoints.layout import sampled_hash
from specrace.config import EngineConfig
from specrace.errors import SpecraceError
from specrace.speculation.speculative_config import LoadedModels
from specrace.utils.extras import release


def system_fingerprint(models: LoadedModels, config: EngineConfig, *, is_drafter_invariant: bool) -> str:
    """What changes only the speed is left out, and so is the model's path, so that replicas agree."""
    backend, template = models.target.backend, models.target.tokenizer.chat_template
    facts = [config.weights, config.dtype, config.tokenizer, config.rule, backend.max_positions, template.sources]
    if not is_drafter_invariant:
        facts += [models.draft_name, config.draft_weights, config.tree, config.acceptance]
    with suppress(SpecraceError, OSError):  # The files may have gone since they were loaded.
        facts += sorted(map(sampled_hash, model_files(config.model)))
    text = json.dumps(facts, default=lambda own: type(own).__name__)  # A rule or a tree may be the user's own object.
    arithmetic = "" if backend.arithmetic_version is None else f"arithmetic{backend.arithmetic_version}-"
    return f"specrace-{release()}-{arithmetic}{hashlib.sha256(text.encode()).hexdigest()[:10]}"
