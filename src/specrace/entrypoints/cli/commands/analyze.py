"""`specrace analyze`: measure whether a draft model is worth using, and how much any tree could gain with it."""

import json
import os
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from specrace.entrypoints.cli import console, interrupts
from specrace.entrypoints.cli.engine_options import ModelOptions
from specrace.entrypoints.cli.option_groups import flag_values, switch
from specrace.entrypoints.cli.prompt_options import PromptSetOptions
from specrace.entrypoints.cli.sampling_options import SamplingOptions
from specrace.errors import SpecraceError
from specrace.utils.checks import check_int
from specrace.utils.extras import require_extra
from specrace.utils.temporary_files import remove_abandoned_files, replace_file

_DRAFT_HELP = "One model, self, or auto (the default) for the target's small sibling. Repeat it to compare several."


def analyze(
    *,
    draft: Annotated[list[str] | None, typer.Option(metavar="NAME", help=_DRAFT_HELP)] = None,
    prompt_set: PromptSetOptions,
    max_k: Annotated[int, typer.Option(metavar="N", help="The most guesses per round to consider.")] = 64,
    as_json: Annotated[bool, switch("--json", "Print one JSON object instead of the summary.")] = False,
    saved: Annotated[str | None, typer.Option("--output", metavar="FILE", help="Save that JSON object.")] = None,
    report: Annotated[str | None, typer.Option(metavar="FILE", help="Save an HTML report with plots.")] = None,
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
        from specrace.entrypoints.cli.summaries import analysis_summary
        from specrace.speculation.trees.shape_names import MAX_TREE_SIZE

        if report is not None:
            from specrace.analysis.analyze.page import render_page

    check_int("--max-k", max_k, 1, MAX_TREE_SIZE)
    drafts = list(dict.fromkeys(draft or ["auto"]))
    for name in drafts:
        check_is_one_model(name)
    _check_outputs({"--output": saved, "--report": report}, {"--prompts": prompt_set.prompts})
    params = sampling.params_for_many(max_tokens=128, seed=0)
    prompts = [(each.id, prompt_set.as_prompt(each.text)) for each in prompt_set.read()]

    loaded = models.load_models(drafts)
    prompt_set.check_against(loaded[0].target.tokenizer)
    analyzer = Analyzer(loaded, prompts, params, prompt_set.variables())
    settings = prompt_set.as_settings() | flag_values(models) | {"output": saved}
    with console.holding_log(), step_progress(len(prompts) + 1) as advance:
        analysis = analyzer.run(max_k, models.num_threads, settings, advance)

    document = json.dumps(analysis.as_dict()) + "\n"
    with ExitStack() as results:  # Each is written, from the last to the first, even if another cannot be.
        results.callback(console.write, document if as_json else analysis_summary(analysis))
        if report is not None:
            results.callback(lambda: _save(report, render_page(analysis)))
        if saved is not None:
            results.callback(_save, saved, document)


def _check_outputs(outputs: Mapping[str, str | None], inputs: Mapping[str, str | None]) -> None:
    """Refuse a file that cannot be saved before the long run, and not after it. Both arguments map flags to paths."""
    taken = {Path(path).resolve(): flag for flag, path in inputs.items() if path is not None}
    for flag, given in outputs.items():
        if given is None:
            continue
        path = Path(given).resolve()
        if taken.setdefault(path, flag) != flag:
            raise SpecraceError(f"{flag} would overwrite {given}, which {taken[path]} names; choose another file")
        if path.is_dir() or not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise SpecraceError(f"{flag} cannot write {given}; name a file in a folder that you can write to")


def _save(given: str, text: str) -> None:
    """An earlier file is replaced only once the new one is complete."""
    path, data = Path(given), text.encode(errors="replace")
    try:
        if path.exists() and not path.is_file():  # It may be /dev/stdout.
            path.write_bytes(data)
            return
        path = path.resolve()
        remove_abandoned_files(path.parent)
        os.close(replace_file(path, [data]))
    except OSError as error:
        raise SpecraceError(f"cannot write {given} ({error.strerror}); make room, or name another file") from None
