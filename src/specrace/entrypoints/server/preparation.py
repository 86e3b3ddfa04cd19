"""From a checked body to the engine's requests, with the conventions of vLLM and llama.cpp.

Tokenising and compiling a grammar take time, so the server runs this in a thread.
"""

import json
import math
import secrets
from dataclasses import replace
from typing import Any, NamedTuple

from specrace.backends.model import Model
from specrace.engine.core import EngineCore
from specrace.engine.prompts import Prompt, chat_tokens, infill_tokens
from specrace.engine.request import Request
from specrace.entrypoints.server import limits
from specrace.entrypoints.server.api_errors import ApiError
from specrace.entrypoints.server.defaults import NO_DEFAULTS, RequestDefaults
from specrace.entrypoints.server.dialects.chat import plain_chat
from specrace.entrypoints.server.efforts import effort_variables, is_refused
from specrace.entrypoints.server.protocol import Body, ChatBody, CompletionBody, ScoredBody, StructuredOutputs
from specrace.errors import ContextLengthError, errors_about
from specrace.sampling.params import SamplingParams, limit_and_seed
from specrace.sampling.reply_forms import TEXT_FORMS
from specrace.speculation.drafters.prediction import Prediction, indexed
from specrace.structured.output_spec import offered_tools
from specrace.tokenizer import Tokenizer
from specrace.tokenizer.infill import Infill


class InfillCompletion(CompletionBody):
    """A completion that fills in the middle even if its suffix is empty."""

    files: list[tuple[str, str]] = []


class PreparedRequest(NamedTuple):
    body: Body
    prompts: list[Prompt]
    requests: list[Request]  # There is one for each choice, and each prompt's n choices are in a row.
    num_predicted: int
    prediction: Prediction  # The prediction is indexed here, so that the engine's thread does not have to do it.
    fingerprint: str


def prompts_of(body: Body) -> list[Prompt]:
    if isinstance(body, ChatBody):
        return [body.messages]
    assert isinstance(body, CompletionBody)
    given: Any = body.prompt
    prompts = given if isinstance(given, list) and given and not isinstance(given[0], int) else [given]
    if len(prompts) * body.n > limits.CHOICES:
        raise ApiError(400, f"the prompts times n are more than {limits.CHOICES}; split the request", param="n")
    return prompts


def prepare(
    given: Body,
    core: EngineCore,
    account: str | None = None,
    defaults: RequestDefaults = NO_DEFAULTS,
    *,
    strict_by_default: bool = False,
) -> PreparedRequest:
    """Check and encode all that the body asks for. The requests have not been added to the core.

    As in OpenAI's API, a format or a required call without `strict` gets a best effort, unless `strict_by_default`.
    A client of the server has an `account`, and learns nothing of others' texts. A batch job has none.
    """
    body = _opened_chat(given, defaults) if isinstance(given, ChatBody) else given
    target, prompts = core.target, prompts_of(body)
    tokenizer, max_length = target.tokenizer, target.backend.max_positions
    defaults = replace(defaults, sampling=limit_and_seed(target.generation_config) | dict(defaults.sampling))
    params = _sampling_params(body, tokenizer, max_length, defaults, strict_by_default=strict_by_default)
    variables = _template_variables(body, tokenizer, defaults)
    predicted = _predicted_tokens(body, tokenizer, max_length)
    if body.prediction and predicted and core.takes_predictions:  # An unused one costs only speed.
        params = replace(params, prediction=body.prediction.text)

    requests = []
    for index, prompt in enumerate(prompts):
        with errors_about(f"prompt[{index}]" if len(prompts) > 1 else None):
            check_num_chars(prompt, variables, max_length)
            if isinstance(body, CompletionBody) and (body.suffix or isinstance(body, InfillCompletion)):
                prompt, params = _as_infill(body, prompt, params, target)
            elif isinstance(body, CompletionBody) and isinstance(prompt, str) and not body.add_special_tokens:
                prompt = tokenizer.encode_fragment(prompt)
            requests += core.make_choices(prompt, params, variables, body.n)
    # All accounts are of one length, so no two scopes coincide.
    scope = (account or "") + (body.cache_salt or "") if body.reuse else None
    for request in requests:
        request.is_speculative, request.scope = body.speculative, scope
        request.traces_private_guesses, request.checks_required_calls = account is None, strict_by_default
    return PreparedRequest(given, prompts, requests, len(predicted), indexed(tuple(predicted)), core.fingerprint)


