"""Lossless speculative decoding: the drafter changes the speed, never the text.

The names below are the public interface. Every submodule, and every name with a leading underscore, is private and
may change in any release.
"""

import importlib
from typing import TYPE_CHECKING

# Names load on first use, so that the command line can answer --help, and catch Ctrl-C, before NumPy is imported.
_HOMES = {
    "AuditResult": "analysis.audit.auditor",
    "Budget": "speculation.drafters.user_drafter",
    "Chunk": "outputs",
    "Completion": "outputs",
    "DraftRequest": "speculation.drafters.user_drafter",
    "Drafter": "speculation.drafters.user_drafter",
    "Engine": "engine.api",
    "Logprob": "outputs",
    "Node": "speculation.rules.rule",
    "Rule": "speculation.rules.rule",
    "SamplingParams": "sampling.params",
    "SpecraceError": "errors",
    "Speculative": "entrypoints.generate.speculative",
    "Stats": "outputs",
    "TargetOutput": "speculation.drafters.user_drafter",
    "TokenTree": "speculation.tree",
    "ToolCall": "outputs",
    "TracedRound": "outputs",
    "audit": "analysis.audit.auditor",
}

if TYPE_CHECKING:
    from specrace.analysis.audit.auditor import AuditResult, audit
    from specrace.engine.api import Engine
    from specrace.entrypoints.generate.speculative import Speculative
    from specrace.errors import SpecraceError
    from specrace.outputs import Chunk, Completion, Logprob, Stats, ToolCall, TracedRound
    from specrace.sampling.params import SamplingParams
    from specrace.speculation.drafters.user_drafter import Budget, Drafter, DraftRequest, TargetOutput
    from specrace.speculation.rules.rule import Node, Rule
    from specrace.speculation.tree import TokenTree
else:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'specrace' has no attribute {name!r}")
        return getattr(importlib.import_module(f"specrace.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *_HOMES})


__all__ = [
    "AuditResult",
    "Budget",
    "Chunk",
    "Completion",
    "DraftRequest",
    "Drafter",
    "Engine",
    "Logprob",
    "Node",
    "Rule",
    "SamplingParams",
    "SpecraceError",
    "Speculative",
    "Stats",
    "TargetOutput",
    "TokenTree",
    "ToolCall",
    "TracedRound",
    "audit",
]
