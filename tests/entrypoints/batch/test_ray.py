"""Jobs on a real Ray, which lives in a network namespace that has only loopback."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from support.tiny import write_model

from specrace import SpecraceError

# With process ids of their own, none of Ray's processes can outlive the tests.
UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
ISOLATED = [*UNSHARE, "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
DYING_DRAFTER = """
import os, signal, time
from pathlib import Path
from specrace import Drafter, TokenTree

HERE = Path(__file__).parent

class Dying(Drafter):
    def start(self, request):
        (HERE / f"worker-{os.getpid()}").touch()
        while len(list(HERE.glob("worker-*"))) < 2:  # or the first worker to be up could do it all
            time.sleep(0.05)

    def propose(self, requests, budgets):
        num_written = len((HERE / "out.jsonl").read_bytes().splitlines())
        is_marked = any(26 in request.tokens[: request.num_prompt_tokens] for request in requests)
        if is_marked and not (HERE / "killed").exists():
            (HERE / "killed").write_text(str(num_written))
            os.kill(os.getpid(), signal.SIGKILL)
        return [TokenTree(request.tokens[-1]) for request in requests]
"""
IDLE_DRAFTER = """
class Idle(Drafter):
    def propose(self, requests, budgets):
        return [TokenTree(request.tokens[-1]) for request in requests]
"""


def skip_unless_isolated():
    if not all(map(shutil.which, ["unshare", "ip"])):
        pytest.skip("Ray needs a network namespace, and unshare or ip is not installed")
    names = "import socket; print(*(name for _, name in socket.if_nameindex()))"
    probe = subprocess.run([*ISOLATED, sys.executable, "-c", names], capture_output=True, text=True, timeout=60)
    if probe.stdout != "lo\n":
        pytest.skip(f"cannot make a network namespace with only loopback for Ray: {probe.stderr or probe.stdout}")


@pytest.fixture(scope="module")
def on_ray():
    """Runs a command that joins the cluster, and gives its status and its stderr."""
    if importlib.util.find_spec("ray") is None:
        pytest.skip("the ray extra is not installed")
    skip_unless_isolated()
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as short:  # sockets' paths are limited
        env = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        env |= {"RAY_TMPDIR": short, "HOME": short, "RAY_OVERRIDE_RESOURCES": '{"CPU": 2}'}
        command = [*ISOLATED, sys.executable, "-P", Path(__file__).with_name("ray_cluster.py")]
        with subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as cluster:

            def on_ray(arguments):
                print(json.dumps([str(Path.cwd()), arguments]), file=cluster.stdin, flush=True)
                status, out, err = json.loads(cluster.stdout.readline())
                assert out == ""
                return status, err

            yield on_ray
            cluster.kill()


def test_the_documented_example_gives_the_texts_of_one_process(job, on_ray, examples):
    (rows, bad_row, *_), (alone, *_, with_ray) = examples
    job.input.write_text(rows + bad_row)
    write_model(Path("my+draft"), blur=0.1)  # The workers have another working directory.
    Path("lookup").mkdir()
    Path("c++").write_text("some words to copy")
    status, err = on_ray([*with_ray, *job.engine_flags, "--draft", "lookup+my+draft+corpus:c++"])
    assert status == 4 and "workers: 2, threads each: 1" in err, err
    job.run_exactly([*alone, *job.engine_flags])
    assert job.replies("ray.jsonl") == job.replies()


def test_a_table_is_that_of_one_process(job, on_ray):
    job.save_as("in.csv", "text,label\n" + "".join(f"{letter},x\n" for letter in "abcdef"))
    flags = "--template", "Say {text}", "--n", 2
    assert on_ray(job.arguments(*flags, "--output", "ray.csv", "--ray", "--ray-workers", 1))[0] == 0
    assert job.run(*flags, "--output", "alone.csv").status == 0
    assert Path("ray.csv").read_bytes() == Path("alone.csv").read_bytes()


def test_a_job_resumes_on_ray_and_outlives_a_killed_worker(job, on_ray):
    rows = [{"prompt": "z" if number == 40 else "same", "ignore_eos": True} for number in range(60)]
    job.write(rows[:5])
    job.run()
    job.write(rows)
    Path("dying.py").write_text(DYING_DRAFTER)
    flags = "--draft", "dying.py:Dying", "--tree", "chain:1", "--max-batch", 2, "--ray", "--ray-workers", 2

    status, err = on_ray(job.arguments(*flags))
    assert status == 0 and "Resuming after 5 of 60 rows" in err, err
    assert 5 <= int(Path("killed").read_text()) < 60
    assert len(list(Path().glob("worker-*"))) >= 2
    assert job.replies() == job.replies_of_a_clean_run()


def test_a_job_of_an_earlier_release_resumes_with_one_notice(job, on_ray):
    job.run()
    job.keep_as_an_earlier_release(2)
    status, err = on_ray(job.arguments("--ray", "--ray-workers", 2))
    assert status == 0 and err.count("keeps its rows from arithmetic 1") == 1, err
    assert job.arithmetic_versions() == [1, 1, 2, 2, 2]


def test_workers_print_the_date_of_the_job(job, on_ray):
    Path("dated.jinja").write_text("{{ strftime_now('%Y %S %f') }}:{{ messages[-1].content }}")
    dated = "--chat-template", "dated.jinja"
    job.run(*dated)
    first = job.rows()[0]
    first["settings"]["template_time"] = "2024-02-29T23:59:59"
    for name in "out.jsonl", "alone.jsonl":
        Path(name).write_text(json.dumps(first) + "\n")
    status, err = on_ray(job.arguments(*dated, "--ray", "--ray-workers", 2))
    assert status == 0, err
    job.run(*dated, "--output", "alone.jsonl")
    assert job.replies() == job.replies("alone.jsonl")


def test_a_worker_with_other_weights_stores_nothing(job, on_ray):
    """The drafter's file runs on the worker just before it loads, and swaps the weights that the driver has seen."""
    model, other = write_model(Path("model").absolute()), write_model(Path("other").absolute(), seed=1)
    swap = f"import shutil\nshutil.copy({str(other / 'model.safetensors')!r}, {str(model)!r})\n"
    Path("swapping.py").write_text(swap + "from specrace import Drafter, TokenTree\n" + IDLE_DRAFTER)
    flags = "--model", model, "--draft", "swapping.py:Idle", "--tree", "chain:1", "--ray", "--ray-workers", 1
    status, err = on_ray(job.arguments(*flags))
    assert (status, job.rows()) == (1, {}) and "--model had other files" in err, err