def prompt_tokens(body: ChatBody, core: EngineCore, defaults: RequestDefaults) -> list[int]:
    """Return the tokens that the model would be given for a chat, even if they are more than its context holds."""
    body = _opened_chat(body, defaults)
    tokenizer, max_length = core.target.tokenizer, core.target.backend.max_positions
    params = _sampling_params(body, tokenizer, max_length, defaults)
    variables = _template_variables(body, tokenizer, defaults)
    check_num_chars(body.messages, variables, max_length)
    return chat_tokens(body.messages, params, core.target, variables)


def check_num_chars(prompt: Prompt, variables: dict[str, Any], max_length: int) -> None:
    """Refuse text that cannot fit before it is rendered and tokenised. The engine counts token ids by itself."""
    if not isinstance(prompt, str) and not (prompt and isinstance(prompt[0], dict)):
        return
    text = prompt if isinstance(prompt, str) else json.dumps([prompt, variables], ensure_ascii=False)
    if len(text) > (most := limits.CHARS_PER_POSITION * max_length):
        raise ContextLengthError.of(f"over {most} characters", max_length)


def _opened_chat(given: ChatBody, defaults: RequestDefaults) -> ChatBody:
    body = plain_chat(given)
    return body.model_copy(update={"messages": defaults.opened(body.messages)}) if defaults.opening else body


def _as_infill(
    body: CompletionBody, prefix: Prompt, params: SamplingParams, target: Model
) -> tuple[list[int], SamplingParams]:
    if not isinstance(prefix, str):
        raise ApiError(400, "suffix needs a prompt that is text; send it as a string", param="suffix")
    if body.echo:
        raise ApiError(400, "suffix does not go with echo; drop one of them", param="suffix")
    files = body.files if isinstance(body, InfillCompletion) else []
    check_num_chars("".join([prefix, body.suffix, *map("".join, files)]), {}, target.backend.max_positions)
    tokens, ends = infill_tokens(Infill(prefix, body.suffix, files), target, add_special_tokens=body.add_special_tokens)
    return tokens, params if params.ignore_eos else replace(params, stop_token_ids=[*ends.union(params.stop_token_ids)])


def _predicted_tokens(body: Body, tokenizer: Tokenizer, max_length: int) -> list[int]:
    text = body.prediction.text if body.prediction else ""
    if len(text) <= limits.CHARS_PER_POSITION * max_length:
        tokens = tokenizer.encode_fragment(text) if text else []
        if len(tokens) <= max_length:
            return tokens
    message = f"the prediction is longer than the context: this model's maximum context length is {max_length} tokens"
    raise ApiError(400, f"{message}; shorten it", param="prediction", code="context_length_exceeded")


