"""`specrace bench`: time speculative methods against plain decoding. A method is a drafter, a rule and a tree."""

import itertools
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from specrace.analysis import NamedPrompt
from specrace.config import EngineConfig
from specrace.entrypoints.cli import console, engine_options, interrupts, summaries
from specrace.entrypoints.cli.flags import Command, Flag
from specrace.entrypoints.cli.workload import OUTPUT_FLAG, WORKLOAD_DEFAULTS, WORKLOAD_FLAGS, Workload
from specrace.errors import SpecraceError
from specrace.utils.checks import Whole
from specrace.utils.user_code import UserCode

if TYPE_CHECKING:
    from specrace.engine.core import EngineCore

_DEFAULTS = WORKLOAD_DEFAULTS | {"temperature": 0}
_PARTS = ("draft", "rule", "tree")
_METHOD_HELP = (
    "One method, as 'name=LABEL draft=NAME rule=NAME tree=NAME', in place of all combinations. "
    "What it leaves out comes from the other flags."
)
_compared = partial(Flag, section="Methods: repeat a flag to compare its values", multiple=True)
_BENCH_FLAGS = [
    _compared("--draft", "NAME", "A drafter, as in generate.", unset=EngineConfig.draft),
    _compared("--rule", "NAME", "A rule, as in generate.", unset=EngineConfig.rule),
    _compared("--tree", "NAME", "A tree, as in generate.", unset=EngineConfig.tree),
    _compared("--method", "TEXT", _METHOD_HELP),
    engine_options.MODEL_ARGUMENT,
    *engine_options.MODEL_FLAGS,
    engine_options.ACCEPTANCE_FLAG,
    *engine_options.SCHEDULER_FLAGS,
    Flag("--repeats", Whole(1), "How often to time each prompt with each method.", default=2),
    Flag("--turns", Whole(1), "Take only the first N turns of each prompt."),
    *WORKLOAD_FLAGS,
    OUTPUT_FLAG,
]


@click.command(cls=Command, params=_BENCH_FLAGS, context_settings={"default_map": _DEFAULTS})
def bench(method: tuple[str, ...], turns: int | None, repeats: int, **flags: Any) -> None:
    """Time one or more speculative methods against plain decoding."""
    compared = {part: flags.pop(part) for part in _PARTS}
    common = engine_options.engine_config(flags)
    work = Workload(flags)
    prompts = _with_turns(work, turns)
    with interrupts.exiting_at_once():
        from specrace.analysis.bench import Bench, Comparison, make_report

    methods = _Methods(_named_methods(common, compared, method))
    names = methods.load()
    first = next(iter(names))
    work.prepare(first.target.tokenizer)
    timer = Bench(first.target, prompts, work.params, work.format.as_prompt, work.format.variables)
    timer.check_prompts(first)
    if any(prompt.prediction for prompt in prompts) and not any(core.takes_predictions for core in names):
        console.say("The prompts' predictions go unused, as they need lookup; try --draft lookup")
    console.say("Warming up")
    timer.add(timer.plain)
    for core, name in names.items():
        with methods.skipping_on_error(name):
            timer.add(core)
    with console.step_progress(len(prompts) * repeats) as advance:
        for plain, *others in timer.run(repeats):
            rates = ", ".join(f"{run.stats.tokens_per_s:.1f}" for run in others)
            speeds = f"{plain.stats.tokens_per_s:.1f} tokens/s plain, {rates} speculative"
            advance(f"prompt {plain.prompt_id} ({plain.category}): {speeds if plain.stats.target_calls else '1 token'}")

    settings = work.settings | {"turns": turns, "repeats": repeats, "sampling": asdict(timer.params)}
    reports = {
        name: make_report(timer, core, settings | {"engine": asdict(methods.configs[name])}, common.threads)
        for core, name in names.items()
        if core in timer.runs
    }
    comparison = Comparison(reports, methods.skipped)
    work.publish(comparison.as_dict(), summaries.bench_summary(comparison))
    for name, report in reports.items():
        if report.expects_identical and not report.overall.identical:
            ids = ", ".join(map(str, report.overall.differing_prompt_ids))
            is_own_rule = UserCode.parse(methods.configs[name].rule)
            cause = "its rule should set lossy = True" if is_own_rule else "specrace has a bug; please report it"
            raise SpecraceError(f"the texts differ for prompt {ids}, with {name}, so {cause}")


