"""Real processes that are killed, interrupted, or out of disk."""

import signal
from pathlib import Path

import pytest

PAUSING_DRAFTER = """
import sys
from specrace import Drafter, TokenTree

class Pausing(Drafter):
    num_started = 0

    def start(self, request):
        self.num_started += 1
        if self.num_started == 12:
            print("paused", flush=True)
            sys.stdin.read()

    def propose(self, requests, budgets):
        return [TokenTree(request.tokens[-1]) for request in requests]
"""


@pytest.fixture
def paused(job):
    """A process in mid-job, which goes on when its stdin closes."""
    job.write({"prompt": "same", "ignore_eos": True, "max_tokens": 3 + number % 5} for number in range(30))
    Path("pausing.py").write_text(PAUSING_DRAFTER)
    process = job.spawn("--draft", "pausing.py:Pausing", "--tree", "chain:1", "--max-batch", 4)
    assert process.stdout.readline() == "paused\n"
    assert 8 <= len(job.rows()) < 12  # every finished row is on disk already
    return process


def check_resumes(job):
    kept = job.output.read_bytes()
    status, err = job.run()
    assert status == 0 and f"Resuming after {len(kept.splitlines())} of" in err
    assert job.output.read_bytes().startswith(kept)
    assert job.replies() == job.replies_of_a_clean_run()


def test_a_second_run_is_refused_until_the_first_is_killed(job, paused):
    assert "another run is writing to out.jsonl" in job.refusal()
    paused.kill()
    assert paused.wait(60) == -signal.SIGKILL
    check_resumes(job)


def test_ctrl_c(job, paused):
    paused.send_signal(signal.SIGINT)
    assert paused.wait(60) == 130
    assert paused.stderr.read().endswith(f"Stopped after {len(job.rows())} of 30 rows; the same command resumes\n")
    check_resumes(job)


def limit_files_to(num_bytes):
    return f"import resource\nresource.setrlimit(resource.RLIMIT_FSIZE, ({num_bytes}, {num_bytes}))"


def test_a_full_disk(job):
    process = job.spawn(prelude=limit_files_to(2000))
    _, err = process.communicate(timeout=60)
    assert process.returncode == 1
    assert err.endswith("cannot write out.jsonl (File too large); make room, and the same command resumes\n")
    assert 0 < len(job.rows()) < 5
    check_resumes(job)


def test_a_full_disk_while_dropping_error_rows_loses_nothing(job):
    job.write(["a", "b", ""])
    job.run()
    before = job.output.read_bytes()
    process = job.spawn("--retry-errors", prelude=limit_files_to(1000))
    assert "cannot write out.jsonl" in process.communicate(timeout=60)[1]
    assert job.output.read_bytes() == before
    assert sorted(path.name for path in Path().iterdir()) == ["in.jsonl", "out.jsonl"]


def test_the_next_run_removes_the_copy_that_a_killed_run_left(job):
    job.write(["a", "b", ""])
    job.run()
    before = job.output.read_bytes()
    stop_at_sync = "import os, sys\nos.fsync = lambda _: (print('copied', flush=True), sys.stdin.read())"
    process = job.spawn("--retry-errors", prelude=stop_at_sync)
    assert process.stdout.readline() == "copied\n"
    (copy,) = {path.name for path in Path().iterdir()} - {"in.jsonl", "out.jsonl"}

    job.run("--output", "another.jsonl")
    assert Path(copy).exists()  # its writer is still alive
    process.kill()
    process.wait(60)
    assert (job.run().status, job.output.read_bytes()) == (4, before)
    assert sorted(path.name for path in Path().iterdir()) == ["another.jsonl", "in.jsonl", "out.jsonl"]
