"""From a body's fields to SamplingParams and template variables, with the conventions of vLLM and llama.cpp."""

import json
import math
import secrets
from dataclasses import replace
from typing import Any

from specrace.entrypoints.server import limits
from specrace.entrypoints.server.bodies import Body, ChatBody, CompletionBody
from specrace.entrypoints.server.errors import ApiError
from specrace.sampling.params import SamplingParams
from specrace.tokenizer import Tokenizer

_SAME_NAMES = ("temperature", "min_p", "min_tokens", "stop_token_ids", "ignore_eos")


def sampling_params(body: Body, tokenizer: Tokenizer, max_length: int) -> SamplingParams:
    """The result always has a seed, so that the response can report it."""
    fields: dict[str, Any] = {name: getattr(body, name) for name in _SAME_NAMES} | _penalties(body, max_length)
    fields["seed"] = secrets.randbits(32) if body.seed in (None, -1) else body.seed
    fields["max_tokens"] = body.token_limit
    fields["top_k"] = 0 if body.top_k == -1 else body.top_k
    fields["top_p"] = None if body.top_p == 0 else body.top_p
    fields["stop"] = [stop for stop in ([body.stop] if isinstance(body.stop, str) else body.stop) if stop]
    fields["logit_bias"] = _logit_bias(body, tokenizer)
    fields["response_format"] = _response_format(body)
    if isinstance(body, ChatBody):
        _check_size("tools", body.tools)
        _check_size("tool_choice", body.tool_choice)
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs; set that to true", param="top_logprobs")
        fields["logprobs"] = (body.top_logprobs or 0) if body.logprobs else None
        fields |= {"tools": body.tools or None, "tool_choice": body.tool_choice}
        fields["parallel_tool_calls"] = body.parallel_tool_calls
    elif isinstance(body, CompletionBody):
        if body.best_of not in (None, 1, body.n):
            raise ApiError(400, "best_of is not supported; ask for n replies with logprobs instead", param="best_of")
        if body.token_limit == 0:
            fields["max_tokens"] = 1  # the engine always writes a token, which the response then leaves out
        fields |= {"logprobs": body.logprobs, "prompt_logprobs": body.echo and body.logprobs is not None}
    params = SamplingParams(**fields)
    # A top_p of 0 keeps only the likeliest token, which is greedy decoding.
    return replace(params, temperature=0) if body.top_p == 0 else params


def template_variables(body: Body, tokenizer: Tokenizer) -> dict[str, Any]:
    """A variable in chat_template_kwargs overrides the field that stands for it."""
    if not isinstance(body, ChatBody):
        return {}
    # Documents are text of the prompt, so the context bounds them.
    _check_size("chat_template_kwargs", body.chat_template_kwargs | {"documents": None})
    fields: dict[str, Any] = {
        "continue_final_message": body.continue_final_message,
        "add_generation_prompt": body.add_generation_prompt,
        "documents": body.documents or None,
    }
    if body.reasoning_effort is not None and tokenizer.template_uses("reasoning_effort"):
        fields["reasoning_effort"] = body.reasoning_effort
    elif body.reasoning_effort is not None and tokenizer.template_uses("enable_thinking"):
        fields["enable_thinking"] = body.reasoning_effort != "none"
    variables = {name: value for name, value in fields.items() if value is not None} | body.chat_template_kwargs
    for name in ("chat_template", "tools", "documents"):  # to transformers these are more than variables
        if name in variables and not tokenizer.template_uses(name):
            param = "chat_template_kwargs" if name in body.chat_template_kwargs else name
            raise ApiError(400, f"this model's chat template does not read {name}; drop it", param=param)
    return variables


def _penalties(body: Body, max_length: int) -> dict[str, float | None]:
    """llama.cpp applies its penalties to the last `repeat_last_n` tokens. Ours have no such window."""
    if body.repeat_last_n == 0:
        return {"repetition_penalty": 1.0}
    given = [penalty for penalty in (body.repetition_penalty, body.repeat_penalty) if penalty is not None]
    active = set(given) - {1.0}
    if len(active) > 1:
        raise ApiError(400, "repeat_penalty and repetition_penalty differ; send one of them", param="repeat_penalty")
    if 0 < body.repeat_last_n < max_length and (active or body.presence_penalty or body.frequency_penalty):
        message = "repeat_last_n is not supported with a penalty, which covers the whole text; drop it, or set it to -1"
        raise ApiError(400, message, param="repeat_last_n", code="unsupported_parameter")
    return {
        "repetition_penalty": next(iter(active or given), None),
        "presence_penalty": body.presence_penalty,
        "frequency_penalty": body.frequency_penalty,
    }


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


def _response_format(body: Body) -> dict[str, Any] | None:
    """OpenAI's form of the schema, wherever vLLM or llama.cpp would have looked for it."""
    given = body.response_format or {}
    schemas = {
        "json_schema": body.json_schema,
        "guided_json": body.guided_json,
        "structured_outputs": body.structured_outputs and body.structured_outputs.json_schema,
    }
    if given.keys() == {"type", "schema"} and given["type"] in ("json_object", "json_schema"):
        schemas["response_format"], given = given["schema"], {}
    names = [name for name, schema in schemas.items() if schema is not None]
    if not names:
        _check_size("response_format", body.response_format)
        return body.response_format
    if given not in ({}, {"type": "text"}, {"type": "json_object"}):
        names.append("response_format")
    if len(names) > 1:
        raise ApiError(400, f"{names[0]} and {names[1]} both set the reply's format; send one of them", param=names[0])
    _check_size(names[0], schemas[names[0]])
    return {"type": "json_schema", "json_schema": {"schema": schemas[names[0]]}}


def _check_size(name: str, value: object) -> None:
    if len(json.dumps(value, separators=(",", ":"))) > limits.SCHEMA_BYTES:
        raise ApiError(400, f"{name} is larger than {limits.SCHEMA_BYTES} bytes; send less", param=name)
