"""Embeddings and reranking, against sentence-transformers' own results on two real models."""

import asyncio
import contextlib
import json
import os
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import ollama
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.base.modules import Dense
from support.serving import eventually, serving

from specrace.checkpoints.hub_cache import CachedRevision
from specrace.entrypoints.server import encoders
from specrace.errors import SpecraceError

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "How many people live in Berlin?"
TEXTS = ["Cats purr.", "Berlin has 3.5 million inhabitants.", "", "naïve 東京 🙂", "http://a.invalid/b.png"]
TEXTS += [f"Berlin has {count} museums. " * count for count in range(1, 40)]  # These fill several batches.
LONG = " ".join(map(str, range(600)))
BULK = {"input": ["word " * 250] * 2048}  # It takes minutes.
FIRST_NINE = {"truncate_dim": 9, "normalize_embeddings": True}
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def assert_close(given, expected):
    np.testing.assert_allclose(given, expected, atol=2e-5)


def vectors(server, texts, **fields):
    return [item["embedding"] for item in server.post("/v1/embeddings", {"input": texts, **fields})["data"]]


def scores(server, documents, query=QUERY, **fields):
    results = server.post("/v1/rerank", {"query": query, "documents": documents, **fields})["results"]
    return [result["relevance_score"] for result in sorted(results, key=lambda result: result["index"])]


def status(pid):
    """Return the fields of /proc/PID/stat from the state on, or those of a dead process."""
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return ["Z", "0"]


def children(server):
    return [int(path.name) for path in Path("/proc").glob("[0-9]*") if status(path.name)[1] == str(server.process.pid)]


def cpu_ticks(server):
    return sum(int(status(pid)[11]) for pid in children(server))


@contextlib.contextmanager
def bulk_request(server):
    """Give the block a connection whose request is being worked on."""
    vectors(server, "loaded")
    before = cpu_ticks(server)
    with contextlib.closing(server.send("/v1/embeddings", BULK)) as connection:
        eventually(lambda: cpu_ticks(server) > before + 10)
        yield connection


@pytest.fixture(scope="module")
def server(folders):
    with serving(folders[0], EMBEDDER, RERANKER, "--draft=none", "--threads=1", "--device=cpu") as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def embedder():
    return SentenceTransformer(EMBEDDER, device="cpu")


@pytest.fixture(scope="module")
def reranker():
    return CrossEncoder(RERANKER, device="cpu")


@pytest.fixture
def copy(tmp_path):
    encoders.download(EMBEDDER)
    return Path(shutil.copytree(CachedRevision.main(EMBEDDER).path, tmp_path / "copy"))


