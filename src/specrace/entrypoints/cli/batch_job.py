"""Runs the job of `specrace batch`, in this process or on Ray, and tells the user how it goes."""

import os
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
from specrace.entrypoints.cli import console, interrupts, result_files
from specrace.entrypoints.cli.engine_options import load_engine, with_user_code
from specrace.entrypoints.cli.flags import Flags
from specrace.entrypoints.cli.request_options import PromptFormat, sampling_params
from specrace.errors import SpecraceError
from specrace.utils.extras import require_extra

_RENAMING = ". If that file holds a job's rows, rename it so, and the job resumes"


def run_job(file: str, output: str, config: EngineConfig, flags: Flags) -> list[str]:
    """Complete the output, and return the errors of its rows."""
    form = PromptFormat(flags, may_have_chats=True)
    defaults = RowDefaults(sampling_params(flags), form.raw, form.opening, form.variables)
    source = InputFile(file)
    if source.unused_columns:
        console.say(f"These columns of {file} are not used: {', '.join(source.unused_columns)}")
    if not source.has_chats and (defaults.opening_messages or defaults.template_variables):
        console.say(f"{file} has no chats, so --system, --no-think and --template-arg do nothing")
    if source.has_api_rows:
        require_extra(f"{file} has Batch API rows, and answering those", "fastapi", "serve")
    if Path(output).exists() and Path(output).samefile(file):
        raise SpecraceError(f"--output is the input, {file}; choose another file")
    result_files.check_name("--output", output, result_files.JSON_LINES, if_it_exists=_RENAMING)

    with closing(OutputFile(output)) as target:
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
    console.say(f"{output} is complete: {job.num_rows - len(job.errors)} answered, {len(job.errors)} failed")
    return job.errors


def _store(results: Generator[Result, None, None], job: Job) -> None:
    started, num_tokens = time.perf_counter(), 0
    try:
        with closing(results), console.row_progress(job.num_rows, job.num_done) as advance:
            for result in results:
                job.store(result)
                num_tokens += result.num_new_tokens
                advance(f"{num_tokens / (time.perf_counter() - started):.1f} tokens/s, {len(job.errors)} failed")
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
