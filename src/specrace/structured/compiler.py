"""Compiles an `OutputSpec` to a matcher over one model's tokens. Any thread may call `compile_spec`."""

import contextlib
import dataclasses
import functools
import json
import logging
import os
import re
import subprocess
import sys
import threading
from collections.abc import Collection, Iterable, Sequence
from weakref import WeakKeyDictionary

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper, regex_to_lark
from numpy.typing import NDArray

from specrace.backends.base import Backend
from specrace.backends.model import Model
from specrace.backends.token_cache import common_prefix_length
from specrace.errors import SpecraceError
from specrace.sampling.grammar import ForcedToken, GrammarError
from specrace.structured.conventions import HARMONY, harmony
from specrace.structured.lark import LarkWriter, literal
from specrace.structured.output_spec import OutputSpec
from specrace.structured.schemas import SchemaChecker
from specrace.tokenizer import Tokenizer

_log = logging.getLogger("specrace")
_MAX_GRAMMAR_CHARS = 100_000
_MAX_FORCED_BYTES = 4096
_LIMITS = LLParserLimits(max_lexer_states=50_000, verbose_errors=False)
_CACHE_SIZE = 16
_TRIAL_LIMIT_S = 1.0
_HARMLESS_CHARS = 2000
_COSTLY_KEYWORDS = ('"pattern', '"multipleOf')
_CHILD_PROGRAM = f"""
import signal, sys
from llguidance import LLMatcher, LLTokenizer, grammar_from
text = sys.stdin.buffer.read().decode()
signal.setitimer(signal.ITIMER_PROF, {_TRIAL_LIMIT_S})
"""
_TRIAL = 'LLMatcher(LLTokenizer("byte"), text, log_level=0).compute_bitmask()'
# This prints a fault, a NUL and the Lark. Drafts need a matcher that can go back, which some lexemes prevent.
_CONVERSION = """
try:
    text = grammar_from("grammar", text)
except ValueError as error:
    fault = str(error)
else:
    matcher = LLMatcher(LLTokenizer("byte"), text, log_level=0)
    matcher.consume_token(max(matcher.compute_logit_bias().find(200), 0))
    matcher.rollback(1)
    fault = "".join(LLMatcher.validate_grammar_with_warnings(text)[1][:1]) or matcher.get_error()
sys.stdout.buffer.write(f"{fault}\\0{text}".encode())
"""
_SPECIAL = b"\xff"  # llguidance's mark for a token that is not text. UTF-8 never has this byte.


class Matcher:
    """Tracks one request's place in its grammar, which is the `Grammar` contract.

    An illegal token would leave llguidance's matcher in an error state for good, so each is checked before it goes in.
    """

    def __init__(self, compiled: LLMatcher, tokenizer: LLTokenizer) -> None:
        self._compiled = compiled
        self._tokenizer = tokenizer
        self._eos_tokens = frozenset(tokenizer.eos_tokens)
        self._matcher = compiled.deep_copy()
        self._tokens: list[int] = []  # The matcher has consumed these.
        self._num_committed = 0  # So many of the tokens are output, and the rest are guesses.

    @functools.cached_property
    def for_drafting(self) -> "Matcher":
        return Matcher(self._compiled, self._tokenizer)

    def is_open(self, output: Sequence[int], path: Sequence[int]) -> bool:
        self._raise_if_failed()
        start = min(self._num_committed, len(output))
        wanted = [*output[start:], *path]
        num_shared = common_prefix_length(self._tokens[start:], wanted)
        if num_extra := len(self._tokens) - start - num_shared:
            self._matcher.rollback(num_extra)
            del self._tokens[-num_extra:]
        for token in wanted[num_shared:]:
            if token in self._eos_tokens or not self._accepts(token) or not self._matcher.consume_token(token):
                break
            self._tokens.append(token)
        self._num_committed = min(len(output), len(self._tokens))
        self._raise_if_failed()
        return len(self._tokens) == len(output) + len(path) and not self._matcher.is_stopped()

    def ends_with(self, output: Sequence[int], token: int) -> bool:
        if self.is_open(output, [token]):
            return False
        if not self._matcher.is_accepting() or (len(self._tokens) == len(output) and token not in self._eos_tokens):
            raise GrammarError(f"the rule gave token {token}, which the grammar forbids; use rule race")
        return True

    def allowed(self, output: Sequence[int], path: Sequence[int]) -> NDArray[np.bool_] | None:
        if not self.is_open(output, path):
            return None
        self._forced_text()
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._raise_if_failed()
        return np.unpackbits(bits, bitorder="little").view(np.bool_)

    def filter_tokens(
        self, output: Sequence[int], path: Sequence[int], tokens: Iterable[int]
    ) -> tuple[list[int], ForcedToken | None]:
        if not self.is_open(output, path):
            return [], None
        text = self._forced_text()
        if certain := self._matcher.compute_ff_tokens():
            return [], ForcedToken(certain[0], is_certain=True)
        # The end of a forced text may share a token with what follows, so there llguidance leaves a choice.
        likely = self._tokenizer.tokenize_bytes(text) if text else []
        return list(filter(self._accepts, tokens)), ForcedToken(likely[0], is_certain=False) if likely else None

    def _forced_text(self) -> bytes:
        """Return the text that must come next. llguidance tokenises it anew at each token, so its length is limited."""
        text = self._matcher.compute_ff_bytes()
        if len(text) > _MAX_FORCED_BYTES:
            raise GrammarError(f"the schema dictates more than {_MAX_FORCED_BYTES} bytes in a row; shorten that part")
        return text

    def _accepts(self, token: int) -> bool:
        return not self._matcher.is_stopped() and self._matcher.validate_tokens([token]) == 1

    def _raise_if_failed(self) -> None:
        if self._matcher.is_error():
            cause = _cause_of(self._matcher.get_error())
            raise GrammarError(f"the grammar cannot go on with this reply ({cause}); simplify the schema or grammar")


