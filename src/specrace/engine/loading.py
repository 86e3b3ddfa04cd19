"""Loads a target, together with the drafters that the user's `draft` names or implies.

Whatever can be refused is refused before any weights are read.
"""

import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple, cast

from specrace.backends.base import Backend, EarlyExitBackend
from specrace.backends.loader import LoadConfig, ModelInfo, PendingModel, QuantizingLoader, load_configs, needs_native
from specrace.backends.model import Model, Progress, is_loaded
from specrace.backends.resources import RESOURCES, Reservation
from specrace.backends.token_cache import DiskCache, DiskCacheBackend
from specrace.backends.translated import TranslatedBackend
from specrace.config import EngineConfig
from specrace.errors import SpecraceError
from specrace.sampling.logit_rules import unapplied_settings
from specrace.speculation.defaults import HeadBeside, default_drafts
from specrace.speculation.drafters.corpus import CorpusIndex
from specrace.speculation.drafters.registry import (
    Corpus,
    DraftPart,
    FirstLayers,
    Keyword,
    NamedSource,
    Pretrained,
    parse_draft,
)
from specrace.speculation.drafters.user_drafter import Drafter
from specrace.speculation.heads import pard
from specrace.speculation.heads.loading import MtpHead, SeparateHead, open_head
from specrace.speculation.rules.verifier import verifier_for
from specrace.speculation.speculative_config import LoadedModels
from specrace.tokenizer.chat_template import read_template
from specrace.utils.checks import check_int

_log = logging.getLogger("specrace")
_CACHE_DIR_GB = 10
_MIN_WEIGHTS_FOR_ADVICE = 1e9  # For a smaller target, few models are small enough to draft at a gain.
_HOW_TO_NAME_ONE = "name a small model in --draft (draft= in Python) to go faster"


def load_models(config: EngineConfig, drafts: Sequence[object], progress: Progress | None = None) -> list[LoadedModels]:
    """Load the target once, with each of the drafts."""
    target_config, draft_config = load_configs(config)
    all_parts = [parse_draft(draft) for draft in drafts]
    draft_models = [part.model for parts in all_parts for part in parts if isinstance(part, Pretrained)]
    if config.draft_device is not None and any(map(is_loaded, draft_models)):
        raise SpecraceError("a loaded draft stays where it is; drop draft_device, and move it yourself")
    template = None if config.chat_template is None else read_template(config.chat_template)
    pending = PendingModel(config.model, target_config)
    if template is not None:
        pending.info.tokenizer.use_template(template)
    if config.cache_dir is not None:
        refusal = str(needs_native("cache_dir", pending.info.name))
        pending.require(lambda loader: issubclass(loader.backend_class, DiskCacheBackend), refusal)
    if pending.info.is_follower:
        return [LoadedModels(pending.load(progress))] * len(drafts)
    with ExitStack() as reservations:
        reservations.enter_context(pending)
        draft_config = draft_config.beside(pending.info)
        loaders = [_DraftLoader(parts, pending, config, draft_config, reservations, progress) for parts in all_parts]
        tokenizer, target = pending.info.tokenizer, pending.load(progress)
        if template is not None and target.tokenizer is not tokenizer:  # The files were read again after a download.
            target.tokenizer.use_template(template)
        _limit_context(target, config.max_model_len)
        _ = target.logit_rules  # Reading the rules refuses a bad value now, and not in every request.
        # For a loaded model, `model.generate` refuses or applies the other settings.
        if not is_loaded(config.model) and (names := unapplied_settings(target.generation_config)):
            _log.warning("The files of %s set %s, which is not applied", target.name, ", ".join(names))
        if target.backend.draft_support == "none" and any(parts != [Keyword.NONE] for parts in all_parts):
            _log.warning("Decoding %s plainly: %s", target.name, target.why_no_trees)
            return [LoadedModels(target)] * len(drafts)
        return [loader.load(target) for loader in loaders]


def pull_model(name: str, *, with_draft: bool) -> Iterator[str]:
    """Yield the name of each model once it is on the disk. One that could not run is refused before its weights."""
    target = _pull(Pretrained(name))
    yield name if target is None else target.name
    drafts = default_drafts(target) if with_draft and target is not None else []
    for draft, following in itertools.zip_longest(drafts, drafts[1:]):
        if not isinstance(draft, Pretrained):  # The head is in the model's own files.
            return
        try:
            _pull(draft, target)
        except SpecraceError as error:
            if following is None and not isinstance(draft, HeadBeside):
                raise
            _log.warning("Passing over %s: %s", draft, error)
        else:
            yield draft.model
            return


