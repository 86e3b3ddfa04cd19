"""From a request's body to the engine's requests. Tokenising and compiling a grammar take time, so a thread does it."""

import json
from dataclasses import dataclass, replace
from typing import Any

from specrace.engine.core import EngineCore
from specrace.engine.prompts import Prompt
from specrace.engine.request import Request
from specrace.entrypoints.server import limits
from specrace.entrypoints.server.bodies import Body, ChatBody, CompletionBody
from specrace.entrypoints.server.errors import ApiError
from specrace.entrypoints.server.parameters import sampling_params, template_variables
from specrace.errors import ContextLengthError, errors_about
from specrace.speculation.drafters.prediction import Prediction, indexed
from specrace.tokenizer import Tokenizer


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
        raise ApiError(400, f"the prompts times n are more than {limits.REPLIES}; split the request", param="n")
    return prompts


def order_for(body: Body, core: EngineCore) -> Order:
    target, prompts = core.target, prompts_of(body)
    tokenizer, max_length = target.tokenizer, target.backend.max_positions
    params, variables = sampling_params(body, tokenizer, max_length), template_variables(body, tokenizer)
    predicted = _predicted_tokens(body, tokenizer, max_length)
    if body.prediction and predicted and core.takes_predictions:  # otherwise it merely brings no speed
        params = replace(params, prediction=body.prediction.text)

    requests = []
    for index, prompt in enumerate(prompts):
        with errors_about(f"prompt[{index}]" if len(prompts) > 1 else None):
            _check_num_chars(prompt, variables, max_length)
            if isinstance(body, CompletionBody) and isinstance(prompt, str) and not body.add_special_tokens:
                prompt = tokenizer.encode_fragment(prompt)
            requests += core.make_choices(prompt, params, variables, body.n)
    assert params.seed is not None
    return Order(
        requests,
        [prompt for prompt in prompts for _ in range(body.n)],
        params.seed,
        len(predicted),
        indexed(tuple(predicted)),
    )


def _check_num_chars(prompt: Prompt, variables: dict[str, Any], max_length: int) -> None:
    """Refuse text that cannot fit before it is rendered and tokenised. The engine counts token ids by itself."""
    if not isinstance(prompt, str) and not (prompt and isinstance(prompt[0], dict)):
        return
    text = prompt if isinstance(prompt, str) else json.dumps([prompt, variables], ensure_ascii=False)
    if len(text) > (most := limits.CHARS_PER_POSITION * max_length):
        raise ContextLengthError.of(f"over {most} characters", max_length)


def _predicted_tokens(body: Body, tokenizer: Tokenizer, max_length: int) -> list[int]:
    text = body.prediction.text if body.prediction else ""
    if len(text) <= limits.CHARS_PER_POSITION * max_length:
        tokens = tokenizer.encode_fragment(text) if text else []
        if len(tokens) <= max_length:
            return tokens
    message = (
        f"the prediction is longer than the context, as this model's maximum context length is {max_length} tokens"
    )
    raise ApiError(400, f"{message}; shorten it", param="prediction", code="context_length_exceeded")
