"""From a model's folder to a `tokenizers.Tokenizer`.

tokenizer.json alone says how text is normalised, split and merged, and whether it starts with BOS. The files beside
it may add tokens, and they name the special ones. An adapter's folder overrides its base model's.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import tokenizers
from tokenizers import AddedToken

from specrace.errors import SpecraceError
from specrace.tokenizer.files import ModelFiles

# In the order in which they get new ids, should the vocabulary lack them.
STANDARD_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_END_ROLES = ("eos_token", "eot_token", "eom_token")


class LoadedTokenizer(NamedTuple):
    backend: tokenizers.Tokenizer
    tokens_by_role: dict[str, str]  # such as "eos_token": "</s>"
    end_tokens: frozenset[str] = frozenset()  # all that any of the files names as the end of a text or a turn


def load_tokenizer(folders: Sequence[ModelFiles]) -> LoadedTokenizer:
    """Each folder overrides those before it. One that has a whole tokenizer replaces them."""
    whole = [n for n, files in enumerate(folders) if files.has("tokenizer.json") and files.has("tokenizer_config.json")]
    used = folders[max(whole, default=0) :]
    backend = _read_tokenizer_json(next((files for files in reversed(used) if files.has("tokenizer.json")), used[-1]))
    try:
        config = {key: value for files in used for key, value in _settings(files).items()}
        roles = _tokens_by_role(config)
        _add_tokens(backend, used, config, roles)
        tokens_by_role = _roles_in_model_config(backend, folders[0], config)
        tokens_by_role |= {role: token.content for role, token in roles.items()}
        end_tokens = frozenset(token for files in folders for token in _end_tokens(files))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise used[-1].broken("the tokenizer's settings", f"a field has the wrong form: {error!r}") from error

    # Settings saved from training would cut or pad a prompt without a word, or encode it at random.
    backend.no_truncation()
    backend.no_padding()
    if isinstance(backend.model, tokenizers.models.BPE):
        backend.model.dropout = None
    backend.encode_special_tokens = bool(config.get("split_special_tokens"))
    return LoadedTokenizer(backend, tokens_by_role, end_tokens)


def _settings(files: ModelFiles) -> dict[str, Any]:
    config = files.settings("tokenizer_config.json")
    is_older_layout = "added_tokens_decoder" not in config
    return config | files.settings("special_tokens_map.json") if is_older_layout else config


def _end_tokens(files: ModelFiles) -> list[str]:
    named = [_tokens_by_role(files.settings(file)) for file in ("tokenizer_config.json", "special_tokens_map.json")]
    return [roles[role].content for roles in named for role in _END_ROLES if role in roles]


def _roles_in_model_config(
    backend: tokenizers.Tokenizer, files: ModelFiles, config: Mapping[str, Any]
) -> dict[str, str]:
    """Older models such as GPT-2 name their BOS and EOS only by their ids in config.json."""
    model_config, added = files.settings("config.json"), backend.get_added_tokens_decoder()
    ids = {role: model_config.get(f"{role}_id") for role in ("bos_token", "eos_token") if role not in config}
    return {role: added[each].content for role, each in ids.items() if isinstance(each, int) and each in added}


def _read_tokenizer_json(files: ModelFiles) -> tokenizers.Tokenizer:
    text = files.text("tokenizer.json")
    if text is None:
        raise SpecraceError(
            f"{files.model_name} has no tokenizer.json; use a model that has one, or write one with transformers' "
            "AutoTokenizer.save_pretrained"
        )
    try:
        return tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # tokenizers raises nothing narrower
        raise files.broken("tokenizer.json", error) from error


def _tokens_by_role(config: Mapping[str, Any]) -> dict[str, AddedToken]:
    entries = {role: config.get(role) for role in STANDARD_ROLES}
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
        listed = [entry for files in folders for entry in files.settings("added_tokens.json").items()]
        by_id = {token_id: _token(text) for text, token_id in listed} | by_id
    tokens = {token.content: token for _, token in sorted(by_id.items())}

    for token in roles.values():
        tokens.setdefault(token.content, token).special = True
    unnamed = config.get("extra_special_tokens") or config.get("additional_special_tokens")
    for entry in unnamed if isinstance(unnamed, list) else []:
        token = _token(entry, special=True)
        tokens.setdefault(token.content, token)
    backend.add_tokens(list(tokens.values()))  # a token that is already there keeps its id


def _token(entry: str | Mapping[str, Any], **overrides: bool) -> AddedToken:
    """Settings give a token as its text, or as an object with flags."""
    if isinstance(entry, str):
        return AddedToken(entry, **overrides)
    flags = {flag: entry[flag] for flag in TOKEN_FLAGS if flag in entry}
    return AddedToken(entry["content"], **(flags | overrides))
