"""The options that choose the models and how they run: Engine's arguments, under the same names."""

import os
from dataclasses import asdict, dataclass, fields
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from specrace.config import EngineConfig
from specrace.entrypoints.cli import interrupts, own_code
from specrace.entrypoints.cli.option_groups import naming_flags, switch
from specrace.utils.machine import usable_cores

if TYPE_CHECKING:
    from specrace.engine.api import Engine
    from specrace.speculation.speculative_config import LoadedModels
    from specrace.tokenizer import Tokenizer

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
_option = partial(typer.Option, rich_help_panel="Engine", metavar="NAME")
_TORCH_PANEL = "Engine: the transformers back end"
_on_torch, _switch = partial(_option, rich_help_panel=_TORCH_PANEL), partial(switch, rich_help_panel=_TORCH_PANEL)
_DRAFT_HELP = (
    "auto (lookup, and the target's small sibling if one is known), lookup (no second model), "
    "self (a q4 copy of the target), none, a model, or your own as FILE.py:NAME."
)
_RULE_HELP = "How guesses are checked: race, rejection, block, spectr, or FILE.py:NAME."
_TREE_HELP = "The guesses of a round: auto, chain:K, batch:K, dynamic:K, optimal:K, fanout:4x2x2, or FILE.py:NAME."
_CACHE_HELP = "The memory for keys and values, in GB. Unset, half of what is free."
_REUSE_HELP = "Whether a request may gain speed from earlier ones, which shows in its timing."
_ACCEPTANCE_HELP = "For optimal:K: the output of analyze, in place of a short calibration."


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    model: Annotated[str, _option(help="The target: a hub id, a folder, a GGUF file, or REPO:Q4_K_M.")] = DEFAULT_MODEL
    weights: Annotated[str, _option(help="The target's weights: stored, q8 or q4.")] = "stored"
    draft_weights: Annotated[str, _option(help="The draft's weights: stored, q8 or q4.")] = "q8"
    tokenizer: Annotated[str | None, _option(help="A hub id or folder, in place of the target's own.")] = None
    backend: Annotated[str, _option(help="What runs the models: auto, native or transformers.")] = "auto"
    draft_backend: Annotated[str | None, _option(help="Another one for the draft.")] = None
    device: Annotated[str | None, _on_torch(help="cpu, cuda, cuda:N or mps. Unset, cuda if there is one.")] = None
    draft_device: Annotated[str | None, _on_torch(help="Another one for the draft.")] = None
    dtype: Annotated[str | None, _on_torch(help="float32, float16 or bfloat16. Unset, as stored.")] = None
    device_map: Annotated[str | None, _on_torch(help="Spread the target's layers over devices, as auto does.")] = None
    compile: Annotated[bool, _switch("--compile", "Use torch.compile, with CUDA graphs.")] = False
    tensor_parallel: Annotated[bool, _switch("--tensor-parallel", "Shard the target over torchrun's ranks.")] = False
    threads: Annotated[int | None, _option(metavar="N", help="Unset, one for each usable core.")] = None

    @property
    def num_threads(self) -> int:
        return usable_cores() if self.threads is None else self.threads

    def load_models(self, drafts: list[str]) -> list["LoadedModels"]:
        with interrupts.exiting_at_once():
            from specrace.engine.loading import load_models
            from specrace.entrypoints.cli.progress import load_progress
        with naming_flags(self), load_progress() as progress:
            options = {field.name: getattr(self, field.name) for field in fields(ModelOptions)}
            return load_models(EngineConfig(**options), drafts, progress)

    def follow_if_asked(self) -> None:
        """Under torchrun, only the first rank runs the command. The others touch neither files nor streams."""
        if self.tensor_parallel and os.environ.get("RANK", "0") != "0":
            (models,) = self.load_models(["none"])
            assert models.target.follow is not None
            models.target.follow()
            raise typer.Exit


@dataclass(frozen=True, kw_only=True)
class EngineOptions(ModelOptions):
    draft: Annotated[str, _option(help=_DRAFT_HELP)] = "auto"
    rule: Annotated[str, _option(help=_RULE_HELP)] = "race"
    tree: Annotated[str, _option(help=_TREE_HELP)] = "auto"
    acceptance: Annotated[str | None, _option(metavar="FILE", help=_ACCEPTANCE_HELP)] = None
    max_batch: Annotated[int, _option(metavar="N", help="The most requests to decode at once.")] = 16
    cache_gb: Annotated[float | None, _option(metavar="X", help=_CACHE_HELP)] = None
    reuse: Annotated[bool, typer.Option("--reuse/--no-reuse", help=_REUSE_HELP, rich_help_panel="Engine")] = True

    def load(self) -> "Engine":
        with interrupts.exiting_at_once():
            from specrace.engine.api import Engine
            from specrace.entrypoints.cli.progress import load_progress
        own = {name: own_code.resolved(getattr(self, name), f"--{name}") for name in ("draft", "rule", "tree")}
        with naming_flags(self), load_progress() as progress:
            return Engine(**asdict(self) | own, progress=progress)


def tokenizer_of(engine: "Engine") -> "Tokenizer":
    from specrace.engine.api import core_of

    return core_of(engine).target.tokenizer
