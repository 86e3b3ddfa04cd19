"""What only a real process shows: signals, pipes, terminals and start-up."""

import os
import signal
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

from specrace.entrypoints.cli.app import run

ENDLESS = ["generate", "hi", "--logit-bias", "4=99"]
INTERRUPT_AN_IMPORT = """
import signal, sys

def interrupt(event, args):
    if event == "import" and args[0] == {module!r}:
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            raise ImportError("what extension modules make of Ctrl-C")

sys.addaudithook(interrupt)
"""
INTERRUPT_A_LOAD = """
import signal, threading
from specrace.checkpoints import Checkpoint

def tensors(self):
    threading.Thread(target=threading.Event().wait).start()  # like a download that goes on
    signal.raise_signal(signal.SIGINT)

Checkpoint.tensors = tensors
"""


def finish(process):
    """The status, stdout, and the lines of stderr that are not about loading."""
    out, err = process.communicate(timeout=60)
    return process.returncode, out, [line for line in err.decode().splitlines() if not line.startswith("Loading")]


def test_ctrl_c_during_the_reply(spawn):
    process = spawn(*ENDLESS)
    assert process.stdout.read(1) == b"d"
    process.send_signal(signal.SIGINT)
    status, _, err = finish(process)
    assert (status, err) == (130, [])


@pytest.mark.parametrize("module", ["click", "specrace.engine.core"])
def test_ctrl_c_during_an_import(spawn, module):
    assert finish(spawn(*ENDLESS, prelude=INTERRUPT_AN_IMPORT.format(module=module))) == (130, b"", [])


def test_ctrl_c_during_a_load_waits_for_no_thread(spawn):
    assert finish(spawn(*ENDLESS, prelude=INTERRUPT_A_LOAD)) == (130, b"", [])


def test_a_closed_pipe_ends_it_quietly(spawn):
    process = spawn(*ENDLESS)
    assert process.stdout.read(20) == b"d" * 20
    process.stdout.close()
    assert process.wait(60) == 141
    assert len(process.stderr.readlines()) == 1  # the one about loading


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_stdout_is_an_error_and_a_full_stderr_is_not(spawn):
    with Path("/dev/full").open("wb") as full:
        status, _, [line] = finish(spawn(*ENDLESS, stdout=full))
        assert status == 1
        assert "cannot write to standard output" in line

        process = spawn(*ENDLESS, "--max-tokens", "2", stderr=full)
        assert (process.stdout.read(), process.wait(60)) == (b"dd\n", 0)


def test_an_ascii_stdout_gets_escapes(spawn):
    process = spawn("generate", "hi", "--logit-bias", "2=99", "--max-tokens", "2", env={"PYTHONIOENCODING": "ascii"})
    assert finish(process)[:2] == (0, b"\\xe9\\xe9\n")


def test_a_terminal_shows_control_characters_instead_of_obeying_them(spawn, terminal):
    process = spawn("generate", "hi", "--logit-bias", "1=99", "--max-tokens", "2", **terminal.streams)
    screen = terminal.read_through(b"seed")
    assert b"\\x1b\\x1b\r\n" in screen
    assert b"100%" in screen
    assert process.wait(60) == 0


def test_no_prompt_on_a_terminal_is_an_error(spawn, terminal):
    status, _, [line] = finish(spawn("generate", stdin=terminal.theirs))
    assert status == 1
    assert "no prompt" in line


@pytest.mark.parametrize("flag", ["--json", "--raw", "--logprobs=0", "--prediction=old.txt"])
def test_run_starts_no_chat_with_a_flag_that_is_for_one_reply(spawn, terminal, flag):
    status, _, [line] = finish(spawn("run", flag, stdin=terminal.theirs))
    assert status == 1 and f"{flag.partition('=')[0]} is not for a chat" in line


def test_piped_text_beside_a_prompt_is_pointed_out_and_left_unread(spawn):
    reader, writer = os.pipe()
    status, out, [_] = finish(spawn(*ENDLESS, "--max-tokens", "2", stdin=reader))
    assert (status, out) == (0, b"dd\n")
    os.write(writer, b"the next line of a script")
    status, out, [line, _] = finish(spawn(*ENDLESS, "--max-tokens", "2", stdin=reader))
    assert os.read(reader, 99) == b"the next line of a script"
    os.close(reader)
    os.close(writer)
    assert (status, out) == (0, b"dd\n")
    assert "is not read, because" in line


@pytest.mark.parametrize(
    ("args", "expected"),
    [([], "generate"), (["--version"], "specrace "), (["generate", "-h"], "Sampling"), (["chat", "--help"], "Engine")],
)
def test_help_and_version(capsys, args, expected):
    assert run(args) == 0
    assert expected in capsys.readouterr().out


def test_the_version_names_the_arithmetic_without_the_engines_imports():
    program = "import sys, specrace.entrypoints.cli.app as app; app.run(['--version']); print('numpy' in sys.modules)"
    out = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert out == f"specrace {metadata.version('specrace')} (arithmetic 2)\nFalse\n"


def test_help_does_not_wait_for_the_engines_imports():
    program = "import sys, specrace.entrypoints.cli.app; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_a_closed_stdout_is_an_error():
    shell = subprocess.run(["sh", "-c", '"$0" -m specrace --version >&- <&-', sys.executable], capture_output=True)
    assert shell.returncode == 1
    assert shell.stderr.startswith(b"specrace: cannot write to standard output")
