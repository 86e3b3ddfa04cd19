"""Lossless speculative decoding: the drafter changes the speed, never the text.

The names below are the public interface. Every submodule, and every name with a leading underscore, is private and
may change in any release.
"""

from specrace.drafters.drafter import Budget, Drafter, DraftRequest
from specrace.engine import Engine
from specrace.errors import SpecraceError
from specrace.results import Chunk, Completion, Logprob, Stats
from specrace.sampling.params import SamplingParams
from specrace.trees.tree import TokenTree

__all__ = [
    "Budget",
    "Chunk",
    "Completion",
    "DraftRequest",
    "Drafter",
    "Engine",
    "Logprob",
    "SamplingParams",
    "SpecraceError",
    "Stats",
    "TokenTree",
]
