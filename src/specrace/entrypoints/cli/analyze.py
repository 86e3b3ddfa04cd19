"""`specrace analyze`: is this draft worth it, and what is the limit?"""

import json
from contextlib import ExitStack
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from specrace.entrypoints.cli import interrupts, notices, output, saving
from specrace.entrypoints.cli.engine_options import ModelOptions
from specrace.entrypoints.cli.option_groups import switch
from specrace.entrypoints.cli.prompt_set import PromptSet
from specrace.entrypoints.cli.sampling_options import SamplingOptions
from specrace.entrypoints.cli.template_options import TemplateOptions
from specrace.utils.checks import check_int
from specrace.utils.extras import require_extra

if TYPE_CHECKING:
    from specrace.analysis.analyze.findings import Analysis

_DRAFT_HELP = "A hub id, a folder, self, or auto (the default) for the target's small sibling. Repeatable."


def analyze(
    *,
    draft: Annotated[list[str] | None, typer.Option(metavar="NAME", help=_DRAFT_HELP)] = None,
    prompt_set: PromptSet,
    max_k: Annotated[int, typer.Option(metavar="N", help="The most guesses per round to consider.")] = 64,
    as_json: Annotated[bool, switch("--json", "Print one JSON object instead of the summary.")] = False,
    saved: Annotated[str | None, typer.Option("--output", metavar="FILE", help="Save that JSON object.")] = None,
    report: Annotated[str | None, typer.Option(metavar="FILE", help="Save an HTML report with plots.")] = None,
    template: TemplateOptions,
    models: ModelOptions,
    sampling: SamplingOptions,
) -> None:
    """Measure how well draft models suit a target, and predict the speed-up of each rule and tree.

    Unless they are given, --max-tokens is 128 and --seed 0.
    """
    require_extra("analyze", "scipy")
    if report is not None:
        require_extra("--report", "matplotlib")
    with interrupts.exiting_at_once():
        from specrace.analysis.analyze.analyzer import Analyzer, check_is_one_model
        from specrace.entrypoints.cli.progress import step_progress
        from specrace.speculation.trees.shape_names import MAX_TREE_SIZE

        if report is not None:
            from specrace.analysis.analyze.page import render_page

    check_int("--max-k", max_k, 1, MAX_TREE_SIZE)
    drafts = list(dict.fromkeys(draft or ["auto"]))
    for name in drafts:
        check_is_one_model(name)
    saving.check_outputs({"--output": saved, "--report": report}, {"--prompts": prompt_set.prompts})
    params = sampling.params_for_many(max_tokens=128, seed=0)
    variables, opening = template.variables(), template.opening_messages()
    prompts = [(each.id, prompt_set.as_prompt(opening, each.text)) for each in prompt_set.read(template)]

    loaded = models.load_models(drafts)
    if not prompt_set.raw:
        template.check_against(loaded[0].target.tokenizer)
    analyzer = Analyzer(loaded, prompts, params, variables)
    settings = asdict(prompt_set) | asdict(models) | {"output": saved}
    settings |= {"template": {"messages": opening, "variables": variables}}
    with notices.holding_log(), step_progress(len(prompts) + 1) as advance:
        analysis = analyzer.run(max_k, models.num_threads, settings, advance)

    with ExitStack() as results:  # each is written, last to first, even if another cannot be
        results.callback(output.write, json.dumps(analysis.as_dict()) + "\n" if as_json else _summary(analysis))
        if report is not None:
            results.callback(lambda: saving.save(report, render_page(analysis)))
        if saved is not None:
            results.callback(saving.save, saved, json.dumps(analysis.as_dict()) + "\n")


def _summary(analysis: "Analysis") -> str:
    from specrace.analysis.analyze import tables
    from specrace.entrypoints.cli import layout

    text = layout.page(layout.facts(tables.facts(analysis)))
    for draft in analysis.drafts:
        text += "\n" + layout.page(
            f"Draft {draft.name}, {draft.times_s.draft_call[1] * 1e3:.3g} ms a call",
            layout.table(*tables.first_guess(draft)),
            layout.table(*tables.information(draft)),
            "Tokens per target call: measured (and predicted from R), with the Tunstall bound",
            *(layout.table(*tables.tokens_per_call(draft, rule)) for rule in draft.rules),
            layout.table(*tables.speed_ups(draft)),
        )
    return text + "\n" + layout.page(analysis.recommendation)
