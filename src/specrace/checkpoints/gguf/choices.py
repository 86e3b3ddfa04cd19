"""Chooses a GGUF model among the files of a folder or a repository.

A name does not say which types a file holds, since publishers mix them as they like. So names only set the order in
which files are considered, and a file's header decides whether it will do.

A model may be split into parts named MODEL-00001-of-00003.gguf and so on. Its first part stands for it.
"""

import re
from collections.abc import Callable, Collection
from pathlib import PurePosixPath

from specrace.checkpoints import layout
from specrace.errors import SpecraceError

_PART = re.compile(r"-\d{5}-of-(?!00000)(\d{5})(?=\.gguf$)", re.IGNORECASE)
_QUANTISATION = re.compile(
    r"(?<![a-z0-9])(([it]?q\d|(mx|nv)fp4)(_[a-z0-9]+)*|(bf|fp?)(16|32))(?![a-z0-9])", re.IGNORECASE
)
# Image encoders, calibration data and draft heads are GGUF too.
_NOT_A_MODEL = re.compile(r"mmproj|(^|/)imatrix[^/]*$")
HEAD_KINDS = ("mtp", "assistant", "dflash2", "dspark", "dflash", "eagle3")  # The earlier kinds are preferred.
# A name that ends in MTP is that of a whole model which has kept its head.
_HEAD_WORD = re.compile(rf"^({'|'.join(HEAD_KINDS)})(?:-|$)|[-._]({'|'.join(HEAD_KINDS[1:])})$")
_SURE_HEAD = re.compile(r"(^|/)(mtp|eagle3|dflash2?|dspark)-[^/]*$")
_FORMAT_WORDS = re.compile(r"([-._](gguf|ud|i1|qat|unquantized|(i?q\d|mxfp4)\w*+|bf16|fp?16|f32|\d+-of-\d+))+$")
# The quantisations nearest to Q4_K_M come first. Any that is not listed comes last.
_PREFERRED = (
    *("Q4_K_M", "Q4_K_XL", "Q4_K_L", "Q4_K", "Q4_K_S", "IQ4_XS", "IQ4_NL", "Q4_0", "Q4_1", "MXFP4", "MXFP4_MOE"),
    *("Q5_K_M", "Q5_K_XL", "Q5_K_L", "Q5_K", "Q5_K_S", "Q5_0", "Q5_1", "Q6_K", "Q6_K_L", "Q6_K_XL", "Q8_0", "Q8_K_XL"),
    *("Q3_K_L", "Q3_K_M", "Q3_K", "Q3_K_XL", "IQ3_M", "Q3_K_S", "IQ3_S", "IQ3_XS", "IQ3_XXS"),
    *("Q2_K_XL", "Q2_K_L", "Q2_K", "Q2_K_S", "IQ2_M", "IQ2_S", "IQ2_XS", "IQ2_XXS"),
    *("BF16", "F16", "FP16", "F32", "FP32"),
)


def has_only_gguf(files: Collection[str]) -> bool:
    """Return whether `files` hold a GGUF model, and no safetensors weights."""
    return not layout.has_safetensors(files) and bool(_models(files))


def choose(place: str, choice: str, files: Collection[str]) -> list[str]:
    """Return the parts of the one model that `choice` names."""
    found = matches(choice, files)
    if not found:
        raise SpecraceError(f"{place} has no GGUF file for {choice}; {how_to_choose(place, files)}")
    if len(found) > 1:
        raise SpecraceError(f"{place} has several GGUF files for {choice}; {how_to_choose(place, found)}")
    parts = parts_of(found[0])
    if missing := [part for part in parts if part not in files]:
        raise SpecraceError(f"{place} lacks {missing[0]}, a part of the model; get a complete copy")
    return parts


def default_model(place: str, files: Collection[str], is_refused: Callable[[str], bool]) -> str:
    """Return the model nearest to Q4_K_M whose header is not refused. If all are refused, return the nearest."""
    remaining = models = by_preference(files)
    while len(models) > 1 and remaining:
        nearest = [model for model in remaining if _rank(model) == _rank(remaining[0])]
        if _label(nearest[0]) in _PREFERRED:
            nearest = matches(_label(nearest[0]), nearest) or nearest
        usable = [model for model in nearest if not is_refused(model)]
        if len(usable) > 1:
            raise SpecraceError(
                f"{place} has several GGUF models, and none is the default; {how_to_choose(place, files)}"
            )
        if usable:
            return usable[0]
        remaining = [model for model in remaining if model not in nearest]
    return models[0]


