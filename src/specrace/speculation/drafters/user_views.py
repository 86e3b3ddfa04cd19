"""What a user's `Drafter` sees of a request, and of the target's forward passes."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from specrace.errors import SpecraceError
from specrace.sampling.noise import Noise
from specrace.sampling.state import SamplingSettings
from specrace.speculation.drafters.source import RequestView, TargetStep
from specrace.speculation.tree import TokenTree
from specrace.speculation.user_logits import checked_logits
from specrace.utils.checks import check_int


@dataclass(frozen=True)
class DraftRequest:
    """A snapshot of a request, which the engine makes for each call of a `Drafter`. It stays valid afterwards."""

    id: int  # It is the same throughout the request.
    tokens: tuple[int, ...]  # This is the prompt, and the output so far.
    num_prompt_tokens: int
    prediction: tuple[int, ...]  # The user expects this output. It is often empty.

    def race(self, logits: ArrayLike, path: Sequence[int] = (), count: int = 1) -> dict[int, float]:
        """Run the race for the token after `tokens` and `path`, with the noise and settings that the target will use.

        Return up to `count` tokens in the order in which they finish, each with its chance of winning the target's
        race too. A grammar is not applied. Any thread may call this.
        """
        settings: SamplingSettings | None = vars(self).get("_settings")
        if settings is None:
            raise SpecraceError("this DraftRequest has no noise; call race() on one that the engine made")
        row = checked_logits(logits, "race()")
        count = min(check_int("count", count, 1), len(row.row(0)))
        state = settings.state_after(self.tokens[self.num_prompt_tokens :])
        state = state.after([check_int("a token of path", token, 0) for token in path])
        state = state._replace(noise=Noise(state.noise.key))  # The engine's thread owns the request's cache of noise.
        tokens, chances = row.gumbel_top_k(0, state, count, inverse_temperature=1)
        return {token: min(chance, 1.0) for token, chance in zip(tokens, chances, strict=True)}


def public_request(view: RequestView) -> DraftRequest:
    request = DraftRequest(view.id, view.tokens, view.num_prompt_tokens, view.prediction)
    vars(request)["_settings"] = view.sampling_state.settings  # It is no field, so that `asdict` gives plain data.
    return request


class TargetOutput:
    """What the target computed for one request in one forward pass. Only the engine makes these.

    It is valid only while `Drafter.observe_target` runs, but whatever it gives out is the drafter's to keep.
    """

    def __init__(self, step: TargetStep) -> None:
        self._live_step: TargetStep | None = step
        self.start = step.start  # This is the position of the tree's root in the text.

    @functools.cached_property
    def tree(self) -> TokenTree:
        """These tokens went in: the text's last token and the guesses that were verified, or a chunk of the prompt."""
        step = self._step
        if step.tree is not None:
            return step.tree._subtree(range(1, len(step.tree)))
        tree = TokenTree(step.tokens[0])
        tree.add_chain(step.tokens[1:])
        return tree

    @property
    def kept(self) -> list[int]:
        """These nodes are now the text from `start` on."""
        return self._step.kept_rows

    @functools.cached_property
    def hidden(self) -> NDArray[np.float32]:
        """This is [node, layer, hidden_size], for the drafter's `target_layers`."""
        if (states := self._step.output.hidden) is None:
            raise SpecraceError("the drafter read hidden states, but asked for none; set its target_layers")
        return np.asarray(states if isinstance(states, np.ndarray) else states.float().cpu(), np.float32)

    def logits(self, node: int) -> NDArray[np.float32] | None:
        """Return the raw logits for the token after a node, accepted or not. A chunk of the prompt has none."""
        step = self._step
        node = check_int("node", node, 0, len(step.tokens) - 1)
        return None if step.tree is None else step.output.logits.row(node).copy()

    @property
    def _step(self) -> TargetStep:
        if self._live_step is None:
            raise SpecraceError("a TargetOutput was read after observe_target() returned; keep its arrays instead")
        return self._live_step
