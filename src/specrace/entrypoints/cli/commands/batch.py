"""`specrace batch`: answer a file of prompts, and write a file of replies."""

import time
from collections.abc import Generator
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from specrace.entrypoints.batch.decoding import Result, decode_rows
from specrace.entrypoints.batch.input_file import InputFile
from specrace.entrypoints.batch.job import Job
from specrace.entrypoints.batch.job_settings import LoadedSettings, record_settings
from specrace.entrypoints.batch.output_file import OutputFile
from specrace.entrypoints.batch.row_defaults import RowDefaults
from specrace.entrypoints.cli import console, file_formats, interrupts
from specrace.entrypoints.cli.engine_options import EngineOptions
from specrace.entrypoints.cli.option_groups import switch
from specrace.entrypoints.cli.prompt_options import PromptOptions
from specrace.entrypoints.cli.sampling_options import SamplingOptions
from specrace.errors import SpecraceError
from specrace.utils.checks import check_float, check_int
from specrace.utils.extras import require_extra

if TYPE_CHECKING:
    from specrace.engine.core import EngineCore

SOME_ROWS_FAILED = 4  # Unlike after status 1, running the same command again would do nothing.
_on_ray = partial(typer.Option, rich_help_panel="Ray")
_FILE_HELP = 'JSON Lines, CSV, TSV or text. A row has "prompt" or "messages", or is a row of OpenAI\'s Batch API.'
_RENAMING = ". If that file holds a job's rows, rename it so, and the job resumes"
_RAY_HELP = "Decode on the Ray cluster at RAY_ADDRESS, or else on a local one."


@dataclass(frozen=True, kw_only=True)
class RayOptions:
    ray: Annotated[bool, switch("--ray", _RAY_HELP, "Ray")] = False
    ray_workers: Annotated[int | None, _on_ray(metavar="N", help="Copies of the model. Unset, one a node.")] = None
    ray_gpus: Annotated[float | None, _on_ray(metavar="X", help="The GPUs of each worker. Unset, none.")] = None

    def check(self, engine_options: EngineOptions) -> None:
        if not self.ray:
            if self.ray_workers is not None or self.ray_gpus is not None:
                raise SpecraceError("--ray-workers and --ray-gpus do nothing without --ray; add it")
            return
        if engine_options.tensor_parallel:
            raise SpecraceError("--tensor-parallel needs torchrun's ranks, which --ray lacks; use --device-map auto")
        if self.ray_workers is not None:
            check_int("--ray-workers", self.ray_workers, 1)
        check_float("--ray-gpus", self.ray_gpus or 0, 0)
        for package in ("ray", "pyarrow"):
            require_extra("--ray", package, "ray")


def batch(
    file: Annotated[str, typer.Argument(metavar="FILE", help=_FILE_HELP)],
    *,
    output: Annotated[str, typer.Option(metavar="FILE", help="JSON Lines. If it exists, the job resumes.")],
    retry_errors: Annotated[bool, switch("--retry-errors", "Try the output's error rows again.")] = False,
    cluster: RayOptions,
    template: PromptOptions,
    engine_options: EngineOptions,
    sampling: SamplingOptions,
) -> None:
    """Answer a file of prompts. The same command resumes a job that was stopped."""
    cluster.check(engine_options)
    defaults = RowDefaults(sampling.params(), template.raw, template.opening_messages(), template.variables())
    source = InputFile(file)
    if source.unused_columns:
        console.say(f"These columns of {file} are not used: {', '.join(source.unused_columns)}")
    if not source.has_chats and (defaults.opening_messages or defaults.template_variables):
        console.say(f"{file} has no chats, so --system, --no-think and --template-arg do nothing")
    if source.has_api_rows:
        require_extra(f"{file} has Batch API rows, and answering those", "fastapi", "serve")
    if Path(output).exists() and Path(output).samefile(file):
        raise SpecraceError(f"--output is the input, {file}; choose another file")
    file_formats.check_name("--output", output, file_formats.JSON_LINES, if_it_exists=_RENAMING)

    with closing(OutputFile(output)) as target:
        job = Job(source, target, record_settings(asdict(engine_options), defaults), retry_errors=retry_errors)
        if job.num_pending:
            if job.num_done:
                console.say(f"Resuming after {job.num_done} of {job.num_rows} rows")
            defaults, chat_options = job.continuing(defaults), template if source.has_chats else None
            if cluster.ray:
                _run_on_ray(job, engine_options, defaults, chat_options, cluster)
            else:
                core = engine_options.load()
                job.confirm(_set_up(core, engine_options, defaults, chat_options))
                _store(decode_rows(core, defaults, job.pending_rows()), job)
        job.finish()
    console.say(f"{output} is complete: {job.num_rows - len(job.errors)} answered, {len(job.errors)} failed")
    if job.errors:
        console.error(f"the first error: {job.errors[0]}")
        raise typer.Exit(SOME_ROWS_FAILED)


