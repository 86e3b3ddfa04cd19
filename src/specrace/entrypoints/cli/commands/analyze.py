"""`specrace analyze`: measure whether a drafter is worth using, and how much any tree could gain with it."""

import json
from contextlib import ExitStack
from typing import TYPE_CHECKING, Annotated

import typer

from specrace.entrypoints.cli import console, file_formats, interrupts, result_files
from specrace.entrypoints.cli.engine_options import ModelOptions, resolved_draft
from specrace.entrypoints.cli.option_groups import flag_values, switch
from specrace.entrypoints.cli.prompt_options import PromptSetOptions
from specrace.entrypoints.cli.sampling_options import SamplingOptions
from specrace.errors import SpecraceError
from specrace.utils.checks import check_int
from specrace.utils.extras import require_extra

if TYPE_CHECKING:
    from specrace.speculation.speculative_config import LoadedModels

_DRAFT_HELP = "Any drafter, as in generate. Repeat it to compare several."


def analyze(
    *,
    draft: Annotated[list[str] | None, typer.Option(metavar="NAME", help=_DRAFT_HELP, show_default="auto")] = None,
    prompt_set: PromptSetOptions,
    max_k: Annotated[int, typer.Option(metavar="N", help="The most guesses per round to consider.")] = 64,
    as_json: Annotated[bool, switch("--json", "Print one JSON object instead of the summary.")] = False,
    saved: Annotated[str | None, typer.Option("--output", metavar="FILE", help="Save that JSON object.")] = None,
    report: Annotated[str | None, typer.Option(metavar="FILE", help="Save an HTML report with plots.")] = None,
    models: ModelOptions,
    sampling: SamplingOptions,
) -> None:
    """Measure how well drafters suit a target, and predict the speed-up of each rule and tree."""
    require_extra("analyze", "scipy")
    if report is not None:
        require_extra("--report", "matplotlib")
    with interrupts.exiting_at_once():
        from specrace.analysis.analyze.analyzer import Analyzer
        from specrace.entrypoints.cli.progress import step_progress
        from specrace.entrypoints.cli.summaries import analysis_summary
        from specrace.speculation.trees.shape_names import MAX_TREE_SIZE

        if report is not None:
            from specrace.analysis.analyze.page import render_page

    check_int("--max-k", max_k, 1, MAX_TREE_SIZE)
    drafts = list(dict.fromkeys(draft or ["auto"]))
    if any(name.strip().lower() == "none" for name in drafts):
        raise SpecraceError("with --draft none there is nothing to analyze; name a drafter")
    result_files.check({"--output": saved, "--report": report}, {"--prompts": prompt_set.prompts})
    file_formats.check_name("--output", saved, file_formats.JSON, file_formats.JSON_LINES)
    file_formats.check_name("--report", report, file_formats.HTML)
    prompt_set.check_own_template(models.chat_template)
    params = sampling.params_for_many(max_tokens=128, seed=0)
    prompts = [(each.id, prompt_set.as_prompt(each.text)) for each in prompt_set.read()]

    loaded = models.load_models(list(map(resolved_draft, drafts)))
    loaded = list(map(_as_analyzed, drafts, loaded))
    prompt_set.prepare(loaded[0].target.tokenizer)
    analyzer = Analyzer(loaded, prompts, params, prompt_set.variables())
    settings = prompt_set.as_settings() | flag_values(models) | {"output": saved}
    with console.holding_log(), step_progress(len(prompts) + 1) as advance:
        analysis = analyzer.run(max_k, models.num_threads, settings, advance)

    if analysis.warning and as_json:
        console.say(analysis.warning)
    document = json.dumps(analysis.as_dict()) + "\n"
    with ExitStack() as results:  # Each is written, from the last to the first, even if another cannot be.
        results.callback(console.write, document if as_json else analysis_summary(analysis))
        if report is not None:
            results.callback(lambda: result_files.save(report, render_page(analysis)))
        if saved is not None:
            results.callback(result_files.save, saved, document)


def _as_analyzed(name: str, models: "LoadedModels") -> "LoadedModels":
    """`auto` stands for its model or head without lookup. The user's code keeps the name that --draft takes."""
    if name.strip().lower() == "auto" and (alone := models._replace(source_names=())).has_drafter:
        return alone
    return models._replace(draft_name=name) if ".py:" in name else models
