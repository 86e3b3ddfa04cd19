import json
import os
import re
import shlex
import signal
import subprocess
import sys
from collections import namedtuple
from pathlib import Path

import pytest
from support.tiny import write_model

from specrace.entrypoints.cli.app import run

Result = namedtuple("Result", "status err")


@pytest.fixture(scope="session")
def target(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("target"))


class Folder:
    """The working directory, with a job's in.jsonl and out.jsonl."""

    def __init__(self, path, target, capsys):
        self.input, self.output = path / "in.jsonl", path / "out.jsonl"
        self.engine_flags = ["--model", str(target), "--threads", "1", "--draft", "none"]
        self.processes = []
        self._capsys = capsys

    def write(self, rows):
        self.input.write_text("".join(json.dumps(row) + "\n" for row in rows))

    def save_as(self, name, text, encoding="utf-8"):
        """Make this file the job's input."""
        self.input = self.input.with_name(name)
        self.input.write_bytes(text.encode(encoding))

    def forget_last_reply(self):
        self.output.write_bytes(b"".join(self.output.read_bytes().splitlines(keepends=True)[:-1]))

    def keep_as_an_earlier_release(self, num_rows):
        """Cut the output to its first rows, without the field that releases 0.1.0 and 0.2.0 did not write."""
        lines = self.output.read_bytes().splitlines(keepends=True)[:num_rows]
        self.output.write_bytes(re.sub(rb', "arithmetic_version": \w+', b"", b"".join(lines)))

    def arithmetic_versions(self):
        return [row.get("arithmetic_version", "absent") for row in self.rows().values()]

    def arguments(self, *flags, seed=1):
        """Later flags replace earlier ones."""
        sampling = ["--max-tokens", "8", *([] if seed is None else ["--seed", str(seed)])]
        engine = self.engine_flags[:-2] if "--draft" in flags else self.engine_flags
        return ["batch", self.input.name, "--output", "out.jsonl", *engine, *sampling, *map(str, flags)]

    def run(self, *flags, **options):
        return self.run_exactly(self.arguments(*flags, **options))

    def run_exactly(self, arguments):
        status = run(arguments)
        out, err = self._capsys.readouterr()
        assert out == ""
        return Result(status, err)

    def spawn(self, *flags, prelude=""):
        """The `prelude` is Python that runs first in the new process."""
        program = f"import signal\nsignal.signal({signal.SIGINT}, signal.default_int_handler)\n{prelude}\n"
        command = [
            sys.executable,
            "-c",
            program + "from specrace.entrypoints.cli import main\nmain()",
            *self.arguments(*flags),
        ]
        env = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        self.processes.append(subprocess.Popen(command, env=env, text=True, **pipes))
        return self.processes[-1]

    def rows(self, name="out.jsonl"):
        """By id, none of which may occur twice."""
        rows = [json.loads(line) for line in Path(name).read_text().splitlines()]
        ids = [row.get("custom_id", row["id"]) for row in rows]
        assert len(set(map(str, ids))) == len(rows)
        return dict(zip(ids, rows, strict=True))

    def replies(self, name="out.jsonl"):
        """All but their speed, and the user's own fields."""
        return {row_id: row | {"stats": None, "input": None} for row_id, row in self.rows(name).items()}

    def replies_of_a_clean_run(self, *flags):
        assert self.run(*flags, "--output", "clean.jsonl").status in (0, 4)
        replies = self.replies("clean.jsonl")
        Path("clean.jsonl").unlink()
        return replies

    def refusal(self, *flags, **options):
        """The one line of a run that must leave the output as it is."""
        before = self.output.read_bytes() if self.output.exists() else None
        status, err = self.run(*flags, **options)
        assert (status, err.count("\n")) == (1, 1), err
        assert (self.output.read_bytes() if self.output.exists() else None) == before
        return err


@pytest.fixture
def job(tmp_path, target, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = Folder(tmp_path, target, capsys)
    folder.write({"id": number, "prompt": "abcde"[number]} for number in range(5))
    yield folder
    for process in folder.processes:
        with process:
            process.kill()


@pytest.fixture(scope="session")
def examples():
    """The blocks of docs/batch.md: JSON as text, and commands as the arguments of `specrace`."""
    page = (Path(__file__).parents[3] / "docs" / "batch.md").read_text()
    blocks = {kind: re.findall(f"```{kind}\n(.*?)```", page, re.DOTALL) for kind in ("json", "sh")}
    return blocks["json"], [shlex.split(block.removeprefix("specrace ")) for block in blocks["sh"]]