def edit(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def test_embeddings_are_the_librarys(server, embedder):
    # The client asks for base64 by default, which its own strict validation would refuse.
    client = server.client.copy(_extra_kwargs={"_strict_response_validation": False})
    packed = client.embeddings.create(model=EMBEDDER, input=TEXTS)
    plain = server.client.embeddings.create(model=EMBEDDER, input=TEXTS, encoding_format="float")
    assert packed == plain and plain.model == EMBEDDER
    assert [item.index for item in plain.data] == list(range(len(TEXTS)))
    assert_close([item.embedding for item in plain.data], embedder.encode(TEXTS))
    assert plain.usage.prompt_tokens == sum(map(len, embedder.tokenizer(TEXTS)["input_ids"]))
    assert_close(vectors(server, QUERY), embedder.encode([QUERY]))
    assert_close(vectors(server, TEXTS[:2], dimensions=9), embedder.encode(TEXTS[:2], **FIRST_NINE))


def test_ollamas_client_gets_the_same(server, embedder):
    client = ollama.Client(server.root)
    reply = client.embed(EMBEDDER, TEXTS[:4], keep_alive="5m", options={"num_ctx": 2048})
    assert_close(reply.embeddings, embedder.encode(TEXTS[:4]))
    assert reply.prompt_eval_count == sum(map(len, embedder.tokenizer(TEXTS[:4])["input_ids"]))
    assert_close(client.embed(EMBEDDER, QUERY, dimensions=9).embeddings, embedder.encode([QUERY], **FIRST_NINE))
    assert_close(client.embed(EMBEDDER, LONG, truncate=True).embeddings, embedder.encode([LONG]))
    assert_close(client.embeddings(EMBEDDER, QUERY).embedding, embedder.encode(QUERY))
    assert client.embed(EMBEDDER).embeddings == client.embeddings(EMBEDDER).embedding == []
    with pytest.raises(ollama.ResponseError, match="256 tokens; shorten it, or set truncate"):
        client.embed(EMBEDDER, LONG)


def test_ranks_are_the_librarys(server, reranker):
    assert_close(scores(server, TEXTS), reranker.predict([(QUERY, text) for text in TEXTS]))
    body = {"model": RERANKER, "query": QUERY, "documents": [{"text": text} for text in TEXTS[:6]], "top_n": 3}
    reply, expected = server.post("/v1/rerank", body), reranker.rank(QUERY, TEXTS[:6], top_k=3, return_documents=True)
    ranks = [(result["index"], result["document"]["text"]) for result in reply["results"]]
    assert ranks == [(rank["corpus_id"], rank["text"]) for rank in expected]
    assert reply["usage"]["total_tokens"] == sum(map(len, reranker.tokenizer([QUERY] * 6, TEXTS[:6])["input_ids"]))
    assert "document" not in server.post("/v1/rerank", body | {"return_documents": False})["results"][0]
    assert scores(server, []) == []


def test_a_control_token_is_text_to_a_reranker(server, reranker):
    pair, as_text = ("a [SEP] b", "[CLS] c"), {"text": {"split_special_tokens": True}}
    expected = reranker.predict([pair], processing_kwargs=as_text)
    assert abs(expected - reranker.predict([pair])) > 0.01
    assert_close(scores(server, [pair[1]], pair[0]), expected)


def test_inputs_are_cut_only_on_request(server, embedder, reranker):
    assert server.post("/v1/embeddings", {"input": "word " * 254})["usage"]["prompt_tokens"] == 256
    error = server.error("/v1/embeddings", {"input": ["a", "word " * 255]})
    assert error["code"] == "context_length_exceeded"
    assert error["message"].startswith("input[1] has 257 tokens, but this model's maximum context length is 256 tokens")
    for limit in -1, 1000:
        assert_close(vectors(server, [LONG, LONG * 999], truncate_prompt_tokens=limit), embedder.encode([LONG] * 2))
    assert_close(vectors(server, LONG, truncate_prompt_tokens=5), embedder.encode(["0 1 2"]))
    assert_close(scores(server, [LONG], truncate_prompt_tokens=-1), reranker.predict([(QUERY, LONG)]))


@pytest.mark.parametrize(
    ("route", "body", "words"),
    [
        ("embeddings", {"input": [1, 2] * 2000}, "check_embedding_ctx_length=False"),
        ("embeddings", {"input": [[1, 2]]}, "check_embedding_ctx_length=False"),
        ("embeddings", {"input": []}, "at least 1"),
        ("embeddings", {"input": ["a"] * 2049}, "at most 2048"),
        ("embeddings", {"input": ["a", None]}, "input[1]"),
        ("embeddings", {"input": ["\ud800"]}, "lone surrogate"),
        ("embeddings", {"input": "a" * 10**6}, "input[0] has 1000000 characters"),
        ("embeddings", {"input": "a", "dimensions": 385}, "at most 384"),
        ("embeddings", {"input": "a", "dimension": 3}, "did you mean dimensions?"),
        ("embeddings", {"input": "a", "truncate_prompt_tokens": 2}, "must be above 2"),
        ("embeddings", {"input": "a", "truncate_prompt_tokens": 0}, "truncate_prompt_tokens is 0"),
        ("embeddings", {"input": "a", "model": RERANKER}, "reranking"),
        ("rerank", {"query": "a", "documents": ["a"], "model": EMBEDDER}, "embedding"),
        ("rerank", {"query": "a " * 300, "documents": ["a", "b " * 300]}, "documents[1] with the query has 603 tokens"),
        ("rerank", {"query": "a", "documents": [{"image": "b"}]}, "documents[0]"),
        ("rerank", {"documents": ["a"]}, "query is missing"),
    ],
)
def test_bad_input_is_refused_with_its_cause(server, route, body, words):
    assert words in server.error(f"/v1/{route}", body)["message"]


def test_results_do_not_depend_on_other_clients(server):
    requests = [TEXTS[start : start + 5] for start in range(0, 20, 5)]
    alone = [vectors(server, texts) for texts in requests]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda texts: vectors(server, texts), requests)) == alone


@on_linux
def test_a_large_request_holds_nobody_up_and_ends_with_its_client(server):
    alone = vectors(server, QUERY)
    with bulk_request(server):
        assert vectors(server, QUERY) == alone
        assert server.post("/v1/completions", {"prompt": "a", "max_tokens": 3})["choices"]
        assert " 499 " not in server.log
        assert {os.getpriority(os.PRIO_PROCESS, pid) for pid in children(server)} == {19}
    eventually(lambda: "/v1/embeddings 499 " in server.log)