def _pull(part: Pretrained, target: ModelInfo | None = None) -> ModelInfo | None:
    """Download a model and describe it, or download a head, which must fit the target if there is one."""
    if (head := open_head(part.model)) is not None:
        if target is not None and target.spec is not None:
            head.check(target.name, target.spec)
        head.checkpoint.download()
        return None
    if isinstance(part, HeadBeside):
        raise part.refusal()
    pending = PendingModel(part.model, LoadConfig(device="cpu"))  # A download is no reason to check a GPU.
    pending.download()
    return pending.info


def open_disk_cache(config: EngineConfig, target: Model) -> DiskCache | None:
    if config.cache_dir is None:
        return None
    if not isinstance(target.backend, DiskCacheBackend):
        raise needs_native("cache_dir", target.name)
    path = Path(config.cache_dir).expanduser().absolute()
    if (disk := target.backend.open_disk_cache(path, (config.cache_dir_gb or _CACHE_DIR_GB) * 1e9)) is None:
        _log.warning("The files of %s changed while it was loading, so %s is not used", target.name, config.cache_dir)
    return disk


def _limit_context(model: Model, max_model_len: int | None) -> None:
    context = model.backend.max_positions
    if max_model_len is not None and max_model_len > context:
        _log.warning("%s has a context of only %d tokens, so that is the limit", model.name, context)
    model.backend.max_positions = min(context, max_model_len or context)


class _OpenedPart(NamedTuple):
    """A part that has been checked as far as small files allow. `add` loads it, and returns the models with it."""

    name: str
    add: Callable[[LoadedModels], LoadedModels]
    place: Literal["own", "shared"] | None = None  # A network runs on a back end of its own, or on the target's.


