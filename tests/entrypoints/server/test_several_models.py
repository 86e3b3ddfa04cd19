"""Several models behind one server: their names, loading on demand, and closing to make room."""

import asyncio
import gc
import json
import logging
import os
import shutil
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import constants
from support.engines import pretend_free_memory
from support.hub import running_hub
from support.serving import eventually
from support.tiny import write_model

from specrace import Engine, SamplingParams
from specrace.backends.loader import WORKING_BYTES
from specrace.backends.resources import HOST, RESOURCES
from specrace.engine import room
from specrace.engine.api import core_of
from specrace.engine.core import EngineCore
from specrace.engine.step import StepRunner
from specrace.entrypoints.cli import console
from specrace.entrypoints.server.worker import Worker
from specrace.tokenizer import open_tokenizer

NAMES = "a", "b", "c"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("several")
    for seed, name in enumerate(NAMES):
        write_model(root / name, seed=seed, architectures=["LlamaForCausalLM"])
    return root


@pytest.fixture(scope="module")
def solo(root):
    """Each model's text, from the library."""
    params = SamplingParams(seed=1, max_tokens=30, ignore_eos=True)
    texts = {name: Engine(root / name, "none", threads=1, device="cpu").generate("hi", params).text for name in NAMES}
    assert len(set(texts.values())) == len(NAMES)
    return texts


def pretend_memory_beside_weights(monkeypatch, num_bytes):
    def free():
        held = (other for other in RESOURCES.reservations(HOST) if not hasattr(other, "context"))
        return num_bytes - sum(other.used_bytes for other in held)

    pretend_free_memory(monkeypatch, 0)
    monkeypatch.setattr("specrace.backends.resources.usable_memory_bytes", free)


@pytest.fixture
def steps(monkeypatch):
    """The steps that have begun. Each waits until `steps.gate` is set."""

    class Steps(list):
        gate = threading.Event()

    def run(runner, batch, run=StepRunner.run):
        begun.append(True)
        begun.gate.wait()
        run(runner, batch)

    begun = Steps()
    monkeypatch.setattr(StepRunner, "run", run)
    yield begun
    begun.gate.set()


@pytest.fixture
def room_for(root, monkeypatch):
    """Let the memory hold only so many of the models."""

    def limit(count):
        with Engine(root / "a", "none", threads=1, device="cpu") as engine:
            size = core_of(engine).target.backend.weight_bytes
        pretend_memory_beside_weights(monkeypatch, WORKING_BYTES + (count + 0.5) * size)

    return limit


@pytest.fixture
def loads(monkeypatch):
    """A weak reference to the back end of each load. A load waits while `loads.gate` is clear."""

    class Loads(list):
        gate, is_waiting = threading.Event(), False

    def load(config, progress, load=EngineCore.load, **options):
        made.is_waiting = not made.gate.is_set()
        made.gate.wait()
        made.append(weakref.ref((core := load(config, progress, **options)).target.backend))
        return core

    (made := Loads()).gate.set()
    monkeypatch.setattr(EngineCore, "load", load)
    yield made
    made.gate.set()


def ask(client, model, **fields):
    body = {"model": model, "prompt": "hi", "seed": 1, "max_tokens": 30, "ignore_eos": True}
    return client.post("/v1/completions", json=body | fields)


def text(client, model, **fields):
    response = ask(client, model, **fields)
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["text"]


def loaded(client):
    return [card["id"] for card in client.get("/v1/models").json()["data"] if card["is_loaded"]]


def test_each_model_answers_to_its_names_and_the_first_is_the_default(start, root, solo):
    client = start(root / "a", root / "b", "--served-model-name=main")
    assert loaded(client) == ["main", "b"]
    for name, model in {None: "a", "main": "a", "a": "a", "b": "b", "B:latest": "b", str(root / "b"): "b"}.items():
        assert text(client, name) == solo[model]
    assert ask(client, "a").json()["model"] == "main"
    refusal = ask(client, str(root / "c"))
    assert refusal.status_code == 404 and refusal.json()["error"]["message"].endswith("use main or b")


def test_a_client_that_names_no_model_gets_a_tokenizer_only_if_there_is_one(start, root):
    client = start(root / "a")
    eos_token = client.get("/tokenizer_info").json()["eos_token"]
    tokens = client.post("/tokenize", json={"prompt": eos_token, "add_special_tokens": False}).json()["tokens"]
    assert tokens == [open_tokenizer(root / "a").eos_token_id]
    refusal = start(root / "a", root / "b").get("/tokenizer_info")
    assert refusal.status_code == 400 and "serve one model" in refusal.json()["error"]["message"]


