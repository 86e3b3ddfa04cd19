"""Tables, JSON that spans lines, and plain text. `batch` and `bench` must find the same prompts in each."""

import json
import tracemalloc

import pytest

from specrace.entrypoints.cli.app import run

ROWS = [
    {"id": "007", "prompt": 'Say "hi", then;\n\n{"a": 1}', "temperature": 0.7, "max_tokens": 5},
    {"id": 2, "prompt": "Open C:\\temp\\new"},
]
CELL = '"Say ""hi"", then;\n\n{""a"": 1}"'
HEADER = "id,prompt,temperature,max_tokens"
BODY = f"007,{CELL},0.7,5\n2,Open C:\\temp\\new,,\n"
TABS = f"id\tprompt\ttemperature\tmax_tokens\n007\t{CELL}\t0,7\t5\n2\tOpen C:\\temp\\new\n"
FORMS = {
    "commas": f"{HEADER}\n{BODY}",
    "semicolons": TABS.replace("\t", ";"),
    "tabs": TABS,
    "a declared separator": "sep=~\n" + TABS.replace("\t", "~"),
    "a quoted decimal comma": f"{HEADER}\n{BODY}".replace("0.7", '"0,70"'),
    "names in words": f'"ID","PROMPT ",Temperature,Max Tokens\n{BODY}',
    "padding": f"id , prompt, temperature, max-tokens\n007 , {CELL}, 0.7 , 5\n2, Open C:\\temp\\new\n",
    "a title": f"Prompt,,,\nSaved by,me,,\n\n,,,\n{HEADER}\n{BODY}",
    "empty cells": f",id,,prompt,temperature,max_tokens,\n,,,\n,007,,{CELL},0.7,5,\n\n,2,,Open C:\\temp\\new\n,,",
    "from pandas": f",{HEADER}\n0,007,{CELL},0.7,5.0\n1,2.0,Open C:\\temp\\new,,\n",
    "a column of notes": f"{HEADER},Notes (mine)\n" + BODY.replace(",5\n", ",5,check this\n"),
    "columns with punctuation": f"{HEADER},No.,Done?\n" + BODY.replace(",5\n", ",5,1,yes\n"),
    "a column prompt_id": f"{HEADER},prompt_id\n" + BODY.replace(",5\n", ",5,f00d\n"),
    "joined files, one with empty columns": f"{HEADER}\n" + BODY.replace(",5\n", f",5\n{HEADER},,\n"),
    "joined files": f"{HEADER}\n" + BODY.replace(",5\n", f",5\n\ufeff{HEADER}\n"),
    "jq's layout": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "no indentation": "\n".join(json.dumps(row, indent=0) for row in ROWS),
    "no line between values": "".join(json.dumps(row, indent=1) for row in ROWS),
    "wrapped lines": ",\n".join(json.dumps(row).replace(', "prompt', ',\n "prompt') for row in ROWS),
    "joined arrays": "\n".join(json.dumps([row], indent=2) for row in ROWS),
}


@pytest.fixture
def benched(job, capsys):
    """Return the id and the length of each prompt that `bench` finds in the job's input. Each letter is a token."""

    def benched():
        flags = "--prompts", job.input.name, "--repeats", "1", "--max-tokens", "1", "--raw", "--json"
        status = run(["bench", *job.engine_flags, *flags])
        out, err = capsys.readouterr()
        if status:
            return err
        runs = json.loads(out)["methods"]["none"]["runs"]
        return [(each["prompt_id"], each["stats"]["prompt_tokens"]) for each in runs[::2]]

    return benched


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_result_of_json_lines(job, benched, form):
    job.write(ROWS)
    replies, prompts = job.replies_of_a_clean_run(), benched()
    assert [prompt_id for prompt_id, _ in prompts] == ["007", 2]
    for name, encoding in ("in.CSV", "utf-8-sig"), ("in.txt", "utf-16"):
        job.save_as(name, FORMS[form].replace("\n", "\r\n"), encoding)
        assert job.replies_of_a_clean_run() == replies  # with the digests of the rows, so every character counts
        assert benched() == prompts


