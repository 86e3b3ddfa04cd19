"""Models that look their logits up in a table, behind the back-end contract."""

import numpy as np

from specrace.backends.base import ForwardOutput
from specrace.sampling.host_logits import HostLogits
from specrace.utils.isa import chosen_isa, sampler_kernels


class TableCache:
    """Each slot holds the whole text that leads to it, so a wrong parent or a wrong rollback changes the logits."""

    def __init__(self, texts=()):
        self.texts = list(texts)
        self._path_length = 0  # The first slots hold one path, which `keep` need not build again.

    def __len__(self):
        return len(self.texts)

    def keep(self, slot):
        text, start = self.texts[slot], self._path_length
        if not 0 < start <= len(text) or self.texts[start - 1] != text[:start]:
            start = 0
        self.texts[start:] = [text[:length] for length in range(start + 1, len(text) + 1)]
        self._path_length = len(text)

    def trim(self, num_slots):
        assert num_slots <= len(self.texts)
        del self.texts[num_slots:]
        self._path_length = min(self._path_length, num_slots)

    def fork(self):
        return TableCache(self.texts)


class TableBackend:
    drafts = "trees"
    rounding = weight_bytes = 0
    cache_bytes_per_token = 1

    def __init__(self, logits_after, max_positions=4096):
        """`logits_after` maps a tuple of tokens to a row of logits."""
        self.logits_after = logits_after
        self.vocab_size = len(logits_after((0,)))
        self.max_positions = max_positions
        self.rows_per_call = []
        self._kernels = sampler_kernels(chosen_isa())

    def new_cache(self):
        return TableCache()

    def forward(self, feeds, vocab_size=None, *, taps=()):
        self.rows_per_call.append(sum(len(feed.tokens) for feed in feeds))
        results = []
        for cache, tokens, parents, wanted in feeds:
            start = len(cache)
            for token, parent in zip(tokens, parents, strict=True):
                assert 0 <= token < self.vocab_size
                cache.texts.append((*(cache.texts[parent] if cache.texts else ()), token))
                assert len(cache.texts[-1]) <= self.max_positions
            rows = np.array([self.logits_after(cache.texts[start + index]) for index in wanted], np.float32)
            results.append(ForwardOutput(HostLogits(rows.reshape(-1, self.vocab_size)[:, :vocab_size], self._kernels)))
        return results


def random_table(vocab_size, seed, spread=1.0, like=None):
    """Logits that depend on the last two tokens. With `like`, they are that table's plus noise."""
    table = spread * np.random.default_rng(seed).normal(size=(vocab_size,) * 3)
    return lambda text: table[text[-2] if len(text) > 1 else 0, text[-1]] + (like(text) if like else 0)
