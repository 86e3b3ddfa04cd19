"""Engines over models that are loaded already."""

from specrace.backends.loader import LoadConfig, PendingModel
from specrace.backends.model import Model
from specrace.backends.resources import RESOURCES
from specrace.config import EngineConfig
from specrace.engine.api import engine_over
from specrace.engine.core import EngineCore
from specrace.speculation.drafters.user_drafter import Drafter
from specrace.speculation.speculative_config import LoadedModels


def load(name, weights="stored", threads=1, tokenizer=None):
    return PendingModel(name, LoadConfig(backend="native", weights=weights, threads=threads, tokenizer=tokenizer)).load(
        None
    )


def models_of(target, draft=None, *, lookup=False):
    """`draft` is a Drafter, a Model or a back end."""
    if isinstance(draft, Drafter):
        return LoadedModels(target, "test", user_drafter=draft)
    backends = () if draft is None else (draft.backend if isinstance(draft, Model) else draft,)
    return LoadedModels(target, "test", backends, ("lookup",) if lookup else ())


def engine_of(target, draft=None, rule="race", tree="auto", *, lookup=False, **options):
    """`rule` may also be a subclass of `Race`, to plant a fault below the public `Rule`."""
    return engine_over(
        EngineCore(models_of(target, draft, lookup=lookup), EngineConfig(rule=rule, tree=tree, **options))
    )


def pretend_free_memory(monkeypatch, num_bytes):
    """The engines that other tests have left do not count."""
    monkeypatch.setattr("specrace.backends.resources.usable_memory_bytes", lambda: num_bytes)
    monkeypatch.setattr(RESOURCES, "_reservations", {})


def pretend_gpu(monkeypatch, is_there):
    """Only torch sees this GPU."""
    monkeypatch.setattr("specrace.backends.gpu.may_have_gpu", lambda: False)
    monkeypatch.setattr("specrace.backends.native.native_loader._has_cuda", lambda: is_there)


def native_loader(name, weights="stored", tokenizer=None):
    return PendingModel(name, LoadConfig(backend="native", weights=weights, tokenizer=tokenizer)).loader


def visible(completion):
    """All of a result but its speed."""
    stats = completion.stats
    return completion.text, completion.token_ids, completion.finish_reason, completion.logprobs, stats.new_tokens
