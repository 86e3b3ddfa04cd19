"""Guesses without a second model: from the text so far, earlier replies, the user's prediction and the target's habits.

Each source gives evidence for a few tokens, and `Odds` weighs it. When sampling, the noise of the coming race is known,
and a token with lucky noise is a better guess.
"""

import math
from typing import NamedTuple

from specrace.backends.base import Logits
from specrace.sampling.state import SamplingState
from specrace.speculation.drafters import clues
from specrace.speculation.drafters.drafter import DraftRequest
from specrace.speculation.drafters.followers import Followers, FollowerTable
from specrace.speculation.drafters.prediction import Place, indexed
from specrace.speculation.drafters.suffixes import MAX_LENGTH, SuffixIndex
from specrace.speculation.planner.odds import Evidence
from specrace.speculation.tree import TokenTree
from specrace.utils.isa import chosen_isa, sampler_kernels


class Spot(NamedTuple):
    """A point in a text, real or guessed."""

    ending: tuple[int, ...]
    position: int  # of the next token
    place: Place | None  # in the prediction


class Lookup:
    """What is kept from one request to the next."""

    def __init__(self, *, remembers: bool) -> None:
        self.remembers = remembers
        self.kernels = sampler_kernels(chosen_isa())
        self.clear()

    def clear(self) -> None:
        self.replies = SuffixIndex()
        self.followers = FollowerTable()

    def note_logits(self, request: DraftRequest, tree: TokenTree, target: Logits) -> None:
        if self.remembers:
            for node in reversed(range(len(tree))):  # the likelier nodes last, so that they are the ones to stay
                previous = tree.tokens[tree.parents[node]] if node else request.tokens[-2]
                self.followers.note(previous, tree.tokens[node], target, node)

    def note_reply(self, request: DraftRequest) -> None:
        if self.remembers:
            self.replies.add(request.tokens, request.num_prompt_tokens)


class RequestLookup:
    """The lookup of one request."""

    def __init__(self, shared: Lookup, request: DraftRequest) -> None:
        self._shared = shared
        self._own = SuffixIndex()
        # A preempted request starts again with output, and must find its place in the prediction as it did before.
        prompt = request.tokens[: request.num_prompt_tokens]
        self._own.add(prompt, 0)
        self._prediction = indexed(request.prediction) if request.prediction else None
        start = self._prediction.start if self._prediction else None
        self._end = Spot(prompt[-MAX_LENGTH:], len(prompt), start)

    def catch_up(self, tokens: tuple[int, ...]) -> Spot:
        """Read what is new, and return the spot at the end of the text."""
        self._own.add(tokens, self._end.position)
        for token in tokens[self._end.position :]:
            self._end = self.after(self._end, token)
        return self._end

    def after(self, spot: Spot, token: int) -> Spot:
        ending = (*spot.ending[1 - MAX_LENGTH :], token)
        place = self._prediction.advance(spot.place, ending) if self._prediction and spot.place else None
        return Spot(ending, spot.position + 1, place)

    def evidence(self, spot: Spot, draw: SamplingState) -> Evidence:
        evidence = self._matches(spot.ending)
        if self._prediction and spot.place and (token := self._prediction.next_token(spot.place)) is not None:
            run = math.log(min(spot.place.run, 48))
            evidence.setdefault(token, []).extend([(clues.PREDICTED, 1), (clues.PREDICTED_LENGTH, run)])

        if followers := self._shared.followers.after(spot.ending):
            for token, lead in zip(followers.tokens, self._leads(followers, spot.position, draw), strict=True):
                evidence.setdefault(token, []).extend([(clues.TABLE, 1), (clues.TABLE_LEAD, lead)])
        for own in evidence.values():
            own.append((clues.STRAY, 1))
        return evidence

    def _matches(self, ending: tuple[int, ...]) -> Evidence:
        evidence: Evidence = {}
        matches = [(match, 0) for match in self._own.matches(ending)]
        if self._shared.replies:
            matches += [(match, 1) for match in self._shared.replies.matches(ending)]
            matches.sort(key=lambda pair: -pair[0].length)
        for (length, token, repeats, occurrences), is_old in matches:
            if token not in evidence:
                evidence[token] = [
                    (clues.MATCH, 1),
                    (clues.MATCH_LENGTH, math.log(length)),
                    (clues.MATCH_REPEATS, math.log(min(repeats, 16))),
                    (clues.MATCH_RIVALS, math.log(min(occurrences / repeats, 16))),
                    (clues.MATCH_OUTRANKED, bool(evidence)),
                    (clues.MATCH_OLD, is_old),
                ]
        return evidence

    def _leads(self, followers: Followers, position: int, draw: SamplingState) -> list[float]:
        """Each follower's lead in the coming race, over the tokens that the table does not hold."""
        leads = clues.leads(followers.probabilities)
        if draw.sampling.greedy:
            return leads
        scale = min(draw.sampling.scale, 1.5)  # the table is too rough for a low temperature to make it sure
        noise = self._shared.kernels.gumbel_of(draw.noise.key, position, followers.tokens)
        return [lead * scale + luck for lead, luck in zip(leads, noise, strict=True)]
