"""`specrace batch`: a file of prompts, a file of replies."""

import time
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from specrace.entrypoints.batch.decoding import Result, decode_rows
from specrace.entrypoints.batch.input_file import InputFile
from specrace.entrypoints.batch.job import Job
from specrace.entrypoints.batch.job_settings import LoadedSettings, record_settings
from specrace.entrypoints.batch.output_file import OutputFile
from specrace.entrypoints.batch.row_defaults import RowDefaults
from specrace.entrypoints.cli import interrupts, notices, own_code
from specrace.entrypoints.cli.engine_options import EngineOptions, tokenizer_of
from specrace.entrypoints.cli.option_groups import switch
from specrace.entrypoints.cli.sampling_options import SamplingOptions
from specrace.entrypoints.cli.template_options import TemplateOptions
from specrace.errors import SpecraceError
from specrace.utils.checks import check_float, check_int
from specrace.utils.extras import require_extra

if TYPE_CHECKING:
    from specrace.engine.api import Engine
    from specrace.engine.core import EngineCore

SOME_ROWS_FAILED = 4  # unlike after 1, the same command would do no more
_Results = Generator[Result, None, None]
_on_ray = partial(typer.Option, rich_help_panel="Ray")
_FILE_HELP = 'JSON Lines, CSV, TSV or text. A row has "prompt" or "messages", or is a row of OpenAI\'s Batch API.'
_RAY_HELP = "Decode on the Ray cluster at RAY_ADDRESS, or else on a local one."


@dataclass(frozen=True, kw_only=True)
class RayOptions:
    ray: Annotated[bool, switch("--ray", _RAY_HELP, rich_help_panel="Ray")] = False
    ray_workers: Annotated[int | None, _on_ray(metavar="N", help="Copies of the model. Unset, one a node.")] = None
    ray_gpus: Annotated[float | None, _on_ray(metavar="X", help="The GPUs of each worker. Unset, none.")] = None

    def check(self, engine_options: EngineOptions) -> None:
        if not self.ray:
            if self.ray_workers is not None or self.ray_gpus is not None:
                raise SpecraceError("--ray-workers and --ray-gpus do nothing without --ray; add it")
            return
        if engine_options.tensor_parallel:
            raise SpecraceError("--tensor-parallel needs torchrun's ranks, which --ray lacks; use --device-map auto")
        counts = {
            "--ray-workers": self.ray_workers,
            "--threads": engine_options.threads,
            "--max-batch": engine_options.max_batch,
        }
        for flag, count in counts.items():
            if count is not None:
                check_int(flag, count, 1)
        check_float("--ray-gpus", self.ray_gpus or 0, 0)
        for package in ("ray", "pyarrow"):
            require_extra("--ray", package, "ray")


def batch(
    file: Annotated[str, typer.Argument(help=_FILE_HELP)],
    *,
    output: Annotated[str, typer.Option(metavar="FILE", help="JSON Lines. If it exists, the job resumes.")],
    raw: Annotated[bool, switch("--raw", 'Continue each "prompt" as it is, with no chat template.')] = False,
    retry_errors: Annotated[bool, switch("--retry-errors", "Try the output's error rows again.")] = False,
    cluster: RayOptions,
    template: TemplateOptions,
    engine_options: EngineOptions,
    sampling: SamplingOptions,
) -> None:
    """Answer a file of prompts. The same command resumes a job that was stopped."""
    if raw:
        template.check_unused()
    cluster.check(engine_options)
    defaults = RowDefaults(sampling.params(), raw, template.opening_messages(), template.variables())
    source = InputFile(file)
    if source.unused_columns:
        notices.say(f"These columns of {file} are not used: {', '.join(source.unused_columns)}")
    if source.has_api_rows:
        require_extra(f"{file} has Batch API rows, and answering those", "fastapi", "serve")
    if Path(output).exists() and Path(output).samefile(file):
        raise SpecraceError(f"--output is the input, {file}; choose another file")

    with closing(OutputFile(output)) as target:
        job = Job(source, target, record_settings(asdict(engine_options), defaults), retry_errors=retry_errors)
        if job.num_pending:
            if job.num_done:
                notices.say(f"Resuming after {job.num_done} of {job.num_rows} rows")
            decoding = partial(_on_cluster, cluster) if cluster.ray else _here
            with decoding(job, engine_options, defaults, template if source.has_chats and not raw else None) as results:
                _store(results, job)
        job.finish()
    notices.say(f"{output} is complete: {job.num_rows - len(job.errors)} answered, {len(job.errors)} failed")
    if job.errors:
        notices.error(f"the first error: {job.errors[0]}")
        raise typer.Exit(SOME_ROWS_FAILED)


