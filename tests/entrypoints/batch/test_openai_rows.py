"""Rows in the shape of OpenAI's Batch API."""

import importlib.util
import json
from pathlib import Path

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion
from support.tiny import write_model

from specrace import Engine, SamplingParams
from specrace.engine.api import core_of

HELLO = [{"role": "user", "content": "hello"}]


def chat(custom_id, **body):
    body = {"model": "any", "messages": HELLO} | body
    return {"custom_id": custom_id, "method": "POST", "url": "/v1/chat/completions", "body": body}


def completion(custom_id, **body):
    return chat(custom_id) | {"url": "/v1/completions", "body": {"model": "any", "prompt": "abc"} | body}


def choices(job):
    return {custom_id: row["response"]["body"]["choices"] for custom_id, row in job.rows().items()}


def test_the_client_parses_the_replies_and_they_are_the_engines(job, target):
    job.write(
        [chat("c", seed=5, max_completion_tokens=6, stream=True), completion("t", seed=6, prompt=["a", "b"], n=2)]
    )
    assert job.run("--max-batch", 2, "--ignore-eos").status == 0
    rows, engine = job.rows(), Engine(target, "none", threads=1)
    for row in rows.values():
        assert (row["error"], row["response"]["status_code"]) == (None, 200)
        assert row["arithmetic_version"] == 2
        assert row["response"]["body"]["system_fingerprint"] == core_of(engine).fingerprint
    assert len({*(row["id"] for row in rows.values()), *(row["response"]["request_id"] for row in rows.values())}) == 4

    reply = ChatCompletion.model_validate(rows["c"]["response"]["body"])
    alone = engine.generate(HELLO, SamplingParams(seed=5, max_tokens=6, ignore_eos=True))
    assert (reply.choices[0].message.content, reply.usage.completion_tokens) == (alone.text, 6)
    texts = [choice.text for choice in Completion.model_validate(rows["t"]["response"]["body"]).choices]
    params = SamplingParams(seed=6, max_tokens=8, ignore_eos=True)
    assert texts[::2] == [engine.generate(prompt, params).text for prompt in "ab"] and len(set(texts)) == 4


def test_flags_apply_as_they_do_to_other_rows(job):
    flags = "--system", "be brief", "--no-think", "--top-k", 5, "--logit-bias", "3=9", "--stop", "zz", "--logprobs", 1
    job.write([{"id": "a", "messages": HELLO, "temperature": 2}])
    expected = job.replies_of_a_clean_run(*flags)["a"]
    job.write([chat("a", temperature=2, top_k=None)])
    assert job.run(*flags).status == 0
    (choice,) = choices(job)["a"]
    assert choice["message"]["content"] == expected["text"]
    assert [each["logprob"] for each in choice["logprobs"]["content"]] == [x["logprob"] for x in expected["logprobs"]]


@pytest.mark.parametrize(
    ("field", "flag"),
    [
        ({"repeat_penalty": 1.0}, ("--repetition-penalty", 50)),
        ({"repeat_penalty": 1.5}, ("--repetition-penalty", 50)),
        ({"n_predict": -1}, ("--max-tokens", 2)),
    ],
)
def test_a_field_overrides_its_flag_under_any_of_its_names(job, field, flag):
    job.write([chat("a", temperature=0, ignore_eos=True, **field)])
    assert job.run("--max-tokens", 40).status == 0
    expected = choices(job)
    job.output.unlink()
    assert job.run("--max-tokens", 40, *flag).status == 0
    assert choices(job) == expected


@pytest.mark.parametrize(
    ("row", "cause", "code"),
    [
        (chat("bad", temprature=1), "temprature", "unsupported_parameter"),
        (completion("bad", prompt="a" * 600), "maximum context length", "context_length_exceeded"),
        (chat("bad") | {"url": "/v1/embeddings"}, "url is '/v1/embeddings'", "invalid_request_error"),
        (chat("bad") | {"method": "GET"}, "method is 'GET'", "invalid_request_error"),
        (chat("bad") | {"body": "hello"}, "body is 'hello'", "invalid_request_error"),
        ({"custom_id": "bad", "url": "/v1/completions"}, 'no "body"', "invalid_request_error"),
        (chat(None), 'no "custom_id"', "invalid_request_error"),
        (7, "the row is 7", "invalid_request_error"),
    ],
)
def test_a_bad_row_gets_an_error_in_the_same_shape(job, row, cause, code):
    job.write([chat("first"), row, completion("last")])
    status, err = job.run()
    assert status == 4 and "2 answered, 1 failed" in err and cause in err
    (failed,) = (row for row in job.rows().values() if row["error"])
    assert failed["error"]["code"] == code and "line 2" in failed["error"]["message"]
    assert failed["response"]["status_code"] == 400 and cause in failed["response"]["body"]["error"]["message"]

    job.write([chat("first"), chat("bad"), completion("last")])
    assert job.run().status == 0 and set(job.rows()) == {"first", "bad", "last"}


def test_a_failure_in_one_choice_costs_its_row_once(job):
    Path("faulty.py").write_text(
        "from specrace import Drafter, TokenTree\n"
        "class Faulty(Drafter):\n"
        "    def propose(self, requests, budgets):\n"
        "        return [TokenTree(each.tokens[-1] + 0 // (each.tokens[0] - 26)) for each in requests]\n"
    )
    job.write([completion("bad", prompt=["a", "z", "b"]), completion("good")])
    assert job.run("--draft", "faulty.py:Faulty", "--tree", "chain:1", "--ignore-eos", "--max-batch", 2).status == 4
    assert [job.rows()[name]["response"]["status_code"] for name in ("bad", "good")] == [500, 200]
    assert "ZeroDivisionError" in job.rows()["bad"]["error"]["message"]


def test_it_resumes_like_any_job(job):
    rows = [chat("a"), completion("b"), chat("c")]
    job.write(rows)
    job.run()
    expected, lines = choices(job), job.output.read_bytes().splitlines(keepends=True)
    job.output.write_bytes(lines[0] + lines[1][:60])
    job.input.write_text("\n".join(json.dumps(row, indent=2, sort_keys=True) for row in rows))
    status, err = job.run()
    assert (status, choices(job)) == (0, expected) and "Resuming after 1 of 3" in err
    assert job.output.read_bytes().startswith(lines[0])

    job.write([chat("a", max_tokens=2), *rows[1:]])
    assert "line 1 of in.jsonl is not the row" in job.refusal()
    job.write([*rows, rows[0]])
    assert "line 4 of in.jsonl has the id 'a'" in job.refusal()


def test_completions_need_no_chat_template(job):
    (write_model(Path("base")) / "tokenizer_config.json").write_text("{}")
    job.write([completion("a") | {"url": "https://example.invalid/v1/completions/"}])
    assert job.run("--model", "base").status == 0


def test_only_these_rows_need_the_serve_extra(job, monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "fastapi" else find_spec(name))
    assert job.run().status == 0
    job.write([chat("a")])
    assert "add the serve extra" in job.refusal()


def test_the_documented_example(job, examples):
    *_, row, shown = examples[0]
    job.input.write_text(row)
    assert job.run().status == 0
    (written,), shown = job.rows().values(), json.loads(shown)
    assert shown.keys() <= written.keys() and shown["response"].keys() == written["response"].keys()
    assert (written["custom_id"], written["error"]) == (shown["custom_id"], None)
