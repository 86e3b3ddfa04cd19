"""`specrace audit`: check that speculation is lossless on the user's own model."""

from dataclasses import asdict
from typing import Annotated

import typer

from specrace.entrypoints.cli import console, interrupts
from specrace.entrypoints.cli.engine_options import EngineOptions
from specrace.entrypoints.cli.option_groups import switch
from specrace.entrypoints.cli.prompt_options import PromptSetOptions
from specrace.entrypoints.cli.sampling_options import SamplingOptions
from specrace.errors import errors_about
from specrace.utils.checks import check_float, check_int
from specrace.utils.extras import require_extra

FORMAT_VERSION = 1
FAILED = 3  # No error has this exit status.


def audit(
    *,
    prompt_set: PromptSetOptions,
    tokens: Annotated[int, typer.Option(metavar="N", help="Tokens to check. More find smaller faults.")] = 2048,
    false_alarm_rate: Annotated[float, typer.Option(metavar="X", help="How often a correct engine may fail.")] = 0.001,
    as_json: Annotated[bool, switch("--json", "Print one JSON object instead of the summary.")] = False,
    engine_options: EngineOptions,
    sampling: SamplingOptions,
) -> None:
    """Check that speculation changes neither the text nor its distribution. A failure exits with 3."""
    require_extra("audit", "scipy")
    with interrupts.exiting_at_once():
        from specrace.analysis.audit import auditor
        from specrace.engine.api import engine_over
        from specrace.entrypoints.cli.progress import step_progress
        from specrace.entrypoints.cli.summaries import audit_summary

    check_int("--tokens", tokens, 2)
    check_float("--false-alarm-rate", false_alarm_rate, *auditor.FALSE_ALARM_RATES)
    prompt_set.check_own_template(engine_options.chat_template)
    params = sampling.params_for_many(seed=0)
    variables, named = prompt_set.variables(), prompt_set.read()
    prompts = [prompt_set.as_prompt(each.text) for each in named]

    core = engine_options.load()
    prompt_set.prepare(core.target.tokenizer)
    for each, prompt in zip(named, prompts, strict=True):
        with errors_about(f"prompt {each.id}"):
            core.make_request(prompt, params, variables)
    with console.holding_log(), step_progress(tokens) as advance:
        result = auditor.audit(
            engine_over(core),
            prompts,
            params,
            num_tokens=tokens,
            false_alarm_rate=false_alarm_rate,
            chat_template_kwargs=variables,
            progress=lambda count: advance("tokens generated and checked", count),
        )
    if as_json:
        console.write_json({"format_version": FORMAT_VERSION, **asdict(result)})
    else:
        drafter = f"{core.models.draft_name} (rule {engine_options.rule}, tree {engine_options.tree})"
        console.write(audit_summary(result, named, drafter))
    if not result.passed:
        raise typer.Exit(FAILED)
