"""`specrace generate`: answer one prompt, which comes from an argument, a file or standard input."""

import fcntl
import sys
import termios
from dataclasses import asdict
from typing import Annotated

import typer

from specrace.entrypoints.cli import console
from specrace.entrypoints.cli.console import STDIN, typed_text
from specrace.entrypoints.cli.engine_options import EngineOptions
from specrace.entrypoints.cli.option_groups import switch
from specrace.entrypoints.cli.prompt_options import PromptOptions
from specrace.entrypoints.cli.sampling_options import SamplingOptions
from specrace.errors import SpecraceError
from specrace.structured.thinking import hides_thinking_tags
from specrace.utils.user_files import decode_text, read_text

ShowDrafts = Annotated[bool, switch("--show-drafts", "Colour the tokens that the drafter guessed.")]
PromptFile = Annotated[str | None, typer.Option(metavar="FILE", help="Read the prompt from a text file.")]
AsJson = Annotated[bool, switch("--json", "Print one JSON object instead of the text.")]
_HOW_TO_GIVE_ONE = "give it as an argument, in --prompt-file FILE, or through a pipe"


def generate(
    prompt: Annotated[
        str | None, typer.Argument(metavar="PROMPT", help="The prompt. Without it, or with -, stdin is read.")
    ] = None,
    *,
    prompt_file: PromptFile = None,
    as_json: AsJson = False,
    show_drafts: ShowDrafts = False,
    template: PromptOptions,
    engine_options: EngineOptions,
    sampling: SamplingOptions,
) -> None:
    """Answer one prompt."""
    if show_drafts and as_json:
        raise SpecraceError("--show-drafts colours the text, which --json replaces; drop one of them")
    if not as_json:
        sampling.check_no_details("add --json")
    params, text = sampling.params(), _read_prompt(prompt, prompt_file, raw=template.raw)

    core = engine_options.load()
    template.check_against(core.target.tokenizer)
    chunks = core.stream([core.make_request(template.as_prompt(text), params, template.variables())])
    if as_json:
        (completion,) = (chunk.completion for chunk in chunks if chunk.completion is not None)
        console.write_json(asdict(completion))
    else:
        by_parts = not template.raw and hides_thinking_tags(core.target.tokenizer)
        completion = console.ReplyPrinter(show_drafts=show_drafts, by_parts=by_parts).print(chunks)
    console.say_stats(completion)


def _read_prompt(argument: str | None, file: str | None, *, raw: bool) -> str:
    if argument is not None and file is not None:
        raise SpecraceError("there is both a prompt argument and a --prompt-file; drop one of them")
    if argument is None and file is None and sys.stdin.isatty():
        raise SpecraceError(f"there is no prompt; {_HOW_TO_GIVE_ONE}")

    if argument in (None, "-") and file in (None, "-", "/dev/stdin"):
        source, text = STDIN, _read_stdin()
    elif file is not None:
        source, text = file, read_text(file)
    else:
        source, text = "the argument", typed_text(argument or "", "the prompt")

    if source != STDIN and _input_is_waiting():
        console.say(f"The text on {STDIN} is not read, because the prompt comes from {source}")
    if not raw:
        text = text.rstrip("\n")  # Editors and `echo` end the last line, which should not change the reply.
    if not (text if raw else text.strip()):
        raise SpecraceError(f"the prompt in {source} is empty; {_HOW_TO_GIVE_ONE}")
    return text


def _read_stdin() -> str:
    try:
        return decode_text(sys.stdin.buffer.read(), STDIN)
    except OSError as error:  # This happens under nohup.
        raise SpecraceError(f"cannot read a prompt from {STDIN} ({error.strerror}); {_HOW_TO_GIVE_ONE}") from None


def _input_is_waiting() -> bool:
    """This neither waits nor reads: the input may be meant for the script that called us."""
    try:
        return not sys.stdin.isatty() and any(fcntl.ioctl(sys.stdin.fileno(), termios.FIONREAD, bytes(4)))
    except OSError:
        return False