def test_open_requests_share_a_limit_on_memory(server):
    body = {"input": ["a b c d e f g h"] * 2048}  # The vectors take 3 MiB, so 85 such requests fit.
    num_left = server.log.count(" 499 ")
    with contextlib.ExitStack() as connections:
        for _ in range(87):
            connections.callback(server.send("/v1/embeddings", body).close)
        eventually(lambda: server.log.count("/v1/embeddings 429 ") == 2)
    eventually(lambda: server.log.count(" 499 ") == num_left + 85)
    assert len(vectors(server, ["a"] * 2048)) == 2048


@on_linux
def test_a_dead_process_is_replaced(server):
    alone = vectors(server, QUERY)
    with bulk_request(server) as connection:
        for pid in children(server):
            os.kill(pid, signal.SIGKILL)
        response = connection.getresponse()
        assert response.status == 500 and b"its process has ended" in response.read()
    assert vectors(server, QUERY) == alone


@on_linux
@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_the_process_ends_with_the_server(stop):
    with serving(EMBEDDER, "--threads=1", "--drain-seconds=1") as server, bulk_request(server) as connection:
        (child,) = children(server)
        assert os.getpgid(child) != os.getpgid(server.process.pid)  # A terminal sends Ctrl-C to one group.
        os.kill(child, signal.SIGTERM)
        server.process.send_signal(stop)
        if stop == signal.SIGTERM:
            assert b"server_shutting_down" in connection.getresponse().read()
            assert server.process.wait() == 0
        eventually(lambda: status(child)[0] == "Z")


def test_a_default_prompt_counts_and_keys_take_turns(copy, embedder):
    edit(copy / "config_sentence_transformers.json", prompts={"q": "the query: "}, default_prompt_name="q")
    order = []

    async def call(account):
        await encoder.call(account, "count", ["a"])
        order.append(account)

    async def run():
        await asyncio.gather(*map(call, "aaaab"))
        return await encoder.call("", "count", ["a"]), await encoder.call("", "encode", ["a"], 256)

    with contextlib.closing(encoders.Encoder(str(copy), "embedding", 1)) as encoder:
        lengths, rows = asyncio.run(run())
    assert not encoder.is_alive()
    assert "".join(order) == "abaaa" and lengths == [6]
    assert_close(rows, embedder.encode(["the query: a"]))


def test_a_models_own_code_is_not_run(copy):
    (copy / "own.py").write_text(f"open({str(copy / 'ran')!r}, 'w')")
    edit(copy / "config.json", model_type="own", auto_map={"AutoConfig": "own.Config", "AutoModel": "own.Model"})
    edit(copy / "sentence_bert_config.json", config_args={"trust_remote_code": True})
    with pytest.raises(SpecraceError, match="custom code"):
        encoders.Encoder(str(copy), "embedding", 1)
    assert not (copy / "ran").exists()


def test_pickles_are_not_loaded(copy):
    (folder := copy / "3_Dense").mkdir()
    Dense(384, 8).save(str(folder), safe_serialization=False)
    assert torch.load(folder / "pytorch_model.bin")
    modules = json.loads((copy / "modules.json").read_text())
    modules.append({"idx": 3, "name": "3", "path": "3_Dense", "type": "sentence_transformers.models.Dense"})
    (copy / "modules.json").write_text(json.dumps(modules))
    with pytest.raises(SpecraceError, match="pickle weights"):
        encoders.Encoder(str(copy), "embedding", 1)


def test_no_reranker_gets_a_random_head(copy):
    with pytest.raises(SpecraceError, match="not trained to rerank"):
        encoders.Encoder(str(copy), "reranking", 1)


def test_a_model_is_loaded_only_when_all_its_settings_are_downloaded(tmp_path, copy, monkeypatch):
    repository = tmp_path / "models--a--b"
    shutil.copytree(copy, repository / "snapshots/c")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("c")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    assert encoders.memory_needed("a/b") == encoders.memory_needed(str(copy)) > 600e6
    (repository / "snapshots/c/modules.json").unlink()
    with pytest.raises(SpecraceError, match="fully downloaded"):
        encoders.Encoder("a/b", "embedding", 1)


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    with pytest.raises(SpecraceError, match=r"\[retrieval\]"):
        encoders.Encoder(EMBEDDER, "embedding", 1)
