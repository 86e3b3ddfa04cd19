"""Models that look their logits up in a table, behind the back-end contract."""

import numpy as np

from specrace.backends.base import CacheSize, ForwardOutput
from specrace.sampling.host_logits import HostLogits
from specrace.utils.isa import chosen_isa, sampler_kernels


class TableCache:
    """Each slot holds the whole text that leads to it, so a wrong parent or a wrong rollback changes the logits."""

    min_slots = 0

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
    draft_support = "trees"
    logit_tolerance = weight_bytes = 0
    arithmetic_version = None
    num_layers, hidden_size = 2, 3
    cache_size = CacheSize(1)

    def __init__(self, logits_after, max_positions=4096):
        """`logits_after` maps a tuple of tokens to a row of logits."""
        self.logits_after = logits_after
        self.vocab_size = len(logits_after((0,)))
        self.max_positions = max_positions
        self.rows_per_call = []
        self._kernels = sampler_kernels(chosen_isa())

    def relative_weight_reads(self, num_rows):
        return 1

    def new_cache(self):
        return TableCache()

    def forward(self, inputs, vocab_size=None, *, taps=()):
        if not all(0 <= tap <= self.num_layers for tap in taps):
            raise ValueError("a tap must be from 0 to the number of layers")
        self.rows_per_call.append(sum(len(given.tokens) for given in inputs))
        results = []
        for cache, tokens, parents, logits_indices, _ in inputs:
            start = len(cache)
            for token, parent in zip(tokens, parents, strict=True):
                assert 0 <= token < self.vocab_size
                cache.texts.append((*(cache.texts[parent] if cache.texts else ()), token))
                assert len(cache.texts[-1]) <= self.max_positions
            rows = np.array([self.logits_after(cache.texts[start + index]) for index in logits_indices], np.float32)
            logits = HostLogits(rows.reshape(-1, self.vocab_size)[:, :vocab_size], self._kernels)
            hidden = np.array([table_hidden_states(text)[list(taps)] for text in cache.texts[start:]]) if taps else None
            results.append(ForwardOutput(logits, hidden))
        return results


def table_hidden_states(text):
    """Return [tap, hidden_size] for the last token of a text. The values depend on the tap and on the whole text."""
    return np.array([[tap, len(text), hash(tuple(text)) % 1009] for tap in range(3)], np.float32)


def random_table(vocab_size, seed, spread=1.0, like=None):
    """Return logits that depend on the last two tokens. With `like`, they are that table's plus noise."""
    table = spread * np.random.default_rng(seed).normal(size=(vocab_size,) * 3)
    return lambda text: table[text[-2] if len(text) > 1 else 0, text[-1]] + (like(text) if like else 0)
