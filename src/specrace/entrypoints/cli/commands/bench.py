"""`specrace bench`: time speculative methods against plain decoding and each other, on this machine."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Annotated

import typer

from specrace.analysis import NamedPrompt
from specrace.entrypoints.cli import console, file_formats, interrupts, result_files
from specrace.entrypoints.cli.engine_options import EngineOptions
from specrace.entrypoints.cli.method_options import MethodOptions
from specrace.entrypoints.cli.option_groups import flag_values, switch
from specrace.entrypoints.cli.prompt_options import PromptSetOptions
from specrace.entrypoints.cli.sampling_options import SamplingOptions
from specrace.errors import SpecraceError
from specrace.utils.checks import check_int
from specrace.utils.user_files import to_strict_json

if TYPE_CHECKING:
    from specrace.engine.core import EngineCore

_log = logging.getLogger("specrace")


def bench(
    *,
    prompt_set: PromptSetOptions,
    turns: Annotated[int | None, typer.Option(metavar="N", help="Take only the first N turns of each prompt.")] = None,
    repeats: Annotated[int, typer.Option(metavar="N", help="How often to time each prompt with each method.")] = 2,
    as_json: Annotated[bool, switch("--json", "Print one JSON object, with every run, instead of the tables.")] = False,
    saved: Annotated[str | None, typer.Option("--output", metavar="FILE", help="Save that JSON object.")] = None,
    method_options: MethodOptions,
    engine_options: EngineOptions,
    sampling: SamplingOptions,
) -> None:
    """Time one or more speculative methods against plain decoding."""
    check_int("--repeats", repeats, 1)
    if engine_options.cache_dir is not None:
        raise SpecraceError("--cache-dir would let one run read what another has computed; omit it")
    prompt_set.check_own_template(engine_options.chat_template)
    params = sampling.params_for_many(max_tokens=128, seed=0, temperature=0.0)
    prompts, threads = _prompts(prompt_set, turns), engine_options.num_threads
    inputs = {"--prompts": prompt_set.prompts, "--acceptance": engine_options.acceptance}
    result_files.check({"--output": saved}, inputs)
    file_formats.check_name("--output", saved, file_formats.JSON, file_formats.JSON_LINES)
    methods = _Methods(method_options.by_name(engine_options))
    with interrupts.exiting_at_once():
        from specrace.analysis.bench.report import Comparison, make_report
        from specrace.analysis.bench.runner import Bench
        from specrace.entrypoints.cli.bench_summaries import bench_summary, comparison_summary
        from specrace.entrypoints.cli.progress import step_progress

    names = methods.load(threads)
    first = next(iter(names))
    prompt_set.prepare(first.target.tokenizer)
    timer = Bench(
        first.target, prompts, params, as_prompt=prompt_set.as_prompt, chat_template_kwargs=prompt_set.variables()
    )
    timer.check_prompts(first)
    if any(prompt.prediction for prompt in prompts) and not any(core.takes_predictions for core in names):
        _log.warning("The prompts' predictions go unused, as they need lookup; try --draft lookup")
    console.say("Warming up")
    timer.add(timer.plain)
    for core, name in names.items():
        with methods.skipping_on_error(name):
            timer.add(core)
    with console.holding_log(), step_progress(len(prompts) * repeats) as advance:
        for plain, *others in timer.run(repeats):
            rates = ", ".join(f"{run.stats.tokens_per_s:.1f}" for run in others)
            speeds = f"{plain.stats.tokens_per_s:.1f} tokens/s plain, {rates} speculative"
            advance(f"prompt {plain.prompt_id} ({plain.category}): {speeds if plain.stats.target_calls else '1 token'}")

    settings = prompt_set.as_settings() | {"turns": turns, "repeats": repeats, "sampling": asdict(timer.params)}
    reports = {
        name: make_report(timer, core, settings | {"engine": flag_values(methods.options[name])}, threads)
        for core, name in names.items()
        if core in timer.runs
    }
    if len(methods.options) > 1:
        comparison = Comparison(reports, methods.skipped)
        document, tables = comparison.as_dict(), comparison_summary(comparison)
    else:
        (report,) = reports.values()
        document, tables = report.as_dict(), bench_summary(report)
    with ExitStack() as results:  # Each is written, even if the other cannot be.
        results.callback(console.write, to_strict_json(document) + "\n" if as_json else tables)
        if saved is not None:
            result_files.save(saved, to_strict_json(document) + "\n")
    for name, report in reports.items():
        if report.expects_identical and not report.overall.identical:
            ids, rule = ", ".join(map(str, report.overall.differing_prompt_ids)), methods.options[name].rule
            cause = "its rule should set lossy = True" if ".py:" in rule else "specrace has a bug; please report it"
            raise SpecraceError(f"the texts differ for prompt {ids}, with {name}, so {cause}")


def _prompts(prompt_set: PromptSetOptions, turns: int | None) -> list[NamedPrompt]:
    num_later = None if turns is None else check_int("--turns", turns, 1) - 1
    prompts = [each._replace(later_turns=each.later_turns[:num_later]) for each in prompt_set.read()]
    if prompt_set.raw and any(each.later_turns for each in prompts):
        console.say("Only the first turns are used, since --raw skips the chat template")
        return [each._replace(later_turns=()) for each in prompts]
    return prompts


class _Methods:
    """A method whose parts do not fit each other is skipped, unless it is the last one left."""

    def __init__(self, options: Mapping[str, EngineOptions]) -> None:
        self.options = options
        self.skipped: dict[str, str] = {}

    def load(self, threads: int) -> dict["EngineCore", str]:
        """Return each method's engine with its name. The target and each named draft are loaded only once."""
        from specrace.engine.core import EngineCore
        from specrace.speculation.rules.rule_names import verifier_for
        from specrace.speculation.speculative_config import SpeculativeConfig
        from specrace.speculation.trees.shape_names import shape_for

        configs = {name: replace(each, threads=threads).with_user_code() for name, each in self.options.items()}
        for config in configs.values():  # A value that is wrong in any combination is an error.
            verifier_for(config.rule)
            if config.tree != "auto":
                shape_for(config.tree)
        for name, config in configs.items():
            with self.skipping_on_error(name):
                SpeculativeConfig(config)

        configs = {name: config for name, config in configs.items() if name not in self.skipped}
        drafts = [config.draft for config in configs.values()]
        distinct = [draft for index, draft in enumerate(drafts) if draft not in drafts[:index]]
        # What auto picks depends on the rule.
        leader = min(self.options.values(), key=lambda each: (each.draft != "auto", each.rule != "race"))
        loaded = replace(leader, threads=threads).load_models(distinct)
        names = {}
        for name, config in configs.items():
            with self.skipping_on_error(name):
                names[EngineCore(loaded[distinct.index(config.draft)], config)] = name
        return names

    @contextmanager
    def skipping_on_error(self, name: str) -> Iterator[None]:
        try:
            yield
        except SpecraceError as error:
            if len(self.skipped) + 1 == len(self.options):
                raise
            self.skipped[name] = str(error)
            console.say(f"Skipping {name}: {error}")
