"""`specrace run`: answer all that the user hands over as one prompt, or else `chat`."""

import sys
from functools import partial
from typing import Annotated

import typer

from specrace.entrypoints.cli.commands.chat import chat
from specrace.entrypoints.cli.commands.generate import AsJson, PromptFiles, ShowDrafts, answer
from specrace.entrypoints.cli.engine_options import EngineOptions
from specrace.entrypoints.cli.prompt_options import PromptOptions
from specrace.entrypoints.cli.prompt_sources import joined_prompt
from specrace.entrypoints.cli.sampling_options import SamplingOptions
from specrace.errors import SpecraceError


def run(
    prompt: Annotated[
        str | None, typer.Argument(metavar="PROMPT", help="The prompt. Files and piped text are added to it.")
    ] = None,
    *,
    prompt_file: PromptFiles = None,
    as_json: AsJson = False,
    show_drafts: ShowDrafts = False,
    template: PromptOptions,
    engine_options: EngineOptions,
    sampling: SamplingOptions,
) -> None:
    """Chat with a model, or answer one prompt."""
    if prompt is not None or prompt_file or not sys.stdin.isatty():
        other_files = sampling.prediction, sampling.response_format, sampling.tools, engine_options.chat_template
        answer(
            partial(joined_prompt, prompt, prompt_file or [], other_files, raw=template.raw),
            template,
            engine_options,
            sampling,
            as_json=as_json,
            show_drafts=show_drafts,
            is_conversational=True,
        )
    elif as_json or template.raw:
        raise SpecraceError(f"{'--json' if as_json else '--raw'} is not for a chat; give a prompt after the model")
    else:
        chat(show_drafts=show_drafts, template=template, engine_options=engine_options, sampling=sampling)