def _with_turns(work: Workload, turns: int | None) -> list[NamedPrompt]:
    num_later = None if turns is None else turns - 1
    if work.format.raw and any(prompt.later_turns[:num_later] for prompt in work.prompts):
        console.say("Only the first turns are used, since --raw skips the chat template")
        num_later = 0
    return [prompt._replace(later_turns=prompt.later_turns[:num_later]) for prompt in work.prompts]


def _named_methods(
    common: EngineConfig, compared: Mapping[str, Sequence[str]], texts: Sequence[str]
) -> dict[str, EngineConfig]:
    """`compared` has the values of --draft, --rule and --tree, and `texts` has those of --method."""
    from specrace.speculation.drafters.registry import Keyword, parse_draft

    listed = [_parsed(text) for text in texts or [""]]
    for part in _PARTS:
        if compared[part] and all(part in given for given in listed):
            raise SpecraceError(f"--{part} does nothing, since every --method names its own {part}; drop it")

    methods: dict[str, EngineConfig] = {}
    for given in listed:
        choices = [[given[part]] if part in given else compared[part] or [getattr(common, part)] for part in _PARTS]
        for draft, rule, tree in itertools.product(*choices):
            config = replace(common, draft=draft, rule=rule, tree=tree)
            unusual = [value for value, usual in [(rule, common.rule), (tree, common.tree)] if value != usual]
            name = given.get("name") or ", ".join([draft, *unusual])
            if methods.setdefault(name, config) != config:
                raise SpecraceError(f"several methods are named {name}; give each --method a name of its own")
    # Plain decoding is always timed, so `none` counts only if it is alone.
    drafted = {name: config for name, config in methods.items() if parse_draft(config.draft) != [Keyword.NONE]}
    methods = drafted or methods
    # Only `optimal:K` takes --acceptance. If no method has that tree, the flag stays, to be refused.
    optimal = {name for name, config in methods.items() if config.tree.startswith("optimal:")} or set(methods)
    return {name: config if name in optimal else replace(config, acceptance=None) for name, config in methods.items()}


def _parsed(text: str) -> dict[str, str]:
    try:
        items = [word.partition("=") for word in shlex.split(text)]
    except ValueError as error:
        raise SpecraceError(f"--method is {text!r}, which cannot be split into words: {str(error).lower()}") from None
    given = {key: value for key, _, value in items if key in ("name", *_PARTS) and value}
    if len(given) < len(items):
        raise SpecraceError(
            f"--method is {text!r}; write name=, draft=, rule= and tree= at most once each, "
            """as in 'name="Prompt lookup" draft=lookup tree=chain:8'"""
        )
    return given


class _Methods:
    """A method whose parts do not fit each other is skipped, unless it is the last one left."""

    def __init__(self, configs: Mapping[str, EngineConfig]) -> None:
        self.configs = configs
        self.skipped: dict[str, str] = {}

    def load(self) -> dict["EngineCore", str]:
        """Return each method's engine with its name. The target and each named draft are loaded only once."""
        from specrace.engine.core import EngineCore
        from specrace.speculation.drafters.registry import Keyword
        from specrace.speculation.rules.verifier import verifier_for
        from specrace.speculation.speculative_config import SpeculativeConfig
        from specrace.speculation.trees.shape_names import shape_for

        configs = {name: engine_options.with_user_code(config) for name, config in self.configs.items()}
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
        leader = min(configs.values(), key=lambda config: (config.draft != [Keyword.AUTO], config.rule != "race"))
        loaded = engine_options.load_models(leader, distinct)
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
            if len(self.skipped) + 1 == len(self.configs):
                raise
            self.skipped[name] = str(error)
            console.say(f"Skipping {name}: {error}")
