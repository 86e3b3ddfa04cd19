"""Runs the job of `specrace batch`, in this process or on Ray, and tells the user how it goes."""

import os
import re
import textwrap
import time
from collections.abc import Generator
from contextlib import closing, suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from specrace.config import EngineConfig
from specrace.engine.core import EngineCore
from specrace.entrypoints.batch.decoding import Result, decode_rows
from specrace.entrypoints.batch.input_file import InputFile
from specrace.entrypoints.batch.job import Job
from specrace.entrypoints.batch.job_settings import LoadedSettings, RowDefaults, record_settings
from specrace.entrypoints.batch.output_file import OutputFile
from specrace.entrypoints.batch.output_table import OutputTable
from specrace.entrypoints.cli import console, interrupts, result_files
from specrace.entrypoints.cli.engine_options import load_engine, with_user_code
from specrace.entrypoints.cli.flags import Flags
from specrace.entrypoints.cli.request_options import PromptFormat, sampling_params
from specrace.entrypoints.input_files.prompt_files import TABLE_SUFFIXES
from specrace.errors import SpecraceError
from specrace.utils.extras import require_extra
from specrace.utils.user_files import read_text

_RENAMING = ". If that file holds a job's rows, rename it so, and the job resumes"


def run_job(file: str, output: str, config: EngineConfig, flags: Flags) -> str | None:
    """Complete the output, and return the first error among its rows."""
    form = PromptFormat(flags, may_have_chats=True)
    template = _template_text(flags["template"])
    defaults = RowDefaults(sampling_params(flags), form.raw, form.opening, form.variables, flags["n"], template)
    source = InputFile(file, template)
    if not source.has_chats and (defaults.opening_messages or defaults.template_variables):
        console.say(f"{file} has no chats, so --system, --no-think and --template-arg do nothing")
    if source.has_api_rows:
        require_extra(f"{file} has Batch API rows, and answering those", "fastapi", "serve")
    is_table = Path(output).suffix.lower() in TABLE_SUFFIXES
    for name in [output, f"{output}.jsonl"] if is_table else [output]:
        if Path(name).exists() and Path(name).samefile(file):
            raise SpecraceError(f"--output is the input, {file}, or keeps its rows there; choose another file")
    table = OutputTable(output) if is_table and not source.has_api_rows else None  # The Batch API has JSON Lines.
    if table is None:
        result_files.check_name("--output", output, result_files.JSON_LINES, if_it_exists=_RENAMING)

    with closing(OutputFile(table.rows_name if table else output)) as target:
        source = _as_begun(source, target)
        if source.own_names:
            role = "set nothing, and" if template is None else "are only data with --template, and"
            names = textwrap.shorten(", ".join(source.own_names), 200)
            console.say(f"These fields of {file} {role} come back with the replies: {names}")
        job = Job(source, target, record_settings(asdict(config), defaults), retry_errors=flags["retry_errors"])
        if job.num_pending:
            if job.num_done:
                console.say(f"Resuming after {job.num_done} of {job.num_rows} rows")
            defaults, chat_form = job.continuing(defaults), form if source.has_chats else None
            if flags["ray"]:
                _run_on_ray(job, config, defaults, chat_form, flags)
            else:
                core = load_engine(config)
                job.confirm(_set_up(core, config, defaults, chat_form))
                _store(decode_rows(core, defaults, job.pending_rows()), job)
        job.finish()
        if table:
            table.write(source, target, defaults.params.response_format)
    console.say(f"{output} is complete: {job.num_rows - job.num_failed} answered, {job.num_failed} failed")
    return job.first_error


def _template_text(given: str | None) -> str | None:
    """A template has a brace, so any other value names a file. The file's final blank lines don't count."""
    if given is None or "{" in given:
        return given and console.typed_text(given, "--template")
    if not os.path.exists(given):  # noqa: PTH110, as Path raises for a long name
        raise SpecraceError("--template is no file, and names no column; put one in braces, as in {text}")
    return re.sub(r"\n\s*\Z", "", read_text(given))


def _as_begun(source: InputFile, target: OutputFile) -> InputFile:
    """A job goes on without a column, such as `n`, that was no setting when its stored replies were made."""
    if source.has_newer_settings:
        earlier = InputFile(source.name, as_released=True)
        for _, row in target.rows():
            if row.error is None and source.summary(row.id)[1] != row.input_digest == earlier.summary(row.id)[1]:
                return earlier
    return source


def _store(results: Generator[Result, None, None], job: Job) -> None:
    started, num_tokens = time.perf_counter(), 0
    try:
        with closing(results), console.row_progress(job.num_rows, job.num_done) as advance:
            for result in results:
                job.store(result)
                num_tokens += result.num_new_tokens
                advance(f"{num_tokens / (time.perf_counter() - started):.1f} tokens/s, {job.num_failed} failed")
    except KeyboardInterrupt:
        console.say(f"Stopped after {job.num_done} of {job.num_rows} rows; the same command resumes")
        raise


def _set_up(core: EngineCore, config: EngineConfig, defaults: RowDefaults, form: PromptFormat | None) -> LoadedSettings:
    """Fix the date, check the chat template if the job needs one, and return what the output must record."""
    core.target.tokenizer.use_clock(lambda: defaults.template_time)
    if form is not None:
        form.check_against(core.target.tokenizer)
    return LoadedSettings.of(core, asdict(config), defaults)


def _run_on_ray(job: Job, config: EngineConfig, defaults: RowDefaults, form: PromptFormat | None, flags: Flags) -> None:
    with interrupts.exiting_at_once():
        from specrace.entrypoints.batch import on_ray
    with on_ray.connected():
        plan = on_ray.plan_workers(on_ray.node_resources(), flags["ray_workers"], config.threads, flags["ray_gpus"])
        console.say(f"Loading {config.model} on Ray (workers: {plan.num_workers}, threads each: {plan.num_threads})")
        load = partial(_load_on_worker, replace(config, threads=plan.num_threads), defaults, form, Path.cwd())
        _store(on_ray.decode_on_ray(load, defaults, job, config.max_batch, plan), job)


def _load_on_worker(
    config: EngineConfig, defaults: RowDefaults, form: PromptFormat | None, drivers_folder: Path
) -> tuple[EngineCore, LoadedSettings]:
    """Unlike `load_engine`, this draws no progress and leaves signals alone."""
    with suppress(OSError):  # A node that lacks the folder can still load a model from the hub.
        os.chdir(drivers_folder)  # Relative paths must mean what they mean to the user.
    core = EngineCore.load(with_user_code(config))
    return core, _set_up(core, config, defaults, form)