def test_a_worker_that_cannot_load_gives_the_usual_line(job, on_ray):
    status, err = on_ray(job.arguments("--ray", "--model", "/absent"))
    assert (status, job.rows()) == (1, {})
    assert err.endswith("\n" + job.run("--model", "/absent").err) and "Traceback" not in err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--ray-workers", 2], "nothing without --ray"),
        (["--ray", "--ray-workers", 0], "--ray-workers is 0"),
        (["--ray", "--threads", 0], "--threads is 0"),
        (["--ray", "--ray-gpus", -1], "--ray-gpus is -1"),
        (["--ray", "--tensor-parallel"], "torchrun"),
    ],
)
def test_bad_flags_are_refused_before_ray_starts(job, monkeypatch, flags, cause):
    monkeypatch.setitem(sys.modules, "ray", None)  # so that no fault here can start it outside the namespace
    monkeypatch.setitem(sys.modules, "specrace.entrypoints.batch.on_ray", None)
    assert cause in job.refusal(*flags)


@pytest.fixture
def plan_workers():
    """Importing Ray starts nothing."""
    pytest.importorskip("ray", reason="the ray extra is not installed")
    from specrace.entrypoints.batch.on_ray import plan_workers

    return plan_workers


@pytest.mark.parametrize(
    ("asked", "plan"),
    [
        ((None, None, 0), (2, 8, 0)),
        ((3, None, 0), (3, 8, 0)),
        ((4, None, 0), (4, 5, 0)),
        ((None, 12, 0), (1, 12, 0)),
        ((None, None, 1), (4, 4, 1)),
        ((None, None, 0.5), (8, 2, 0.5)),
    ],
)
def test_the_workers_fill_the_cluster(plan_workers, asked, plan):
    assert plan_workers([{}, {"CPU": 8.0}, {"CPU": 16.0, "GPU": 4.0}], *asked) == plan


@pytest.mark.parametrize("asked", [(3, None, 0), (None, 3, 0), (None, None, 1)])
def test_workers_that_would_wait_for_ever_are_refused(plan_workers, asked):
    with pytest.raises(SpecraceError, match="has room for"):
        plan_workers([{"CPU": 2.0}], *asked)
