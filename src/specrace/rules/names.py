"""Rules by the names that users give them."""

from specrace.checks import refusal
from specrace.rules.block import Block
from specrace.rules.race import Race
from specrace.rules.rejection import Rejection
from specrace.rules.rule import Rule
from specrace.rules.sampled import SampledVerifier
from specrace.rules.spectr import SpecTr
from specrace.rules.verifier import Verifier

_RULES: dict[str, Rule] = {"rejection": Rejection(), "block": Block(), "spectr": SpecTr()}


def verifier_for(rule: object) -> Verifier:
    if isinstance(rule, Rule):
        return SampledVerifier(rule, type(rule).__name__)
    if not isinstance(rule, str) or rule not in (Race.name, *_RULES):
        raise refusal("rule", rule, f"one of {Race.name}, {', '.join(_RULES)}, or an instance of Rule")
    return SampledVerifier(_RULES[rule], rule) if rule in _RULES else Race()
