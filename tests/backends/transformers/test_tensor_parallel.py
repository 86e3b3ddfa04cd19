"""Two gloo processes on loopback. They are started by hand where torchrun would hide a hang by killing the survivor."""

import json
import os
import socket
import subprocess
import sys

import pytest
import torch
from support.tiny import write_model
from transformers import AutoModelForCausalLM

from specrace import Engine, SamplingParams, SpecraceError

SCRIPT = """
import json, os, sys
import pytest
from specrace import Engine, SamplingParams, SpecraceError
from specrace.backends.base import ForwardInput
from specrace.engine.api import core_of

model, draft, dying_rank = sys.argv[1:]
engine = Engine(model, draft, tensor_parallel=True, device="cpu", threads=1)
backend = core_of(engine).target.backend
module = backend._model.module
assert module.model.layers[0].self_attn.k_proj.weight.to_local().shape[0] == 12  # This is half of it.
with pytest.raises(SpecraceError, match="splits the embedding"):
    backend.head_ops("q8")
if os.environ["RANK"] == dying_rank:
    module.model.layers[1].register_forward_pre_hook(lambda *_: os._exit(9))
if not engine.follow():
    params = SamplingParams(temperature=0.8, seed=5, max_tokens=30, ignore_eos=True)
    dones = engine.generate_many(["hello there", "ab", "a longer prompt"], params)
    dones.append(engine.generate("hello there", params))
    dones.append(engine.generate("hello there again", params))
    print(json.dumps([[done.token_ids, done.stats.accepted_tokens, done.stats.cached_tokens] for done in dones]))
    (output,) = backend.forward([ForwardInput(backend.new_cache(), [5, 6, 7], [-1, 0, 1], [])], taps=[0, 1, 2])
    print(output.hidden.tolist())
"""
PARAMS = SamplingParams(temperature=0.8, seed=5, max_tokens=30, ignore_eos=True)
ENVIRONMENT = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return [str(write_model(folder / str(blur), dtype="F32", blur=blur)) for blur in (0, 0.1)]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def run_ranks(*arguments):
    shared = ENVIRONMENT | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": "2"}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", SCRIPT, *arguments],
            env=shared | {"RANK": rank, "LOCAL_RANK": rank},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    ]
    try:
        return [(*rank.communicate(timeout=120), rank.returncode) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()


def test_two_ranks_give_the_tokens_and_hidden_states_of_one_process(models):
    (printed, errors, status), (_, others_errors, others_status) = run_ranks(*models, "none")
    assert (status, others_status) == (0, 0), errors + others_errors
    results, hidden = map(json.loads, printed.splitlines())
    whole = AutoModelForCausalLM.from_pretrained(models[0])(torch.tensor([[5, 6, 7]]), output_hidden_states=True)
    torch.testing.assert_close(torch.tensor(hidden), torch.stack(whole.hidden_states, 2)[0], atol=1e-4, rtol=0)
    prompts = ["hello there", "ab", "a longer prompt", "hello there", "hello there again"]
    expected = Engine(models[0], "none", backend="transformers", device="cpu").generate_many(prompts, PARAMS)
    outputs, num_accepted, num_cached = zip(*results, strict=True)
    assert list(outputs) == [done.token_ids for done in expected]
    assert sum(num_accepted) and num_cached[-1]


@pytest.mark.parametrize("dying", [0, 1])
def test_when_a_rank_dies_the_other_fails(models, dying):
    results = run_ranks(*models, str(dying))
    _, errors, status = results[1 - dying]
    assert (results[dying][2], status) == (9, 1) and "a rank failed or died" in errors


def test_the_command_runs_under_torchrun(models):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    flags = ["--model", models[0], "--draft", "lookup", "--tensor-parallel", "--raw", "--json", "--ignore-eos"]
    done = subprocess.run(
        [
            *launcher,
            f"--master-port={free_port()}",
            "-m",
            "specrace",
            "generate",
            *flags,
            "--temperature=0.8",
            "--seed=5",
            "--max-tokens=30",
        ],
        env=ENVIRONMENT,
        input="hello there",
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["token_ids"] == Engine(models[0], "none").generate("hello there", PARAMS).token_ids


def test_what_cannot_be_sharded_is_refused(models, monkeypatch):
    with pytest.raises(SpecraceError, match="start them with torchrun"):
        Engine(models[0], "none", tensor_parallel=True)
    monkeypatch.setenv("WORLD_SIZE", "3")
    with pytest.raises(SpecraceError, match="2 key-value heads, which 3 ranks cannot share"):
        Engine(models[0], "none", tensor_parallel=True)
