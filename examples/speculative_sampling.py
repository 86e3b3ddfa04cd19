"""Speculative sampling, after Algorithm 2 of Chen et al. 2023 (arXiv 2302.01318).

A cheap draft model guesses a few tokens, and the target model scores all the guesses in one call. The draft proposes
some tokens more often than the target would, so those are sometimes rejected; each rejection is then spent on a token
that the draft proposes too seldom. The two corrections cancel, and the text has exactly the target's distribution.

Run: python examples/speculative_sampling.py
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

Probs = NDArray[np.float64]
Model = Callable[[list[int]], Probs]  # It maps the tokens so far to the next token's probabilities.


def sample(weights: Probs, rng: np.random.Generator) -> int:
    return int(rng.choice(len(weights), p=weights / weights.sum()))


def speculate(target: Model, draft: Model, text: list[int], num_guesses: int, rng: np.random.Generator) -> list[int]:
    """Run one round. Return between 1 and `num_guesses + 1` new tokens, for one call of the target."""
    guesses: list[int] = []
    draft_probs: list[Probs] = []
    for _ in range(num_guesses):
        draft_probs.append(draft(text + guesses))
        guesses.append(sample(draft_probs[-1], rng))

    # A transformer gives all of these in one pass, for little more than the price of one.
    target_probs = [target(text + guesses[:i]) for i in range(num_guesses + 1)]

    for i, guess in enumerate(guesses):
        # A token is guessed and kept with probability min(target, draft) ...
        if rng.random() >= target_probs[i][guess] / draft_probs[i][guess]:
            # ... which leaves it short by this much. Later guesses built on the rejected one, so they go too.
            shortfall = np.maximum(target_probs[i] - draft_probs[i], 0)
            return [*guesses[:i], sample(shortfall, rng)]

    # The target has already scored the position after the last guess, so one more token is free.
    return [*guesses, sample(target_probs[-1], rng)]


def generate(
    target: Model, draft: Model, prompt: list[int], num_tokens: int, num_guesses: int, rng: np.random.Generator
) -> tuple[list[int], int]:
    """Return the new tokens, and how many calls of the target they took. With no guesses, this is plain sampling."""
    tokens: list[int] = []
    num_calls = 0
    while len(tokens) < num_tokens:
        tokens += speculate(target, draft, prompt + tokens, num_guesses, rng)
        num_calls += 1
    return tokens[:num_tokens], num_calls


def markov(table: list[list[float]]) -> Model:
    """A toy model that looks only at the last token, which picks a row of the table."""
    rows = np.array(table)
    return lambda text: rows[text[-1]]


def main() -> None:
    target = markov([[0.1, 0.7, 0.2], [0.2, 0.1, 0.7], [0.6, 0.3, 0.1]])
    draft = markov([[0.2, 0.5, 0.3], [0.3, 0.2, 0.5], [0.4, 0.4, 0.2]])
    rng = np.random.default_rng(0)

    print(f"After token 0 the target wants {target([0])} and the draft wants {draft([0])}.")
    print("guesses  tokens per call  what followed token 0")
    for num_guesses in (0, 1, 2, 4, 8):
        tokens, num_calls = generate(target, draft, [0], 5000, num_guesses, rng)
        text = np.array(tokens)
        counts = np.bincount(text[1:][text[:-1] == 0])
        print(f"{num_guesses:7}  {len(tokens) / num_calls:15.2f}  {np.round(counts / counts.sum(), 2)}")


if __name__ == "__main__":
    main()
