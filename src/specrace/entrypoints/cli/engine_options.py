"""The flags that choose the models and how they run.

Each group is an `EngineConfig`, whose fields it annotates as flags. The defaults and the checks are inherited.
"""

import os
import re
import runpy
import sys
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from specrace.config import EngineConfig
from specrace.entrypoints.cli import interrupts
from specrace.entrypoints.cli.option_groups import switch
from specrace.errors import SpecraceError
from specrace.utils.machine import usable_cores

if TYPE_CHECKING:
    from specrace.engine.core import EngineCore
    from specrace.speculation.speculative_config import LoadedModels

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
_option = partial(typer.Option, rich_help_panel="Engine", metavar="NAME")
_TORCH_PANEL = "Engine: the transformers back end"
_on_torch, _switch = partial(_option, rich_help_panel=_TORCH_PANEL), partial(switch, panel=_TORCH_PANEL)
_MODEL_HELP = "The target model: a Hugging Face id or URL, a folder, a GGUF file, or REPO:Q4_K_M."
_DRAFT_HELP = (
    "What guesses tokens: auto, none, lookup (n-grams of the text), a draft model, a trained head, mtp, corpus:PATH, "
    "layers:N, self, or FILE.py:NAME. Join several with +."
)
_TEMPLATE_HELP = "A Jinja chat template, or a file that holds one."
_OWN = "the model's"
_RULE_HELP = "The acceptance rule: race, rejection, block, spectr, or FILE.py:NAME."
_TREE_HELP = "The draft tree: auto, chain:K, batch:K, dynamic:K, optimal:K, fanout:4x2x2, or FILE.py:NAME."
_LENGTH_HELP = "The context length: the most tokens of a prompt and its reply together."
_CACHE_HELP = "The memory for the KV cache, in GB."
_REUSE_HELP = "Use the prefix cache, and let lookup remember earlier replies."
_FOLDER_HELP = "Keep the prefix cache in this folder too, so that a long prompt is read once across restarts."
_ACCEPTANCE_HELP = "For optimal:K: the output of analyze, in place of a short calibration."


@dataclass(frozen=True, kw_only=True)
class ModelOptions(EngineConfig):
    model: Annotated[str, _option("--model", "-m", help=_MODEL_HELP)] = DEFAULT_MODEL
    weights: Annotated[str, _option(help="The target's weights: stored, q8 or q4.")]
    draft_weights: Annotated[str, _option(help="The draft's weights: stored, q8 or q4.")]
    tokenizer: Annotated[str | None, _option(help="The hub id or folder of another tokenizer.", show_default=_OWN)]
    chat_template: Annotated[
        str | None, _option(metavar="FILE", help=_TEMPLATE_HELP, show_default=_OWN, rich_help_panel="Chat template")
    ]
    backend: Annotated[str, _option(help="What runs the models: auto, native or transformers.")]
    draft_backend: Annotated[str | None, _option(help="The draft's back end.", show_default="the target's")]
    device: Annotated[str | None, _on_torch(help="cpu, cuda, cuda:N or mps.", show_default="cuda if there is one")]
    draft_device: Annotated[str | None, _on_torch(help="The draft's device.", show_default="the target's")]
    dtype: Annotated[str | None, _on_torch(help="float32, float16 or bfloat16.", show_default="as stored")]
    device_map: Annotated[str | None, _on_torch(help="Spread the target's layers over devices, as auto does.")]
    compile: Annotated[bool, _switch("--compile", "Use torch.compile, with CUDA graphs.")]
    tensor_parallel: Annotated[bool, _switch("--tensor-parallel", "Shard the target over torchrun's ranks.")]
    threads: Annotated[int | None, _option(metavar="N", help="The number of CPU threads.", show_default="all cores")]
    max_model_len: Annotated[
        int | None,
        _option("--max-model-len", "--ctx-size", metavar="N", help=_LENGTH_HELP, show_default=_OWN),
    ]

    @property
    def num_threads(self) -> int:
        return usable_cores() if self.threads is None else self.threads

    def load_models(self, drafts: list[Any]) -> list["LoadedModels"]:
        with interrupts.exiting_at_once():
            from specrace.engine.loading import load_models
            from specrace.entrypoints.cli.progress import load_progress
        with load_progress() as progress:
            return load_models(self, drafts, progress)

    def follow_if_asked(self) -> None:
        """Under torchrun, only the first rank runs the command. The others touch neither files nor streams."""
        if self.tensor_parallel and os.environ.get("RANK", "0") != "0":
            (models,) = self.load_models(["none"])
            assert models.target.follow is not None
            models.target.follow()
            raise typer.Exit


@dataclass(frozen=True, kw_only=True)
class EngineOptions(ModelOptions):
    draft: Annotated[str, _option(help=_DRAFT_HELP)]
    rule: Annotated[str, _option(help=_RULE_HELP)]
    tree: Annotated[str, _option(help=_TREE_HELP)]
    acceptance: Annotated[str | None, _option(metavar="FILE", help=_ACCEPTANCE_HELP)]
    max_batch: Annotated[int, _option(metavar="N", help="The most requests to decode at once.")]
    cache_gb: Annotated[float | None, _option(metavar="X", help=_CACHE_HELP, show_default="half of what is free")]
    reuse: Annotated[bool, typer.Option("--reuse/--no-reuse", help=_REUSE_HELP, rich_help_panel="Engine")]
    cache_dir: Annotated[str | None, _option(metavar="FOLDER", help=_FOLDER_HELP)]
    cache_dir_gb: Annotated[float | None, _option(metavar="X", help="The limit of --cache-dir.", show_default="10")]

    def load(self) -> "EngineCore":
        with interrupts.exiting_at_once():
            from specrace.engine.core import EngineCore
            from specrace.entrypoints.cli.progress import load_progress
        config = self.with_user_code()
        with load_progress() as progress:
            return EngineCore.load(config, progress)

    def with_user_code(self) -> EngineConfig:
        """Run the file of each option that is written as FILE.py:NAME, and put the named object in its place."""
        objects = {name: _resolved(getattr(self, name), f"--{name}") for name in ("rule", "tree")}
        return replace(self, draft=resolved_draft(self.draft), **objects)


def resolved_draft(draft: str) -> Any:
    """Return a --draft as the engine takes it, with the user's object in place of any FILE.py:NAME."""
    from specrace.speculation.drafters.registry import split_draft

    if ".py:" not in draft:
        return draft
    parts = [_resolved(str(part), "--draft") for part in split_draft(draft)]
    return parts if len(parts) > 1 else parts[0]


def _resolved(value: str, flag: str) -> Any:
    """Return the object that FILE.py:NAME names, or an instance if that is a class. Return any other value as it is."""
    match = re.fullmatch(r"(.+\.py):(\w+)", value)
    if match is None:
        return value
    file, name = match.groups()
    if not Path(file).is_file():
        raise SpecraceError(f"{flag} names {file}, which is not a file; write FILE.py:NAME")
    sys.path.append(str(Path(file).resolve().parent))  # It may import the modules beside it.
    names = runpy.run_path(file)  # An error in the user's code keeps its traceback.
    if name not in names:
        raise SpecraceError(f"{flag} names {name}, which {file} does not define; write FILE.py:NAME")
    return names[name]() if isinstance(names[name], type) else names[name]