def _cause_of(error: str) -> str:
    """Return llguidance's message in plain words, without its place in a grammar that the user never saw."""
    error = error.replace("NoExtensionBias", "no text fits it").replace("regex parse error:", "a bad regex")
    error = re.sub(r"(?s)(a bad regex)\n.*?\nerror: ", r"\1, ", error, count=1)
    error = re.sub(r"no tokenizer - can't validate.*", "it names a token, and may only describe text", error)
    error = re.sub(r"oneOf constraints are not supported.*", "the options of a oneOf may overlap", error)
    return re.sub(r"^at \d+\(\d+\): |failed to compile JSON schema: ", "", error.strip().partition("\n")[0])[:300]


class _Compiler:
    """Makes the matchers for one model, and for one set of tokens that end a reply."""

    def __init__(self, model: Model, eos_token_ids: frozenset[int]) -> None:
        table = _TokenTable(model.tokenizer, model.backend.vocab_size, eos_token_ids)
        self._tokenizer = LLTokenizer(TokenizerWrapper(table), eos_token=table.eos_token_ids)
        # Clients send the same schema again and again. A cached matcher is never changed, only copied.
        self._compile = functools.lru_cache(_CACHE_SIZE)(functools.partial(_compile, self._tokenizer))
        self.warn_once = functools.lru_cache(_CACHE_SIZE)(_log.warning)

    def new_matcher(self, spec: OutputSpec) -> Matcher:
        is_given = {"response_format": spec.has_format, "tools": bool(spec.functions)}
        subject = " or ".join(name for name in is_given if is_given[name])
        noun = "schema" if spec.text_form is None else spec.text_form["type"]
        grammar, unenforced = _write_grammar(spec)
        if len(grammar) > _MAX_GRAMMAR_CHARS:
            cause = f"its grammar has {len(grammar)} characters, and the limit is {_MAX_GRAMMAR_CHARS}"
            raise SpecraceError(f"{subject} is too large: {cause}; use a smaller {noun}")
        if not _compiles_in_time(_write_grammar(dataclasses.replace(spec, marker_ids={}))[0]):
            raise SpecraceError(f"{subject} is too complex to compile in time; simplify the {noun}")
        compiled = self._compile(grammar)
        if fault := compiled.get_error() or "".join(compiled.get_grammar_warnings()[:1]):
            raise SpecraceError(f"{subject} is not supported ({_cause_of(fault)}); correct or simplify the {noun}")
        if unenforced:
            listed = ", ".join(map(repr, sorted(unenforced)[:10]))
            self.warn_once(f"In {subject}, the grammar does not enforce {listed}; set strict to refuse such a schema")
        return Matcher(compiled, self._tokenizer)


