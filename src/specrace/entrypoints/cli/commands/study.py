"""`specrace analyze` measures whether a drafter is worth using, and `specrace audit` checks that it is lossless."""

from contextlib import ExitStack
from dataclasses import asdict
from typing import Any

import click

from specrace.entrypoints.cli import console, interrupts, result_files, summaries
from specrace.entrypoints.cli.engine_options import (
    ENGINE_FLAGS,
    MODEL_ARGUMENT,
    MODEL_FLAGS,
    engine_config,
    load_engine,
    load_models,
    loaded_draft,
)
from specrace.entrypoints.cli.flags import Command, Flag
from specrace.entrypoints.cli.workload import OUTPUT_FLAG, WORKLOAD_DEFAULTS, WORKLOAD_FLAGS, Workload
from specrace.errors import SpecraceError, errors_about
from specrace.utils.checks import check_float, check_int
from specrace.utils.extras import require_extra
from specrace.utils.user_code import UserCode
from specrace.utils.user_files import to_strict_json

AUDIT_FORMAT_VERSION = 1
AUDIT_FAILED = 3  # No error has this exit status.
_ANALYZE_FLAGS = [
    *MODEL_FLAGS,
    Flag("--draft", "NAME", "Any drafter, as in generate. Repeat it to compare.", multiple=True, default=["auto"]),
    Flag("--max-k", "N", "The most guesses per round to consider.", default=64),
    *WORKLOAD_FLAGS,
    OUTPUT_FLAG,
    Flag("--report", "FILE", "Save an HTML report with plots."),
]
_AUDIT_FLAGS = [
    *ENGINE_FLAGS,
    Flag("--tokens", "N", "Tokens to check. More find smaller faults.", default=2048),
    Flag("--false-alarm-rate", "X", "How often a correct engine may fail.", default=0.001),
    *WORKLOAD_FLAGS,
]


@click.command(
    cls=Command, params=[MODEL_ARGUMENT, *_ANALYZE_FLAGS], context_settings={"default_map": WORKLOAD_DEFAULTS}
)
def analyze(draft: tuple[str, ...], max_k: int, output: str | None, report: str | None, **flags: Any) -> None:
    """Measure how well drafters suit a target. Predict the speed-up of each rule and tree."""
    config = engine_config(flags)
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
    in_use = {"--prompts": flags["prompts"]}
    result_files.check("--output", output, result_files.JSON, result_files.JSON_LINES, in_use=in_use)
    result_files.check("--report", report, result_files.HTML, in_use=in_use | {"--output": output})
    work = Workload(flags)
    prompts = [(prompt.id, work.format.as_prompt(prompt.text)) for prompt in work.prompts]

    loaded = load_models(config, list(map(loaded_draft, drafts)))
    for index, (name, parts) in enumerate(drafts.items()):
        if parts == [Keyword.AUTO] and (without_lookup := loaded[index]._replace(source_names=())).has_drafter:
            loaded[index] = without_lookup
        elif any(isinstance(part, UserCode) for part in parts):  # The result must name it as --draft does.
            loaded[index] = loaded[index]._replace(draft_name=name)
    work.prepare(loaded[0].target.tokenizer)
    analyzer = Analyzer(loaded, prompts, work.params, work.format.variables)
    settings = work.settings | {flag.name: getattr(config, flag.name) for flag in MODEL_FLAGS} | {"output": output}
    with console.holding_log(), console.step_progress(len(prompts) + 1) as advance:
        analysis = analyzer.run(max_k, config.threads, settings, advance)

    if analysis.warning and flags["as_json"]:
        console.say(analysis.warning)
    document = to_strict_json(analysis.as_dict()) + "\n"
    with ExitStack() as results:  # Each is written, from the last to the first, even if another cannot be.
        results.callback(console.write, document if flags["as_json"] else summaries.analysis_summary(analysis))
        if report is not None:
            results.callback(lambda: result_files.save(report, render_page(analysis)))
        if output is not None:
            results.callback(result_files.save, output, document)


@click.command(cls=Command, params=[MODEL_ARGUMENT, *_AUDIT_FLAGS], context_settings={"default_map": WORKLOAD_DEFAULTS})
def audit(tokens: int, false_alarm_rate: float, **flags: Any) -> None:
    """Check that speculation is lossless. It must change neither the text nor its distribution.

    A failure exits with 3.
    """
    config = engine_config(flags)
    require_extra("audit", "scipy")
    with interrupts.exiting_at_once():
        from specrace.analysis import audit as auditor
        from specrace.engine.api import engine_over

    check_int("--tokens", tokens, 2)
    check_float("--false-alarm-rate", false_alarm_rate, *auditor.FALSE_ALARM_RATES)
    work = Workload(flags)
    prompts = [work.format.as_prompt(prompt.text) for prompt in work.prompts]

    core = load_engine(config)
    work.prepare(core.target.tokenizer)
    for named, prompt in zip(work.prompts, prompts, strict=True):
        with errors_about(f"prompt {named.id}"):
            core.make_request(prompt, work.params, work.format.variables)
    with console.holding_log(), console.step_progress(tokens) as advance:
        result = auditor.audit(
            engine_over(core),
            prompts,
            work.params,
            num_tokens=tokens,
            false_alarm_rate=false_alarm_rate,
            chat_template_kwargs=work.format.variables,
            progress=lambda count: advance("tokens generated and checked", count),
        )
    if flags["as_json"]:
        console.write_json({"format_version": AUDIT_FORMAT_VERSION, **asdict(result)})
    else:
        drafter = f"{core.models.draft_name} (rule {config.rule}, tree {config.tree})"
        console.write(summaries.audit_summary(result, work.prompts, drafter))
    if not result.passed:
        raise click.exceptions.Exit(AUDIT_FAILED)
