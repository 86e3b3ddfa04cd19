"""A receipt holds all that decides a reply, so that anybody with the model can check it. This module writes them.

docs/receipts.md describes the format.
"""

import functools
import hashlib
import json
import math
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from specrace.backends.model import Model
from specrace.checkpoints import file_identity, is_gguf, layout, model_files, tokenizer_folder
from specrace.checkpoints.hub_cache import assets_folder
from specrace.config import EngineConfig
from specrace.engine.prompts import EncodedPrompt
from specrace.errors import SpecraceError
from specrace.sampling.params import SamplingParams, changed_fields
from specrace.structured.conventions import FALLBACK
from specrace.utils.extras import release
from specrace.utils.temporary_files import replace_file

FORMAT_VERSION = 1
NO_EFFECT_ON_TEXT = ("logprobs", "prompt_logprobs", "prediction", "trace", "receipt")
_WORTH_NOTING_BYTES = 10**8


class ModelIdentity:
    """What a receipt says of a model. Make it when the model is loaded. The files are read at the first need."""

    def __init__(self, config: EngineConfig, model: Model) -> None:
        self.arithmetic, self.weights = model.backend.arithmetic_version, config.weights
        self._model, self._tokenizer_name = (
            name if isinstance(name, str | os.PathLike) else None for name in (config.model, config.tokenizer)
        )
        self._files_read, self._identity_then = model.files, model.file_identity
        self._tokenizer, self._loaded_s = model.tokenizer, time.time()

    @functools.cached_property
    def fields(self) -> dict[str, str]:
        if self.arithmetic is None or self._model is None:
            raise SpecraceError("a receipt needs the native or the gpu back end, whose bits are the same everywhere")
        with layout.reporting_unreadable(self._model):
            files = model_files(self._model) + (_tokenizer_files(self._tokenizer_name) if self._tokenizer_name else [])
            digest = _digest(files)
            is_same = {*self._files_read} <= {*files} and file_identity(self._files_read) == self._identity_then
            if not is_same or any(file.stat().st_ctime > self._loaded_s for file in files):
                raise SpecraceError(
                    "the model's files have changed since it was loaded, so load it again for a receipt"
                )
        return {"name": public_name(os.fspath(self._model)), "sha256": digest, "weights": self.weights}

    @functools.cached_property
    def template_digest(self) -> str:
        return hashlib.sha256(json.dumps(self._tokenizer.chat_template.sources, sort_keys=True).encode()).hexdigest()


def open_receipt(identity: ModelIdentity, prompt: EncodedPrompt, params: SamplingParams, choice: int) -> dict[str, Any]:
    """Return the part of a receipt that is known before the reply. `params` must have been through `with_defaults`."""
    settings = {name: own for name, own in changed_fields(params).items() if name not in ("seed", *NO_EFFECT_ON_TEXT)}
    if params.logit_bias:  # JSON has no infinity, and OpenAI's clients write a ban as false.
        settings["logit_bias"] = {token: bias != -math.inf and bias for token, bias in params.logit_bias.items()}
    receipt = {"format_version": FORMAT_VERSION, "release": release(), "arithmetic": identity.arithmetic}
    receipt |= {"model": dict(identity.fields), "prompt_token_ids": list(prompt.tokens)}
    if (chat := prompt.chat) is not None:
        own_calls = bool(params.tools) and chat.convention != FALLBACK
        receipt["chat"] = {"template_sha256": identity.template_digest, "own_calls": own_calls, "prefill": chat.prefill}
    return receipt | {"settings": json.loads(json.dumps(settings)), "seed": params.seed, "choice": choice}


def public_name(model: str) -> str:
    """Others see a hub id as it is, and of a path only its last part."""
    place = model.rpartition(":")[0] or model  # A folder may be followed by a quantisation.
    # A path may be missing for now, as on a drive that is not mounted.
    is_path = place.startswith(("/", "~", ".")) or place.count("/") > 1 or layout.has_gguf_suffix(place)
    is_path |= any(layout.expanded(name).exists() for name in (model, place))
    return Path(os.path.normpath(layout.expanded(model).absolute())).name if is_path else model


def _tokenizer_files(name: str | os.PathLike[str]) -> list[Path]:
    if is_gguf(name):
        return model_files(name)
    return [path for file in layout.TOKENIZER_FILES if (path := tokenizer_folder(name) / file).exists()]


def _digest(files: list[Path]) -> str:
    """Return one file's SHA-256, or that of the sorted digests of several. That of a large model is noted on disk."""
    identity = file_identity(files)
    with suppress(OSError, ValueError):
        if len(noted := (assets_folder("digests", "1") / identity).read_text()) == 64:
            return noted
    digests = []
    for file in files:
        with file.open("rb") as stream:
            digests.append(hashlib.file_digest(stream, "sha256").hexdigest())
    digest = digests[0] if len(files) == 1 else hashlib.sha256("".join(sorted(digests)).encode()).hexdigest()
    if sum(file.stat().st_size for file in files) > _WORTH_NOTING_BYTES:
        with suppress(OSError, ValueError):
            os.close(replace_file(assets_folder("digests", "1") / identity, [digest.encode()]))
    return digest
