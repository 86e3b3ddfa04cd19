"""What a row may say, and what becomes of it."""

import dataclasses
import json
import os
from pathlib import Path

import pytest
from support.tiny import write_model

from specrace import Completion, Engine, SamplingParams
from specrace.engine.api import core_of
from specrace.entrypoints.batch.decoding import decode_rows
from specrace.entrypoints.batch.input_file import Row
from specrace.entrypoints.batch.job_settings import RowDefaults

FAULTY_DRAFTER = """
from pathlib import Path
from specrace import Drafter, TokenTree

class Faulty(Drafter):
    def propose(self, requests, budgets):
        if Path("broken").exists() and any(26 in request.tokens[: request.num_prompt_tokens] for request in requests):
            raise MemoryError("a z")
        return [TokenTree(request.tokens[-1]) for request in requests]
"""


def user(text):
    return {"role": "user", "content": text}


def system(text):
    return {"role": "system", "content": text}


def test_each_row_gets_the_reply_that_it_would_get_alone(job, target):
    job.write(
        [
            {"id": "plain", "prompt": "hi\n"},
            {"id": "chat", "messages": [user("ho")], "temperature": 2, "max_tokens": 20, "logit_bias": {"0": "-inf"}},
            {"id": "own", "messages": [system("own"), user("ha")], "chat_template_kwargs": {"enable_thinking": True}},
        ]
    )
    assert job.run("--system", "flag", "--no-think", "--top-k", 9, "--max-batch", 2, "--draft", "lookup").status == 0
    engine, rows = Engine(target, "none", threads=1), job.rows()
    for row_id, messages, own, thinks in [
        ("plain", [system("flag"), user("hi")], {}, False),
        ("chat", [system("flag"), user("ho")], {"temperature": 2, "max_tokens": 20, "logit_bias": {0: -1e999}}, False),
        ("own", [system("own"), user("ha")], {}, True),
    ]:
        params = SamplingParams(**{"top_k": 9, "max_tokens": 8, "seed": rows[row_id]["seed"]} | own)
        alone = engine.generate(messages, params, chat_template_kwargs={"enable_thinking": thinks})
        assert (rows[row_id]["text"], rows[row_id]["token_ids"]) == (alone.text, alone.token_ids)
    ours = {"format_version", "id", "arithmetic_version", "input_digest", "settings"}
    assert set(rows["plain"]) == ours | {field.name for field in dataclasses.fields(Completion)}


def test_raw_skips_the_template_for_prompts_only(job):
    job.write([{"prompt": "hi\n"}, {"messages": [user("hi")]}])
    assert job.run("--raw").status == 0
    assert [job.rows()[number]["stats"]["prompt_tokens"] for number in (1, 2)] == [len("hi\n"), len("U:hi\nA:")]


def test_seeds(job):
    job.write(
        [{"id": name, "prompt": "same"} for name in "ab"] + [{"id": n, "prompt": "same", "seed": 5} for n in "cd"]
    )
    first, other = job.replies_of_a_clean_run(), job.replies_of_a_clean_run("--seed", 2)
    assert len({replies[name]["text"] for replies in (first, other) for name in "ab"}) == 4
    assert len({replies[name]["text"] for replies in (first, other) for name in "cd"}) == 1
    assert first["c"]["seed"] == 5

    assert job.run(seed=None).status == 0
    assert len({job.rows()["a"]["seed"], job.rows()["b"]["seed"], first["a"]["seed"]}) == 3


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"prompt": "a"', "not valid JSON"),
        ("[" * 100_000, "nesting too deep"),
        ("7", "the row is 7"),
        ("{}", 'neither "prompt" nor "messages"'),
        ('{"prompt": "a", "messages": []}', 'both "prompt" and "messages"'),
        ('{"prompt": " "}', "prompt is ' '"),
        ('{"prompt": 42}', "prompt is 42"),
        ('{"prompt": "\\ud800"}', "surrogate"),
        ('{"prompt": "' + "a" * 600 + '"}', "maximum context length is 512"),
        ('{"messages": "hi"}', "messages is 'hi'"),
        ('{"messages": [1, 2]}', "messages is [1, 2]"),
        ('{"prompt": "a", "Top-P": 1}', "no such field as 'Top-P'; write 'top_p'"),
        ('{"prompt": "a", "do_sample": false}', "no such field as 'do_sample'"),
        ('{"prompt": "a", "n": 129}', "n is 129"),
        ('{"prompt": "a", "id": true}', "id is True"),
        ('{"prompt": "a", "id": 1.5}', "id is 1.5"),
        ('{"prompt": "a", "temperature": "0,7"}', "temperature is '0,7'"),
        ('{"prompt": "a", "max_tokens": "1.000"}', "max_tokens is '1.000'"),
        ('{"prompt": "a", "seed": 1.2345678901234567e18}', "seed is 1.23"),
        ('{"prompt": "a", "ignore_eos": "maybe"}', "ignore_eos is 'maybe'"),
        ('{"prompt": "a", "logit_bias": {"64": 1}}', "logit_bias is 64"),
        ('{"prompt": "a", "chat_template_kwargs": [1]}', "chat_template_kwargs is [1]"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_row_costs_only_itself(job, line, cause):
    job.input.write_text(f'{{"id": 1, "prompt": "a"}}\n\n{line}\n{{"id": 2, "prompt": "b"}}\n')
    status, err = job.run()
    rows = job.rows()
    assert status == 4 and "2 answered, 1 failed" in err and cause in err
    assert "line 3" in rows["row-2"]["error"] and cause in rows["row-2"]["error"]
    assert "text" in rows[1] and "text" in rows[2] and "text" not in rows["row-2"]


def test_a_failure_in_decoding_costs_one_row_and_can_be_retried(job):
    job.write({"id": text, "prompt": text, "ignore_eos": True} for text in "azb")
    Path("faulty.py").write_text(FAULTY_DRAFTER)
    flags = "--draft", "faulty.py:Faulty", "--tree", "chain:2"
    Path("broken").touch()
    assert job.run(*flags).status == 4
    assert [row_id for row_id, row in job.rows().items() if "MemoryError" in row.get("error", "")] == ["z"]

    Path("broken").unlink()
    assert job.run(*flags).status == 4
    assert job.run(*flags, "--retry-errors").status == 0
    assert job.replies() == job.replies_of_a_clean_run()


CLEAN = [
    {"id": 1, "prompt": "a 日本\u2028é", "temperature": 2, "max_tokens": 5, "ignore_eos": True},
    {"id": 2, "messages": [user("b")], "stop_token_ids": [3], "seed": 77},
]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in CLEAN)
QUOTED = [
    CLEAN[0] | {"temperature": "2", "max_tokens": " 5", "ignore_eos": "TRUE", "seed": ""},
    CLEAN[1] | {"stop_token_ids": ["3"], "seed": "77", "top_p": ""},
]
FROM_PANDAS = [
    CLEAN[0] | {"id": 1.0, "temperature": 2.0, "max_tokens": 5.0, "ignore_eos": 1.0, "messages": None, "seed": None},
    CLEAN[1] | {"id": 2.0, "seed": 77.0, "prompt": None, "max_tokens": float("nan")},
]
SAVED = {
    "BOM": LINES.encode("utf-8-sig"),
    "joined BOMs": b"".join(line.encode("utf-8-sig") + b"\n" for line in LINES.split("\n")),
    "CRLF": LINES.replace("\n", "\r\n").encode(),
    "CR": LINES.replace("\n", "\r").encode(),
    "UTF-16": LINES.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 without a mark": LINES.encode("utf-16-be"),
    "blank lines": ("\n" + LINES.replace("\n", "\n \t\n")).encode(),
    "no last newline": LINES.rstrip().encode(),
    "array": json.dumps(CLEAN).encode(),
    "indented array, sorted": json.dumps(CLEAN, indent=2, sort_keys=True).encode("utf-16"),
    "quoted": "\n".join(map(json.dumps, QUOTED)).encode(),
    "padded role": LINES.replace('"user"', '" user "').encode(),
    "pandas": "\n".join(map(json.dumps, FROM_PANDAS)).encode(),
}


