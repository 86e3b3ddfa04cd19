"""Speculative decoding by exponential races, after Kobus & Gündüz 2025 (arXiv 2504.15475).

To sample, hold a race: each token arrives at an exponential random time divided by its probability, and the first to
arrive wins, which it does with just that probability. The draft model races on the same random times as the target,
so its front runners are good guesses at the target's winner. Here the times depend only on the seed and the position
(as in Daliri et al. 2024), so the draft decides how many tokens a target call yields, and never which.

Run: python examples/exponential_races.py
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

Text = tuple[int, ...]
Model = Callable[[Text], NDArray[np.float64]]  # It maps the tokens so far to the next token's probabilities.


def race(probs: NDArray[np.float64], seed: int, position: int) -> list[int]:
    """Return the tokens in order of arrival. Those with no probability never arrive."""
    noise = np.random.default_rng([seed, position]).exponential(size=len(probs))
    return sorted(np.flatnonzero(probs).tolist(), key=lambda token: noise[token] / probs[token])


def generate_plainly(target: Model, prompt: Text, num_tokens: int, seed: int) -> Text:
    text = prompt
    for _ in range(num_tokens):
        text += (race(target(text), seed, len(text))[0],)
    return text[len(prompt) :]


def grow_tree(draft: Model, text: Text, widths: list[int], seed: int) -> list[Text]:
    """Return `text` and its guessed continuations. The first `widths[d]` arrivals are the children at depth d."""
    tree, leaves = [text], [text]
    for width in widths:
        leaves = [(*leaf, token) for leaf in leaves for token in race(draft(leaf), seed, len(leaf))[:width]]
        tree += leaves
    return tree


def speculate(target: Model, draft: Model, text: Text, widths: list[int], seed: int) -> Text:
    """Run one round. Return `text` with at least one more token, for one call of the target."""
    # A transformer scores the whole tree in one pass, each node attending to its ancestors.
    scored = {node: target(node) for node in grow_tree(draft, text, widths, seed)}
    # This is plain sampling, for as long as it stays in the tree. The winner that leaves the tree counts too:
    # drawing again after a miss would favour the tokens that the draft guesses well.
    while text in scored:
        text += (race(scored[text], seed, len(text))[0],)
    return text


def generate(
    target: Model, draft: Model, prompt: Text, num_tokens: int, widths: list[int], seed: int
) -> tuple[Text, int]:
    """Return the new tokens, and how many calls of the target they took."""
    text, num_calls = prompt, 0
    while len(text) < len(prompt) + num_tokens:
        text = speculate(target, draft, text, widths, seed)
        num_calls += 1
    return text[len(prompt) :][:num_tokens], num_calls


def markov(table: list[list[float]]) -> Model:
    """A toy model that looks only at the last token, which picks a row of the table."""
    rows = np.array(table)
    return lambda text: rows[text[-1]]


def main() -> None:
    target = markov([[0.1, 0.7, 0.2], [0.2, 0.1, 0.7], [0.6, 0.3, 0.1]])
    good = markov([[0.2, 0.5, 0.3], [0.3, 0.2, 0.5], [0.4, 0.4, 0.2]])
    bad = markov([[0.9, 0.0, 0.1], [0.1, 0.9, 0.0], [0.0, 0.1, 0.9]])
    prompt, num_tokens, seed = (0,), 48, 1

    print("draft  shape  target calls  text")
    print(f"none   none   {num_tokens:12} ", "".join(map(str, generate_plainly(target, prompt, num_tokens, seed))))
    for name, draft in {"good": good, "bad": bad}.items():
        for shape, widths in {"chain": [1, 1, 1], "tree": [2, 2, 1]}.items():
            tokens, num_calls = generate(target, draft, prompt, num_tokens, widths, seed)
            print(f"{name:5}  {shape:5}  {num_calls:12} ", "".join(map(str, tokens)))


if __name__ == "__main__":
    main()
