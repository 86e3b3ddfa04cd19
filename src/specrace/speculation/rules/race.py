"""Exponential races (Kobus & Gündüz 2025; the Gumbel coupling of Daliri, Musco & Suresh 2024).

Every token has an exponential clock, and runs at the speed of its probability. The first to finish is a sample. This
is the Gumbel-max trick. The drafter runs the same race with its own probabilities, and guesses the first few to finish.
The output is the target's winner whatever was guessed; a right guess only means that the next race's logits are there.
"""

from collections.abc import Iterator

from specrace.backends.base import Logits
from specrace.sampling.state import SamplingState
from specrace.speculation.rules.verifier import Candidates
from specrace.speculation.tree import TokenTree


class Race:
    name = "race"
    keeps_text = True
    chains_only = with_replacement = lossy = reads_draft_logits = False

    def candidates(
        self, draft: Logits, row: int, state: SamplingState, node: int, count: int, *, with_chances: bool
    ) -> Candidates:
        if not with_chances:
            return Candidates(*draft.gumbel_top_k(row, state, count))
        # A wide lead in the draft's race is likely to survive in the target's, so the chances come from the scores.
        state = state._replace(settings=state.settings.for_drafting)
        return Candidates(*draft.gumbel_top_k(row, state, count, inverse_temperature=1))

    def verify(self, tree: TokenTree, target: Logits, state: SamplingState) -> Iterator[tuple[int, int]]:
        node: int | None = 0
        while node is not None:
            winner = self.winner(target, node, state)
            yield node, winner
            node, state = tree.children[node].get(winner), state.after([winner])

    def winner(self, target: Logits, row: int, state: SamplingState) -> int:
        return target.race(row, state)
