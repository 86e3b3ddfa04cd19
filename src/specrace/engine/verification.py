"""Checks a receipt by decoding its request again, with its reply as the draft.

So the whole reply is scored in chunks, as a prompt is, and each token's race is run again by the one decoding loop.
"""

import math
import re
from collections.abc import Generator, Iterable, Mapping, Sequence
from typing import Annotated, Any, TypeVar

from pydantic import Field

from specrace.engine.core import EngineCore
from specrace.engine.prompts import EncodedPrompt, checked_token_ids
from specrace.engine.receipts import FORMAT_VERSION, NO_EFFECT_ON_TEXT
from specrace.engine.request import Request
from specrace.errors import ContextLengthError, MachineError, SpecraceError
from specrace.outputs import Outcome, Verification
from specrace.sampling.params import SAMPLING_FIELDS, SamplingParams
from specrace.structured.chat_prompt import ChatPrompt
from specrace.structured.conventions import FALLBACK
from specrace.structured.template_caps import template_caps
from specrace.tokenizer import Tokenizer
from specrace.utils.checks import JsonObject, checked, invalid_value
from specrace.utils.extras import release

_Key = TypeVar("_Key")
_Tokens = Annotated[list[int], Field(min_length=1, fail_fast=True)]


class _Model(JsonObject):
    name: str
    sha256: str
    weights: str


class _Chat(JsonObject):
    template_sha256: str
    own_calls: bool
    prefill: str | None = None


class Receipt(JsonObject):
    format_version: int
    release: str
    arithmetic: int
    model: _Model
    prompt_token_ids: _Tokens
    chat: _Chat | None = None
    settings: dict[str, Any]
    seed: int
    choice: Annotated[int, Field(ge=0)]
    token_ids: _Tokens
    text: str
    finish_reason: str
    max_length: int | None = None

    @classmethod
    def read(cls, given: object) -> "Receipt":
        if isinstance(given, Mapping) and given.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
            raise SpecraceError(f"the receipt's format is not version {FORMAT_VERSION}; upgrade specrace")
        receipt: Receipt = checked(cls, given, "receipt")
        return receipt

    def params(self) -> SamplingParams:
        settings = dict(self.settings)
        if unknown := settings.keys() - (SAMPLING_FIELDS.keys() - {"seed", *NO_EFFECT_ON_TEXT}):
            raise invalid_value("a key of receipt.settings", min(unknown), "a setting of this release")
        if isinstance(biases := settings.get("logit_bias"), dict) and all(
            re.fullmatch(r"[0-9]{1,9}", key) for key in biases
        ):
            settings["logit_bias"] = {
                int(token): -math.inf if bias is False else bias for token, bias in biases.items()
            }
        return SamplingParams(**settings, seed=self.seed)


def verify(
    core: EngineCore, receipts: Iterable[tuple[_Key, Receipt]]
) -> Generator[tuple[_Key, Verification], None, None]:
    """Yield each receipt's key with its result, in the order in which they finish."""
    running: dict[Request, tuple[_Key, Receipt]] = {}
    settled: list[tuple[_Key, Verification]] = []

    def groups() -> Iterable[list[Request]]:
        for key, receipt in receipts:
            try:
                if (result := _difference(core, receipt)) is None:
                    running[request := _request_for(core, receipt)] = key, receipt
                    yield [request]
                    continue
            except SpecraceError as error:
                result = Verification("not_checked", str(error))
            settled.append((key, result))
            yield []  # The results are then handed out as the file is read.

    for outputs in core.run(groups()):
        for request in (request for request, _, is_finished in outputs if is_finished):
            key, receipt = running.pop(request)
            settled.append((key, _judged(request, receipt, core.target.tokenizer)))
        yield from settled
        settled.clear()


def _difference(core: EngineCore, receipt: Receipt) -> Verification | None:
    """Return how this engine differs from the one that the receipt names, if it does."""
    own, model = core.identity, receipt.model
    if own.fields["sha256"] != model.sha256:
        return Verification("other_model", f"it was made with other files ({model.name}, SHA-256 {model.sha256})")
    if own.weights != model.weights:
        return Verification("other_model", f"it was made with weights {model.weights}, and not {own.weights}")
    if receipt.chat is not None and own.template_digest != receipt.chat.template_sha256:
        return Verification("other_model", "it was made with another chat template")
    if own.arithmetic != receipt.arithmetic:
        cause = f"it was made with arithmetic {receipt.arithmetic}, and this is {own.arithmetic}"
        return Verification("other_arithmetic", f"{cause}; check it with specrace {receipt.release}")
    return None


def _request_for(core: EngineCore, receipt: Receipt) -> Request:
    target, chat, length = core.target, None, len(receipt.prompt_token_ids) + len(receipt.token_ids)
    if not core.verifier.is_drafter_invariant:
        raise SpecraceError("only an engine with rule race can check a receipt")
    if length > core.max_length:
        raise ContextLengthError(f"it has {length} tokens, and this engine takes {core.max_length}")
    tokens = checked_token_ids(receipt.prompt_token_ids, "receipt.prompt_token_ids", target)
    if receipt.chat is not None:
        own = receipt.chat.own_calls and template_caps(target.tokenizer.chat_template, with_tools=True).convention
        chat = ChatPrompt(target.tokenizer.vocabulary.spelt_out(tokens), own or FALLBACK, receipt.chat.prefill)
    # The engine's own limit may lie just where the reply ends. A token that is sampled there is never computed.
    max_length = max(receipt.max_length or length + 1, len(tokens) + 1)
    request = Request(EncodedPrompt(tokens, chat), receipt.params(), target, max_length, receipt.choice)
    request.is_speculative, request.checks_required_calls, request.claimed = False, False, receipt.token_ids
    return request


def _judged(request: Request, receipt: Receipt, tokenizer: Tokenizer) -> Verification:
    def named(tokens: Sequence[int], index: int) -> str:
        is_known = index < len(tokens) and 0 <= tokens[index] < 2**31
        text = f" ({tokenizer.token_text(tokens[index])!r})" if is_known else ""
        return f"{tokens[index]}{text}" if index < len(tokens) else "the end"

    claimed, written, completion = receipt.token_ids, request.output, request.completion
    index = next((index for index, pair in enumerate(zip(claimed, written, strict=False)) if pair[0] != pair[1]), None)
    if index is None and completion is None:
        if isinstance(request.error, MachineError) or not isinstance(request.error, SpecraceError):
            assert request.error is not None
            raise request.error
        return Verification("not_checked", str(request.error))
    if index is None and len(written) != len(claimed):
        index = min(len(written), len(claimed))
    if index is not None:
        cause = f"token {index} does not follow: it has {named(claimed, index)}"
        cause += f", and the model gives {named(written, index)}"
    elif wrong := [name for name in ("text", "finish_reason") if getattr(completion, name) != getattr(receipt, name)]:
        cause = f"its tokens follow, but its {wrong[0]} is not theirs"
    else:
        prompt = tokenizer.vocabulary.spelt_out(receipt.prompt_token_ids)
        cut = ", but a limit on its length cut the reply off" if receipt.finish_reason == "length" else ""
        return Verification("valid", f"all {len(claimed)} tokens follow{cut}", prompt=prompt, completion=completion)
    outcome: Outcome = "invalid"
    if receipt.release != release():  # A seed's text may change between releases.
        outcome, cause = "other_release", f"{cause}; check it with specrace {receipt.release}, which made it"
    return Verification(outcome, cause, index=index)
