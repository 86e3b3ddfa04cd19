"""`specrace generate`: answer one prompt, which comes from an argument, a file or standard input."""

from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Annotated

import typer

from specrace.entrypoints.cli import console
from specrace.entrypoints.cli.chatting.chat_sampling import for_conversation, say_sampling
from specrace.entrypoints.cli.engine_options import EngineOptions
from specrace.entrypoints.cli.option_groups import switch
from specrace.entrypoints.cli.prompt_options import PromptOptions
from specrace.entrypoints.cli.prompt_sources import input_is_waiting, single_prompt
from specrace.entrypoints.cli.sampling_options import SamplingOptions
from specrace.errors import SpecraceError
from specrace.structured.thinking import hides_thinking_tags

CUT_SHORT = 4  # As with `batch`, there is output, but it cannot be used as it is.
ShowDrafts = Annotated[bool, switch("--show-drafts", "Colour the tokens that the drafter guessed.")]
PromptFiles = Annotated[list[str] | None, typer.Option(metavar="FILE", help="Read the prompt from a text file.")]
AsJson = Annotated[bool, switch("--json", "Print one JSON object instead of the text.")]


def generate(
    prompt: Annotated[
        str | None, typer.Argument(metavar="PROMPT", help="The prompt. Without it, or with -, stdin is read.")
    ] = None,
    *,
    prompt_file: PromptFiles = None,
    as_json: AsJson = False,
    show_drafts: ShowDrafts = False,
    template: PromptOptions,
    engine_options: EngineOptions,
    sampling: SamplingOptions,
) -> None:
    """Answer one prompt."""
    read_prompt = partial(single_prompt, prompt, prompt_file or [], raw=template.raw)
    answer(read_prompt, template, engine_options, sampling, as_json=as_json, show_drafts=show_drafts)


def answer(
    read_prompt: Callable[[], str],
    template: PromptOptions,
    engine_options: EngineOptions,
    sampling: SamplingOptions,
    *,
    as_json: bool,
    show_drafts: bool,
    is_conversational: bool = False,
) -> None:
    """The flags are checked before the prompt is read, which may take long."""
    if show_drafts and as_json:
        raise SpecraceError("--show-drafts colours the text, which --json replaces; drop one of them")
    if not as_json:
        sampling.check_no_details("add --json")
    template.check_own_template(engine_options.chat_template)
    params, text = sampling.params(), read_prompt()
    was_waiting = _point_out_unread_input()

    core = engine_options.load()
    template.check_against(core.target.tokenizer)
    if is_conversational:
        say_sampling(params, core.target.generation_config)
        params = for_conversation(params, core.target.generation_config)
    request = core.make_request(template.as_prompt(text), params, template.variables())
    chunks = core.stream([request])
    if as_json:
        (completion,) = (chunk.completion for chunk in chunks if chunk.completion is not None)
        console.write_json(asdict(completion))
    else:
        by_parts = not template.raw and hides_thinking_tags(core.target.tokenizer)
        completion = console.ReplyPrinter(show_drafts=show_drafts, by_parts=by_parts).print(chunks)
    if not was_waiting:
        _point_out_unread_input()
    console.say_stats(completion)
    if request.is_cut_short:
        console.say_cut_short()
        raise typer.Exit(CUT_SHORT)


def _point_out_unread_input() -> bool:
    if is_waiting := input_is_waiting():
        console.say(f"The text on {console.STDIN} is not read, because there is a prompt; `specrace run` joins them")
    return is_waiting