@pytest.mark.parametrize(
    ("name", "text", "prompts"),
    [
        ("in.csv", '"prompt"\n"Open C:\\temp"\n\n"a\nb"\n', ["Open C:\\temp", "a\nb"]),
        ("in.csv", "Prompt\nHello, you; and me\n  indented", ["Hello, you; and me", "  indented"]),
        ("in.txt", 'prompt\n"a\nb"\nc, d', ["a\nb", "c, d"]),
        ("in.csv", "| Prompt | Notes |\n|---|---|\n| a, b| c |", ["a, b"]),
        ("in.csv", "Why is it blue?\nName a large prime number", ["Why is it blue?", "Name a large prime number"]),
        ("in.csv", "prompt\nWhy?\nDefine token, prompt, seed\na, b", ["Why?", "Define token, prompt, seed", "a, b"]),
        ("in.csv", 'notes,prompt\n,"Fill in:\nid|prompt|seed\n1|a|2"\n,b', ["Fill in:\nid|prompt|seed\n1|a|2", "b"]),
        ("in.txt", "Hello, you\nGoodbye, you", None),
        ("in.txt", "Write a story, prompt, and poem\nOne, two, three", None),
        ("in.txt", "Define id, text, prompt.\nred, green, blue", None),
        ("in.txt", "prompt, please\nWhy is it blue?\na, b", None),
        ("in.txt", "One\nf(x,prompt,y)\ng(a,b,c)\nquestion", None),
        ("in.txt", '"Hi", she said\na;b\tc', None),
    ],
)
def test_one_column_and_plain_text(job, benched, name, text, prompts):
    job.write(prompts or text.split("\n"))
    expected = job.replies_of_a_clean_run("--raw"), benched()
    job.save_as(name, text)
    assert (job.replies_of_a_clean_run("--raw"), benched()) == expected


def test_cells_may_hold_json(job):
    job.write([{"messages": [{"role": "user", "content": "a"}], "stop": ["b", "c"]}, {"prompt": "d", "stop": "[END]"}])
    expected = job.replies_of_a_clean_run()
    job.save_as("in.tsv", 'messages\tprompt\tstop\n[{"role": "user", "content": "a"}]\t\t["b", "c"]\n\td\t[END]')
    assert job.replies_of_a_clean_run() == expected


def test_a_huge_cell_is_read_whole(job):
    job.write([{"id": 1, "prompt": "b" * 200_000}])
    expected = job.replies_of_a_clean_run()[1]["input_digest"]
    job.save_as("in.csv", "id,prompt\n1," + "b" * 200_000)
    row = job.replies_of_a_clean_run()[1]
    assert row["input_digest"] == expected and "maximum context length" in row["error"]


def test_what_is_passed_over_is_mentioned_and_may_be_edited(job):
    job.save_as("in.csv", "My title\nid,prompt,Category,remarks\n1,a,qa,old")
    status, err = job.run()
    assert status == 0 and "header is in line 2" in err and "with the replies: Category, remarks" in err
    job.save_as("in.csv", "id,prompt,remarks\n1,a,new")
    assert job.run().status == 0