def _sampling_params(
    body: Body, tokenizer: Tokenizer, max_length: int, defaults: RequestDefaults, *, strict_by_default: bool = False
) -> SamplingParams:
    """The result always has a seed, which all the body's prompts share and the response reports."""
    fields = body.sampling_fields()
    fields |= _penalties(body, fields, max_length) | {"max_tokens": body.token_limit, "trace": body.trace}
    fields["receipt"] = body.receipt
    if fields["top_k"] == -1:
        fields["top_k"] = 0
    if is_greedy := fields["top_p"] == 0:  # A top-p of 0 keeps only the likeliest token.
        fields["top_p"] = None
    fields["stop"] = [stop for stop in ([body.stop] if isinstance(body.stop, str) else body.stop) if stop]
    fields["logit_bias"] = _logit_bias(body, tokenizer)
    fields["response_format"] = _response_format(body, strict_by_default)
    fields = defaults.fill(fields | {"stop_token_ids": body.stop_token_ids})
    if fields["seed"] in (None, -1):
        fields["seed"] = secrets.randbits(32)
    if isinstance(body, ChatBody):
        _check_size("tools", body.tools, limits.TOOLS_BYTES)
        _check_size("tool_choice", body.tool_choice)
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs; set that to true", param="top_logprobs")
        fields["logprobs"] = (body.top_logprobs or 0) if body.logprobs else None
        fields |= {"tools": body.tools or None, "tool_choice": body.tool_choice}
        fields["parallel_tool_calls"] = body.parallel_tool_calls
    elif isinstance(body, CompletionBody):
        if body.best_of not in (None, 1, body.n):
            raise ApiError(400, "best_of is not supported; ask for n replies with logprobs instead", param="best_of")
        if body.token_limit == 0 and body.receipt:
            raise ApiError(400, "receipt needs a reply, and max_tokens is 0; drop one of them", param="receipt")
        if not fields["max_tokens"]:  # The engine always writes a token, which a response for none then leaves out.
            fields["max_tokens"] = 1 if body.token_limit == 0 else body.usual_limit
        fields |= {"logprobs": body.logprobs, "prompt_logprobs": body.echo and body.logprobs is not None}
    if isinstance(body, ScoredBody) and body.prompt_logprobs is not None:  # Surplus alternatives are dropped later.
        fields |= {"logprobs": max(fields["logprobs"] or 0, body.prompt_logprobs), "prompt_logprobs": True}
    if body.min_tokens is None and fields["min_tokens"] and fields["max_tokens"]:  # The server's default gives way.
        fields["min_tokens"] = min(fields["min_tokens"], fields["max_tokens"])
    params = SamplingParams(**fields)
    _check_strict_tools(params)
    return replace(params, temperature=0) if is_greedy else params


def _check_strict_tools(params: SamplingParams) -> None:
    """A grammar takes time to compile. The engine gives up on other tools' schemas if they are too large for one."""
    functions = [tool["function"] for tool in offered_tools(params) if tool["function"].get("strict")]
    if sum(_json_size(function.get("parameters")) for function in functions) > limits.SCHEMA_BYTES:
        cause = f"tools has over {limits.SCHEMA_BYTES} bytes of parameters to enforce"
        raise ApiError(400, f"{cause}; send less, or make fewer tools strict", param="tools")


def _template_variables(body: Body, tokenizer: Tokenizer, defaults: RequestDefaults) -> dict[str, Any]:
    """A variable in chat_template_kwargs overrides the field that stands for it, but a refused effort is mapped."""
    if not isinstance(body, ChatBody):
        return {}
    # Documents are part of the prompt's text, so the context length bounds them instead.
    _check_size("chat_template_kwargs", body.chat_template_kwargs | {"documents": None})
    fields: dict[str, Any] = {
        "continue_final_message": body.continue_final_message,
        "add_generation_prompt": body.add_generation_prompt,
        "documents": body.documents or None,
    }
    effort, given = body.reasoning_effort, dict(body.chat_template_kwargs)
    if is_refused(given.get("reasoning_effort"), tokenizer.chat_template):
        effort = given.pop("reasoning_effort")
    if effort is not None:
        fields |= effort_variables(effort, tokenizer.chat_template)
    variables = {name: value for name, value in fields.items() if value is not None} | given
    for name in ("chat_template", "tools", "documents"):  # To transformers these are more than variables.
        if name in variables and not tokenizer.template_uses(name):
            param = "chat_template_kwargs" if name in body.chat_template_kwargs else name
            raise ApiError(400, f"this model's chat template does not read {name}; drop it", param=param)
    return dict(defaults.variables) | variables