# The keys are a model's back end, and then the tokens that end a reply, which may differ between chats and raw text.
_compilers: WeakKeyDictionary[Backend, dict[frozenset[int], _Compiler]] = WeakKeyDictionary()
_lock = threading.Lock()


def compile_spec(spec: OutputSpec, model: Model, eos_token_ids: frozenset[int]) -> Matcher:
    """Return a new matcher for one request. The model's vocabulary and recent grammars are cached."""
    with _lock:
        compilers = _compilers.setdefault(model.backend, {})
        if eos_token_ids not in compilers:
            compilers[eos_token_ids] = _Compiler(model, eos_token_ids)
        compiler = compilers[eos_token_ids]
    try:
        return compiler.new_matcher(spec)
    except SpecraceError as error:
        # A function that is not strict gets a best effort, so its schema must not fail the request.
        loose = {
            name: {"name": name, "parameters": {}} for name, tool in spec.functions.items() if not tool.get("strict")
        }
        if not spec.must_call or not loose:
            raise
        matcher = compiler.new_matcher(dataclasses.replace(spec, functions={**spec.functions, **loose}))
        compiler.warn_once(f"The functions that are not strict may get any arguments, because {error}")
        return matcher


def _write_grammar(spec: OutputSpec) -> tuple[str, set[str]]:
    """Return the grammar, and the keywords that nothing will check. `OutputParser` must read whatever it allows."""
    checker = SchemaChecker()
    lark, answers = LarkWriter(checker, spec.marker_ids, must_call=spec.must_call), []
    # In Harmony, the answer follows a header. Its own calls bring theirs, and the fallback's are a part of the answer.
    header = harmony.final_header(lark) if spec.is_harmony and not spec.is_past_header else ""
    nested = []
    if spec.schema is not None:
        content = lark.content(spec.schema, is_strict=spec.is_strict)
        if spec.is_checked:
            checker.unenforced.clear()
    elif spec.text_form is not None and spec.text_form["type"] == "choice":
        content = lark.rule("CHOICE", *map(json.dumps, spec.text_form["choice"]))
    elif spec.text_form is not None:  # As a grammar of its own, it can neither reach our rules nor redefine them.
        kind = spec.text_form["type"]
        content, nested = "@content", [{"name": "content", "lark_grammar": _as_lark(kind, spec.text_form[kind])}]
    if spec.has_format and not spec.must_call:
        answers.append(f"{header} {lark.rule('content', content)}")
    if spec.functions:
        spec.convention.grammar(lark, spec.functions, one_call=spec.one_call)
        calls = "calls" if spec.has_fixed_form else "text_or_calls"
        if spec.convention is not HARMONY:
            calls = f"{header} {calls}"
        elif spec.is_past_header:
            calls = harmony.after_open_message(lark, calls)
        answers.append(calls)
    lark.rule("start", f"{_thought_rule(lark, spec)} ({' | '.join(answers)})")
    grammar = json.dumps({"grammars": [{"lark_grammar": str(lark)}, *nested]}) if nested else str(lark)
    return grammar, checker.unenforced


@functools.lru_cache(64)
def _as_lark(kind: str, text: str) -> str:
    """Return a user's regex, or grammar in GBNF or Lark, in Lark."""
    if len(text) > _MAX_GRAMMAR_CHARS:
        raise SpecraceError(f"response_format is too large: the limit is {_MAX_GRAMMAR_CHARS} characters; shorten it")
    if kind == "regex":
        if (len(text) - len(text.rstrip("\\"))) % 2:
            raise SpecraceError("response_format is not supported (the regex ends in a lone backslash); correct it")
        text = f"start: /{regex_to_lark(text, 'd')}/"  # \d stands for ASCII's digits alone.
    elif "::=" in text:  # The converter drops the zeros of an escape such as \u00e9, so it gets none.
        text = re.sub(r"\\\\|\\u(0[0-9a-fA-F]{3})", lambda found: _character(found[1]) if found[1] else found[0], text)
    fault, _, lark = (_run_briefly(_CONVERSION, text) or "it is too complex to compile in time").partition("\0")
    if fault:
        raise SpecraceError(f"response_format is not supported ({_cause_of(fault)}); correct or simplify the {kind}")
    return lark


