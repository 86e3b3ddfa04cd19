"""The options that choose the models and how they run: Engine's arguments, under the same names."""

from dataclasses import asdict, dataclass
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from specrace.cli import interrupts, own_code
from specrace.cli.option_groups import naming_flags
from specrace.machine import usable_cores

if TYPE_CHECKING:
    from specrace.engine import Engine
    from specrace.pairing import Pair

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
_option = partial(typer.Option, rich_help_panel="Engine", metavar="NAME")
_DRAFT_HELP = (
    "auto (lookup, and the target's small sibling if one is known), lookup (no second model), "
    "self (a q4 copy of the target), none, a hub id, a folder, or your own as FILE.py:NAME."
)
_RULE_HELP = "How guesses are checked: race, rejection, block, spectr, or FILE.py:NAME."
_TREE_HELP = "The guesses of a round: auto, chain:K, batch:K, dynamic:K, optimal:K, fanout:4x2x2, or FILE.py:NAME."
_ACCEPTANCE_HELP = "For optimal:K: the output of analyze, in place of a short calibration."


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    model: Annotated[str, _option(help="The target: a hub id or a folder.")] = DEFAULT_MODEL
    weights: Annotated[str, _option(help="The target's weights: stored, q8 or q4.")] = "stored"
    draft_weights: Annotated[str, _option(help="The draft's weights: stored, q8 or q4.")] = "q8"
    backend: Annotated[str, _option(help="What runs the models: auto or native.")] = "auto"
    threads: Annotated[int | None, _option(metavar="N", help="Unset, one for each usable core.")] = None

    @property
    def num_threads(self) -> int:
        return usable_cores() if self.threads is None else self.threads

    def load_pairs(self, drafts: list[str]) -> list["Pair"]:
        with interrupts.exiting_at_once():
            from specrace.cli.progress import load_progress
            from specrace.pairing import load_pairs
        with naming_flags(self), load_progress() as progress:
            return load_pairs(
                self.model, drafts, self.weights, self.draft_weights, self.backend, self.threads, progress
            )


@dataclass(frozen=True, kw_only=True)
class EngineOptions(ModelOptions):
    draft: Annotated[str, _option(help=_DRAFT_HELP)] = "auto"
    rule: Annotated[str, _option(help=_RULE_HELP)] = "race"
    tree: Annotated[str, _option(help=_TREE_HELP)] = "auto"
    acceptance: Annotated[str | None, _option(metavar="FILE", help=_ACCEPTANCE_HELP)] = None

    def load(self) -> "Engine":
        with interrupts.exiting_at_once():
            from specrace.cli.progress import load_progress
            from specrace.engine import Engine
        own = {name: own_code.resolved(getattr(self, name), f"--{name}") for name in ("draft", "rule", "tree")}
        with naming_flags(self), load_progress() as progress:
            return Engine(**asdict(self) | own, progress=progress)