def test_two_models_cannot_have_one_name(start, root, tmp_path):
    assert "two models would be called a" in start(root / "a", shutil.copytree(root / "b", tmp_path / "a"))


def test_the_idle_model_that_was_used_longest_ago_makes_room(start, root, solo, room_for):
    room_for(2)
    client = start(*(root / name for name in NAMES))
    assert loaded(client) == ["a", "b"]
    for name, after in ("b", ["a", "b"]), ("c", ["b", "c"]), ("b", ["b", "c"]), ("a", ["a", "b"]):
        assert text(client, name) == solo[name]
        eventually(lambda after=after: loaded(client) == after)


def test_with_room_for_one_concurrent_requests_all_get_their_own_text(start, root, solo, room_for, loads):
    room_for(1)
    client, names = start(root / "a", root / "b"), ["a", "b", "b", "a", "b"] * 8
    with ThreadPoolExecutor(6) as threads:
        assert list(threads.map(lambda name: text(client, name), names)) == [solo[name] for name in names]
    gc.collect()
    assert len(loads) > 3 and sum(backend() is not None for backend in loads) == 1


def test_no_model_is_closed_under_a_request_or_starves_another(start, root, solo, room_for, steps, monkeypatch):
    room_for(1)
    monkeypatch.setattr("specrace.entrypoints.server.pool._PATIENCE_S", 0)
    client = start(root / "a", root / "b")
    with ThreadPoolExecutor() as threads:
        first = threads.submit(text, client, "a")
        eventually(lambda: steps)
        second = threads.submit(text, client, "b")
        eventually(lambda: not loaded(client))  # The first model takes no more requests.
        third = threads.submit(lambda: (text(client, "a"), second.done()))
        steps.gate.set()
        assert (first.result(), second.result(), third.result()) == (solo["a"], solo["b"], (solo["a"], True))


def test_a_load_stalls_no_other_reply_even_with_a_large_body(start, root, solo, room_for, loads):
    room_for(2)
    client, padding = start(*(root / name for name in NAMES)), {"user": "x" * 100_000}
    loads.gate.clear()
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(text, client, "c", **padding)
        eventually(lambda: loads.is_waiting)
        assert text(client, "a", **padding) == solo["a"] and not waiting.done()
        loads.gate.set()
        assert waiting.result() == solo["c"]


def test_requests_that_wait_for_a_load_count_in_the_queue(start, root, room_for, loads):
    room_for(1)
    client = start(root / "a", root / "b", "--max-queue=0", "--max-batch=1")
    loads.gate.clear()
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(ask, client, "b")
        eventually(lambda: loads.is_waiting)
        assert ask(client, "b").status_code == 429
        loads.gate.set()
        assert waiting.result().status_code == 200


def test_a_model_that_fails_leaves_the_others_loaded_and_may_be_mended(start, root, solo, room_for, tmp_path, capsys):
    room_for(1)
    broken = shutil.copytree(root / "b", tmp_path / "b")
    (broken / "model.safetensors").write_bytes(b"rubbish")
    client = start(root / "a", broken)
    assert "Going on without b: " in capsys.readouterr().err
    refusal = ask(client, "b")
    assert refusal.status_code == 400 and "model.safetensors" in refusal.text and str(tmp_path) not in refusal.text
    assert loaded(client) == ["a"] and client.get("/health").status_code == 200
    shutil.copy(root / "b" / "model.safetensors", broken)
    assert text(client, "b") == solo["b"]


def test_nothing_is_closed_for_a_model_that_could_never_fit(start, root, room_for, tmp_path):
    room_for(1)
    large = write_model(tmp_path / "large")
    config = (large / "config.json").read_text().replace('"intermediate_size": 80', '"intermediate_size": 1048576')
    (large / "config.json").write_text(config)
    (large / "model.safetensors").unlink()
    client = start(root / "a", large)
    assert "GB of memory" in ask(client, "large").text and loaded(client) == ["a"]


@pytest.mark.parametrize("folder", ["/secret files", "secret/files"])
def test_a_missing_model_shows_no_path(start, root, folder):
    client = start(root / "a", f"{folder}/gone")
    answers = [ask(client, "gone"), ask(client, "other"), client.get("/v1/models/gone"), client.get("/api/tags")]
    assert all("gone" in answer.text and "secret" not in answer.text for answer in answers)


