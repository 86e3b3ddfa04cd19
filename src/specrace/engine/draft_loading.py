"""From the user's `draft` to its loaded parts: sources that need no weights, draft models, and heads."""

import logging
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from specrace.backends.base import Backend
from specrace.backends.load_config import LoadConfig
from specrace.backends.loader import ModelLoader, open_loader
from specrace.backends.model import Model
from specrace.backends.native.native_backend import NativeBackend
from specrace.backends.native.native_loader import NativeLoader
from specrace.backends.translated import TranslatedBackend
from specrace.config import EngineConfig
from specrace.engine.head_loading import MtpHead, SeparateHead, open_head
from specrace.errors import SpecraceError
from specrace.speculation.drafters.corpus_index import CorpusIndex
from specrace.speculation.drafters.registry import (
    Corpus,
    DraftPart,
    FirstLayers,
    Keyword,
    NamedSource,
    Pretrained,
    published_head,
    small_sibling,
)
from specrace.speculation.drafters.user_drafter import Drafter
from specrace.speculation.heads.head import Head
from specrace.speculation.heads.pard import load_pard
from specrace.speculation.rules.rule_names import verifier_for
from specrace.speculation.speculative_config import LoadedModels
from specrace.utils.checks import check_int

_log = logging.getLogger("specrace")
_HOW_TO_NAME_ONE = "name a small model in --draft (draft= in Python) to go faster"


class _Part(NamedTuple):
    """A part that has been checked as far as small files allow. `add` loads it, and returns the models with it."""

    name: str
    add: Callable[[LoadedModels], LoadedModels]
    num_bytes: int = 0
    place: Literal["own", "shared"] | None = None  # A network runs on a back end of its own, or on the target's.