def by_preference(files: Collection[str]) -> list[str]:
    """Return the models among `files`, those nearest to Q4_K_M first."""
    return sorted(_without_draft_heads(_models(files), files), key=_rank)


def whole_models(files: Collection[str], others: Collection[str] = ()) -> list[str]:
    """Return the models among `files`, and never a draft head. The place also has the files in `others`."""
    return sorted(set(_models(files)) - draft_heads({*files, *others}))


def how_to_choose(place: str, files: Collection[str], models: Collection[str] | None = None) -> str:
    """Return advice that names each of `models`, or else every model among `files`, as briefly as it can."""
    choices = [shortest(model, files) for model in (_models(files) if models is None else models)]
    if not choices:
        return "use a folder or hub id that has a GGUF model"
    return f"name one of {', '.join(choices)}, as in {place}:{'Q4_K_M' if 'Q4_K_M' in choices else choices[0]}"


def shortest(model: str, files: Collection[str]) -> str:
    """Return the model's quantisation if that tells it from the other files, and otherwise its file's name."""
    return label if (label := _label(model)) and matches(label, files) == [model] else model


def matches(choice: str, files: Collection[str]) -> list[str]:
    """Return the models that match `choice`, by the strictest of the patterns that matches any."""
    word = re.escape(parts_of(choice)[0])
    whole_path, file_name = rf"^{word}$", rf"/{word}$"
    last_word, any_word = rf"(^|[-._/]){word}(-\d+-of-\d+)?\.gguf$", rf"(^|[-._/]){word}[-./]"
    not_dynamic = rf"(?<!-UD){last_word}"  # Unsloth may publish a UD-Q4_K_M beside the plain Q4_K_M.
    for pattern in whole_path, file_name, not_dynamic, last_word, any_word:
        if found := [model for model in _models(files) if re.search(pattern, model, re.IGNORECASE)]:
            return _without_draft_heads(found, files)
    return []


def without_format(name: str) -> str:
    """Return the last part of a name in lower case, without the words at its end that give its format."""
    return _FORMAT_WORDS.sub("", PurePosixPath(name[-300:].lower().replace(" ", "-")).name)


def head_named(file: str) -> tuple[str, str] | None:
    """Return the kind of head that a file's name suggests, and the name of its model `without_format`."""
    if match := _HEAD_WORD.search(name := without_format(file)):
        return match[1] or match[2], without_format(name[: match.start()] + name[match.end() :])
    return None


def draft_heads(files: Collection[str]) -> set[str]:
    """Whole models have names such as X-Assistant too, so that counts as a head only beside X."""
    models = _models(files)
    names = set(map(without_format, models))
    return {model for model in models if _SURE_HEAD.search(model) or ((head := head_named(model)) and head[1] in names)}


def parts_of(file: str) -> list[str]:
    match = _PART.search(file)
    if match is None:
        return [file]
    return [_PART.sub(f"-{number:05}-of-{match[1]}", file) for number in range(1, int(match[1]) + 1)]


def _models(files: Collection[str]) -> list[str]:
    models = {parts_of(file)[0] for file in files if layout.has_gguf_suffix(file)}
    return sorted(model for model in models if not _NOT_A_MODEL.search(model))


def _without_draft_heads(models: list[str], files: Collection[str]) -> list[str]:
    """Leave out the heads that publishers put beside a model, unless there is nothing else."""
    heads = draft_heads(files)
    return [model for model in models if model not in heads] or models


def _label(model: str) -> str:
    """Return the quantisation in a model's name, or an empty string."""
    return ["", *(match[0].upper() for match in _QUANTISATION.finditer(model))][-1]


def _rank(model: str) -> int:
    return _PREFERRED.index(label) if (label := _label(model)) in _PREFERRED else len(_PREFERRED)