def test_an_encoder_needs_no_room_for_a_cache(root, monkeypatch):
    pretend_free_memory(monkeypatch, 10**9)
    monkeypatch.setattr("specrace.engine.room.WORKING_BYTES", 0)
    with Engine(root / "a", "none", threads=1, device="cpu") as engine:
        least = core_of(engine).budget.bytes_for(512 + 96)
        assert room.has_room({HOST: 10**9 - 3 * least}, has_cache=False) and not room.has_room(
            {HOST: 10**9 - 3 * least}
        )


def test_a_server_whose_models_all_fail_does_not_start(start, tmp_path):
    assert "there is no folder" in start(tmp_path / "x", tmp_path / "y")


class TestTextsThatOutgrowTheirShare:
    """Alone, a model has a cache for 404 tokens, and beside another for 154."""

    @pytest.fixture
    def client(self, start, root, monkeypatch):
        monkeypatch.setattr("specrace.engine.room.LEAST_TOKENS", 10)
        monkeypatch.setattr("specrace.entrypoints.server.pool._PATIENCE_S", 0)
        for module in "backends.loader", "engine.room":
            monkeypatch.setattr(f"specrace.{module}.WORKING_BYTES", 0)
        with Engine(root / "a", "none", threads=1, device="cpu") as engine:
            core = core_of(engine)
            pretend_memory_beside_weights(
                monkeypatch, 2 * core.budget.bytes_for(500) + core.target.backend.weight_bytes
            )
        client = start(root / "a", root / "b")
        assert loaded(client) == ["a", "b"]
        return client

    @pytest.mark.parametrize("name", "ab")
    @pytest.mark.parametrize("num_prompt", [2, 300])
    def test_they_end_where_they_would_alone(self, client, name, num_prompt, monkeypatch):
        def run(runner, batch, run=StepRunner.run):
            if any(len(request.tokens) > 350 for request in batch.decoding):  # It could end before the other is closed.
                eventually(lambda: len(RESOURCES.reservations(HOST)) == 2)  # The weights and the cache of one model.
            run(runner, batch)

        monkeypatch.setattr(StepRunner, "run", run)
        assert client.get(f"/v1/models/{name}").json()["max_model_len"] == 404
        assert ask(client, name, prompt="a" * num_prompt, max_tokens=-1).json()["usage"]["total_tokens"] == 404
        eventually(lambda: loaded(client) == [name])

    def test_nothing_is_closed_for_a_prompt_that_could_never_fit(self, client):
        assert ask(client, "a", prompt="a" * 450).status_code == 400 and loaded(client) == ["a", "b"]

    def test_a_long_prompt_waits_for_a_busy_neighbour(self, client, solo, steps):
        with ThreadPoolExecutor() as threads:
            short = threads.submit(text, client, "b")
            eventually(lambda: steps)
            long = threads.submit(ask, client, "a", prompt="a" * 300)
            eventually(lambda: loaded(client) == ["a"])
            steps.gate.set()
            assert (short.result(), long.result().status_code) == (solo["b"], 200)

    def test_nor_for_one_whose_client_has_left(self, client, steps):
        check_that_leaving_spares(client, steps, "b", {"model": "a", "prompt": "a" * 300})

    def test_two_long_prompts_do_not_wait_for_each_other(self, client):
        with ThreadPoolExecutor(6) as threads:
            statuses = set(threads.map(lambda name: ask(client, name, prompt="a" * 300).status_code, "ab" * 12))
        assert {200} <= statuses <= {200, 429}


def check_that_leaving_spares(client, steps, running, body):
    """While `running` writes a reply, a client that needs its memory sends this body, and then leaves."""
    has_left, messages = asyncio.Event(), [{"type": "http.request", "body": json.dumps(body).encode()}]

    async def receive():
        return messages.pop() if messages else await has_left.wait() and {"type": "http.disconnect"}

    async def send(message):
        pass

    scope = {"type": "http", "method": "POST", "path": "/v1/completions", "query_string": b""}
    scope["headers"] = [(b"content-type", b"application/json")]
    with ThreadPoolExecutor() as threads:
        reply = threads.submit(ask, client, running)
        eventually(lambda: steps)
        client.portal.start_task_soon(client.app, scope, receive, send)
        eventually(lambda: running not in loaded(client))
        client.portal.call(has_left.set)
        eventually(lambda: running in loaded(client))
        steps.gate.set()
        assert reply.result().status_code == 200 and running in loaded(client)


def test_nothing_is_closed_or_held_up_for_a_client_that_has_left(start, root, room_for, steps, monkeypatch):
    room_for(1)
    monkeypatch.setattr("specrace.entrypoints.server.pool._PATIENCE_S", 0)
    check_that_leaving_spares(start(root / "a", root / "b"), steps, "a", {"model": "b", "prompt": "a"})


