"""`specrace run`: `generate` if there is a prompt, and otherwise `chat`."""

import sys
from typing import Annotated

import typer

from specrace.entrypoints.cli.commands.chat import chat
from specrace.entrypoints.cli.commands.generate import AsJson, PromptFile, ShowDrafts, generate
from specrace.entrypoints.cli.engine_options import EngineOptions
from specrace.entrypoints.cli.prompt_options import PromptOptions
from specrace.entrypoints.cli.sampling_options import SamplingOptions
from specrace.errors import SpecraceError


def run(
    prompt: Annotated[
        str | None, typer.Argument(metavar="PROMPT", help="The prompt. It may also come through a pipe.")
    ] = None,
    *,
    prompt_file: PromptFile = None,
    as_json: AsJson = False,
    show_drafts: ShowDrafts = False,
    template: PromptOptions,
    engine_options: EngineOptions,
    sampling: SamplingOptions,
) -> None:
    """Chat with a model, or answer one prompt."""
    if prompt is not None or prompt_file is not None or not sys.stdin.isatty():
        generate(
            prompt,
            prompt_file=prompt_file,
            as_json=as_json,
            show_drafts=show_drafts,
            template=template,
            engine_options=engine_options,
            sampling=sampling,
        )
    elif as_json or template.raw:
        raise SpecraceError(f"{'--json' if as_json else '--raw'} is not for a chat; give a prompt after the model")
    else:
        chat(show_drafts=show_drafts, template=template, engine_options=engine_options, sampling=sampling)
