"""The results of `analyze` and `audit` as plain text."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from specrace.analysis import NamedPrompt
from specrace.entrypoints.cli.layout import grid, page, table

if TYPE_CHECKING:  # Some of these need the analysis extra.
    from specrace.analysis.analyze.findings import Analysis
    from specrace.analysis.audit.auditor import AuditResult, Fault

_FAULTS_SHOWN = 5


def analysis_summary(analysis: "Analysis") -> str:
    from specrace.analysis.analyze import tables

    text = page(grid(tables.facts(analysis)))
    for draft in analysis.drafts:
        text += "\n" + page(
            f"Draft {draft.name}, {tables.cost(draft)}",
            *([tables.WITHOUT_PROBABILITIES] if draft.kl_bits is None else []),
            table(*tables.first_guess(draft)),
            table(*tables.information(draft)),
            "Tokens per target call: measured (and predicted from R), with the Tunstall bound",
            *(table(*tables.tokens_per_call(draft, rule)) for rule in draft.rules),
            table(*tables.speed_ups(draft)),
        )
    return text + "\n" + page(analysis.recommendation)


def audit_summary(result: "AuditResult", prompts: Sequence[NamedPrompt], drafter: str) -> str:
    sample = f"{result.num_tokens} tokens in {result.num_texts} text(s), of which {result.num_accepted} were guessed"
    facts = {"Drafter": drafter, "Sample": sample + ("" if result.num_accepted else ", so this says little")}
    if result.forks is None:
        facts["Same text"] = "not checked: with sampling, this rule keeps only the distribution"
    else:
        facts["Same text"] = f"NO: {len(result.forks)} text(s) differ from plain ones" if result.forks else "yes"
        if result.rounding_forks:
            facts["Same text"] += f"; {len(result.rounding_forks)} differ only because of rounding in a close race"
    facts["Impossible tokens"] = str(len(result.impossible_tokens) or "none")
    if result.p_value is None:
        facts["Distribution"] = "not checked: greedy decoding has none"
    else:
        verdict = "fits" if result.p_value > result.false_alarm_rate else "DOES NOT FIT"
        facts["Distribution"] = (
            f"{verdict}: p = {result.p_value:.2g}, at a false-alarm rate of {result.false_alarm_rate:g}"
        )
        shares = [f"{fit.detectable_share:.1%} from {fit.rival}" for fit in result.fits if fit.detectable_share]
        facts["Power"] = "too low to find a fault; raise --tokens or the temperature"
        if shares:
            facts["Power"] = f"90% against a fault that takes this share of the tokens: {', or '.join(shares)}"
    faults = [*(result.forks or [])[:_FAULTS_SHOWN], *result.impossible_tokens[:_FAULTS_SHOWN]]
    lines = [_described(fault, prompts[fault.prompt_index]) for fault in faults]
    return page(grid(facts), *lines, "PASSED" if result.passed else "FAILED")


def _described(fault: "Fault", prompt: NamedPrompt) -> str:
    place = f"Prompt {prompt.id}, seed {fault.seed}, position {fault.position}: token {fault.token_id}"
    if fault.margin is None:
        return f"{place} cannot occur there"
    return f"{place}, where plain decoding's {fault.plain_token_id} leads by {fault.margin:.3g} logits"
