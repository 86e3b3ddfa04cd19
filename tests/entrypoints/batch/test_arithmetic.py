"""Each row names the arithmetic that made it. test_resuming.py has the outputs that the real releases wrote."""

import errno
import os
from pathlib import Path

import pytest

from specrace.backends.native.native_backend import NativeBackend


@pytest.fixture
def earlier(job):
    """A job of an earlier release, with two of its five rows done."""
    assert job.run().status == 0
    job.keep_as_an_earlier_release(2)
    return job


def notices(result):
    assert result.status == 0, result.err
    return [line for line in result.err.splitlines() if "arithmetic" in line]


def test_each_new_arithmetic_is_announced_once(earlier, monkeypatch):
    assert notices(earlier.run()) == [
        "out.jsonl keeps its rows from arithmetic 1. "
        "The remaining rows are made by arithmetic 2, which may give a seed another text"
    ]
    earlier.forget_last_reply()
    assert notices(earlier.run()) == []
    earlier.forget_last_reply()
    before = earlier.output.read_bytes()
    monkeypatch.setattr(NativeBackend, "arithmetic_version", 3)
    (notice,) = notices(earlier.run())
    assert "from arithmetic 1 and arithmetic 2. The remaining rows are made by arithmetic 3" in notice
    assert earlier.output.read_bytes().startswith(before) and earlier.arithmetic_versions() == [1, 1, 2, 2, 3]


def test_a_job_of_one_arithmetic_hears_nothing_of_it(job):
    assert notices(job.run()) == []
    job.forget_last_reply()
    assert notices(job.run()) == [] and job.arithmetic_versions() == [2] * 5


def test_transformers_claims_none_for_its_rows_old_or_new(earlier):
    pytest.importorskip("transformers")
    assert notices(earlier.run("--backend", "transformers")) == []
    earlier.forget_last_reply()
    (notice,) = notices(earlier.run())
    assert "from a back end with its own arithmetic" in notice
    assert earlier.arithmetic_versions() == [None] * 4 + [2]


def test_rows_that_an_earlier_release_added_later_get_their_version_too(job):
    job.run()
    ours = job.output.read_bytes().splitlines(keepends=True)[2]
    job.keep_as_an_earlier_release(2)
    job.output.write_bytes(ours + b"\n" + job.output.read_bytes().replace(b"\n", b" \r\n").rstrip())
    assert job.run().status == 0
    job.output.write_bytes(job.output.read_bytes().replace(b"\n\n", b"\n"))
    assert job.arithmetic_versions() == [2, 1, 1, 2, 2]


def test_a_job_that_is_refused_or_finished_is_not_rewritten(earlier):
    assert "--seed was 1" in earlier.refusal("--seed", 2)
    before = earlier.output.read_bytes()
    assert (earlier.run("--backend", "absent").status, earlier.output.read_bytes()) == (1, before)
    earlier.write({"id": number, "prompt": "abcde"[number]} for number in earlier.rows())
    assert (notices(earlier.run()), earlier.output.read_bytes()) == ([], before)


@pytest.mark.parametrize(("is_renamed", "versions"), [(False, ["absent"] * 2), (True, [1, 1])])
def test_a_kill_during_the_rewrite_loses_nothing(earlier, is_renamed, versions):
    kept = earlier.rows()
    pause = f"{'rename(*paths)' if is_renamed else None}, print('paused', flush=True), sys.stdin.read()"
    prelude = f"import os, sys\nrename = os.replace\nos.replace = lambda *paths: ({pause})"
    process = earlier.spawn(prelude=prelude)
    assert process.stdout.readline() == "paused\n"
    assert "another run is writing" in earlier.refusal()
    process.kill()
    process.wait(60)
    assert earlier.arithmetic_versions() == versions

    assert len(notices(earlier.run())) == 1 and earlier.arithmetic_versions() == [1, 1, 2, 2, 2]
    assert all(earlier.rows()[number] == row | {"arithmetic_version": 1} for number, row in kept.items())
    assert sorted(path.name for path in Path().iterdir()) == ["in.jsonl", "out.jsonl"]


def test_an_output_that_cannot_be_replaced_still_resumes(earlier, monkeypatch):
    """A file that is mounted into a container by itself can be appended to, but not replaced."""

    def refuse(*_):
        raise OSError(errno.EBUSY, os.strerror(errno.EBUSY))

    monkeypatch.setattr(Path, "replace", refuse)
    cannot_copy, keeps = notices(earlier.run())
    assert "Cannot copy out.jsonl" in cannot_copy and "from arithmetic 1" in keeps
    assert earlier.arithmetic_versions() == ["absent", "absent", 2, 2, 2]
    assert sorted(path.name for path in Path().iterdir()) == ["in.jsonl", "out.jsonl"]


def test_a_version_that_is_no_number_is_refused(job):
    job.run()
    job.output.write_text(job.output.read_text().replace('"arithmetic_version": 2', '"arithmetic_version": [2]'))
    assert "line 1 of out.jsonl is not a row" in job.refusal()