def _penalties(body: Body, fields: dict[str, Any], max_length: int) -> dict[str, float | None]:
    """llama.cpp applies its penalties to the last `repeat_last_n` tokens. Ours have no such window."""
    if body.repeat_last_n == 0:
        return {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
    given = [penalty for penalty in (fields["repetition_penalty"], body.repeat_penalty) if penalty is not None]
    active = set(given) - {1.0}
    if len(active) > 1:
        raise ApiError(400, "repeat_penalty and repetition_penalty differ; send one of them", param="repeat_penalty")
    if 0 < body.repeat_last_n < max_length and (active or fields["presence_penalty"] or fields["frequency_penalty"]):
        message = "repeat_last_n is not supported with a penalty, which covers the whole text; drop it, or set it to -1"
        raise ApiError.unsupported(message, "repeat_last_n")
    return {"repetition_penalty": next(iter(active or given), None)}


def _logit_bias(body: Body, tokenizer: Tokenizer) -> dict[int, float]:
    """As in llama.cpp, a text stands for each of its tokens, and the biases of one token add up."""
    given = body.logit_bias
    pairs = [(int(key), bias) for key, bias in given.items()] if isinstance(given, dict) else given
    biases: dict[int, float] = {}
    for key, bias in pairs:
        for token in tokenizer.encode_fragment(key) if isinstance(key, str) else [key]:
            biases[token] = biases.get(token, 0.0) + (-math.inf if bias is False else bias)
        if len(biases) > limits.BIASES:
            raise ApiError(400, f"logit_bias names more than {limits.BIASES} tokens; send fewer", param="logit_bias")
    return biases


def _response_format(body: Body, strict_by_default: bool) -> dict[str, Any] | None:
    """Return the format in our own form, from whichever field OpenAI, vLLM or llama.cpp would take it."""
    given, outputs = body.response_format or {}, body.structured_outputs or StructuredOutputs()
    forms: dict[str, tuple[str, Any]] = {  # Each field has a type of format and a value.
        "json_schema": ("json_schema", body.json_schema),
        "guided_json": ("json_schema", body.guided_json),
        "grammar": ("grammar", body.grammar or None),
        "structured_outputs.json": ("json_schema", outputs.json_schema),
        "structured_outputs.json_object": ("json_schema", {"type": "object"} if outputs.json_object else None),
        **{f"structured_outputs.{kind}": (kind, getattr(outputs, kind)) for kind in TEXT_FORMS},
        **{f"guided_{kind}": (kind, getattr(body, f"guided_{kind}")) for kind in TEXT_FORMS},
    }
    if given.keys() == {"type", "schema"} and given["type"] in ("json_object", "json_schema"):
        forms["response_format"], given = ("json_schema", given["schema"]), {}
    names = [name for name, (_, value) in forms.items() if value is not None]
    if not names:
        if body.structured_outputs is not None:
            cause = "structured_outputs has none of json, json_object, choice, regex and grammar"
            raise ApiError(400, f"{cause}; add one, or drop it", param="structured_outputs")
        _check_size("response_format", body.response_format)
        if isinstance(inner := given.get("json_schema"), dict) and inner.get("strict") is None:
            return given if strict_by_default else given | {"json_schema": inner | {"strict": False}}
        return body.response_format
    (kind, value), param = forms[names[0]], names[0].partition(".")[0]
    if given not in ({}, {"type": "text"}) and (kind in TEXT_FORMS or given != {"type": "json_object"}):
        names.append("response_format")
    if len(names) > 1:
        raise ApiError(400, f"{names[0]} and {names[1]} both set the reply's format; send one of them", param=param)
    _check_size(param, value)
    return {"type": kind, kind: value if kind in TEXT_FORMS else {"schema": value}}


def _check_size(name: str, value: object, max_bytes: int = limits.SCHEMA_BYTES) -> None:
    if _json_size(value) > max_bytes:
        raise ApiError(400, f"{name} is larger than {max_bytes} bytes; send less", param=name)


def _json_size(value: object) -> int:
    return len(json.dumps(value, separators=(",", ":")))
