"""An analysis in words and tables. The terminal and the HTML page show the same ones."""

import math
from typing import NamedTuple

from specrace.analysis.analyze.findings import Analysis, DraftFindings
from specrace.analysis.intervals import Estimate

_SIZES_SHOWN = (1, 2, 4, 8, 16, 32, 64, 128)
HOW_TO_READ = (
    "Accepted is how often the first guess is right, and cost is the time for that guess over that of a target call. "
    "The speed-up is estimated for this machine with the best fixed tree. The default, --tree auto, needs no tuning "
    "and adds lookup to a model or a head, so it can do better."
)
WITHOUT_PROBABILITIES = "Rejection, KL, the bounds on the first guess and the code need a draft model's probabilities."


class Table(NamedTuple):
    headers: list[str]
    rows: list[list[str]]


def facts(analysis: Analysis) -> dict[str, str]:
    sampling = analysis.settings["sampling"]
    settings = ", ".join(f"{name} {sampling[name]}" for name in ("temperature", "top_k", "top_p", "min_p", "seed"))
    margins = analysis.warning or "Margins are 95% intervals over texts, left out where they pass what is possible."
    return {
        "Target": f"{analysis.model}, {analysis.drafts[0].times_s.target_call[1] * 1e3:.3g} ms a call",
        "Weights": "the target's are {weights}, and the drafts' {draft_weights}".format_map(analysis.settings)
        + " (self is q4)" * any(draft.name == "self" for draft in analysis.drafts),
        "Settings": settings,
        "Sample": f"{analysis.num_tokens} tokens in {analysis.num_texts} text(s). {margins}",
        "Machine": str(analysis.machine),
    }


def side_by_side(analysis: Analysis) -> Table:
    rows = []
    for draft in analysis.ranking:
        best, times, accepted = draft.choice(), draft.times_s, draft.rules["race"].first_guess.value
        cost = (times.draft_round + times.draft_call[1]) / times.target_call[1]
        figures = f"{accepted:.0%}", f"{cost:.1%}", best.tree, f"{best.tokens_per_call.value:.2f}"
        rows.append([draft.name, *figures, best.speed_up.shown()])
    return Table(["Drafter", "Accepted", "Cost", "Best tree", "Tokens a call", "Speed-up"], rows)


def first_guess(draft: DraftFindings) -> Table:
    distance, rejection = draft.total_variation, draft.rules.get("rejection")
    figures = {
        "Lower bound for races, D_HM": draft.harmonic_mean_bound,
        "Race, by the exact formula": draft.race_formula,
        "Race, measured": draft.rules["race"].first_guess,
        "Rejection, measured": rejection.first_guess if rejection else None,
        "Upper bound for any rule, 1 - TV": Estimate(1 - distance.value, distance.margin) if distance else None,
    }
    rows = [[name, figure.shown(3)] for name, figure in figures.items() if figure]
    return Table(["The first guess", "is accepted"], rows)


def information(draft: DraftFindings) -> Table:
    rejection, code_bits, bound_bits = draft.rules.get("rejection"), draft.code_bits, draft.rank_entropy_bound_bits
    figures = {
        "The target's entropy": draft.target_entropy_bits,
        "KL(target, draft)": draft.kl_bits,
        "H[R], rejection": rejection.rank_entropy_bits if rejection else None,
        "H[R], race": draft.rules["race"].rank_entropy_bits,
        "The text, coded as race ranks": None if code_bits is None else Estimate(code_bits, None),
        "Upper bound on a race's H[R]": None if bound_bits is None else Estimate(bound_bits, None),
    }
    rows = [[name, figure.shown()] for name, figure in figures.items() if figure]
    if draft.kl_bits and math.isinf(draft.kl_bits.value):
        rows.append(["(The draft's truncation cuts tokens that the target keeps.)", ""])
    return Table(["Information", "bits a token"], rows)


def tokens_per_call(draft: DraftFindings, rule: str) -> Table:
    found = draft.rules[rule]
    rows = []
    for index, limit in enumerate(found.limits):
        if limit.k in _SIZES_SHOWN or limit.k == len(found.limits):
            points = [points[index] for points in found.shapes.values()]
            cells = [
                point.measured.shown() + (f" ({point.predicted.value:.2f})" if point.predicted else "")
                for point in points
            ]
            limits = [Estimate(bound, None).shown() for bound in (limit.tunstall_bound, limit.asymptote)]
            rows.append([f"k = {limit.k}", *cells, *limits])
    return Table([rule, *found.shapes, "bound", "asymptote"], rows)


def speed_ups(draft: DraftFindings) -> Table:
    choices = map(draft.choice, draft.rules)
    rows = [[best.rule, best.tree, best.tokens_per_call.shown(), best.speed_up.shown()] for best in choices]
    return Table(["Rule", "Best tree", "Tokens a call", "Predicted speed-up"], rows)
