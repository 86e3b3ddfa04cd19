"""The commands that answer a user: `generate` answers one prompt, `chat` converses, and `run` does either."""

import errno
import json
import os
import re
import select
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from typing import Any

import click

from specrace.config import EngineConfig
from specrace.entrypoints.cli import console, interrupts, result_files
from specrace.entrypoints.cli.console import STDIN
from specrace.entrypoints.cli.conversation import (
    Conversation,
    ReplyPrinter,
    for_conversation,
    say_outcome,
    say_sampling,
)
from specrace.entrypoints.cli.engine_options import ENGINE_FLAGS, MODEL_ARGUMENT, engine_config, load_engine
from specrace.entrypoints.cli.flags import Command, Flag, Flags, first_given
from specrace.entrypoints.cli.request_options import (
    PROMPT_FLAGS,
    REPLY_FLAGS,
    TEMPLATE_FLAGS,
    PromptFormat,
    sampling_flags,
    sampling_params,
)
from specrace.errors import SpecraceError
from specrace.utils.user_files import decode_text, read_lines, read_text

CUT_SHORT = 4  # As with `batch`, there is output, but it cannot be used as it is.
_KEYS = "/clear starts again, /exit or Ctrl-D ends the chat, and Ctrl-C stops a reply"
_STDIN_PATHS = ("/dev/stdin", "/dev/fd/0", "/proc/self/fd/0")
_HOW_TO_GIVE_ONE = "give it as an argument, in --prompt-file FILE, or through a pipe"
_QUIET_WAIT_S = 2.0  # After this long without input, the user is told what we are waiting for.
_DETAILS = "--logprobs", "--prompt-logprobs", "--trace"
_INPUT_FILES = "prediction", "response_format", "grammar", "tools", "chat_template"
_SHOW_DRAFTS = Flag("--show-drafts", None, "Colour the tokens that the drafter guessed.")
_CHAT_FLAGS = [MODEL_ARGUMENT, *ENGINE_FLAGS, *sampling_flags(is_conversational=True)]
_ANSWER_FLAGS = [
    click.Argument(["prompt"], required=False),
    *PROMPT_FLAGS,
    *REPLY_FLAGS,
    Flag("--prompt-file", "FILE", "Read the prompt from a text file.", multiple=True),
    Flag("--json as_json", None, "Print one JSON object instead of the text."),
    Flag("--receipt", "FILE", "Save a record of the reply, which `specrace verify` checks."),
    _SHOW_DRAFTS,
]


@click.command(cls=Command, params=[*ENGINE_FLAGS, *sampling_flags(), *_ANSWER_FLAGS])
def generate(prompt: str | None, **flags: Any) -> None:
    """Answer one prompt.

    Without PROMPT or a file, or if PROMPT is -, standard input is read.
    """
    _answer(engine_config(flags), partial(_single_prompt, prompt, flags["prompt_file"]), flags)


@click.command(cls=Command, params=[*_CHAT_FLAGS, *TEMPLATE_FLAGS, _SHOW_DRAFTS])
def chat(**flags: Any) -> None:
    """Chat with a model. From a pipe, each line is a message."""
    _chat(engine_config(flags), flags)


@click.command(cls=Command, params=[*_CHAT_FLAGS, *_ANSWER_FLAGS])
def run(prompt: str | None, **flags: Any) -> None:
    """Chat with a model, or answer one prompt.

    MODEL is as in --model. Files and piped text are added to PROMPT.
    """
    if prompt is None and (only_argument := flags["model_argument"]) is not None:
        if first_given("--model"):
            prompt = flags.pop("model_argument")
        elif len(only_argument.split()) > 2 and not os.path.exists(only_argument):  # noqa: PTH110
            raise click.UsageError("the model comes before the prompt, as in: specrace run MODEL PROMPT")
    config, prompt_file = engine_config(flags), flags["prompt_file"]
    if prompt is not None or prompt_file or not sys.stdin.isatty():
        other_files = [flags[name] for name in _INPUT_FILES]
        _answer(config, partial(_joined_prompt, prompt, prompt_file, other_files), flags, is_conversational=True)
    elif flag := first_given("--json", "--raw", "--prediction", "--receipt", *_DETAILS):
        raise SpecraceError(f"{flag} is not for a chat; give a prompt after the model")
    else:
        _chat(config, flags)


