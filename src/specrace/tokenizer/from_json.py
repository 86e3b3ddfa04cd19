"""From a model's folder to a `tokenizers.Tokenizer`, and its chat templates.

tokenizer.json alone says how text is normalised, split and merged, and whether it starts with BOS. The files beside
it may add tokens, and they name the special ones. An adapter's folder overrides its base model's.
"""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers
from tokenizers import AddedToken

from specrace.checkpoints.layout import read_json_object
from specrace.errors import SpecraceError, UnreadableError

# If the vocabulary lacks these tokens, they get new ids in this order.
_STANDARD_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_END_ROLES = ("eos_token", "eot_token", "eom_token")


class ModelFiles(NamedTuple):
    """A folder's small files, most of which are optional. A broken one is reported by name."""

    folder: Path
    model_name: str

    def has(self, file: str) -> bool:
        return os.path.lexists(self.folder / file)

    def text(self, file: str) -> str | None:
        """Return the file's text, or None if there is no such file."""
        try:
            return (self.folder / file).read_text(encoding="utf-8-sig")
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, UnicodeDecodeError) as error:
            raise self.broken(file, error) from error

    def config(self, file: str) -> dict[str, Any]:
        """Return the file's JSON object, which is empty if there is no such file."""
        return read_json_object(self.folder / file) if (self.folder / file).exists() else {}

    def broken(self, file: str, cause: object) -> SpecraceError:
        return SpecraceError(f"cannot read {file} of {self.model_name} ({cause}); repair it or download it again")


class LoadedTokenizer(NamedTuple):
    backend: tokenizers.Tokenizer
    tokens_by_role: dict[str, str]  # An entry is, for example, "eos_token": "</s>".
    chat_templates: dict[str, str]  # These are by name, such as "default" and "tool_use".
    end_tokens: frozenset[str] = frozenset()  # Some file names each of these as the end of a text or a turn.


def load_tokenizer(folders: Sequence[ModelFiles]) -> LoadedTokenizer:
    """Each folder overrides those before it. One that has a whole tokenizer replaces them."""
    whole = [n for n, files in enumerate(folders) if files.has("tokenizer.json") and files.has("tokenizer_config.json")]
    used = folders[max(whole, default=0) :]
    backend = _read_tokenizer_json(next((files for files in reversed(used) if files.has("tokenizer.json")), used[-1]))
    try:
        config = {key: value for files in used for key, value in _tokenizer_config(files).items()}
        roles = _tokens_by_role(config)
        _add_tokens(backend, used, config, roles)
        tokens_by_role = _roles_in_model_config(backend, folders[0], config)
        tokens_by_role |= {role: token.content for role, token in roles.items()}
        end_tokens = frozenset(token for files in folders for token in _end_tokens(files))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise used[-1].broken("the tokenizer's settings", f"a field has the wrong form: {error!r}") from error

    # Settings saved from training would silently cut or pad a prompt, or encode it at random.
    backend.no_truncation()
    backend.no_padding()
    if isinstance(backend.model, tokenizers.models.BPE):
        backend.model.dropout = None
    backend.encode_special_tokens = bool(config.get("split_special_tokens"))
    templates = [_templates(files) for files in folders]
    return LoadedTokenizer(backend, tokens_by_role, next(filter(None, reversed(templates)), {}), end_tokens)


def _tokenizer_config(files: ModelFiles) -> dict[str, Any]:
    config = files.config("tokenizer_config.json")
    is_older_layout = "added_tokens_decoder" not in config
    return config | files.config("special_tokens_map.json") if is_older_layout else config


def _end_tokens(files: ModelFiles) -> list[str]:
    named = [_tokens_by_role(files.config(file)) for file in ("tokenizer_config.json", "special_tokens_map.json")]
    return [roles[role].content for roles in named for role in _END_ROLES if role in roles]


