"""Random batches of trees, with rollbacks and forks between them."""

import random

from support.native import make_input


class Tracked:
    """A cache, and the text that leads to each of its slots."""

    def __init__(self, cache, texts=()):
        self.cache, self.texts = cache, list(texts)

    def draw(self, rng):
        """Note some new slots. Return their tokens and parents, and how far back a parent may lie."""
        tokens, parents, reach = [], [], rng.choice([1, 1, 3, 50])
        for _ in range(rng.choice([1, 2, 7, 20, 35])):
            size = len(self.texts)
            tokens.append(rng.randrange(64))
            parents.append(rng.randrange(max(0, size - reach, self.cache.min_slots - 1), size) if size else -1)
            self.texts.append([*(self.texts[parents[-1]] if size else []), tokens[-1]])
        return tokens, parents, reach

    def grow(self, rng):
        """Return a tree, or a chain of which a part is final. Only some of its rows get logits."""
        tokens, parents, reach = self.draw(rng)
        wanted = sorted(rng.sample(range(len(tokens)), min(len(tokens), rng.randrange(3))))
        return make_input(self.cache, tokens, parents, wanted, rng.randint(0, len(tokens)) if reach == 1 else 0)

    def keep(self, slot):
        self.cache.keep(slot)
        self.texts = [self.texts[slot][: end + 1] for end in range(len(self.texts[slot]))]

    def trim(self, num_slots):
        self.cache.trim(num_slots)
        del self.texts[num_slots:]


def random_batches(backend, seed):
    """Yield inputs, and for each the text that leads to each of its slots. The caller must run every batch."""
    rng, live = random.Random(seed), [Tracked(backend.new_cache())]
    while True:
        growing = rng.sample(live, rng.randint(1, len(live)))
        yield [each.grow(rng) for each in growing], [each.texts for each in growing]
        for _ in range(rng.randrange(4)):
            each, action = rng.choice(live), rng.choice(["keep", "keep", "keep", "trim", "fork"])
            size, least = len(each.texts), each.cache.min_slots
            if action == "keep" and size:
                each.keep(rng.randrange(max(0, size - 8, least - 1), size))
            elif action == "trim":
                each.trim(rng.choice([rng.randint(least, size), least, size, 0]))
            elif action == "fork":
                live = [*live[-2:], Tracked(each.cache.fork(), each.texts)]
