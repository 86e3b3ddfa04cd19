"""`specrace batch`: answer a file of prompts, and write a file of replies."""

from typing import Any

import click

from specrace.entrypoints.cli import console, interrupts
from specrace.entrypoints.cli.engine_options import ENGINE_FLAGS, engine_config
from specrace.entrypoints.cli.flags import Command, Flag, first_given, only_value
from specrace.entrypoints.cli.request_options import PROMPT_FLAGS, REPLY_FLAGS, sampling_flags
from specrace.errors import SpecraceError
from specrace.utils.checks import Real, Whole
from specrace.utils.extras import require_extra

SOME_ROWS_FAILED = 4  # Unlike after status 1, running the same command again would do nothing.
_BATCH_FLAGS = [
    click.Argument(["file"]),
    Flag("--output", "FILE", "JSON Lines, or a .csv or .tsv table. A stopped job resumes.", required=True),
    Flag("--template", "TEXT", "A prompt with columns in braces, as in {text}, or its file.", pick=only_value),
    Flag("--n", Whole(1, 128), "Replies to each row.", default=1),
    Flag("--receipt", None, "Add to each reply a record that `specrace verify` checks."),
    Flag("--retry-errors", None, "Try the output's error rows again."),
    Flag("--ray", None, "Decode on the Ray cluster at RAY_ADDRESS, or else on a local one.", section="Ray"),
    Flag("--ray-workers", Whole(1), "Copies of the model.", unset="one a node", section="Ray"),
    Flag("--ray-gpus", Real(0), "The GPUs of each worker.", default=0, section="Ray"),
]


@click.command(cls=Command, params=[*ENGINE_FLAGS, *_BATCH_FLAGS, *sampling_flags(), *REPLY_FLAGS, *PROMPT_FLAGS])
def batch(file: str, output: str, **flags: Any) -> None:
    """Answer a file of prompts. The same command resumes a job that was stopped.

    FILE is JSON Lines, CSV, TSV or text. A row has "prompt" or "messages", or the columns of --template, or is a row of
    OpenAI's Batch API.
    """
    config = engine_config(flags)
    if flags["ray"]:
        if config.tensor_parallel:
            raise SpecraceError("--tensor-parallel needs torchrun's ranks, which --ray lacks; use --device-map auto")
        for package in ("ray", "pyarrow"):
            require_extra("--ray", package, "ray")
    elif first_given("--ray-workers", "--ray-gpus"):
        raise SpecraceError("--ray-workers and --ray-gpus do nothing without --ray; add it")
    with interrupts.exiting_at_once():
        from specrace.entrypoints.cli.batch_job import run_job

    if first_error := run_job(file, output, config, flags):
        console.error(f"the first error: {first_error}")
        raise click.exceptions.Exit(SOME_ROWS_FAILED)