def _roles_in_model_config(
    backend: tokenizers.Tokenizer, files: ModelFiles, config: Mapping[str, Any]
) -> dict[str, str]:
    """Older models such as GPT-2 name their BOS and EOS only by their ids in config.json."""
    model_config, added = files.config("config.json"), backend.get_added_tokens_decoder()
    ids = {role: model_config.get(f"{role}_id") for role in ("bos_token", "eos_token") if role not in config}
    return {role: added[each].content for role, each in ids.items() if isinstance(each, int) and each in added}


def _read_tokenizer_json(files: ModelFiles) -> tokenizers.Tokenizer:
    text = files.text("tokenizer.json")
    if text is None:
        raise UnreadableError(
            f"{files.model_name} has no tokenizer.json; use a model that has one, or write one with transformers' "
            "AutoTokenizer.save_pretrained"
        )
    try:
        return tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # tokenizers raises no narrower type.
        raise files.broken("tokenizer.json", error) from error


def _tokens_by_role(config: Mapping[str, Any]) -> dict[str, AddedToken]:
    entries = {role: config.get(role) for role in _STANDARD_ROLES}
    entries |= {key: entry for key, entry in config.items() if key.endswith("_token") and isinstance(entry, str)}
    if isinstance(config.get("extra_special_tokens"), dict):
        entries |= config["extra_special_tokens"]
    return {role: _token(entry, special=True) for role, entry in entries.items() if entry}


def _add_tokens(
    backend: tokenizers.Tokenizer,
    folders: Sequence[ModelFiles],
    config: Mapping[str, Any],
    roles: Mapping[str, AddedToken],
) -> None:
    by_id = backend.get_added_tokens_decoder()
    if "added_tokens_decoder" in config:
        by_id |= {int(token_id): _token(entry) for token_id, entry in config["added_tokens_decoder"].items()}
    else:
        listed = [entry for files in folders for entry in files.config("added_tokens.json").items()]
        by_id = {token_id: _token(text) for text, token_id in listed} | by_id
    tokens = {token.content: token for _, token in sorted(by_id.items())}

    for token in roles.values():
        tokens.setdefault(token.content, token).special = True
    unnamed = config.get("extra_special_tokens") or config.get("additional_special_tokens")
    for entry in unnamed if isinstance(unnamed, list) else []:
        token = _token(entry, special=True)
        tokens.setdefault(token.content, token)
    backend.add_tokens(list(tokens.values()))  # A token that is already there keeps its id.


def _token(entry: str | Mapping[str, Any], **overrides: bool) -> AddedToken:
    """Settings give a token as its text, or as an object with flags."""
    if isinstance(entry, str):
        return AddedToken(entry, **overrides)
    flags = {flag: entry[flag] for flag in _TOKEN_FLAGS if flag in entry}
    return AddedToken(entry["content"], **(flags | overrides))


def _templates(files: ModelFiles) -> dict[str, str]:
    """Jinja files come first. chat_template.json is where a multimodal model's processor keeps its template."""
    paths = {"default": "chat_template.jinja"}
    for path in files.folder.glob("additional_chat_templates/*.jinja"):
        paths[path.stem] = f"{path.parent.name}/{path.name}"
    if in_files := {name: source for name, path in paths.items() if (source := files.text(path))}:
        return in_files
    for file in "tokenizer_config.json", "chat_template.json":
        if stored := files.config(file).get("chat_template"):
            if (templates := named_templates(stored)) is None:
                raise files.broken(file, "chat_template is neither a string nor a list of named templates")
            return templates
    return {}


def named_templates(stored: object) -> dict[str, str] | None:
    """Return the templates in a config's `chat_template` by their names, or None if it is malformed."""
    if isinstance(stored, str):
        return {"default": stored}
    if isinstance(stored, list) and all(isinstance(entry, dict) for entry in stored):
        stored = {entry.get("name"): entry.get("template") for entry in stored}
    return stored if isinstance(stored, dict) and all(isinstance(source, str) for source in stored.values()) else None