@pytest.mark.parametrize("column", ["temprature", "Temp", "System Prompt", "max_new_tokens"])
def test_a_column_that_looks_like_a_setting_is_never_passed_over(job, column):
    job.save_as("in.csv", f"prompt,{column}\na,1")
    status, err = job.run()
    assert status == 4 and f"no such field as '{column.lower().replace(' ', '_')}'" in err


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("in.csv", "id,question\n1,Why?", "line 1 of in.csv has no column named \"prompt\", only ['id', 'question']"),
        ("in.txt", "id\ttext\n1\tWhy?", 'no column named "prompt"'),
        ("in.csv", "1,Why is it blue?\n2,Why not?", 'no header with a column named "prompt"'),
        ("in.csv", "Frage\nWhy is it blue?", 'no header with a column named "prompt"'),
        ("in.csv", "prompt,Prompt\na,b", "two columns named 'prompt'"),
        ("in.txt", "My list\nprompt\nWhy?", "line 2 of in.txt could be a table's header or a prompt"),
        ("in.txt", "prompt, please\nHello, you", "line 1 of in.txt could be a table's header or a prompt"),
        ("in.csv", 'id,prompt\n1,a\n2,"open\n3,c\n4,d', "line 3 of in.csv, a cell starts with a quote"),
        ("in.csv", "id,prompt\n1,a\n\nprompt,id\nb,2", "line 4 of in.csv is a second header"),
        ("in.csv", "prompt,notes\na,b\nNotes,Prompt\nc,d", "line 3 of in.csv is a second header"),
        ("in.txt", 'My list\n[\n "a",\n "b"\n]', "line 1 of in.txt is not valid JSON"),
        ("in.csv", "id,prompt\n,,\n", "in.csv has no "),
        ("in.xlsx", "PK", 'save its sheet as "CSV UTF-8"'),
    ],
)
def test_what_is_ambiguous_is_refused_with_its_cause(job, benched, name, text, cause):
    job.save_as(name, text)
    assert cause in job.refusal()
    assert cause in benched()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("2,Hello, you,1,x", "cell 5 has text, but its column has no name"),
        ('2,"Hello" you', "starts with a quote and does not end with one"),
        ("2,", "prompt is ''"),
        ('2,a,"1,000"', "max_tokens is '1.000'"),
        ("2,a,,\"['x']\"", "valid JSON, with double quotes"),
    ],
)
def test_a_bad_row_of_a_table_costs_only_itself(job, line, cause):
    job.save_as("in.csv", f'id,prompt,max_tokens,stop\n1,"a\nb"\n{line}\n3,c\n')
    assert job.run().status == 4
    (error,) = (row["error"] for row in job.rows().values() if "error" in row)
    assert "line 4" in error and cause in error
    assert "text" in job.rows()[1] and "text" in job.rows()[3]


@pytest.mark.parametrize(
    ("broken", "line"),
    [
        ('{\n "id": 2\n "stop": [\n  "inner"\n ],\n "messages": [\n  {\n  }\n ]\n}', 7),
        ('{\n "id": 2,\n "prompt": "b"', 8),
        ('{"id": 2,\n "prompt": "b}', 6),
        ('{"id": 2, "prompt":', 5),
    ],
)
def test_a_broken_value_that_spans_lines_costs_only_itself(job, broken, line):
    first, last = (json.dumps({"id": number, "prompt": "a"}, indent=1) for number in (1, 3))
    job.input.write_text(f"{first}\n{broken}\n{last}\n")
    assert job.run().status == 4
    assert {row_id: "text" in row for row_id, row in job.rows().items()} == {1: True, "row-2": False, 3: True}
    assert f"line {line} of in.jsonl is not valid JSON" in job.rows()["row-2"]["error"]


@pytest.mark.parametrize("name", ["in.jsonl", "in.csv"])
def test_a_large_file_is_not_held_in_memory(job, name):
    """The last id repeats the first, so the job reads the whole file and is refused before a model loads."""
    start, row = (
        ('{"prompt": [\n', '{{"id": {}, "prompt": "{}"}}\n') if name == "in.jsonl" else ("id,prompt\n", "{},{}\n")
    )
    job.save_as(name, start + row.format(1, "a") * 2)
    job.refusal()  # this imports all that it needs
    job.save_as(name, start + "".join(row.format(number % 4000, "a" * 4000) for number in range(4001)))
    tracemalloc.start()
    try:
        assert "give each row its own id" in job.refusal()
        assert tracemalloc.get_traced_memory()[1] < job.input.stat().st_size / 4
    finally:
        tracemalloc.stop()