def _store(results: _Results, job: Job) -> None:
    from specrace.entrypoints.cli.progress import row_progress

    started, num_tokens = time.perf_counter(), 0
    try:
        with closing(results), row_progress(job.num_rows, job.num_done) as advance:
            for result in results:
                job.store(result)
                num_tokens += result.num_new_tokens
                advance(f"{num_tokens / (time.perf_counter() - started):.1f} tokens/s, {len(job.errors)} failed")
    except KeyboardInterrupt:
        notices.say(f"Stopped after {job.num_done} of {job.num_rows} rows; the same command resumes")
        raise


@contextmanager
def _here(
    job: Job, options: EngineOptions, defaults: RowDefaults, template: TemplateOptions | None
) -> Iterator[_Results]:
    core = _checked(options.load(), template)
    job.confirm(LoadedSettings.of(core, asdict(options)))
    yield decode_rows(core, defaults, job.pending_rows())


@contextmanager
def _on_cluster(
    cluster: RayOptions, job: Job, options: EngineOptions, defaults: RowDefaults, template: TemplateOptions | None
) -> Iterator[_Results]:
    with interrupts.exiting_at_once():
        from specrace.entrypoints.batch import on_ray
    with on_ray.connected():
        plan = on_ray.plan_workers(on_ray.node_resources(), cluster.ray_workers, options.threads, cluster.ray_gpus or 0)
        notices.say(f"Loading {options.model} on Ray (workers: {plan.num_workers}, threads each: {plan.num_threads})")
        load = partial(_load_on_worker, replace(_with_absolute_paths(options), threads=plan.num_threads), template)
        yield on_ray.decode_on_ray(
            load,
            defaults,
            job.pending_rows(),
            num_rows=job.num_pending,
            max_batch=options.max_batch,
            plan=plan,
            confirm=job.confirm,
        )


def _with_absolute_paths(options: EngineOptions) -> EngineOptions:
    """A worker has a working directory of its own."""
    for name in ("model", "tokenizer", "draft", "rule", "tree", "acceptance"):
        value = getattr(options, name)
        is_keyword = value in (None, "auto", "none", "lookup", "self") or (
            name in ("rule", "tree") and ".py:" not in value
        )
        if not is_keyword and Path(value.partition(":")[0]).exists():  # FILE.py:NAME, or FOLDER:Q4_K_M
            options = replace(options, **{name: str(Path(value).absolute())})  # type: ignore[arg-type]
    return options


def _load_on_worker(options: EngineOptions, template: TemplateOptions | None) -> tuple["EngineCore", LoadedSettings]:
    """Unlike `options.load`, this draws no progress and leaves signals alone."""
    from specrace.engine.api import Engine

    own = {name: own_code.resolved(getattr(options, name), f"--{name}") for name in ("draft", "rule", "tree")}
    core = _checked(Engine(**asdict(options) | own), template)
    return core, LoadedSettings.of(core, asdict(options))


def _checked(engine: "Engine", template: TemplateOptions | None) -> "EngineCore":
    from specrace.engine.api import core_of

    if template is not None:
        template.check_against(tokenizer_of(engine))
    return core_of(engine)
