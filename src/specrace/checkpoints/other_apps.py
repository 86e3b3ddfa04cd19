"""The GGUF models that Ollama and LM Studio have downloaded. They run where they are, and are only ever read.

    Ollama       manifests/HOST/NAMESPACE/MODEL/TAG lists a model's layers, and each of those is blobs/sha256-HASH
    LM Studio    PUBLISHER/REPO/FILE.gguf, as on the hub

A name is only compared with those that are found there, and never becomes part of a path.
"""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from specrace.checkpoints import layout
from specrace.checkpoints.gguf import choices
from specrace.errors import SpecraceError
from specrace.utils.user_files import json_or

OLLAMA, LM_STUDIO = "Ollama", "LM Studio"
_OLLAMA_FOLDERS = ("~/.ollama/models", "/usr/share/ollama/.ollama/models")  # The second is the Linux service's.
_LM_STUDIO_HOMES = ("~/.lmstudio", "~/.cache/lm-studio")
_LM_STUDIO_POINTER = "~/.lmstudio-home-pointer"  # This file names the home, if it has been moved.
_DEFAULT_REGISTRY = re.compile(r"^(registry\.ollama\.ai/)?(library/(?=[^/]*$))?")
_HUB_HOST = re.compile(r"^(hf|huggingface)\.co/")
_IDS_WITHOUT_OWNER = re.compile(r"(distil)?gpt2(-\w+)?|openai-gpt")  # The hub's oldest language models have these.
_SETTINGS = ("params", "system", "messages")


@dataclass(frozen=True)
class OllamaBlobs(layout.Folder):
    """The blobs of one model. `files` holds that of its weights, and `layers` those of its settings, by kind."""

    layers: Mapping[str, Path]

    def params(self) -> dict[str, Any]:
        params: dict[str, Any] = self._read("params", dict) or {}
        return params

    def opening(self) -> list[Any]:
        """Return the messages with which every chat starts."""
        system = self._read("system", str)
        return ([{"role": "system", "content": system}] if system else []) + (self._read("messages", list) or [])

    def _read(self, kind: str, expected: type) -> Any:
        if kind not in self.layers:
            return None
        with layout.reporting_unreadable(self.name):
            text = self.layers[kind].read_text("utf-8", "replace")
        if not isinstance(value := text if expected is str else json_or(text, ""), expected | None):
            raise _damaged(self.name, f"its {kind} layer is malformed")
        return value


class AppModel(NamedTuple):
    app: str
    name: str  # An Ollama model has the name that `ollama list` shows. LM Studio's is a hub id and a choice.
    path: Path  # This is Ollama's manifest, or LM Studio's folder for the repository.

    def files(self) -> tuple[layout.Folder, list[str]]:
        """Return the model's folder and its parts, or raise SpecraceError if it is not whole or cannot be run."""
        with layout.reporting_unreadable(self.name):
            if self.app == OLLAMA:
                return (blobs := _read_manifest(self.name, self.path)), list(blobs.files)
            place, _, choice = self.name.partition(":")
            return (folder := layout.Folder.listed(place, self.path)), choices.choose(place, choice, folder.files)

    def how_to(self, verb: str, command: str) -> str:
        """Return a clause that leaves a change to the model's own program. `command` is Ollama's word for it."""
        how = f"with `ollama {command} {self.name}`" if self.app == OLLAMA else "there"
        return f"it belongs to {self.app}, so {verb} it {how}"


def app_models() -> list[AppModel]:
    """Return the models, whole or not. Of those with one name, only the first folder's is kept."""
    found: dict[tuple[str, str], AppModel] = {}
    for model in *_ollama_models(), *(model for folder in _lm_studio_folders() for model in _models_in(folder)):
        found.setdefault((model.app, model.name.lower()), model)
    return list(found.values())


