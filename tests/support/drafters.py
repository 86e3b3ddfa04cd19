"""Scripted drafters."""

import random

from specrace import Drafter, TokenTree


class Oracle(Drafter):
    """Proposes a known output, with a wrong token at the given indexes of it."""

    def __init__(self, output, wrong_at=()):
        self.output = [(token + 1) % 64 if index in wrong_at else token for index, token in enumerate(output)]

    def propose(self, requests, budgets):
        trees = [TokenTree(request.tokens[-1]) for request in requests]
        for request, tree in zip(requests, trees, strict=True):
            tree.add_chain(self.output[len(request.tokens) - request.num_prompt_tokens :])
        return trees


class Rubbish(Drafter):
    """Random trees that ignore the budget, with a wrong root and with tokens that do not exist."""

    def __init__(self, vocab_size=64):
        self.random = random.Random(0)
        self.tokens = [*range(vocab_size), -1, vocab_size, 2**40]

    def propose(self, requests, budgets):
        trees = [TokenTree(self.random.choice(self.tokens)) for _ in requests]
        for tree in trees:
            for _ in range(self.random.randrange(40)):
                tree.add(self.random.randrange(len(tree)), self.random.choice(self.tokens))
        return trees
