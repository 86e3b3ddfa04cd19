"""The script that builds the benchmarks' prompts, on files in the shape of the public ones."""

import gzip
import json
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parent.parent / "benchmarks" / "make_prompts.py"


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def make(folder, last_id=560, num_problems=164):
    questions = ({"question_id": n, "category": "any", "turns": [f"q{n}", "more"]} for n in range(81, last_id + 1))
    problems = ({"task_id": f"HumanEval/{n}", "prompt": f"def f{n}():\n"} for n in range(num_problems))
    (folder / "q.jsonl").write_text(lines(questions))
    (folder / "h.jsonl.gz").write_bytes(gzip.compress(lines(problems).encode()))
    command = [sys.executable, SCRIPT, "q.jsonl", "h.jsonl.gz", "out"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def test_it_takes_the_categories_in_rotation_and_no_prompt_twice(tmp_path):
    assert make(tmp_path).returncode == 0
    rows = list(map(json.loads, (tmp_path / "out" / "prompts.jsonl").read_text().splitlines()))
    assert len({row["prompt"] for row in rows}) == len(rows) == 280
    assert [row["id"] for row in rows[7:14]] == [95, 163, 243, 323, 403, 483, 1003]
    assert rows[7] == {"id": 95, "category": "chat", "prompt": "q95"}
    assert rows[13]["prompt"] == "Complete this Python function.\n\n```python\ndef f3():\n```"
    assert json.loads((tmp_path / "out" / "long.jsonl").read_text())["prompt"].startswith("q241\n\nq243\n\n")


@pytest.mark.parametrize(
    ("changes", "message"), [({"last_id": 160}, "there is no question 161"), ({"num_problems": 9}, "is not HumanEval")]
)
def test_a_wrong_file_is_refused_with_the_reason(tmp_path, changes, message):
    done = make(tmp_path, **changes)
    assert done.returncode == 1 and message in done.stderr and "Traceback" not in done.stderr
    assert not (tmp_path / "out").exists()
