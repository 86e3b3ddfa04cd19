import io
import os
import pty
import select
import subprocess
import sys
import time
from collections import namedtuple

import pytest
from support.tiny import LETTERS, write_model, write_tokenizer

from specrace import Engine
from specrace.engine.core import EngineCore
from specrace.entrypoints.cli.app import run

Result = namedtuple("Result", "status out err")
PATIENCE_S = 60  # only a hang takes this long


@pytest.fixture(scope="session")
def target(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("target"))


@pytest.fixture(scope="session")
def draft(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("draft"), blur=0.1)


@pytest.fixture(scope="session")
def odd_model(tmp_path_factory):
    """Token 1 is ESC, token 2 is not ASCII, and token 3 is rich's markup. The context is all but endless."""
    folder = write_model(tmp_path_factory.mktemp("odd"), max_position_embeddings=1_000_000)
    write_tokenizer(folder, ["\x1b", "é", "[/red]", *LETTERS[3:]])
    return folder


@pytest.fixture(scope="session")
def engine(target):
    return Engine(target, "none", threads=1)


@pytest.fixture
def cli(target, capsys, monkeypatch):
    """Runs a command in this process, on the tiny target unless the arguments name another model."""

    def cli(command, *args, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        draft = [] if {"--draft", "--method"} & set(args) else ["--draft", "none"]
        status = run([command, "--model", str(target), *draft, "--threads", "1", *map(str, args)])
        return Result(status, *capsys.readouterr())

    return cli


@pytest.fixture
def spawn(odd_model):
    """Starts a command in a process of its own. The `prelude` is Python that runs there first."""
    processes = []

    def spawn(command, *args, prelude=None, env=None, **streams):
        program = (
            ["-m", "specrace"]
            if prelude is None
            else ["-c", f"from specrace.entrypoints.cli import main\n{prelude}\nmain()"]
        )
        options = ["--model", str(odd_model), "--draft", "none", "--threads", "1"]
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
        env = os.environ | {"TERM": "xterm", "PYTHONUNBUFFERED": "", "PYTHONIOENCODING": "utf-8"} | (env or {})
        processes.append(subprocess.Popen([sys.executable, *program, command, *options, *args], env=env, **streams))
        return processes[-1]

    yield spawn
    for process in processes:
        with process:
            process.kill()


class Terminal:
    def __init__(self):
        self.ours, self.theirs = pty.openpty()
        self.streams = dict.fromkeys(["stdin", "stdout", "stderr"], self.theirs)
        self._unread = b""

    def type(self, keys):
        os.write(self.ours, keys)

    def read_through(self, expected):
        deadline = time.monotonic() + PATIENCE_S  # an endless reply is a hang too
        while expected not in self._unread:
            left_s = deadline - time.monotonic()
            assert left_s > 0 and select.select([self.ours], [], [], left_s)[0], (
                f"no {expected} in {self._unread[-500:]}"
            )
            self._unread += os.read(self.ours, 65536)
        before, _, self._unread = self._unread.partition(expected)
        return before + expected


@pytest.fixture
def terminal():
    terminal = Terminal()
    yield terminal
    os.close(terminal.ours)
    os.close(terminal.theirs)


@pytest.fixture
def requests(monkeypatch):
    """The prompt, the params and the template's variables of every request that a core runs."""
    made, seen, make_request, stream = {}, [], EngineCore.make_request, EngineCore.stream

    def making(self, prompt, params, variables):
        request = make_request(self, prompt, params, variables)
        made[request] = {"prompt": prompt, "params": params, "variables": variables}
        return request

    def running(self, group):
        seen.extend(made[request] for request in group)
        return stream(self, group)

    monkeypatch.setattr(EngineCore, "make_request", making)
    monkeypatch.setattr(EngineCore, "stream", running)
    return seen