def _character(digits: str) -> str:
    return rf"\x{digits[2:]}" if int(digits, 16) < 0x80 else chr(int(digits, 16))


def _thought_rule(lark: LarkWriter, spec: OutputSpec) -> str:
    if spec.is_harmony:
        return "" if spec.is_past_header else f"({harmony.message_rule(lark, 'analysis')})?"
    if spec.thinking is None or spec.thinking.has_ended:
        return ""
    thought = lark.rule("thought", f"{lark.up_to('TEXT', spec.thinking.end)} GAP?")
    if spec.thinking.has_begun:
        return thought
    channel = literal(spec.thinking.channel) if spec.thinking.channel else ""
    return f"({lark.up_to('GAP?', spec.thinking.start)} {channel} {thought})?"


def _compile(tokenizer: LLTokenizer, grammar: str) -> LLMatcher:
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=_LIMITS)
    # Some faults show only once it is used.
    matcher.compute_ff_bytes()
    matcher.compute_bitmask()
    return matcher


@functools.lru_cache(64)
def _compiles_in_time(grammar: str) -> bool:
    """Return whether llguidance compiles or rejects the grammar in time. The grammar must name no token ids.

    llguidance limits most of its work, but a few dozen patterns or a large multipleOf can keep it busy for minutes. So
    the trial runs in a process, which can be stopped where a thread cannot. The allowance is processor time, so a busy
    machine refuses no more than an idle one.
    """
    is_harmless = len(grammar) <= _HARMLESS_CHARS and not any(keyword in grammar for keyword in _COSTLY_KEYWORDS)
    return is_harmless or _run_briefly(_TRIAL, grammar) is not None


def _run_briefly(code: str, text: str) -> str | None:
    """Return what the code prints about the text in a child process, or None if it ran out of time."""
    trial = subprocess.run(
        [sys.executable, "-S", "-P", "-c", _CHILD_PROGRAM + code],
        input=text.encode(),
        capture_output=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        check=False,
    )
    if trial.returncode > 0:
        cause = trial.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise SpecraceError(f"the process that tries out a grammar could not run ({cause}); reinstall llguidance")
    return trial.stdout.decode() if trial.returncode == 0 else None


class _TokenTable:
    """A model's vocabulary as llguidance's `TokenizerWrapper` wants it.

    llguidance can read tokenizer.json itself, but it takes every added token for a special one. With this table, a
    grammar sees just the bytes that the reply's text will show.
    """

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_token_ids: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._prefixes = {text: len(tokenizer.encode_fragment(text)) for text in ("", "\n")}
        # llguidance needs an EOS. If the model has none, it gets one past the end of the vocabulary.
        self.eos_token_ids = sorted(token for token in eos_token_ids if token < vocab_size) or [vocab_size]
        self.eos_token_id = self.eos_token_ids[0]
        self.tokens = [self._bytes_of(token) for token in range(max(vocab_size, self.eos_token_id + 1))]
        self._ids = {text: token for token, text in enumerate(self.tokens)}
        self._longest = max(map(len, self.tokens))

    def __call__(self, text: bytes | str) -> list[int]:
        """Return tokens that spell exactly this text, if possible those that the model is used to.

        A tokenizer may put a space before a text, normalise it, or find a special token in it.
        """
        wanted = text.encode() if isinstance(text, str) else text
        for prefix, num_skipped in self._prefixes.items():
            with contextlib.suppress(SpecraceError):  # llguidance is the caller, and could not pass an error on.
                tokens = self._tokenizer.encode_fragment(prefix + wanted.decode(errors="replace"))[num_skipped:]
                if b"".join(self.tokens[token] for token in tokens if token < len(self.tokens)) == wanted:
                    return tokens
        return self._longest_first(wanted)

    def _bytes_of(self, token: int) -> bytes:
        text = None if token in self.eos_token_ids else self._tokenizer.vocabulary.token_bytes(token)
        return _SPECIAL + b"<%d>" % token if not text or text.startswith(_SPECIAL) else text

    def _longest_first(self, text: bytes) -> list[int]:
        tokens, start = [], 0
        while start < len(text):
            pieces = (text[start : start + length] for length in range(self._longest, 0, -1))
            if (piece := next(filter(self._ids.__contains__, pieces), None)) is None:
                break
            tokens.append(self._ids[piece])
            start += len(piece)
        return tokens