def _answer(
    config: EngineConfig, read_prompt: Callable[..., str], flags: Flags, *, is_conversational: bool = False
) -> None:
    """The flags are checked before the prompt is read, which may take long."""
    if flags["show_drafts"] and flags["as_json"]:
        raise SpecraceError("--show-drafts colours the text, which --json replaces; drop one of them")
    if not flags["as_json"] and (flag := first_given(*_DETAILS)):
        raise SpecraceError(f"{flag} shows only in the JSON of a single reply; add --json")
    receipt_file = flags["receipt"]
    in_use = {f"--{name.replace('_', '-')}": flags[name] for name in _INPUT_FILES}
    for others in in_use, *({"--prompt-file": file} for file in flags["prompt_file"]):
        result_files.check("--receipt", receipt_file, result_files.JSON, in_use=others)
    form, params = PromptFormat(flags), sampling_params({**flags, "receipt": receipt_file is not None})
    text = read_prompt(raw=form.raw)
    was_waiting = _point_out_unread_input()

    core = load_engine(config)
    form.check_against(core.target.tokenizer)
    if is_conversational:
        say_sampling(params, core.target.generation_config)
        params = for_conversation(params, core.target.generation_config)
    request = core.make_request(form.as_prompt(text), params, form.variables)
    chunks = core.stream([request])
    if flags["as_json"]:
        (completion,) = (chunk.completion for chunk in chunks if chunk.completion is not None)
        console.write_json(asdict(completion))
    else:
        ReplyPrinter(core, show_drafts=flags["show_drafts"], raw=form.raw).print(chunks)
    if receipt_file is not None and request.completion is not None:
        result_files.save(receipt_file, json.dumps(request.completion.receipt) + "\n")
    if not was_waiting:
        _point_out_unread_input()
    say_outcome(request)
    if request.is_cut_short:
        raise click.exceptions.Exit(CUT_SHORT)


def _point_out_unread_input() -> bool:
    if is_waiting := console.input_is_waiting():
        console.say(f"The text on {STDIN} is not read, because there is a prompt; `specrace run` joins them")
    return is_waiting


def _chat(config: EngineConfig, flags: Flags) -> None:
    form, params = PromptFormat(flags), sampling_params(flags)
    core = load_engine(config)
    form.check_against(core.target.tokenizer)
    conversation = Conversation(core, params, form.variables, form.opening, show_drafts=flags["show_drafts"])
    if not sys.stdin.isatty():
        return _chat_from_pipe(conversation)
    with interrupts.exiting_at_once():
        from specrace.entrypoints.cli.terminal_chat import chat_at_terminal
    return chat_at_terminal(conversation)


def _chat_from_pipe(conversation: Conversation) -> None:
    """The lines may be anybody's text, so no command here reads or writes a file."""
    conversation.show_sampling()
    any_failed = False
    for line in read_lines(sys.stdin.buffer, STDIN):
        command = line.strip()
        if command == "/exit":
            break
        if command == "/clear":
            conversation.clear()
        elif re.fullmatch(r"/[a-z?]+", command):
            console.say(f"{command} was not sent; {_KEYS}")
        elif command:
            any_failed |= not conversation.answer(line)
    if any_failed:  # A person would have seen the error, but a script has only the status.
        raise click.exceptions.Exit(1)


def _single_prompt(argument: str | None, files: Sequence[str], *, raw: bool) -> str:
    """Standard input may belong to a script's loop, so it is read only if it is named or is the only source."""
    if len(files) + (argument is not None) > 1:
        given = "is both a prompt argument and a --prompt-file" if argument is not None else "are several prompt files"
        raise SpecraceError(f"there {given}; drop one of them, or use `specrace run`, which joins them")
    if argument is None and not files and sys.stdin.isatty():
        raise SpecraceError(f"there is no prompt; {_HOW_TO_GIVE_ONE}")
    return _joined(_texts("-" if argument is None and not files else argument, files), raw=raw)


def _joined_prompt(argument: str | None, files: Sequence[str], other_files: Iterable[object], *, raw: bool) -> str:
    """Standard input comes last, unless it is a terminal or one of `other_files`, which other flags name."""
    texts = _texts(argument, files)
    is_taken = any(name == STDIN for name, _ in texts) or any(file in _STDIN_PATHS for file in other_files)
    if not is_taken and not sys.stdin.isatty():
        with suppress(OSError):  # A stream without a descriptor never keeps us waiting.
            if texts and not select.select([sys.stdin], [], [], _QUIET_WAIT_S)[0]:
                console.say(f"Waiting for the rest of the prompt on {STDIN}; if there is none, add < /dev/null")
        texts.append((STDIN, _read_stdin()))
    return _joined(texts, raw=raw)


def _texts(argument: str | None, files: Sequence[str]) -> list[tuple[str, str]]:
    """Return each source's name and text."""
    texts = []
    if argument is not None and argument != "-":
        texts.append(("the argument", console.typed_text(argument, "the prompt")))
    for file in ["-", *files] if argument == "-" else files:
        texts.append((STDIN, _read_stdin()) if file in ("-", *_STDIN_PATHS) else (file, read_text(file)))
    return texts


def _joined(texts: Sequence[tuple[str, str]], *, raw: bool) -> str:
    if raw:
        prompt = "".join(text for _, text in texts)
    else:  # Editors and `echo` end the last line, which should not change the reply.
        prompt = "\n\n".join(text.rstrip("\n") for _, text in texts if text.strip())
    if not prompt:
        sources = " and ".join(name for name, _ in texts) or STDIN
        raise SpecraceError(f"the prompt in {sources} is empty; {_HOW_TO_GIVE_ONE}")
    return prompt


def _read_stdin() -> str:
    try:
        return decode_text(sys.stdin.buffer.read(), STDIN)
    except OSError as error:
        if error.errno in (errno.EBADF, None):  # The stream is not open for reading, as under nohup.
            return ""
        raise SpecraceError(f"cannot read a prompt from {STDIN} ({error.strerror}); {_HOW_TO_GIVE_ONE}") from None
