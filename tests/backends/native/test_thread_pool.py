"""The pool is a good neighbour: to Python's threads, to the machine, and to a forked child."""

import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.native import assert_same_bits, load, make_input, score_text, some_tokens, tiny_backend
from support.tiny import write_model

TEXT = some_tokens(100)
TASKS = Path("/proc/self/task")
needs_proc = pytest.mark.skipif(not TASKS.exists(), reason="reads thread states from /proc")


def eventually(condition):
    for _ in range(1000):
        if condition():
            return True
        time.sleep(0.01)
    return False


def test_other_python_threads_run_during_a_score(tmp_path):
    backend = tiny_backend(tmp_path, isa="portable")
    work, go, ran = make_input(backend.new_cache(), TEXT), threading.Event(), []
    other = threading.Thread(target=lambda: ran.append(go.wait()))
    backend.forward([work])  # so that no later call allocates an array
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # the interpreter no longer takes the lock away, so it must be given up
    try:
        other.start()
        go.set()
        for _ in range(2000):
            work.cache.trim(0)
            backend.forward([work])
            if ran:
                break
        assert ran
    finally:
        sys.setswitchinterval(interval)
        other.join()


@pytest.mark.parametrize("sizes", [(2, 2, 2), (1, 2, 3)])
def test_python_threads_can_share_a_pool_or_ask_for_other_sizes(tmp_path, sizes):
    backends = [load(write_model(tmp_path), threads=size) for size in sizes]
    assert [backend.num_threads for backend in backends] == list(sizes)
    assert len({id(backend._runtime.pool) for backend in backends}) == len(set(sizes))
    expected = score_text(backends[0], TEXT)
    with ThreadPoolExecutor(3) as threads:
        results = list(threads.map(lambda backend: [score_text(backend, TEXT) for _ in range(20)], backends))
    for found in (found for result in results for found in result):
        assert_same_bits(found, expected)


@needs_proc
def test_idle_workers_sleep_wake_for_work_and_end_with_the_pool(tmp_path):
    before, backends = set(TASKS.iterdir()), [load(write_model(tmp_path), threads=7) for _ in range(3)]
    assert eventually(lambda: len(set(TASKS.iterdir()) - before) == 6)  # The threads that read the weights have ended.
    workers = set(TASKS.iterdir()) - before

    def statuses():
        """Per worker: its state, and how often it has gone to sleep."""
        files = [dict(line.split(":", 1) for line in (each / "status").read_text().splitlines()) for each in workers]
        return [(file["State"].split()[0], int(file["voluntary_ctxt_switches"])) for file in files]

    def stay_asleep():
        first = statuses()
        time.sleep(0.05)
        return all(state == "S" for state, _ in first) and statuses() == first

    assert eventually(stay_asleep)
    asleep = statuses()
    score_text(backends[0], TEXT)
    assert eventually(lambda: all(now != then for now, then in zip(statuses(), asleep, strict=True)))
    assert eventually(stay_asleep)
    backends.clear()
    assert eventually(lambda: not any(worker.exists() for worker in workers))


FORKING = """
import os, signal, sys, time
from specrace.backends.base import ForwardInput
from specrace.backends.loader import LoadConfig, PendingModel

backend = PendingModel(sys.argv[1], LoadConfig(backend="native", threads=3)).load(None).backend

def logits():
    return backend.forward([ForwardInput(backend.new_cache(), [1, 2, 3], [-1, 0, 1], [2])])[0].logits.row(0).tobytes()

for pause in [0, 0, 0.05]:  # with the workers spinning, and asleep
    expected = logits()
    time.sleep(pause)
    if os.fork() == 0:
        signal.alarm(30)
        same = logits() == expected
        del backend
        sys.exit(0 if same else 1)
    print(os.wait()[1], logits() == expected, flush=True)
"""


FORKING_BESIDE_A_BUSY_ENGINE = """
import os, signal, sys, threading
from specrace import Engine, SamplingParams
from specrace.engine.api import core_of

def reply(engine):
    return engine.generate([1, 2, 3], SamplingParams(seed=0, max_tokens=4)).token_ids

def pool_of(engine):
    return core_of(engine).target.backend._runtime.pool

def prefill_for_ever():
    while True:
        has_begun.set()
        busy.generate([1] * 500, SamplingParams(max_tokens=1))

idle, busy = (Engine(sys.argv[1], "none", backend="native", threads=2, reuse=False) for _ in range(2))
expected, has_begun = reply(idle), threading.Event()
threading.Thread(target=prefill_for_ever, daemon=True).start()
has_begun.wait()
for _ in range(3):
    if os.fork() == 0:
        signal.alarm(30)
        new = Engine(sys.argv[1], "none", backend="native", threads=2)
        os._exit(0 if reply(idle) == reply(new) == expected and pool_of(new) is not pool_of(idle) else 1)
    print(os.wait()[1], pool_of(busy) is pool_of(idle), flush=True)
os._exit(0)
"""


@pytest.mark.parametrize("program", [FORKING, FORKING_BESIDE_A_BUSY_ENGINE], ids=["alone", "beside a busy engine"])
def test_a_forked_child_can_score_and_exit(tmp_path, program):
    command = [sys.executable, "-c", program, write_model(tmp_path, intermediate_size=4096)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert (done.returncode, done.stdout) == (0, "0 True\n" * 3), done.stderr
