"""What a job fixes although no flag says it: the date that a template prints, and the model's penalties."""

import json
from datetime import datetime
from pathlib import Path

import pytest
from support.tiny import write_model

from specrace import Engine, SamplingParams

# The microseconds stand for a midnight between any two rows.
DATED = "{{ strftime_now('%Y %B %d %H %M %S %f') }}:{{ messages[-1].content }}"
LONG_AGO = datetime(2024, 2, 29, 23, 59, 59)


def edit_settings(job, edit):
    rows = [row | {"settings": edit(row["settings"])} for row in job.rows().values()]
    job.output.write_text("".join(json.dumps(row) + "\n" for row in rows))


def text_at(time, prompt, row, target):
    params = SamplingParams(seed=row["seed"], max_tokens=8)
    return Engine(target, "none", threads=1).generate(f"{time:%Y %B %d %H %M %S %f}:{prompt}", params).text


def test_all_rows_of_a_run_have_the_time_at_which_it_started(job, target):
    before = datetime.now().replace(microsecond=0)
    assert job.run("--chat-template", DATED).status == 0
    rows = job.rows()
    (started,) = {datetime.fromisoformat(row["settings"]["template_time"]) for row in rows.values()}
    assert before <= started <= datetime.now()
    assert all(row["text"] == text_at(started, "abcde"[number], row, target) for number, row in rows.items())


def test_a_resumed_job_keeps_its_date_for_rows_of_both_shapes(job, target):
    job.write([{"id": 0, "prompt": "a"}])
    job.run("--chat-template", DATED)
    edit_settings(job, lambda settings: settings | {"template_time": LONG_AGO.isoformat()})
    body = {"messages": [{"role": "user", "content": "c"}], "seed": 3}
    api_row = {"custom_id": "2", "url": "/v1/chat/completions", "body": body}
    job.write([{"id": 0, "prompt": "a"}, {"id": 1, "prompt": "b"}, api_row])
    assert job.run("--chat-template", DATED).status == 0
    rows = job.rows()
    assert rows[1]["text"] == text_at(LONG_AGO, "b", rows[1], target)
    assert rows["2"]["response"]["body"]["choices"][0]["message"]["content"] == text_at(LONG_AGO, "c", body, target)
    assert {row["settings"]["template_time"] for row in rows.values()} == {LONG_AGO.isoformat()}


def test_replies_without_a_date_are_kept(job):
    job.run("--chat-template", DATED)
    edit_settings(job, lambda settings: {name: settings[name] for name in settings if name != "template_time"})
    job.forget_last_reply()
    before = job.output.read_bytes()
    assert job.run("--chat-template", DATED).status == 0
    assert job.output.read_bytes().startswith(before)
    assert ["template_time" in row["settings"] for row in job.rows().values()] == [False] * 4 + [True]


def test_a_damaged_date_is_refused(job):
    job.run("--chat-template", DATED)
    edit_settings(job, lambda settings: settings | {"template_time": "yesterday"})
    job.forget_last_reply()
    assert "template_time that is no date" in job.run("--chat-template", DATED).err


@pytest.fixture
def penalised(job):
    (write_model(Path("model")) / "generation_config.json").write_text('{"frequency_penalty": -5}')
    return "--model", "model", "--ignore-eos"


@pytest.mark.parametrize("flags", [[], ["--frequency-penalty", 0]])
def test_replies_that_had_no_penalty_are_continued_without_one(job, penalised, flags):
    """Version 0.1.0 ignored the model's penalties, and recorded nothing for a flag of 0."""
    job.run(*penalised, "--frequency-penalty", 0)
    expected = job.replies()
    assert not any("penalt" in name for name in expected[0]["settings"])
    job.forget_last_reply()
    assert job.run(*penalised, *flags).status == 0
    assert job.replies() == expected != job.replies_of_a_clean_run(*penalised)


def test_replies_that_had_the_models_penalty_are_continued_only_with_it(job, penalised):
    job.run(*penalised)
    expected = job.replies()
    job.forget_last_reply()
    status, err = job.run(*penalised, "--frequency-penalty", 0)
    assert status == 1 and '{"frequency_penalty": -5}, not unset' in err
    assert job.run(*penalised).status == 0
    assert job.replies() == expected