@pytest.mark.parametrize("form", SAVED)
def test_input_as_people_save_it(job, form):
    job.write(CLEAN)
    expected = job.replies_of_a_clean_run()
    job.input.write_bytes(SAVED[form])
    assert job.run().status == 0
    assert job.replies() == expected  # with the digests, so saving it again doesn't count as an edit


def test_rows_without_ids_are_numbered(job):
    job.input.write_text('"a"\n\n{"prompt": "b"}\n')
    assert job.run().status == 0
    assert set(job.rows()) == {1, 2}


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b'{"id": 1, "prompt": "a"}\n\n{"id": "1", "prompt": "b"}', "line 3 of in.jsonl has the id '1', as line 1"),
        (b'{"prompt": "a"}\n{"prompt": "caf\xe9"}\n', "line 2 of in.jsonl is not UTF-8"),
        (b'[\n{"prompt": "a"},\n{"prompt" "b"}\n]', "line 3 of in.jsonl is not valid JSON"),
        (b"id,prompt\n1,hello\n", "line 1 of in.jsonl is not valid JSON"),
        (b"\n", "has no rows"),
    ],
)
def test_a_file_that_is_no_job_is_refused_before_anything_is_written(job, data, cause):
    job.input.write_bytes(data)
    assert cause in job.refusal()


def test_a_missing_input_and_a_pipe_are_refused(job):
    job.input.unlink()
    assert "cannot read in.jsonl" in job.refusal()
    os.mkfifo(job.input)
    assert "not a regular file" in job.refusal()


def test_a_model_without_a_template_fails_the_job_and_not_each_row(job):
    (write_model(Path("base")) / "tokenizer_config.json").write_text("{}")
    status, err = job.run("--model", "base")
    assert (status, job.rows()) == (1, {}) and "no chat template" in err


def test_the_batch_stays_full_and_rows_are_read_just_ahead_of_it(target, monkeypatch):
    engine, num_read, batch_sizes = Engine(target, "none", threads=1, max_batch=4), 0, []
    core = core_of(engine)
    step = core.scheduler.make_batch
    monkeypatch.setattr(
        core.scheduler, "make_batch", lambda batch: batch_sizes.append((num_read, len(batch))) or step(batch)
    )

    def rows():
        nonlocal num_read
        for num_read in range(1, 41):
            yield Row(num_read, "here", {"prompt": "a", "max_tokens": 1 + num_read % 7}, "", None)

    defaults = RowDefaults(SamplingParams(ignore_eos=True), False, [], {})
    for num_done, _ in enumerate(decode_rows(core, defaults, rows()), 1):
        assert num_read <= num_done + 8
    assert num_done == 40
    assert {size for read, size in batch_sizes if read < 40} == {4}


def test_the_documented_examples(job, examples):
    (rows, bad_row, error_row, *_), (command, _, retrying, _) = examples
    job.input.write_text(rows)
    assert job.run_exactly([*command, *job.engine_flags]).status == 0
    assert set(job.rows()) == {"sky", "poem", 7}

    job.input.write_text(rows + bad_row)
    for arguments in command, retrying:
        assert job.run_exactly([*arguments, *job.engine_flags]).status == 4
        assert json.loads(error_row).items() <= job.rows()["typo"].items()
