"""The flags that choose the models and how they run. Each sets the field of `EngineConfig` that has its name."""

import os
from dataclasses import fields, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from specrace.config import EngineConfig
from specrace.entrypoints.cli import console, interrupts
from specrace.entrypoints.cli.flags import Flag, Flags, first_given, last_method
from specrace.errors import SpecraceError
from specrace.utils.user_code import UserCode

if TYPE_CHECKING:
    from specrace.engine.core import EngineCore
    from specrace.speculation.drafters.registry import DraftPart
    from specrace.speculation.speculative_config import LoadedModels

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
_MODEL_HELP = "The target model: a Hugging Face id or URL, a folder, a GGUF file, or REPO:Q4_K_M."
_DRAFT_HELP = (
    "What guesses tokens: auto, none, lookup (n-grams of the text), a draft model, a trained head, mtp, corpus:PATH, "
    "layers:N, self, or FILE.py:NAME[(ARGS)]. Join several with +."
)
_RULE_HELP = "The acceptance rule: race, rejection, block, spectr, or FILE.py:NAME[(ARGS)]."
_TREE_HELP = "The draft tree: auto, chain:K, batch:K, dynamic:K, optimal:K, fanout:4x2x2, or FILE.py:NAME[(ARGS)]."
_BACKEND_HELP = "What runs the models: auto, gpu, native or transformers."
_DEVICE_HELP = "cpu, cuda[:N], opencl[:N], a list such as cuda:0,cuda:1, or mps. `specrace devices` lists them."
_OWN = "the model's"
_engine, _on_torch = partial(Flag, section="Engine"), partial(Flag, section="Engine: the transformers back end")

MODEL_ARGUMENT = click.Argument(["model_argument"], required=False, metavar="[MODEL]")
MODEL_FLAGS = [
    Flag("-m --model", "NAME", _MODEL_HELP, default=DEFAULT_MODEL),
    Flag("--weights", "NAME", "The target's weights: stored, q8 or q4.", default=EngineConfig.weights),
    _engine("--draft-weights", "NAME", "The draft's weights: stored, q8 or q4.", default=EngineConfig.draft_weights),
    _engine("--tokenizer", "NAME", "The hub id or folder of another tokenizer.", unset=_OWN),
    _engine("--chat-template", "FILE", "A Jinja chat template, or a file that holds one.", unset=_OWN),
    _engine("--backend", "NAME", _BACKEND_HELP, default=EngineConfig.backend),
    _engine("--draft-backend", "NAME", "The draft's back end.", unset="the target's"),
    _engine("--device", "NAME", _DEVICE_HELP, unset="a GPU if one is faster"),
    _engine("--draft-device", "NAME", "The draft's device, such as cpu or another GPU.", unset="the target's"),
    _engine("--threads", "N", "The number of CPU threads.", unset="all cores"),
    _engine("--max-model-len --ctx-size", "N", "The most tokens of a prompt and its reply together.", unset=_OWN),
    _on_torch("--dtype", "NAME", "float32, float16 or bfloat16.", unset="as stored"),
    _on_torch("--device-map", "NAME", "Spread the target's layers over devices, as auto does."),
    _on_torch("--compile", None, "Use torch.compile, with CUDA graphs."),
    _on_torch("--tensor-parallel", None, "Shard the target over torchrun's ranks."),
]
ACCEPTANCE_FLAG = _engine("--acceptance", "FILE", "For optimal:K: the output of analyze, in place of a calibration.")
SCHEDULER_FLAGS = [
    _engine("--max-batch", "N", "The most requests to decode at once.", default=EngineConfig.max_batch),
    _engine("--cache-gb", "X", "The memory for the KV cache, in GB.", unset="half of what is free"),
    _engine("--reuse/--no-reuse", None, "Use the prefix cache, and let lookup remember earlier replies.", default=True),
]
ENGINE_FLAGS = [
    *MODEL_FLAGS,
    Flag("--draft", "NAME", _DRAFT_HELP, default=[EngineConfig.draft], pick=last_method),
    _engine("--rule", "NAME", _RULE_HELP, default=[EngineConfig.rule], pick=last_method),
    _engine("--tree", "NAME", _TREE_HELP, default=[EngineConfig.tree], pick=last_method),
    ACCEPTANCE_FLAG,
    *SCHEDULER_FLAGS,
    _engine("--cache-dir", "FOLDER", "Keep the prefix cache in this folder too, so that it outlasts a restart."),
    _engine("--cache-dir-gb", "X", "The limit of --cache-dir.", unset="10"),
]


def engine_config(flags: Flags) -> EngineConfig:
    """Call this first. Under torchrun, the ranks after the first do all their work here, and touch no file."""
    values = {field.name: flags[field.name] for field in fields(EngineConfig) if field.name in flags}
    if (argument := flags.get("model_argument")) is not None:
        if first_given("--model") and argument != flags["model"]:
            raise click.UsageError(f"both {argument} and --model {flags['model']} name the model; give one")
        values["model"] = argument
    config = EngineConfig(**values)
    if config.tensor_parallel and os.environ.get("RANK", "0") != "0":
        (models,) = load_models(config, ["none"])
        assert models.target.follow is not None
        models.target.follow()
        raise click.exceptions.Exit
    return config


def load_engine(config: EngineConfig) -> "EngineCore":
    with interrupts.exiting_at_once():
        from specrace.engine.core import EngineCore
    config = with_user_code(config)
    with console.load_progress() as progress:
        return EngineCore.load(config, progress)


def load_models(config: EngineConfig, drafts: list[Any]) -> list["LoadedModels"]:
    """Load the target once, and return it with each of the drafts."""
    with interrupts.exiting_at_once():
        from specrace.engine import loading
    with console.load_progress() as progress:
        return loading.load_models(config, drafts, progress)


def with_user_code(config: EngineConfig) -> EngineConfig:
    """Run the file of each option that is written as FILE.py:NAME, and put the named object in its place."""
    codes = {name: UserCode.parse(getattr(config, name)) for name in ("rule", "tree")}
    objects = {name: code.load(f"--{name}") for name, code in codes.items() if code}
    return replace(config, draft=loaded_draft(config.draft), **objects)


def loaded_draft(draft: object) -> list["DraftPart"]:
    """Return the parts of a --draft, with the user's object in place of any FILE.py:NAME."""
    from specrace.speculation.drafters.registry import parse_draft

    return [_load_drafter(part) if isinstance(part, UserCode) else part for part in parse_draft(draft)]


def _load_drafter(code: UserCode) -> Any:
    from specrace.backends.model import is_loaded
    from specrace.speculation.drafters.user_drafter import Drafter

    if isinstance(named := code.load("--draft"), Drafter | str | os.PathLike | list | tuple) or is_loaded(named):
        return named
    raise SpecraceError(f"--draft names {code}, which is of type {type(named).__name__}; name a model or a Drafter")
