"""A rule, a shape and a drafter of one's own, each checked by `audit`. It needs the analysis extra.

python examples/own_rule.py
specrace audit --rule examples/own_rule.py:Lenient --tree examples/own_rule.py:COMB
"""

import sys
from collections.abc import Iterator, Sequence

import numpy as np

from specrace import Budget, Drafter, DraftRequest, Engine, Node, Rule, SamplingParams, TokenTree, audit

# Nodes are named by their ranks from the root. There are two guesses, and the first is continued in the same way.
COMB = [(1,), (2,), (1, 1), (1, 2), (1, 1, 1)]


class IndependentGuesses(Rule):
    """Rejection with guesses that may repeat, as in SpecInfer (Miao et al. 2023). It is exact."""

    with_replacement = True
    leniency = 1.0

    def verify(self, root: Node) -> Iterator[int]:
        node: Node | None = root
        while node is not None:
            token = self.next_token(node)
            yield token
            node = node.child(token)

    def next_token(self, node: Node) -> int:
        target = node.target
        for index, token in enumerate(node.guesses):
            draft = node.draft(index)
            if node.flip(self.leniency * target[token] / draft[token]):
                return token
            rest = np.maximum(target - draft, 0)
            target = rest / rest.sum() if rest.any() else target
        return node.choose(target)


class Lenient(IndependentGuesses):
    """Keeps more guesses than it may. It is faster, and wrong."""

    leniency = 10.0


class Echo(Drafter):
    """Guesses that whatever last followed the current token follows it again."""

    def propose(self, requests: Sequence[DraftRequest], budgets: Sequence[Budget]) -> list[TokenTree]:
        trees = [TokenTree(request.tokens[-1]) for request in requests]
        for request, tree in zip(requests, trees, strict=True):
            *earlier, last = request.tokens
            if places := [place for place, token in enumerate(earlier) if token == last]:
                tree.add_chain(request.tokens[places[-1] + 1 :])
        return trees


def main(
    target: str = "HuggingFaceTB/SmolLM2-360M-Instruct", draft: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
) -> None:
    prompts, params = ["Once upon a time", "The history of tea"], SamplingParams(temperature=1, seed=0, max_tokens=64)
    trials: list[tuple[str | Drafter, Rule]] = [
        (draft, IndependentGuesses()),
        (Echo(), IndependentGuesses()),
        (draft, Lenient()),
    ]
    for drafter, rule in trials:
        engine = Engine(target, drafter, rule=rule, tree=COMB)
        result = audit(engine, prompts, params, num_tokens=1024)
        verdict = "passed" if result.passed else "FAILED"
        print(f"{verdict}: {type(rule).__name__} with {engine.draft}, {result.num_accepted} tokens guessed")

    traced = engine.generate(prompts[0], SamplingParams(seed=0, max_tokens=12, trace=True))
    for each in traced.trace or []:
        print(f"at {each.position}, guesses {each.tokens[1:]} gave {each.output}")


if __name__ == "__main__":
    main(*sys.argv[1:])
