"""From a reply's form to a matcher over one model's tokens. Any thread may call `compile_form`."""

import dataclasses
import functools
import threading
from weakref import WeakKeyDictionary

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from specrace.backends.contract import Backend
from specrace.errors import SpecraceError
from specrace.models import Model
from specrace.structured.form import Form
from specrace.structured.lark import lark_grammar
from specrace.structured.matcher import Matcher, cause_of
from specrace.structured.token_table import TokenTable
from specrace.structured.trial import compiles_in_time

_MAX_GRAMMAR_CHARS = 100_000
_LIMITS = LLParserLimits(max_lexer_states=50_000, verbose_errors=False)
_NUM_KEPT = 16


class _Compiler:
    def __init__(self, model: Model) -> None:
        table = TokenTable(model.tokenizer, model.backend.vocab_size, model.eos_token_ids)
        self.tokenizer = LLTokenizer(TokenizerWrapper(table), eos_token=table.eos_token_ids)
        # Clients send the same schema again and again. What is kept here is only ever copied.
        self.compile = functools.lru_cache(_NUM_KEPT)(functools.partial(_compile, self.tokenizer))


_compilers: WeakKeyDictionary[Backend, _Compiler] = WeakKeyDictionary()  # a model has its back end to itself
_lock = threading.Lock()


def compile_form(form: Form, model: Model) -> Matcher:
    subject = (
        "response_format" if not form.functions else "tools" if form.schema is None else "response_format or tools"
    )
    grammar = lark_grammar(form)
    if len(grammar) > _MAX_GRAMMAR_CHARS:
        raise SpecraceError(
            f"{subject} is too large: its grammar has {len(grammar)} characters, and the limit is "
            f"{_MAX_GRAMMAR_CHARS}; use a smaller schema"
        )
    if not compiles_in_time(lark_grammar(dataclasses.replace(form, hidden_markers={}))):
        raise SpecraceError(f"{subject} is too complex to compile in time; simplify the schema")
    with _lock:
        if model.backend not in _compilers:
            _compilers[model.backend] = _Compiler(model)
        compiler = _compilers[model.backend]
    compiled = compiler.compile(grammar)
    if fault := compiled.get_error() or "".join(compiled.get_grammar_warnings()[:1]):
        raise SpecraceError(f"{subject} is not supported ({cause_of(fault)}); correct or simplify the schema")
    return Matcher(compiled, compiler.tokenizer)


def _compile(tokenizer: LLTokenizer, grammar: str) -> LLMatcher:
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=_LIMITS)
    # Some faults show only once it is used.
    matcher.compute_ff_bytes()
    matcher.compute_bitmask()
    return matcher
