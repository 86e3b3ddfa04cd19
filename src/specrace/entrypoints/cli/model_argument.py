"""Lets a command take its model as the first argument, as well as in --model."""

import functools
import inspect
import os
from collections.abc import Callable
from typing import Annotated, Any

import typer

_HELP = "The model, as in --model."


def with_model_argument(command: Callable[..., None]) -> Callable[..., None]:
    """`command` is the result of `with_option_groups`. If --model is given, a lone argument may be its prompt."""

    @functools.wraps(command)
    def taking_model(context: typer.Context, model_argument: str | None, **values: Any) -> None:
        source = context.get_parameter_source("model")
        if model_argument is None:
            pass
        elif source is not None and source.name == "DEFAULT":
            lacks_prompt = values.get("prompt", "") is None
            if lacks_prompt and len(model_argument.split()) > 2 and not os.path.exists(model_argument):  # noqa: PTH110
                raise typer.BadParameter("the model comes before the prompt, as in: specrace run MODEL PROMPT")
            values["model"] = model_argument
        elif values.get("prompt", "") is None:
            values["prompt"] = model_argument
        elif model_argument != values["model"]:
            raise typer.BadParameter(f"both {model_argument} and --model {values['model']} name the model; give one")
        command(**values)

    argument = Annotated[str | None, typer.Argument(metavar="MODEL", help=_HELP)]
    kind = inspect.Parameter.KEYWORD_ONLY
    added = [
        inspect.Parameter("context", kind, annotation=typer.Context),
        inspect.Parameter("model_argument", kind, annotation=argument, default=None),
    ]
    parameters = [*added, *inspect.signature(command).parameters.values()]
    taking_model.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    taking_model.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return taking_model
