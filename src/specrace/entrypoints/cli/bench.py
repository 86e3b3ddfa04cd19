"""`specrace bench`: plain against speculative decoding, on this machine."""

from dataclasses import asdict, replace
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from specrace.entrypoints.cli import interrupts, notices, output
from specrace.entrypoints.cli.engine_options import EngineOptions, tokenizer_of
from specrace.entrypoints.cli.option_groups import switch
from specrace.entrypoints.cli.prompt_set import PromptSet
from specrace.entrypoints.cli.sampling_options import SamplingOptions
from specrace.entrypoints.cli.template_options import TemplateOptions
from specrace.errors import SpecraceError
from specrace.utils.checks import check_int

if TYPE_CHECKING:
    from specrace.analysis.bench.runner import Bench, Run


def bench(
    *,
    prompt_set: PromptSet,
    repeats: Annotated[int, typer.Option(metavar="N", help="How often to time each prompt in each mode.")] = 2,
    as_json: Annotated[bool, switch("--json", "Print one JSON object, with every run, instead of the tables.")] = False,
    template: TemplateOptions,
    engine_options: EngineOptions,
    sampling: SamplingOptions,
) -> None:
    """Time plain against speculative decoding.

    Unless they are given, --max-tokens is 128, --temperature 0 and --seed 0.
    """
    check_int("--repeats", repeats, 1)
    params = sampling.params_for_many(max_tokens=128, seed=0, temperature=0.0)
    variables, opening, chosen = template.variables(), template.opening_messages(), prompt_set.read(template)
    as_prompt, threads = partial(prompt_set.as_prompt, opening), engine_options.num_threads

    engine = replace(engine_options, threads=threads).load()
    if not prompt_set.raw:
        template.check_against(tokenizer_of(engine))
    with interrupts.exiting_at_once():
        from specrace.analysis.bench.report import make_report
        from specrace.analysis.bench.runner import Bench
        from specrace.engine.api import core_of
        from specrace.entrypoints.cli.bench_tables import render

    timer = Bench(core_of(engine), chosen, params, as_prompt=as_prompt, chat_template_kwargs=variables)
    runs = _measure(timer, len(chosen), repeats)
    settings = {
        **asdict(prompt_set),
        "repeats": repeats,
        "engine": asdict(engine_options),
        "sampling": asdict(timer.params),
        "template": {"messages": opening, "variables": variables},
    }
    report = make_report(timer, runs, settings, threads)
    if as_json:
        output.write_json(report.as_dict())
    else:
        output.write(render(report))
    if report.expects_identical and not report.overall.identical:
        ids = ", ".join(map(str, report.overall.differing_prompt_ids))
        raise SpecraceError(f"the texts differ for prompt {ids}, which is a bug in specrace; please report the command")


def _measure(timer: "Bench", num_prompts: int, num_repeats: int) -> list["Run"]:
    from specrace.entrypoints.cli.progress import step_progress

    runs: list[Run] = []
    notices.say("Warming up")
    with notices.holding_log(), step_progress(num_prompts * num_repeats) as advance:
        timer.warm_up()
        for plain, speculative in timer.run(num_repeats):
            runs += plain, speculative
            speeds = f"{plain.stats.tokens_per_s:.1f} tokens/s plain, {speculative.stats.tokens_per_s:.1f} speculative"
            advance(f"prompt {plain.prompt_id} ({plain.category}): {speeds if plain.stats.target_calls else '1 token'}")
    return runs