class _DraftLoader:
    """Making one opens the parts of one draft, and enters the memory of its models in `reservations`."""

    def __init__(
        self,
        parts: list[DraftPart],
        target: PendingModel,
        config: EngineConfig,
        load_config: LoadConfig,
        reservations: ExitStack,
        progress: Progress | None,
    ) -> None:
        self._target, self._config, self._load_config = target, config, load_config
        self._reservations, self._progress = reservations, progress
        self._is_auto = parts == [Keyword.AUTO]
        self._placement = " and ".join(name for name in ("draft_backend", "draft_device") if getattr(config, name))
        self._parts = [self._open(part) for part in parts if part not in (Keyword.AUTO, Keyword.NONE)]
        places = {part.place: part.name for part in self._parts}
        if self._placement and "shared" in places and "own" not in places:
            raise SpecraceError(f"{places['shared']} runs on the target's back end and device; drop {self._placement}")

    def load(self, target: Model) -> LoadedModels:
        if self._is_auto:
            return self._load_default(target)
        models = LoadedModels(target, "+".join(part.name for part in self._parts) or "none")
        for part in self._parts:
            models = part.add(models)
        return models

    def _open(self, part: DraftPart) -> _OpenedPart:
        match part:
            case Drafter():
                return _OpenedPart(type(part).__name__, lambda models: models._replace(user_drafter=part))
            case NamedSource(name):
                return _OpenedPart(name, lambda models: models._replace(source_names=(*models.source_names, name)))
            case Corpus(path):
                index = CorpusIndex(path)
                return _OpenedPart(str(part), lambda models: models._replace(corpora=(*models.corpora, index)))
            case FirstLayers():
                return self._first_layers(part)
            case Keyword.SELF:
                return self._quantised_copy()
            case Keyword.MTP:
                return self._head(MtpHead.inside(self._target.info.name, self._target.info.checkpoint))
            case Pretrained(model) if head := open_head(model):
                if (spec := self._target.info.spec) is not None:
                    head.check(self._target.info.name, spec)
                return self._head(head)
            case HeadBeside():
                raise part.refusal()
            case Pretrained(model):
                return self._model(PendingModel(model, self._load_config))
        raise SpecraceError(f"only the command line runs {part}; in Python, pass the Drafter itself as draft")

    def _model(self, draft: PendingModel) -> _OpenedPart:
        info, target = draft.info, self._target.info
        config = {} if info.checkpoint is None else info.checkpoint.config
        if is_pard := pard.is_pard(config):
            pard.check_tokenizer(target.name, target.tokenizer, info.name, info.tokenizer)
        if self._is_auto and (mismatch := target.tokenizer.mismatch(info.tokenizer)):
            raise SpecraceError(f"{info.name} does not share the tokenizer of {target.name}: {mismatch}")
        self._reservations.enter_context(draft)

        def add(models: LoadedModels) -> LoadedModels:
            model = draft.load(self._progress)
            if is_pard:
                return models._replace(heads=(*models.heads, pard.load_pard(models.target, model, config)))
            return _with_model(models, _draft_backend(models.target, model))

        return _OpenedPart(info.name, add, "own")

    def _head(self, head: MtpHead | SeparateHead) -> _OpenedPart:
        def add(models: LoadedModels) -> LoadedModels:
            target = models.target
            loaded = head.load(target, self._load_config.weights)
            RESOURCES.reserve(Reservation(target.device, used_bytes=loaded.weight_bytes), target.backend)
            return models._replace(heads=(*models.heads, loaded))

        return _OpenedPart(head.name, add, "shared")

    def _quantised_copy(self) -> _OpenedPart:
        target = self._target
        refusal = "draft self is a q4 copy of the target, which only the native and gpu back ends can make"
        target.require(lambda loader: isinstance(loader, QuantizingLoader), refusal)
        loader = cast(QuantizingLoader, target.loader)
        if loader.num_bytes_as("q4") > 0.95 * loader.num_bytes_as(target.config.weights):
            raise SpecraceError("draft self is a q4 copy of the target, which is q4 already; use draft lookup")
        # Insisting on the weights keeps the copy away from transformers, on whichever device it is.
        config = replace(target.config, weights="q4", insists_on_weights=True)
        if self._config.draft_device is not None:
            config = replace(config, backend="auto", device=self._load_config.device, device_option="draft_device")
        return self._model(PendingModel(target.model, config))._replace(name="self")

    def _first_layers(self, part: FirstLayers) -> _OpenedPart:
        """LayerSkip's early exit (Elhoushi et al. 2024)."""
        refusal = "draft layers:N shares the target's weights, which only the native and gpu back ends can do"
        self._target.require(lambda loader: issubclass(loader.backend_class, EarlyExitBackend), refusal)
        if (spec := self._target.info.spec) is None:
            raise SpecraceError(refusal)
        check_int("N in draft layers:N", part.count, 1, len(spec.layers) - 1)

        def add(models: LoadedModels) -> LoadedModels:
            return _with_model(models, cast(EarlyExitBackend, models.target.backend).first_layers(part.count))

        return _OpenedPart(str(part), add, "shared")

    def _load_default(self, target: Model) -> LoadedModels:
        """Nobody asked for these by name, so whatever is wrong with one costs only speed."""
        lookup = LoadedModels(target, "lookup", source_names=("lookup",))
        # The other rules make the text depend on the draft, so a head that is found or not must not decide it.
        with_heads = verifier_for(self._config.rule).is_drafter_invariant and not self._placement
        candidates = default_drafts(self._target.info, target.backend, with_heads=with_heads)
        if not candidates and self._target.info.num_weights >= _MIN_WEIGHTS_FOR_ADVICE:
            _log.warning("No smaller sibling of %s is known, so only lookup drafts; %s", target.name, _HOW_TO_NAME_ONE)
        for candidate, following in itertools.zip_longest(candidates, candidates[1:]):
            try:
                part = self._open(candidate)
                models = part.add(lookup)._replace(draft_name=part.name)
            except SpecraceError as error:
                if following is None:
                    _log.warning("Going on without a draft model: %s. Or %s", error, _HOW_TO_NAME_ONE)
                else:
                    _log.warning("Trying %s in place of %s: %s", following, candidate, error)
            else:
                _log.info("Drafting with %s", "the model's own MTP head" if candidate is Keyword.MTP else candidate)
                return models
        return lookup


def _with_model(models: LoadedModels, backend: Backend) -> LoadedModels:
    return models._replace(draft_models=(*models.draft_models, backend))


def _draft_backend(target: Model, draft: Model) -> Backend:
    if draft.backend.draft_support == "none":
        raise SpecraceError(f"{draft.name} cannot draft: {draft.why_no_trees}; use another draft, or lookup")
    if not (mismatch := target.tokenizer.mismatch(draft.tokenizer)):
        return draft.backend
    translated = TranslatedBackend(draft.backend, draft.tokenizer, target.tokenizer, target.backend.vocab_size)
    _log.info("Translating the guesses of %s, whose tokenizer differs: %s", draft.name, mismatch)
    return translated
