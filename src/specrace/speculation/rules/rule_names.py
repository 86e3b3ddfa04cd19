"""Rules by the names that users give them."""

from specrace.speculation.rules.block import Block
from specrace.speculation.rules.race import Race
from specrace.speculation.rules.rejection import Rejection
from specrace.speculation.rules.rule import Rule
from specrace.speculation.rules.spectr import SpecTr
from specrace.speculation.rules.verifier import RuleVerifier, Verifier
from specrace.utils.checks import invalid_value

_RULES: dict[str, Rule] = {"rejection": Rejection(), "block": Block(), "spectr": SpecTr()}


def verifier_for(rule: object) -> Verifier:
    if isinstance(rule, Race | RuleVerifier):  # Inside transformers' generate, a subclass applies the processors.
        return rule
    if isinstance(rule, Rule):
        return RuleVerifier(rule, type(rule).__name__, reads_draft_logits=True)
    if not isinstance(rule, str) or rule not in (Race.name, *_RULES):
        raise invalid_value("rule", rule, f"one of {Race.name}, {', '.join(_RULES)}, or an instance of Rule")
    return RuleVerifier(_RULES[rule], rule) if rule in _RULES else Race()
