"""`specrace bench`: plain against speculative decoding, on this machine."""

from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Annotated, Any

import typer

from specrace import analysis
from specrace.checks import whole_number
from specrace.cli import interrupts, notices, output
from specrace.cli.engine_options import EngineOptions
from specrace.cli.option_groups import switch
from specrace.cli.sampling_options import SamplingOptions
from specrace.cli.template_options import Message, TemplateOptions
from specrace.errors import SpecraceError
from specrace.machine import usable_cores
from specrace.prompt_files import read_prompts
from specrace.sampling.params import SamplingParams

if TYPE_CHECKING:
    from specrace.analysis.bench import Bench, Run

_DEFAULTS = {"max_tokens": 128, "seed": 0, "temperature": 0.0}


def bench(
    *,
    prompts: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="JSON Lines, a JSON array, or a prompt a line. Unset, 14 built in."),
    ] = None,
    limit: Annotated[int | None, typer.Option(metavar="N", help="Take only the first N prompts.")] = None,
    repeats: Annotated[int, typer.Option(metavar="N", help="How often to time each prompt in each mode.")] = 2,
    raw: Annotated[bool, switch("--raw", "Continue each prompt as it is, with no chat template.")] = False,
    as_json: Annotated[bool, switch("--json", "Print one JSON object, with every run, instead of the tables.")] = False,
    template: TemplateOptions,
    engine_options: EngineOptions,
    sampling: SamplingOptions,
) -> None:
    """Time plain against speculative decoding.

    Unless they are given, --max-tokens is 128, --temperature 0 and --seed 0.
    """
    if raw:
        template.check_unused()
    whole_number("--repeats", repeats, 1)
    if limit is not None:
        whole_number("--limit", limit, 1)
    params, variables, opening = _params(sampling), template.variables(), template.opening_messages()
    chosen = read_prompts(analysis.BUILT_IN_PROMPTS if prompts is None else prompts)[:limit]

    def as_prompt(text: str) -> str | list[Message]:
        return text if raw else [*opening, {"role": "user", "content": text}]

    threads = usable_cores() if engine_options.threads is None else engine_options.threads
    engine = replace(engine_options, threads=threads).load()
    if not raw:
        template.check_against(engine)
    with interrupts.exiting_at_once():
        from specrace.analysis.bench import Bench
        from specrace.analysis.report import make_report
        from specrace.cli.bench_tables import render

    timer = Bench(engine, chosen, params, as_prompt=as_prompt, chat_template_kwargs=variables)
    runs = _measure(timer, len(chosen), repeats)
    settings = {
        "prompts": prompts,
        "limit": limit,
        "repeats": repeats,
        "raw": raw,
        "engine": asdict(engine_options),
        "sampling": asdict(timer.params),
        "template": {"messages": opening, "variables": variables},
    }
    report = make_report(engine, runs, settings, threads=threads, expects_identical=timer.expects_same_text)
    if as_json:
        output.write_json(report.as_dict())
    else:
        output.write(render(report))
    if report.expects_identical and not report.overall.identical:
        ids = ", ".join(map(str, report.overall.differing_prompt_ids))
        raise SpecraceError(f"the texts differ for prompt {ids}, which is a bug in specrace; please report the command")


def _params(sampling: SamplingOptions) -> SamplingParams:
    sampling.check_no_details()
    if sampling.prediction is not None:
        raise SpecraceError('--prediction suits only one prompt; give each its own "prediction" in the --prompts file')
    unset: dict[str, Any] = {name: value for name, value in _DEFAULTS.items() if getattr(sampling, name) is None}
    return replace(sampling.params(), **unset)


def _measure(timer: "Bench", num_prompts: int, num_repeats: int) -> list["Run"]:
    from specrace.cli.progress import step_progress

    runs: list[Run] = []
    notices.say("Warming up")
    with notices.holding_log(), step_progress(num_prompts * num_repeats) as advance:
        timer.warm_up()
        for plain, speculative in timer.pairs(num_repeats):
            runs += plain, speculative
            speeds = f"{plain.stats.tokens_per_s:.1f} tokens/s plain, {speculative.stats.tokens_per_s:.1f} speculative"
            advance(f"prompt {plain.prompt_id} ({plain.category}): {speeds if plain.stats.target_calls else '1 token'}")
    return runs
