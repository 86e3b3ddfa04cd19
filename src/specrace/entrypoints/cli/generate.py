"""`specrace generate`: one prompt, one reply."""

from dataclasses import asdict
from typing import Annotated

import typer

from specrace.entrypoints.cli import notices, output
from specrace.entrypoints.cli.engine_options import EngineOptions, tokenizer_of
from specrace.entrypoints.cli.option_groups import switch
from specrace.entrypoints.cli.prompt import read_prompt
from specrace.entrypoints.cli.sampling_options import SamplingOptions
from specrace.entrypoints.cli.template_options import TemplateOptions
from specrace.errors import SpecraceError


def generate(
    prompt: Annotated[str | None, typer.Argument(help="The prompt. Without it, or with -, stdin is read.")] = None,
    *,
    prompt_file: Annotated[str | None, typer.Option(metavar="FILE", help="Read the prompt from a text file.")] = None,
    raw: Annotated[bool, switch("--raw", "Continue the text as it is, with no chat template.")] = False,
    as_json: Annotated[bool, switch("--json", "Print one JSON object instead of the text.")] = False,
    show_drafts: output.ShowDrafts = False,
    template: TemplateOptions,
    engine_options: EngineOptions,
    sampling: SamplingOptions,
) -> None:
    """Answer one prompt."""
    if raw:
        template.check_unused()
    if show_drafts and as_json:
        raise SpecraceError("--show-drafts colours the text, which --json replaces; drop one of them")
    if not as_json:
        sampling.check_no_details("add --json")
    params, variables, opening = sampling.params(), template.variables(), template.opening_messages()
    text = read_prompt(prompt, prompt_file, raw=raw)

    engine = engine_options.load()
    if not raw:
        template.check_against(tokenizer_of(engine))
    request = text if raw else [*opening, {"role": "user", "content": text}]
    if as_json:
        completion = engine.generate(request, params, chat_template_kwargs=variables)
        output.write_json(asdict(completion))
    else:
        reply = output.Reply(show_drafts=show_drafts)
        completion = reply.print(engine.stream(request, params, chat_template_kwargs=variables))
    notices.closing_line(completion)
