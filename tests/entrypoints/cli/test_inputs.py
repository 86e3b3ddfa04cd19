"""Whatever a user hands to a command is used, refused or pointed out."""

import json
import os
import subprocess
import sys

import pytest

ECHO = ["--max-tokens=1", "--json"]


def contents(requests):
    return [request["prompt"][-1]["content"] for request in requests]


def test_run_waits_for_a_late_pipe_and_says_so(spawn):
    prelude = "from specrace.entrypoints.cli.commands import generate\ngenerate._QUIET_WAIT_S = 0"
    process = spawn("run", "Sum up:", *ECHO, prelude=prelude, stdin=subprocess.PIPE)
    assert b"Waiting for the rest of the prompt" in process.stderr.readline()
    out, _ = process.communicate(b"my notes\n", timeout=60)
    assert json.loads(out)["stats"]["prompt_tokens"] == len("U:Sum up:\n\nmy notes\nA:")


def test_run_joins_its_argument_its_files_and_its_input(cli, requests, tmp_path):
    for name in "one", "two":
        (tmp_path / name).write_text(f"file {name}\r\n", encoding="utf-16")
    files = ["--prompt-file", tmp_path / "one", "--prompt-file", tmp_path / "two"]
    for args, stdin in [
        (["Sum up:", *files], b" notes\n"),
        (["Sum up:", "--prompt-file", "-", *files[:2]], "notes".encode("utf-16")),
        (["Sum up:"], b"\n"),
        ([""], b"notes"),
        (["-"], b"notes"),
    ]:
        assert cli("run", *args, *ECHO, stdin=stdin).status == 0
    assert contents(requests) == [
        "Sum up:\n\nfile one\n\nfile two\n\n notes",
        "Sum up:\n\nnotes\n\nfile one",
        "Sum up:",
        "notes",
        "notes",
    ]
    cli("run", "--raw", "def f:", *ECHO, stdin=b"\n  pass\n")
    assert requests[-1]["prompt"] == "def f:\n  pass\n"


def test_run_refuses_input_that_is_no_text(cli):
    status, _, err = cli("run", "Describe:", stdin=b"\x89PNG\r\n\x1a\n\0\0")
    assert status == 1 and "standard input" in err


def test_run_leaves_out_an_input_that_is_write_only_or_belongs_to_a_flag(spawn, tmp_path):
    (tmp_path / "old").write_text("the earlier text")
    with (tmp_path / "old").open() as old, (tmp_path / "nohup").open("w") as write_only:
        for flags, stdin in ([], write_only), (["--draft=lookup", "--prediction=/dev/stdin"], old):
            out, _ = spawn("run", "hi", *ECHO, *flags, stdin=stdin).communicate(timeout=60)
            assert json.loads(out)["stats"]["prompt_tokens"] == len("U:hi\nA:")


def test_generate_leaves_a_loop_its_lines(target, tmp_path):
    (tmp_path / "lines").write_text("a\nbcd\n")
    loop = 'while read line; do "$0" -m specrace generate "$line" "$@"; done'
    with (tmp_path / "lines").open() as lines:
        flags = ["--model", target, "--draft=none", "--threads=1", *ECHO]
        out = subprocess.check_output(["sh", "-c", loop, sys.executable, *flags], stdin=lines, timeout=120)
    assert [json.loads(line)["stats"]["prompt_tokens"] for line in out.splitlines()] == [6, 8]


def test_generate_points_out_input_that_comes_during_the_reply(spawn):
    reader, writer = os.pipe()
    prelude = (
        "import os\nfrom specrace.entrypoints.cli import console\n"
        f"console.write = lambda text: os.write({writer}, b'late')"
    )
    process = spawn("generate", "hi", *ECHO, prelude=prelude, stdin=reader, pass_fds=[writer])
    assert b"`specrace run` joins them" in process.communicate(timeout=60)[1]
    assert os.read(reader, 9) == b"late"
    os.close(reader)
    os.close(writer)


def test_prompts_that_are_piped_to_a_measurement_are_pointed_out(spawn, tmp_path):
    (tmp_path / "prompts").write_text("hello\n")
    with (tmp_path / "prompts").open() as prompts:
        process = spawn("bench", "--limit=1", "--repeats=1", "--max-tokens=1", stdin=prompts)
        assert b"add --prompts /dev/stdin" in process.communicate(timeout=60)[1]


@pytest.mark.parametrize(("command", "flag"), [("generate", "--response-format"), ("bench", "--prompts")])
def test_a_file_that_a_later_flag_replaces_is_pointed_out(cli, command, flag, tmp_path):
    (last := tmp_path / "empty").touch()
    assert cli(command, flag, "a", flag, last).err.startswith(f"Only the last {flag} counts, which is {last}\n")


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["run", "hi", "--system", "a", "--system", "b"], "--system takes one value"),
        (["chat", "--tools", "a", "--tools", "b"], "--tools takes one value"),
        (["generate", "--prompt-file", "a", "--prompt-file", "b"], "several prompt files"),
        *(([name, "--raw", "--chat-template", "a"], "which --raw skips") for name in ("run", "generate", "bench")),
    ],
)
def test_a_flag_that_would_be_dropped_is_refused(cli, args, cause):
    status, _, err = cli(*args)
    [line] = err.splitlines()
    assert status == 1 and cause in line


@pytest.mark.parametrize(
    ("command", "flag", "name", "better"),
    [
        ("bench", "--output", "speeds.CSV", "speeds.json"),
        ("bench", "--output", "speeds.json.gz", "speeds.json"),
        ("analyze", "--output", "found.html", "found.json"),
        ("analyze", "--report", "found.pdf", "found.html"),
        ("analyze", "--report", "found.json", "found.html"),
    ],
)
def test_a_result_is_not_saved_under_the_name_of_another_format(cli, tmp_path, command, flag, name, better):
    status, _, err = cli(command, "--draft", "lookup", flag, tmp_path / name)
    [line] = err.splitlines()
    assert status == 1 and line.endswith(f"name it {tmp_path / better}")
    assert list(tmp_path.iterdir()) == []
