"""`specrace analyze` measures whether a drafter is worth using, and `specrace audit` checks that it is lossless."""

from dataclasses import asdict
from typing import Any

import click

from specrace.entrypoints.cli import console, engine_options, interrupts, result_files, summaries
from specrace.entrypoints.cli.flags import Command, Flag
from specrace.entrypoints.cli.workload import OUTPUT_FLAG, WORKLOAD_DEFAULTS, WORKLOAD_FLAGS, Workload
from specrace.errors import SpecraceError, errors_about
from specrace.utils.checks import Whole, check_float, check_int
from specrace.utils.extras import require_extra
from specrace.utils.user_code import UserCode

AUDIT_FORMAT_VERSION = 1
AUDIT_FAILED = 3  # No error has this exit status.
_ANALYZE_FLAGS = [
    engine_options.MODEL_ARGUMENT,
    *engine_options.MODEL_FLAGS,
    Flag("--draft", "NAME", "Any drafter, as in generate. Repeat it to compare.", multiple=True, default=["auto"]),
    Flag("--max-k", "N", "The most guesses per round to consider.", default=64),
    *WORKLOAD_FLAGS,
    OUTPUT_FLAG,
    Flag("--report", "FILE", "Save an HTML report with plots."),
]
_AUDIT_FLAGS = [
    engine_options.MODEL_ARGUMENT,
    *engine_options.ENGINE_FLAGS,
    Flag("--tokens", Whole(2), "Tokens to check. More find smaller faults.", default=2048),
    Flag("--false-alarm-rate", "X", "How often a correct engine may fail.", default=0.001),
    *WORKLOAD_FLAGS,
]


@click.command(cls=Command, params=_ANALYZE_FLAGS, context_settings={"default_map": WORKLOAD_DEFAULTS})
def analyze(draft: tuple[str, ...], max_k: int, report: str | None, **flags: Any) -> None:
    """Say which drafter to use, and predict the speed-up of each rule and tree."""
    config, output = engine_options.engine_config(flags), flags["output"]
    require_extra("analyze", "scipy")
    if report is not None:
        require_extra("--report", "matplotlib")
    with interrupts.exiting_at_once():
        from specrace.analysis.analyze.analyzer import Analyzer
        from specrace.speculation.drafters.registry import Keyword, parse_draft
        from specrace.speculation.trees.shape_names import MAX_TREE_SIZE

        if report is not None:
            from specrace.analysis.analyze.page import render_page

    check_int("--max-k", max_k, 1, MAX_TREE_SIZE)
    drafts = {name: parse_draft(name) for name in draft}
    if [Keyword.NONE] in drafts.values():
        raise SpecraceError("with --draft none there is nothing to analyze; name a drafter")
    in_use = {"--prompts": flags["prompts"], "--output": output}
    result_files.check("--report", report, result_files.HTML, in_use=in_use)
    work = Workload(flags)
    prompts = [(prompt.id, work.format.as_prompt(prompt.text)) for prompt in work.prompts]

    loaded = engine_options.load_models(config, list(map(engine_options.loaded_draft, drafts.values())))
    for index, (name, parts) in enumerate(drafts.items()):
        if parts == [Keyword.AUTO] and (without_lookup := loaded[index]._replace(source_names=())).has_drafter:
            loaded[index] = without_lookup
        elif any(isinstance(part, UserCode) for part in parts):  # The result must name it as --draft does.
            loaded[index] = loaded[index]._replace(draft_name=name)
    work.prepare(loaded[0].target.tokenizer)
    analyzer = Analyzer(loaded, prompts, work.params, work.format.variables)
    models = {flag.name: getattr(config, flag.name) for flag in engine_options.MODEL_FLAGS}
    with console.step_progress(len(prompts) + 1) as advance:
        analysis = analyzer.run(max_k, config.threads, work.settings | models | {"output": output}, advance)

    if analysis.warning and flags["as_json"]:
        console.say(analysis.warning)
    try:
        work.publish(analysis.as_dict(), summaries.analysis_summary(analysis))
    finally:
        if report is not None:
            result_files.save(report, render_page(analysis))


@click.command(cls=Command, params=_AUDIT_FLAGS, context_settings={"default_map": WORKLOAD_DEFAULTS})
def audit(tokens: int, false_alarm_rate: float, **flags: Any) -> None:
    """Check that speculation is lossless. It must change neither the text nor its distribution.

    A failure exits with 3.
    """
    config = engine_options.engine_config(flags)
    require_extra("audit", "scipy")
    with interrupts.exiting_at_once():
        from specrace.analysis import audit as auditor
        from specrace.engine.api import engine_over

    check_float("--false-alarm-rate", false_alarm_rate, *auditor.FALSE_ALARM_RATES)
    work = Workload(flags)
    prompts = [work.format.as_prompt(prompt.text) for prompt in work.prompts]

    core = engine_options.load_engine(config)
    work.prepare(core.target.tokenizer)
    for named, prompt in zip(work.prompts, prompts, strict=True):
        with errors_about(f"prompt {named.id}"):
            core.make_request(prompt, work.params, work.format.variables)
    with console.step_progress(tokens) as advance:
        result = auditor.audit(
            engine_over(core),
            prompts,
            work.params,
            num_tokens=tokens,
            false_alarm_rate=false_alarm_rate,
            chat_template_kwargs=work.format.variables,
            progress=lambda count: advance("tokens generated and checked", count),
        )
    drafter = f"{core.models.draft_name} (rule {config.rule}, tree {config.tree})"
    summary = summaries.audit_summary(result, work.prompts, drafter)
    work.publish({"format_version": AUDIT_FORMAT_VERSION, **asdict(result)}, summary)
    if not result.passed:
        raise click.exceptions.Exit(AUDIT_FAILED)
