"""From a model's folder to a `tokenizers.Tokenizer` that gives the ids transformers' AutoTokenizer gives.

tokenizer.json holds most of it. The files beside it may add tokens, and they name the special ones. Whether a text
starts with BOS is up to tokenizer.json alone: transformers 5 ignores `add_bos_token` when that file exists.
"""

from collections.abc import Mapping
from typing import Any

import tokenizers
from tokenizers import AddedToken

from specrace.errors import SpecraceError
from specrace.text.families import find_family
from specrace.text.files import ModelFiles

# In the order in which they get new ids, should the vocabulary lack them.
STANDARD_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def load_backend(files: ModelFiles, config: Mapping[str, Any]) -> tuple[tokenizers.Tokenizer, dict[str, str]]:
    """The tokenizer, and its special tokens by role ("eos_token": "</s>"). `config` is tokenizer_config.json."""
    backend = _read_tokenizer_json(files)
    if "added_tokens_decoder" not in config:  # the older layout
        config = {**config, **files.settings("special_tokens_map.json")}
    try:
        family = find_family(backend, config, files.settings("config.json"))
        family.replace_steps(backend, config)
        roles = _tokens_by_role({**family.default_tokens, **config})
        _add_tokens(backend, files, config, roles)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise files.broken("the tokenizer's settings", f"a field has the wrong form: {error!r}") from error

    # Settings saved from training would cut or pad a prompt without a word, or encode it at random.
    backend.no_truncation()
    backend.no_padding()
    if isinstance(backend.model, tokenizers.models.BPE):
        backend.model.dropout = None
    backend.encode_special_tokens = bool(config.get("split_special_tokens"))
    return backend, {role: token.content for role, token in roles.items()}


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
    backend: tokenizers.Tokenizer, files: ModelFiles, config: Mapping[str, Any], roles: Mapping[str, AddedToken]
) -> None:
    by_id = backend.get_added_tokens_decoder()
    if "added_tokens_decoder" in config:
        by_id |= {int(token_id): _token(entry) for token_id, entry in config["added_tokens_decoder"].items()}
    else:
        by_id = {token_id: _token(text) for text, token_id in files.settings("added_tokens.json").items()} | by_id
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
