"""A thinking budget comes from the flag, or from a row of either shape."""

import json

from support.scripts import write_script
from support.tiny import LETTERS


def test_a_rows_budget_replaces_the_flags_and_a_job_keeps_its_own(job, tmp_path):
    folder = write_script(tmp_path / "thinker", ["<think>", "a", "b", "c", "</think>", "d"], others=LETTERS[4:])
    settings = {"eos_token": "<eos>", "chat_template": "{{ messages[0].content }}:"}
    settings["added_tokens_decoder"] = {"1": {"content": "<think>"}, "5": {"content": "</think>"}}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    job.engine_flags[1] = str(folder)

    job.write([{"id": "flag", "prompt": "x"}, {"id": "own", "prompt": "x", "thinking_budget": 2}])
    assert job.run("--thinking-budget", 1).status == 0
    assert {name: (row["reasoning"], row["content"]) for name, row in job.rows().items()} == {
        "flag": ("a", "d"),
        "own": ("ab", "d"),
    }
    job.forget_last_reply()
    assert "--thinking-budget was 1, not unset" in job.run().err

    job.output.unlink()
    bodies = {"a": {}, "ab": {"thinking_token_budget": 2}, "abc": {"thinking_budget_tokens": -1}}
    chat = {"messages": [{"role": "user", "content": "x"}]}
    job.write([{"custom_id": name, "url": "/v1/chat/completions", "body": chat | own} for name, own in bodies.items()])
    assert job.run("--thinking-budget", 1).status == 0
    messages = [job.rows()[name]["response"]["body"]["choices"][0]["message"] for name in bodies]
    assert [message["reasoning_content"] for message in messages] == list(bodies)
