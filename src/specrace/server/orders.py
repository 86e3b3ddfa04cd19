"""From a request's body to the engine's requests. Tokenising and compiling a grammar take time, so a thread does it."""

import json
import secrets
from dataclasses import dataclass, replace
from typing import Any

from specrace.drafters.prediction import Prediction, indexed
from specrace.engine import Engine
from specrace.errors import errors_about
from specrace.prompts import Prompt
from specrace.request import Request
from specrace.sampling.params import SamplingParams
from specrace.server import limits
from specrace.server.bodies import Body, ChatBody, CompletionBody
from specrace.server.errors import Refusal

_SAME_NAMES = {"temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty"}
_SAME_NAMES |= {"stop_token_ids", "ignore_eos", "response_format"}


@dataclass(frozen=True)
class Order:
    requests: list[Request]  # by choice: each prompt's n in a row
    prompts: list[Prompt]  # likewise
    seed: int
    num_predicted: int
    prediction: Prediction  # indexed here, so that the engine's thread finds it done


def prompts_of(body: Body) -> list[Prompt]:
    if isinstance(body, ChatBody):
        return [body.messages]
    assert isinstance(body, CompletionBody)
    given: Any = body.prompt
    prompts = given if isinstance(given, list) and given and not isinstance(given[0], int) else [given]
    if len(prompts) * body.n > limits.REPLIES:
        raise Refusal(400, f"the prompts times n are more than {limits.REPLIES}; split the request", param="n")
    return prompts


def order_for(body: Body, engine: Engine) -> Order:
    target, prompts = engine._pair.target, prompts_of(body)
    most_chars = limits.CHARS_PER_POSITION * target.backend.max_positions
    params, variables = _params(body), _template_variables(body, engine)
    predicted = body.prediction.text if body.prediction else ""
    for name, text in [*(("prompt", prompt) for prompt in prompts), ("prediction", predicted)]:
        if len(text if isinstance(text, str) else json.dumps([text, variables], ensure_ascii=False)) > most_chars:
            message = f"the {name} has over {most_chars} characters, which is more than the context holds; shorten it"
            raise Refusal(400, message, code="context_length_exceeded")
    tokens = target.tokenizer.encode_fragment(predicted) if predicted else []
    if len(tokens) > target.backend.max_positions:
        raise Refusal(400, "the prediction is longer than the context; shorten it", param="prediction")
    if predicted and engine._takes_predictions:  # otherwise it merely brings no speed
        params = replace(params, prediction=predicted)

    requests = []
    for index, prompt in enumerate(prompts):
        with errors_about(f"prompt[{index}]" if len(prompts) > 1 else None):
            requests += [engine._request(prompt, params, variables, choice) for choice in range(body.n)]
    assert params.seed is not None
    return Order(
        requests,
        [prompt for prompt in prompts for _ in range(body.n)],
        params.seed,
        len(tokens),
        indexed(tuple(tokens)),
    )


def _params(body: Body) -> SamplingParams:
    fields: dict[str, Any] = {name: getattr(body, name) for name in _SAME_NAMES}
    fields["seed"] = secrets.randbits(32) if body.seed is None else body.seed
    fields["top_k"] = 0 if body.top_k == -1 else body.top_k  # as other servers spell "off"
    fields["stop"] = body.stop or ()
    fields["logit_bias"] = {int(token): bias for token, bias in body.logit_bias.items()}
    _check_size("response_format", body.response_format)
    if isinstance(body, ChatBody):
        _check_size("tools", body.tools)
        if body.top_logprobs and not body.logprobs:
            raise Refusal(400, "top_logprobs needs logprobs; set that to true", param="top_logprobs")
        most = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
        fields |= {"max_tokens": most, "logprobs": (body.top_logprobs or 0) if body.logprobs else None}
        fields |= {"tools": body.tools or None, "tool_choice": body.tool_choice}
        fields["parallel_tool_calls"] = body.parallel_tool_calls
    elif isinstance(body, CompletionBody):
        if body.best_of not in (None, body.n):
            raise Refusal(400, "best_of is not supported; ask for n replies with logprobs instead", param="best_of")
        # The engine always writes a token. With max_tokens 0, the reply leaves it out.
        fields |= {"max_tokens": max(body.max_tokens, 1), "logprobs": body.logprobs}
        fields["prompt_logprobs"] = body.echo and body.logprobs is not None
    return SamplingParams(**fields)


def _template_variables(body: Body, engine: Engine) -> dict[str, Any]:
    if not isinstance(body, ChatBody):
        return {}
    uses, effort = engine._pair.target.tokenizer.template_uses, body.reasoning_effort
    for name in ("chat_template", "tools", "documents"):  # to transformers these are more than variables
        if name in body.chat_template_kwargs and not uses(name):
            raise Refusal(
                400, f"this model's chat template does not read {name}; drop it", param="chat_template_kwargs"
            )
    if effort is None:
        return body.chat_template_kwargs
    if uses("reasoning_effort"):
        return {"reasoning_effort": effort} | body.chat_template_kwargs
    if effort == "none" and uses("enable_thinking"):
        return {"enable_thinking": False} | body.chat_template_kwargs
    raise Refusal(400, "this model's chat template has no such reasoning_effort; drop it", param="reasoning_effort")


def _check_size(name: str, value: object) -> None:
    if len(json.dumps(value, separators=(",", ":"))) > limits.SCHEMA_BYTES:
        raise Refusal(400, f"{name} is larger than {limits.SCHEMA_BYTES} bytes; send less", param=name)
