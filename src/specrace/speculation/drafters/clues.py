"""The kinds of evidence that speak for a candidate, and what each is worth before anything has been learnt."""

import math
from collections.abc import Sequence

from specrace.speculation.planner.odds import Odds

(
    MODEL,  # the draft model proposes it
    MODEL_LEAD,  # the log of its odds there, against all tokens that were not proposed
    TABLE,  # the target has lately rated it highly after the same token or two
    TABLE_LEAD,  # the log of its odds there, in the coming race
    MATCH,  # it followed an earlier occurrence of the text's ending
    MATCH_LENGTH,  # the log of that ending's length
    MATCH_REPEATS,  # the log of how many times in a row it followed
    MATCH_RIVALS,  # the log of how many more times the ending occurred
    MATCH_OUTRANKED,  # a longer ending says otherwise
    MATCH_OLD,  # the occurrence was in an earlier reply
    PREDICTED,  # it comes next in the user's prediction
    PREDICTED_LENGTH,  # the log of how long the text has followed that
    STRAY,  # any candidate that the draft model does not propose
    FORCED,  # the grammar allows no other token
    FORCED_TEXT,  # it spells what the grammar dictates, as other tokens could
) = range(15)

# Weights in the order above, rounded from what was learnt with SmolLM2-1.7B and the 135M. The last two are set.
_WITHOUT_MODEL = [0, 0, -0.7, 0.3, 0, 1.4, 0.9, -1.1, -0.8, -0.5, 0.5, 1.4, -1.1, 6, 1.5]
_WITH_MODEL = [0.1, 0.85, 0.5, 0.3, 0.1, 0.45, 0, -0.6, -0.1, 0, 1.0, 1.0, -2.6, 6, 0.5]
_SPREADS = [0.7, 0.2, 0.4, 0.25, 0.4, 0.2, 0.2, 0.2, 0.3, 0.3, 0.7, 0.3, 0.7, 0.5, 0.7]


def fresh_odds(*, with_model: bool) -> Odds:
    return Odds(list(zip(_WITH_MODEL if with_model else _WITHOUT_MODEL, _SPREADS, strict=True)))


def leads(chances: Sequence[float]) -> list[float]:
    """The log of each chance over the chance of all the rest. With a weight of 1, `Odds` gives the chances back."""
    rest = max(1 - sum(chances), 1e-4)
    return [math.log(max(chance, 1e-7) / rest) for chance in chances]