def find_app_model(name: str) -> AppModel | None:
    """A name without a tag could be a hub id, so it is Ollama's `latest` only if it cannot mean another model."""
    place, _, choice = name.rpartition(":") if ":" in name else (name, "", "")
    may_omit_tag = "/" not in name and not _IDS_WITHOUT_OWNER.fullmatch(name)
    wanted = _DEFAULT_REGISTRY.sub("", f"{place}:{choice or 'latest'}".lower())
    for model in _ollama_models():
        own, is_from_hub = _HUB_HOST.subn("", model.name.lower())
        if own == _HUB_HOST.sub("", wanted) and (choice or may_omit_tag or is_from_hub):
            return model
    for folder in _lm_studio_folders():
        if folder.name.lower() == place.lower():
            models = choices.by_preference(choices.whole_models(folder.files))
            # A head is found only by its file's name.
            if choice and (choice in folder.files or choices.matches(choice, models)):
                return AppModel(LM_STUDIO, f"{folder.name}:{choice}", folder.path)
            if models and not choice:
                return AppModel(LM_STUDIO, f"{folder.name}:{choices.shortest(models[0], folder.files)}", folder.path)
    return None


def _ollama_models() -> Iterator[AppModel]:
    for root in filter(None, (os.environ.get("OLLAMA_MODELS", "").strip(), *_OLLAMA_FOLDERS)):
        for path in _found_in(layout.expanded(root).absolute() / "manifests", "*/*/*/[!.]*"):
            *place, tag = path.parts[-4:]
            yield AppModel(OLLAMA, f"{_DEFAULT_REGISTRY.sub('', '/'.join(place))}:{tag}", path)


def _read_manifest(name: str, path: Path) -> OllamaBlobs:
    folder, blobs = path.parents[4] / "blobs", {}
    try:
        for layer in json_or(path.read_bytes(), None)["layers"] or ():  # A model in Ollama's cloud has none.
            if not re.fullmatch(r"sha256[:-][0-9a-fA-F]{64}", layer["digest"]):
                raise _damaged(name, "its manifest has a malformed digest")
            kind = layer["mediaType"].removeprefix("application/vnd.ollama.image.")
            blobs[kind] = folder / layer["digest"].replace(":", "-")
    except (TypeError, KeyError, AttributeError):
        raise _damaged(name, "its manifest is malformed") from None
    if "adapter" in blobs:
        raise SpecraceError(
            f"{name} has a LoRA adapter in a GGUF file, which is unsupported; merge it into its base with llama.cpp's "
            "llama-export-lora, or give the PEFT folder that it was made from"
        )
    if "model" not in blobs:
        raise SpecraceError(f"{name} has no GGUF weights, so only Ollama runs it; use another tag of the model")
    if missing := [kind for kind in ("model", *_SETTINGS) if kind in blobs and not blobs[kind].is_file()]:
        raise _damaged(name, f"the blob of its {missing[0]} layer is missing")
    return OllamaBlobs(name, folder, [blobs["model"].name], {kind: blobs[kind] for kind in _SETTINGS if kind in blobs})


def _damaged(name: str, cause: str) -> SpecraceError:
    return SpecraceError(f"{name} is damaged ({cause}); run `ollama pull {name}`, or create it again")


def _lm_studio_folders() -> Iterator[layout.Folder]:
    """Yield the folder of each repository, under its hub id."""
    homes, roots = list(_LM_STUDIO_HOMES), []
    with suppress(OSError, ValueError):
        homes.insert(0, layout.expanded(_LM_STUDIO_POINTER).read_text("utf-8").strip())
    for home in map(layout.expanded, filter(None, homes)):
        with suppress(SpecraceError):
            if isinstance(moved := layout.read_json_object(home / "settings.json").get("downloadsFolder"), str):
                roots.append(layout.expanded(moved))
        roots.append(home / "models")
    for root in filter(Path.is_absolute, dict.fromkeys(roots)):
        for path in _found_in(root, "*/*"):
            with suppress(OSError):
                yield layout.Folder.listed(f"{path.parent.name}/{path.name}", path)


def _models_in(folder: layout.Folder) -> Iterator[AppModel]:
    for file in choices.whole_models(folder.files):
        yield AppModel(LM_STUDIO, f"{folder.name}:{choices.shortest(file, folder.files)}", folder.path)


def _found_in(folder: Path, pattern: str) -> list[Path]:
    with suppress(OSError, ValueError):  # The service's folder may be closed to this user.
        return sorted(folder.glob(pattern))
    return []
