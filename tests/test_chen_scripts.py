"""The scripts for Chen et al.'s experiments: resuming, scoring, and the sandbox."""

import gzip
import importlib
import json
import shutil
import socket
import sys
from pathlib import Path

import pytest
from support.tiny import write_model

from specrace import SpecraceError

FOLDER = Path(__file__).parent.parent / "benchmarks" / "chen_2023"
VERSION_1 = Path(__file__).with_name("chen_results_v1.jsonl")
PROBLEM = {"prompt": "def double(x):\n", "entry_point": "double", "test": "def check(f):\n    assert f(2) == 4\n"}
needs_sandbox = pytest.mark.skipif(shutil.which("bwrap") is None, reason="needs bubblewrap")


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    return importlib.import_module


@pytest.fixture
def run(script, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, blur in ("target", 0), ("draft", 0.1):
        write_model(tmp_path / name, blur=blur, max_position_embeddings=96)
    Path("xsum.jsonl").write_text(json.dumps({"document": "A cat sat.", "summary": "Cat."}) + "\r\n", "utf-16")
    Path("code.jsonl.gz").write_bytes(gzip.compress(json.dumps(PROBLEM).encode()))

    def run(name, *args):
        common = "--model target --draft draft --summaries xsum.jsonl --humaneval code.jsonl.gz --results out.jsonl"
        monkeypatch.setattr(sys, "argv", [name, *common.split(), "--samples", "3", *args])
        script(name).main()
        return capsys.readouterr()

    return run


def samples():
    return [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()[1:]]


def test_a_run_that_was_cut_short_resumes_with_the_same_samples(run, script, monkeypatch):
    monkeypatch.setattr(script("sandbox"), "finishes", lambda program: pytest.fail("code ran without the flag"))
    out, _ = run("table_1")
    whole, data = samples(), Path("out.jsonl").read_bytes()
    assert len({each["seed"] for each in whole}) == len(whole) == 18
    assert out.count("needs --run-code") == 2 and out.count("| K = 4 |") == 3
    assert {each["target_calls"] - each["decoded_tokens"] for each in whole if each["k"] == 0} == {0}

    lines = data.splitlines(keepends=True)
    Path("out.jsonl").write_bytes(b"".join(lines[:8]) + lines[8][:30])
    _, err = run("table_1")
    assert err.count("tokens/s") == 11 and samples()[:7] == whole[:7]
    assert [each | {"decode_s": 0} for each in samples()] == [each | {"decode_s": 0} for each in whole]


def test_results_of_version_1_give_their_table_and_resume(run, script, monkeypatch):
    """Commit dd79b48 wrote the file, in the same format as bd6a65a. Never make it again."""
    header, *stored = map(json.loads, Path(shutil.copy(VERSION_1, "out.jsonl")).read_text().splitlines())
    monkeypatch.setattr(script("samples"), "processor_name", lambda: header["processor"])
    out, err = run("table_1")
    assert "| K = 4 | 0.000 | 2.06 ± 0.92 | 0.6 ± 0.4 |" in out and "tokens/s" not in err
    run("table_1", "--samples", "4")
    assert (samples()[:18], len(samples())) == (stored, 24)


def test_humaneval_runs_alone_and_takes_each_problem_once(run, script, monkeypatch, capsys):
    rows = [PROBLEM | {"prompt": f"def double({name}):\n"} for name in "xyz"]
    Path("code.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = "--model target --draft draft --humaneval code.jsonl --results out.jsonl --samples 3"
    monkeypatch.setattr(sys, "argv", ["table_1", *flags.split()])
    script("table_1").main()
    assert capsys.readouterr().out.count("| HumanEval") == 2
    assert len({(each["problem"], each["k"]) for each in samples()}) == len(samples()) == 6


def test_results_made_otherwise_are_left_alone(run):
    run("table_1")
    before = Path("out.jsonl").read_bytes()
    with pytest.raises(SpecraceError, match="another seed"):
        run("table_1", "--seed", "1")
    with pytest.raises(SpecraceError, match="not a results file"):
        run("table_1", "--results", "xsum.jsonl")
    Path("xsum.jsonl").write_text(json.dumps({"prompt": "A dog sat.", "reference": "Dog."}))
    with pytest.raises(SpecraceError, match="other data"):
        run("table_1")
    assert Path("out.jsonl").read_bytes() == before


def test_a_row_without_its_fields_is_named(run):
    Path("xsum.jsonl").write_text('{"document": "a", "summary": "b"}\n\n{"document": "a"}\n')
    with pytest.raises(SpecraceError, match=r'line 3 of xsum\.jsonl has no text in "summary"'):
        run("table_1")


def test_an_article_that_is_too_long_is_named_before_any_work(run):
    Path("xsum.jsonl").write_text("\n".join(json.dumps({"document": "a" * size, "summary": "b"}) for size in (1, 200)))
    with pytest.raises(SpecraceError, match=r"line 2 of xsum\.jsonl: the prompt has"):
        run("table_1")
    assert samples() == []


def test_no_passes_still_leave_an_interval(script):
    assert script("table_1").pass_rate([0] * 20, 164) == "0% (0% to 16%)"


def test_the_figure_covers_every_lookahead(run):
    out, _ = run("figure_1", "--plot", "figure.svg")
    assert {each["k"] for each in samples()} == set(range(8))
    assert "| 0 | " in out and "| 1.00 |" in out and "</svg>" in Path("figure.svg").read_text()


def test_a_function_is_continued_from_before_its_last_newline(script):
    problem = script("tasks")._function(PROBLEM, "")
    assert problem.prompt == problem.row["prompt"] == "def double(x):"


def test_rouge_2_counts_shared_pairs_of_words(script):
    problem = script("tasks").Problem("", {"reference": "the cat sat down"}, "")
    assert script("table_1").rouge_2(problem, "the cat sat up") == pytest.approx(2 / 3)


@needs_sandbox
@pytest.mark.parametrize(
    ("body", "score"),
    [
        ("    print(x)\n    return 2 * x", 1),
        ("    return x", 0),
        ("    return (", 0),
        ("    import os; os._exit(0)", 0),
        ("    bytearray(2**31); return 2 * x", 0),
    ],
)
def test_only_code_that_gets_through_its_test_passes(script, body, score):
    assert script("table_1").passes(script("tasks").Problem("", PROBLEM, ""), body) == score


@needs_sandbox
def test_the_sandbox_keeps_code_from_the_network_our_files_and_endless_running(script, tmp_path):
    finishes = script("sandbox").finishes
    (tmp_path / "ours").write_text("ours")
    with socket.create_server(("127.0.0.1", 0)) as server:
        connecting = f"import socket; socket.create_connection({server.getsockname()}, 1).close()"
        reading = f"open({str(tmp_path / 'ours')!r}).close()"
        for program in connecting, reading:
            exec(program)
            assert not finishes(program)
    assert finishes("import socket")
    assert not finishes("open('/new', 'w')")
    assert not finishes("import time; time.sleep(60)", time_s=1)
