"""What a grammar adds to lookup's evidence. Text that it dictates is a free guess, and is verified like any other."""

from specrace.sampling.grammar import GrammarError
from specrace.sampling.state import SamplingState
from specrace.speculation.drafters import clues
from specrace.speculation.planner.odds import Evidence


def within_grammar(evidence: Evidence, draw: SamplingState) -> Evidence:
    assert draw.grammar is not None
    try:
        legal, forced = draw.grammar.sift(draw.output, draw.path, evidence)
    except GrammarError:
        return {}  # if the text gets here, verification will say so
    kept = {token: evidence[token] for token in legal}
    if forced is not None:
        kept.setdefault(forced.token, []).append((clues.FORCED if forced.is_certain else clues.FORCED_TEXT, 1))
    return kept
