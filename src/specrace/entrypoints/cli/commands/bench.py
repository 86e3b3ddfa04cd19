"""`specrace bench`: time plain against speculative decoding, on this machine."""

from dataclasses import asdict, replace
from typing import Annotated

import typer

from specrace.entrypoints.cli import console, interrupts
from specrace.entrypoints.cli.engine_options import EngineOptions
from specrace.entrypoints.cli.option_groups import flag_values, switch
from specrace.entrypoints.cli.prompt_options import PromptSetOptions
from specrace.entrypoints.cli.sampling_options import SamplingOptions
from specrace.errors import SpecraceError
from specrace.utils.checks import check_int


def bench(
    *,
    prompt_set: PromptSetOptions,
    repeats: Annotated[int, typer.Option(metavar="N", help="How often to time each prompt in each mode.")] = 2,
    as_json: Annotated[bool, switch("--json", "Print one JSON object, with every run, instead of the tables.")] = False,
    engine_options: EngineOptions,
    sampling: SamplingOptions,
) -> None:
    """Time plain against speculative decoding.

    Unless they are given, --max-tokens is 128, --temperature 0 and --seed 0.
    """
    check_int("--repeats", repeats, 1)
    params = sampling.params_for_many(max_tokens=128, seed=0, temperature=0.0)
    prompts, threads = prompt_set.read(), engine_options.num_threads

    core = replace(engine_options, threads=threads).load()
    prompt_set.check_against(core.target.tokenizer)
    with interrupts.exiting_at_once():
        from specrace.analysis.bench.report import make_report
        from specrace.analysis.bench.runner import Bench, Run
        from specrace.entrypoints.cli.progress import step_progress
        from specrace.entrypoints.cli.summaries import bench_summary

    timer = Bench(core, prompts, params, as_prompt=prompt_set.as_prompt, chat_template_kwargs=prompt_set.variables())
    runs: list[Run] = []
    console.say("Warming up")
    with console.holding_log(), step_progress(len(prompts) * repeats) as advance:
        timer.warm_up()
        for plain, speculative in timer.run(repeats):
            runs += plain, speculative
            speeds = f"{plain.stats.tokens_per_s:.1f} tokens/s plain, {speculative.stats.tokens_per_s:.1f} speculative"
            advance(f"prompt {plain.prompt_id} ({plain.category}): {speeds if plain.stats.target_calls else '1 token'}")

    settings = {"repeats": repeats, "engine": flag_values(engine_options), "sampling": asdict(timer.params)}
    report = make_report(timer, runs, prompt_set.as_settings() | settings, threads)
    if as_json:
        console.write_json(report.as_dict())
    else:
        console.write(bench_summary(report))
    if report.expects_identical and not report.overall.identical:
        ids = ", ".join(map(str, report.overall.differing_prompt_ids))
        raise SpecraceError(f"the texts differ for prompt {ids}, which is a bug in specrace; please report the command")