class DraftLoader:
    """Making one refuses whatever can be refused before any weights are read. `run` loads a model."""

    def __init__(
        self,
        parts: list[DraftPart],
        target: ModelLoader,
        config: EngineConfig,
        load_config: LoadConfig,
        run: Callable[[ModelLoader], Model],
    ) -> None:
        self._target, self._config, self._load_config, self._run = target, config, load_config, run
        self._is_auto = parts == [Keyword.AUTO]
        self._placement = " and ".join(name for name in ("draft_backend", "draft_device") if getattr(config, name))
        self._parts: list[_Part] = []
        for part in [] if parts in ([Keyword.AUTO], [Keyword.NONE]) else parts:
            self._parts.append(self._open(part))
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

    def _open(self, part: DraftPart) -> _Part:
        match part:
            case Drafter():
                return _Part(type(part).__name__, lambda models: models._replace(user_drafter=part))
            case NamedSource(name):
                return _Part(name, lambda models: models._replace(source_names=(*models.source_names, name)))
            case Corpus(path):
                index = CorpusIndex(path)
                return _Part(str(part), lambda models: models._replace(corpora=(*models.corpora, index)))
            case FirstLayers(count):
                return self._first_layers(count)
            case Keyword.SELF:
                return self._quantised_copy()
            case Keyword.MTP:
                return self._head(MtpHead(self._target))
            case Pretrained(model):
                return self._pretrained(model)
        raise SpecraceError(f"only the command line runs {part}; in Python, pass the Drafter itself as draft")

    def _pretrained(self, part: Any) -> _Part:
        if (found := open_head(part)) is None:
            return self._model(open_loader(part, self._load_config))
        checkpoint, method = found
        if method == "pard":
            return self._pard(open_loader(part, self._load_config), checkpoint.config["pard_token"])
        return self._head(SeparateHead(checkpoint, method, self._target))

    def _model(self, loader: ModelLoader) -> _Part:
        def add(models: LoadedModels) -> LoadedModels:
            return _with_model(models, _draft_backend(models.target, self._run(loader)))

        return _Part(loader.name, add, self._bytes_if_it_fits(loader), "own")

    def _head(self, head: MtpHead | SeparateHead) -> _Part:
        def add(models: LoadedModels) -> LoadedModels:
            return _with_head(models, head.load(models.target, self._load_config.weights))

        return _Part(head.name, add, place="shared")

    def _pard(self, loader: ModelLoader, mask_token: object) -> _Part:
        if mismatch := self._target.tokenizer.mismatch(loader.tokenizer):
            raise SpecraceError(
                f"{loader.name} cannot draft for {self._target.name}, whose tokenizer differs: {mismatch}"
            )

        def add(models: LoadedModels) -> LoadedModels:
            if (backend := self._run(loader).backend).drafts != "trees":
                raise SpecraceError(f"{loader.name} cannot draft, as it cannot take back its mask tokens")
            token = check_int(f"pard_token of {loader.name}", mask_token, 0, backend.vocab_size - 1)
            return _with_head(models, load_pard(backend, token))

        return _Part(loader.name, add, self._bytes_if_it_fits(loader), "own")

    def _quantised_copy(self) -> _Part:
        if not isinstance(self._target, NativeLoader):
            raise SpecraceError("draft self is a q4 copy of the target, which only the native back end can make")
        config = self._config
        own_config = LoadConfig(backend="native", weights="q4", max_model_len=config.max_model_len)
        loader = open_loader(config.model, own_config, config.tokenizer)
        if isinstance(loader, NativeLoader) and loader.num_bytes > 0.95 * self._target.num_bytes:
            raise SpecraceError("draft self is a q4 copy of the target, which is q4 already; use draft lookup")
        return self._model(loader)._replace(name="self")

    def _first_layers(self, count: int) -> _Part:
        """This is LayerSkip's early exit (Elhoushi et al. 2024)."""
        needs_native = SpecraceError(
            "draft layers:N shares the target's weights, which only the native back end can do"
        )
        if not isinstance(self._target, NativeLoader):
            raise needs_native
        check_int("N in draft layers:N", count, 1, len(self._target.spec.layers) - 1)

        def add(models: LoadedModels) -> LoadedModels:
            if not isinstance(backend := models.target.backend, NativeBackend):
                raise needs_native
            return _with_model(models, backend.first_layers(count))

        return _Part(f"layers:{count}", add, place="shared")

    def _bytes_if_it_fits(self, loader: ModelLoader) -> int:
        if not isinstance(loader, NativeLoader):
            return 0
        unloaded_target = self._target.num_bytes if isinstance(self._target, NativeLoader) and not self._is_auto else 0
        loader.check_fits(unloaded_target + sum(part.num_bytes for part in self._parts))
        return loader.num_bytes

    def _load_default(self, target: Model) -> LoadedModels:
        """Nobody asked for these by name, so whatever is wrong with one costs only speed."""
        loader, lookup = self._target, LoadedModels(target, "lookup", source_names=("lookup",))
        family = loader.config["model_type"] if isinstance(loader, NativeLoader) else loader.model_type
        chats = target.tokenizer.has_chat_template
        sibling = small_sibling(family, target.backend.vocab_size, loader.num_weights, chats=chats)
        heads = ["mtp"] if MtpHead.may_exist(loader) else [published_head(target.name, family, target.backend)]
        # The other rules make the text depend on the draft, and a head's guesses depend on what was cached.
        keeps_text = verifier_for(self._config.rule).keeps_text
        names = [name for name in [*(heads if keeps_text and not self._placement else []), sibling] if name]
        if not names:
            _log.warning("No smaller sibling of %s is known, so only lookup drafts; %s", target.name, _HOW_TO_NAME_ONE)
        for name in names:
            try:
                part = self._sibling(name, target) if name == sibling else self._default_head(name)
                models = part.add(lookup)._replace(draft_name=part.name)
            except SpecraceError as error:
                if name == names[-1]:
                    _log.warning("Going on without a draft model: %s. Or %s", error, _HOW_TO_NAME_ONE)
                else:
                    _log.warning("Trying %s in place of %s: %s", sibling, name, error)
            else:
                _log.info("Drafting with %s", "the model's own MTP head" if name == "mtp" else name)
                return models
        return lookup

    def _default_head(self, name: str) -> _Part:
        return self._head(MtpHead(self._target)) if name == "mtp" else self._pretrained(name)

    def _sibling(self, name: str, target: Model) -> _Part:
        loader = open_loader(name, self._load_config)
        if mismatch := target.tokenizer.mismatch(loader.tokenizer):
            raise SpecraceError(f"{name} does not share the tokenizer of {target.name}: {mismatch}")
        return self._model(loader)


def _with_model(models: LoadedModels, backend: Backend) -> LoadedModels:
    return models._replace(draft_models=(*models.draft_models, backend))


def _with_head(models: LoadedModels, head: Head) -> LoadedModels:
    return models._replace(heads=(*models.heads, head))


def _draft_backend(target: Model, draft: Model) -> Backend:
    if draft.backend.drafts == "none":
        raise SpecraceError(f"{draft.name} cannot draft: {draft.limitation}; use another draft, or lookup")
    if not (mismatch := target.tokenizer.mismatch(draft.tokenizer)):
        return draft.backend
    translated = TranslatedBackend(draft.backend, draft.tokenizer, target.tokenizer, target.backend.vocab_size)
    _log.info("Translating the guesses of %s, whose tokenizer differs: %s", draft.name, mismatch)
    return translated
