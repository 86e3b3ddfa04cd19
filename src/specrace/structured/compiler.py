"""From a reply's form to a matcher over one model's tokens. Any thread may call `compile_spec`."""

import dataclasses
import functools
import logging
import threading
from weakref import WeakKeyDictionary

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from specrace.backends.base import Backend
from specrace.backends.model import Model
from specrace.errors import SpecraceError
from specrace.structured.lark import LarkWriter
from specrace.structured.matcher import Matcher, cause_of
from specrace.structured.output_spec import OutputSpec
from specrace.structured.schemas import SchemaChecker
from specrace.structured.token_table import TokenTable
from specrace.structured.trial import compiles_in_time

_log = logging.getLogger("specrace")
_MAX_GRAMMAR_CHARS = 100_000
_LIMITS = LLParserLimits(max_lexer_states=50_000, verbose_errors=False)
_NUM_KEPT = 16


class _Compiler:
    def __init__(self, model: Model, eos_token_ids: frozenset[int]) -> None:
        table = TokenTable(model.tokenizer, model.backend.vocab_size, eos_token_ids)
        self.tokenizer = LLTokenizer(TokenizerWrapper(table), eos_token=table.eos_token_ids)
        # Clients send the same schema again and again. What is kept here is only ever copied.
        self.compile = functools.lru_cache(_NUM_KEPT)(functools.partial(_compile, self.tokenizer))
        self.warn_once = functools.lru_cache(_NUM_KEPT)(_log.warning)


# By back end, which a model has to itself, and then by the tokens that end a reply, of which chats may have more.
_compilers: WeakKeyDictionary[Backend, dict[frozenset[int], _Compiler]] = WeakKeyDictionary()
_lock = threading.Lock()


def compile_spec(form: OutputSpec, model: Model, eos_token_ids: frozenset[int]) -> Matcher:
    subject = (
        "response_format" if not form.functions else "tools" if form.schema is None else "response_format or tools"
    )
    grammar, passed_over = _write_grammar(form)
    if len(grammar) > _MAX_GRAMMAR_CHARS:
        raise SpecraceError(
            f"{subject} is too large: its grammar has {len(grammar)} characters, and the limit is "
            f"{_MAX_GRAMMAR_CHARS}; use a smaller schema"
        )
    if not compiles_in_time(_write_grammar(dataclasses.replace(form, hidden_markers={}))[0]):
        raise SpecraceError(f"{subject} is too complex to compile in time; simplify the schema")
    with _lock:
        compilers = _compilers.setdefault(model.backend, {})
        if eos_token_ids not in compilers:
            compilers[eos_token_ids] = _Compiler(model, eos_token_ids)
        compiler = compilers[eos_token_ids]
    compiled = compiler.compile(grammar)
    if fault := compiled.get_error() or "".join(compiled.get_grammar_warnings()[:1]):
        raise SpecraceError(f"{subject} is not supported ({cause_of(fault)}); correct or simplify the schema")
    if passed_over:
        keywords = ", ".join(map(repr, sorted(passed_over)[:10]))
        compiler.warn_once(f"In {subject}, the grammar does not enforce {keywords}; set strict to refuse such a schema")
    return Matcher(compiled, compiler.tokenizer)


def _write_grammar(form: OutputSpec) -> tuple[str, set[str]]:
    """Return the grammar, and the schemas' keywords that it leaves out. `parser` must read whatever it allows."""
    checker = SchemaChecker()
    lark, answers = LarkWriter(checker, form.hidden_markers, must_call=form.must_call), []
    if form.schema is not None:
        content = lark.content(form.schema, is_strict=form.is_strict)
        if not form.must_call:
            answers.append(lark.rule("content", content))
    if form.functions:
        form.convention.grammar(lark, form.functions, one_call=form.one_call)
        answers.append("calls" if form.must_call or form.schema is not None else "text_or_calls")
    thought = ""
    if form.thinking is not None:
        thought = lark.rule("thought", f"{lark.up_to('TEXT', form.thinking.end)} GAP?")
        if not form.thinking.has_begun:
            thought = f"({lark.up_to('GAP?', form.thinking.start)} {thought})?"
    lark.rule("start", f"{thought} ({' | '.join(answers)})")
    return str(lark), checker.passed_over


def _compile(tokenizer: LLTokenizer, grammar: str) -> LLMatcher:
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=_LIMITS)
    # Some faults show only once it is used.
    matcher.compute_ff_bytes()
    matcher.compute_bitmask()
    return matcher