def _store(results: Generator[Result, None, None], job: Job) -> None:
    from specrace.entrypoints.cli.progress import row_progress

    started, num_tokens = time.perf_counter(), 0
    try:
        with closing(results), row_progress(job.num_rows, job.num_done) as advance:
            for result in results:
                job.store(result)
                num_tokens += result.num_new_tokens
                advance(f"{num_tokens / (time.perf_counter() - started):.1f} tokens/s, {len(job.errors)} failed")
    except KeyboardInterrupt:
        console.say(f"Stopped after {job.num_done} of {job.num_rows} rows; the same command resumes")
        raise


def _set_up(
    core: "EngineCore", options: EngineOptions, defaults: RowDefaults, template: PromptOptions | None
) -> LoadedSettings:
    """Fix the date, check the chat template if the job needs one, and return what the output must record."""
    core.target.tokenizer.use_clock(lambda: defaults.template_time)
    if template is not None:
        template.check_against(core.target.tokenizer)
    return LoadedSettings.of(core, asdict(options), defaults)


def _run_on_ray(
    job: Job, options: EngineOptions, defaults: RowDefaults, template: PromptOptions | None, cluster: RayOptions
) -> None:
    with interrupts.exiting_at_once():
        from specrace.entrypoints.batch import on_ray
    with on_ray.connected():
        plan = on_ray.plan_workers(on_ray.node_resources(), cluster.ray_workers, options.threads, cluster.ray_gpus or 0)
        console.say(f"Loading {options.model} on Ray (workers: {plan.num_workers}, threads each: {plan.num_threads})")
        options = replace(options, threads=plan.num_threads, **_absolute_paths(options))
        load = partial(_load_on_worker, options, defaults, template)
        _store(on_ray.decode_on_ray(load, defaults, job, options.max_batch, plan), job)


def _absolute_paths(options: EngineOptions) -> dict[str, Any]:
    """Return the options that may name files, with absolute paths, since a worker has its own working directory."""
    from specrace.speculation.drafters.registry import keyword_of, split_argument, split_draft

    def absolute(name: str | None) -> str | None:
        """The name may be FILE.py:NAME or FOLDER:Q4_K_M."""
        return str(Path(name).absolute()) if name and Path(name.partition(":")[0]).exists() else name

    def absolute_draft(part: str) -> str:
        match split_argument(part):
            case "corpus", path if path and Path(path).exists():
                return f"corpus:{Path(path).absolute()}"
            case None if not keyword_of(part):
                return absolute(part) or ""
        return part

    paths = {name: absolute(getattr(options, name)) for name in ("model", "tokenizer", "acceptance")}
    paths |= {name: absolute(value) for name in ("rule", "tree") if ".py:" in (value := getattr(options, name))}
    if options.cache_dir is not None and not options.cache_dir.startswith("~"):
        paths["cache_dir"] = str(Path(options.cache_dir).absolute())
    return paths | {"draft": "+".join(absolute_draft(str(part)) for part in split_draft(options.draft))}


def _load_on_worker(
    options: EngineOptions, defaults: RowDefaults, template: PromptOptions | None
) -> tuple["EngineCore", LoadedSettings]:
    """Unlike `options.load`, this draws no progress and leaves signals alone."""
    from specrace.engine.core import EngineCore

    core = EngineCore.load(options.with_user_code())
    return core, _set_up(core, options, defaults, template)
