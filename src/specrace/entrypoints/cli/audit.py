"""`specrace audit`: is it lossless on my model?"""

from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from specrace.analysis import NamedPrompt
from specrace.entrypoints.cli import interrupts, notices, output
from specrace.entrypoints.cli.engine_options import EngineOptions, tokenizer_of
from specrace.entrypoints.cli.option_groups import switch
from specrace.entrypoints.cli.prompt_set import PromptSet
from specrace.entrypoints.cli.sampling_options import SamplingOptions
from specrace.entrypoints.cli.template_options import TemplateOptions
from specrace.errors import errors_about
from specrace.utils.checks import check_float, check_int
from specrace.utils.extras import require_extra

if TYPE_CHECKING:
    from specrace.analysis.audit.auditor import AuditResult, Fault

FORMAT_VERSION = 1
FAILED = 3  # the exit status, which no error shares
_FAULTS_SHOWN = 5


def audit(
    *,
    prompt_set: PromptSet,
    tokens: Annotated[
        int, typer.Option(metavar="N", help="How many tokens to check. More find smaller faults.")
    ] = 2048,
    false_alarm_rate: Annotated[float, typer.Option(metavar="X", help="How often a sound engine may fail.")] = 0.001,
    as_json: Annotated[bool, switch("--json", "Print one JSON object instead of the summary.")] = False,
    template: TemplateOptions,
    engine_options: EngineOptions,
    sampling: SamplingOptions,
) -> None:
    """Check that speculation changes neither the text nor its distribution. A failure exits with 3.

    Unless they are given, --max-tokens is 128 and --seed 0.
    """
    require_extra("audit", "scipy")
    with interrupts.exiting_at_once():
        from specrace.analysis.audit import auditor
        from specrace.entrypoints.cli.progress import step_progress

    check_int("--tokens", tokens, 2)
    check_float("--false-alarm-rate", false_alarm_rate, *auditor.FALSE_ALARM_RATES)
    params = sampling.params_for_many(seed=0)
    variables, opening, named = template.variables(), template.opening_messages(), prompt_set.read(template)
    prompts = [prompt_set.as_prompt(opening, each.text) for each in named]

    engine = engine_options.load()
    if not prompt_set.raw:
        template.check_against(tokenizer_of(engine))
    from specrace.engine.api import core_of

    for each, prompt in zip(named, prompts, strict=True):
        with errors_about(f"prompt {each.id}"):
            core_of(engine).make_request(prompt, params, variables)
    with notices.holding_log(), step_progress(tokens) as advance:
        result = auditor.audit(
            engine,
            prompts,
            params,
            num_tokens=tokens,
            false_alarm_rate=false_alarm_rate,
            chat_template_kwargs=variables,
            progress=lambda count: advance("tokens written and read back", count),
        )
    if as_json:
        output.write_json({"format_version": FORMAT_VERSION, **asdict(result)})
    else:
        output.write(
            _summary(result, named, f"{engine.draft} (rule {engine_options.rule}, tree {engine_options.tree})")
        )
    if not result.passed:
        raise typer.Exit(FAILED)


def _summary(result: "AuditResult", prompts: Sequence[NamedPrompt], drafter: str) -> str:
    from specrace.entrypoints.cli import layout

    sample = f"{result.num_tokens} tokens in {result.num_texts} text(s), of which {result.num_accepted} were guessed"
    facts = {"Drafter": drafter, "Sample": sample + ("" if result.num_accepted else ", so this says little")}
    if result.forks is None:
        facts["Same text"] = "not checked: with sampling, this rule keeps only the distribution"
    else:
        facts["Same text"] = f"NO: {len(result.forks)} text(s) part from plain decoding's" if result.forks else "yes"
        if result.rounding_forks:
            facts["Same text"] += f"; {len(result.rounding_forks)} part in a race that is within rounding"
    facts["Impossible tokens"] = str(len(result.impossible_tokens) or "none")
    if result.p_value is None:
        facts["Distribution"] = "not checked: greedy decoding has none"
    else:
        verdict = "fits" if result.p_value > result.false_alarm_rate else "DOES NOT FIT"
        facts["Distribution"] = (
            f"{verdict}: p = {result.p_value:.2g}, at a false-alarm rate of {result.false_alarm_rate:g}"
        )
        shares = [f"{fit.detectable_share:.1%} from {fit.rival}" for fit in result.fits if fit.detectable_share]
        facts["Power"] = "too little to speak of; raise --tokens or the temperature"
        if shares:
            facts["Power"] = f"90% against a fault that takes this share of the tokens: {', or '.join(shares)}"
    faults = [*(result.forks or [])[:_FAULTS_SHOWN], *result.impossible_tokens[:_FAULTS_SHOWN]]
    lines = [_described(fault, prompts[fault.prompt_index]) for fault in faults]
    return layout.page(layout.facts(facts), *lines, "PASSED" if result.passed else "FAILED")


def _described(fault: "Fault", prompt: NamedPrompt) -> str:
    place = f"Prompt {prompt.id}, seed {fault.seed}, position {fault.position}: token {fault.token_id}"
    if fault.margin is None:
        return f"{place} cannot occur there"
    return f"{place}, where plain decoding's {fault.plain_token_id} leads by {fault.margin:.3g} logits"