def test_a_card_needs_no_load(start, root, room_for):
    room_for(1)
    client = start(root / "a", root / "b", "--temperature=0.25")
    first, second = (client.get(f"/v1/models/{name}").json() for name in "ab")
    assert loaded(client) == ["a"] and first["default_sampling"]["temperature"] == 0.25
    assert {name for name in first if first[name] != second.get(name)} - {"created", "created_at"} == {
        *("id", "display_name", "is_loaded", "drafter")
    }


def test_a_small_model_gets_many_steps_for_each_of_a_large_ones(start, root, monkeypatch):
    client, steps, clock = start(root / "a", root / "b", "--draft=none"), [], [0]

    def advance(core, own, advance=EngineCore.advance):
        arrived.wait()
        steps.append(name := core.target.name[-1])
        clock[0] += {"a": 10, "b": 1}[name]
        return advance(core, own)

    def submit(worker, job, submit=Worker.submit):
        submit(worker, job)
        if worker.load("") == 2:
            arrived.set()

    arrived = threading.Event()
    monkeypatch.setattr(EngineCore, "advance", advance)
    monkeypatch.setattr(Worker, "submit", submit)
    monkeypatch.setattr("specrace.entrypoints.server.worker.time", SimpleNamespace(monotonic=lambda: clock[0]))
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda name: text(client, name), "ab"))
    assert 2 <= "".join(steps).rstrip("a").count("a") <= 5


class TestDownloadedModels:
    @pytest.fixture(autouse=True)
    def cache(self, root, tmp_path, monkeypatch):
        """The default model and another are in the hub's cache, and the hub has a third."""
        monkeypatch.setattr("specrace.entrypoints.cli.served_models.DEFAULT_MODEL", "owner/a")
        with running_hub(tmp_path, monkeypatch) as self.hub:
            self.hub.publish({path.name: path.read_bytes() for path in (root / "c").iterdir()})
            for name in "ab":
                repository = Path(constants.HF_HUB_CACHE) / f"models--owner--{name}"
                shutil.copytree(root / name, repository / "snapshots" / ("0" * 40))
                (repository / "refs").mkdir()
                (repository / "refs" / "main").write_text("0" * 40)
            yield

    def test_they_are_served_on_demand_and_nothing_else_is_fetched(self, start, root, solo):
        client = start(f"--chat-template={root / 'a' / 'tokenizer_config.json'}")
        self.hub.requests.clear()
        assert loaded(client) == ["owner/a"] and text(client, "owner/b") == solo["b"]
        assert {"owner/a", "owner/b"} <= set(loaded(client))
        assert [ask(client, name).status_code for name in ("owner/model", str(root / "c"))] == [404, 404]
        assert self.hub.requests == []

    def test_naming_a_model_serves_it_alone(self, start, solo):
        assert ask(start("owner/a"), "owner/b").status_code == 404
        assert text(start("owner/a", "--all-downloaded"), "owner/b") == solo["b"]

    def test_a_named_model_that_does_not_fit_yet_is_downloaded_at_the_start(self, start, solo, room_for):
        room_for(1)
        client = start("owner/a", "owner/model")
        self.hub.requests.clear()
        assert loaded(client) == ["owner/a"] and text(client, "owner/model") == solo["c"] and self.hub.requests == []

    def test_so_is_the_draft_of_a_model_in_the_config_file(self, start, solo):
        Path("config.toml").write_text('[models."owner/b"]\ndraft = "owner/model"')
        client = start("--config=config.toml")
        self.hub.requests.clear()
        assert text(client, "owner/b") == solo["b"] and self.hub.requests == []

    def test_they_are_served_although_the_default_model_cannot_be_had(self, start, solo, monkeypatch):
        monkeypatch.setattr("specrace.entrypoints.cli.served_models.DEFAULT_MODEL", "owner/missing")
        assert text(start(), "owner/b") == solo["b"]


def test_a_log_that_nobody_reads_stops_nothing(monkeypatch):
    reader, writer = os.pipe()
    with open(reader, "rb") as unread, open(writer, "w") as pipe:  # noqa: PTH123
        monkeypatch.setattr("sys.stderr", pipe)
        with console.showing_log(), console.never_blocking():
            for _ in range(10_000):
                logging.getLogger("specrace").info("Closing a model")
        pipe.close()
        assert 0 < unread.read().count(b"\n") < 10_000
