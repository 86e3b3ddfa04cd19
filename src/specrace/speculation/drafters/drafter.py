"""What a drafter is. It only suggests: stops, limits and the output belong to the engine."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from specrace.backends.base import Logits
from specrace.sampling.state import SamplingState
from specrace.speculation.rules.verifier import Verifier
from specrace.speculation.tree import TokenTree
from specrace.speculation.trees.shape import Shape


@dataclass(frozen=True)
class DraftRequest:
    """A request as it stands at one moment. Only the engine makes these, and budgets."""

    id: int  # the same throughout the request
    tokens: tuple[int, ...]  # the prompt, and the output so far
    num_prompt_tokens: int
    prediction: tuple[int, ...]  # what the user expects the output to be; often empty
    _draw: SamplingState  # of the next token
    _verifier: Verifier


@dataclass(frozen=True)
class Budget:
    """The engine drops any guesses beyond it: first those that are too deep, then the latest."""

    max_guesses: int
    max_depth: int
    _shape: Shape


class Drafter(ABC):
    """Subclass this to supply guesses of your own. Only `propose` is required."""

    def start(self, request: DraftRequest) -> None:  # noqa: B027
        """A request begins."""

    @abstractmethod
    def propose(self, requests: Sequence[DraftRequest], budgets: Sequence[Budget]) -> Sequence[TokenTree]:
        """A tree for each request, rooted at its last token. Rounds without a draft may have passed since the last."""

    def commit(self, request: DraftRequest) -> None:  # noqa: B027
        """The tokens of the round that was just drafted have been added to the request."""

    def finish(self, request: DraftRequest) -> None:  # noqa: B027
        """A request has ended, failed or been abandoned."""

    def clear_cache(self) -> None:  # noqa: B027
        """Forget what was kept from finished requests."""

    def _read(self, request: DraftRequest, num_tokens: int) -> None:  # noqa: B027
        """The target is reading this much of the request's text."""

    def _limit_prefix_cache(self, num_tokens: int) -> None:  # noqa: B027
        """Keep the keys and values of no more tokens of finished requests."""

    def _observe(self, request: DraftRequest, tree: TokenTree, target: Logits) -> None:  # noqa: B027
        """The target has scored this tree."""

    def _explain(self) -> str:
        """What the drafter has decided for itself, if anything."""
        return ""
