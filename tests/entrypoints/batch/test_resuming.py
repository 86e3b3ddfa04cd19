"""A second run on the same output: what it keeps, what it repairs and what it refuses."""

import json
import os
import shutil
from contextlib import closing
from pathlib import Path

import pytest
from support.tiny import write_model

from specrace import SpecraceError
from specrace.engine.core import EngineCore
from specrace.entrypoints.batch.decoding import Result
from specrace.entrypoints.batch.input_file import InputFile
from specrace.entrypoints.batch.job import Job
from specrace.entrypoints.batch.output_file import OutputFile

VERSION_1 = Path(__file__).parent / "version_1"


@pytest.fixture
def stopped(job):
    """A job with two of its five rows done."""
    assert job.run().status == 0
    job.output.write_bytes(b"".join(job.output.read_bytes().splitlines(keepends=True)[:2]))
    return job


@pytest.mark.parametrize("cut", [0, 1, 20, 200, -2, -1])
@pytest.mark.parametrize("num_whole", [0, 2])
def test_a_half_written_line_is_repaired(job, num_whole, cut):
    job.run()
    expected, lines = job.replies(), job.output.read_bytes().splitlines(keepends=True)
    kept = b"".join(lines[:num_whole])
    job.output.write_bytes(kept + lines[num_whole][:cut])
    assert job.run().status == 0
    assert job.replies() == expected
    assert job.output.read_bytes().startswith(kept + lines[num_whole] if cut == -1 else kept)


def test_version_1_still_resumes(job):
    """The files were written once, by the first release. Never make them again."""
    shutil.copytree(VERSION_1, ".", dirs_exist_ok=True)
    shutil.copy("tokenizer.json", write_model(Path("moved")))  # its bytes vary with the library's version
    flags = "--model", "moved", "--system", "long " * 50, "--logit-bias", "0=-inf", "--no-think", "--stop", "xyz"
    stored, lines = job.rows(), job.output.read_bytes().splitlines(keepends=True)
    job.output.write_bytes(b"".join(lines[:-1]) + lines[-1][:50])

    status, err = job.run(*flags)
    assert status == 4 and "Resuming after 3 of 4 rows" in err
    assert job.output.read_bytes().startswith(b"".join(lines[:-1]).replace(b"}\n", b', "arithmetic_version": 1}\n'))
    last = json.loads(lines[-1])["id"]
    assert job.rows()[last]["arithmetic_version"] == 2 and err.count("keeps its rows from arithmetic 1") == 1
    for field in "seed", "token_ids", "input_digest":
        assert job.rows()[last][field] == stored[last][field]


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("race", "--draft none"),
        ("model", "--draft small --rule rejection"),
        ("corpus", "--draft corpus:notes.txt --rule rejection"),
        ("auto", "--rule rejection --tokenizer tiny"),
    ],
)
def test_outputs_with_checksums_of_their_models_still_resume(job, name, flags):
    """Commit dd79b48 wrote the files. Each has an error, a Batch API row and a reply. Never make them again."""
    shutil.copytree(VERSION_1.with_name("with_checksums"), ".", dirs_exist_ok=True)
    for model, blur in ("tiny", 0), ("small", 0.1):
        shutil.copy(VERSION_1 / "tokenizer.json", write_model(Path(model), blur=blur))
    Path("notes.txt").write_text("some words to copy")
    Path(f"{name}.jsonl").rename(job.output)
    stored = job.rows()
    job.forget_last_reply()

    command = f"batch in.jsonl --output out.jsonl --model tiny --threads 1 --seed 1 --max-tokens 4 {flags}"
    status, err = job.run_exactly(command.split())
    assert status == 4 and "Resuming after 2 of 3 rows" in err
    resumed = job.rows()
    assert all(resumed[kept] == stored[kept] | {"arithmetic_version": 1} for kept in ("bad", "api"))
    assert resumed[1]["arithmetic_version"] == 2 and err.count("keeps its rows from arithmetic 1") == 1
    for field in "seed", "input_digest", "settings":
        assert resumed[1][field] == stored[1][field]


def test_a_finished_job_loads_no_model_wherever_its_output_is(job, monkeypatch):
    job.run()
    before = job.output.read_bytes()
    Path("elsewhere").mkdir()
    moved = job.output.rename("elsewhere/renamed")
    monkeypatch.setattr(EngineCore, "load", lambda *_, **__: pytest.fail("the model was loaded"))
    assert job.run("--output", moved) == (0, "elsewhere/renamed is complete: 5 answered, 0 failed\n")
    assert moved.read_bytes() == before


@pytest.mark.parametrize(
    ("flags", "difference"),
    [
        (["--seed", 2], "--seed was 1, not 2"),
        (["--max-tokens", 9, "--top-p", 0.5], "--max-tokens was 8, not 9, and --top-p was unset, not 0.5"),
        (["--temperature", 0], "--temperature was unset, not 0.0"),
        (["--logit-bias", "3=-inf"], "--logit-bias was unset"),
        (["--weights", "q8"], '--weights was "stored", not "q8"'),
        (["--model", "owner/other"], 'not "owner/other"'),
        (["--tokenizer", "owner/other"], "--tokenizer was unset"),
        (["--dtype", "float32"], "--dtype was unset"),
        (["--rule", "block"], '--rule was "race", not "block"'),
        (["--raw"], "--raw was unset, not true"),
        (["--system", ""], '--system was unset, not ""'),
        (["--no-think"], "--no-think was unset"),
    ],
)
def test_other_settings_are_refused_by_name(stopped, flags, difference):
    with stopped.output.open("a") as stream:
        stream.write('{"format_ver')  # even this stays
    assert difference in stopped.refusal(*flags)


def test_a_dropped_flag_is_refused(stopped):
    assert "--seed was 1, not unset" in stopped.refusal(seed=None)


def test_what_changes_only_the_speed_may_change(stopped):
    assert stopped.run("--threads", 2, "--max-batch", 1, "--draft", "self", "--tree", "chain:2").status == 0
    assert stopped.replies() == stopped.replies_of_a_clean_run()


def test_a_joined_draft_is_not_recorded_because_only_races_take_one(stopped):
    flags = "--draft", f"lookup+{write_model(Path('draft'), blur=0.1)}"
    assert stopped.run(*flags).status == 0
    assert stopped.replies() == stopped.replies_of_a_clean_run()
    status, err = stopped.run(*flags, "--rule", "rejection", "--output", "other.jsonl")
    assert (status, stopped.rows("other.jsonl")) == (1, {}) and "only one source" in err


def test_under_other_rules_the_guesses_count(job):
    def flags(draft, tree):
        return "--rule", "rejection", "--draft", draft, "--tree", tree

    assert job.run(*flags("self", "chain:2")).status == 0
    assert '--tree was "chain:2", not "chain:3"' in job.refusal(*flags("self", "chain:3"))
    assert '--draft was "self", not "lookup"' in job.refusal(*flags("lookup", "chain:2"))


def test_a_new_checkpoint_at_the_old_path_is_refused(job):
    job.run("--model", write_model(Path("model")))
    assert "--model had other files" in job.refusal("--model", write_model(Path("model"), blur=0.01))


def test_rows_may_be_added_and_reordered(stopped):
    lines = stopped.input.read_text().splitlines()
    stopped.input.write_text("\n".join(['{"id": "new", "prompt": "f"}', *reversed(lines)]))
    assert stopped.run().status == 0
    assert stopped.replies() == stopped.replies_of_a_clean_run()


@pytest.mark.parametrize(
    ("before", "after", "cause"),
    [
        ([{"id": 1, "prompt": "a"}], [{"id": 1, "prompt": "b"}], "line 1 of in.jsonl is not the row that line 1"),
        ([{"id": 1, "prompt": "a"}], [{"id": 1, "prompt": "a", "top_k": 2}], "is not the row"),
        ([{"id": 1, "prompt": "a"}], [{"id": 2, "prompt": "a"}], "(id 1) answers no row of in.jsonl"),
        (["a", "b"], ["b", "a"], "is not the row"),
    ],
)
def test_a_reply_to_a_row_that_has_changed_is_refused(job, before, after, cause):
    job.write(before)
    job.run()
    job.write(after)
    assert cause in job.refusal()


def test_corrected_rows_replace_their_errors(job):
    job.input.write_text('{"id": 1, "prompt": "a"}\n{"id": 2, "promt": "b"}\n{"id": 3, "prompt": "c"\n')
    Path("link").symlink_to("out.jsonl")
    assert job.run().status == 4
    job.output.chmod(0o640)
    answered, before = job.rows()[1], job.output.read_bytes()
    assert (job.run().status, job.output.read_bytes()) == (4, before)

    job.write({"id": number, "prompt": text} for number, text in enumerate("abc", 1))
    job.output.write_bytes(before + before[:30])
    assert job.run("--output", "link").status == 0
    assert job.rows()[1] == answered and job.replies() == job.replies_of_a_clean_run()
    assert job.output.stat().st_mode & 0o777 == 0o640
    assert sorted(path.name for path in Path().iterdir()) == ["in.jsonl", "link", "out.jsonl"]


def test_errors_from_a_bad_flag_do_not_bind_the_output_to_it(job):
    assert job.run("--stop-token-ids", 999).status == 4
    assert job.run().status == 0


@pytest.mark.parametrize(
    "data",
    [b"notes", b"notes\n", b"\x89PNG\0", b'{"id": 0, "text": "a"}\n{"id', b'{"format_version": 1, "id": 0}', b"{\n}"],
)
@pytest.mark.parametrize("after_our_rows", [False, True])
def test_a_file_that_is_not_ours_is_left_alone(stopped, data, after_our_rows):
    stopped.output.write_bytes(stopped.output.read_bytes() * after_our_rows + data)
    assert f"line {3 if after_our_rows else 1} of out.jsonl is not a row that" in stopped.refusal()


def test_a_later_format_and_a_doubled_row_are_refused(stopped):
    ours = stopped.output.read_text()
    stopped.output.write_text(ours.replace('"format_version": 1', '"format_version": 2'))
    assert "format version 2" in stopped.refusal()
    stopped.output.write_text(ours * 2)
    assert "repeats an earlier line's id" in stopped.refusal()


def test_outputs_that_cannot_be(job):
    before = job.input.read_bytes()
    os.link(job.input, "hard")
    Path("soft").symlink_to("in.jsonl")
    for name in "./in.jsonl", "hard", "soft":
        assert "--output is the input" in job.refusal("--output", name)
    assert job.input.read_bytes() == before
    for name in "-", ".", os.devnull:
        assert "name a regular file" in job.refusal("--output", name)
    assert "cannot open absent/out" in job.refusal("--output", "absent/out")


@pytest.mark.parametrize("name", ["x.Xlsx", "x.parquet", "x.json", "x.jsonl.gz", "x.csv ", "link"])
def test_a_name_that_promises_another_format_is_refused_before_anything_is_written(job, name):
    Path("link").symlink_to("x.csv")
    assert job.refusal("--output", name).endswith("x.jsonl\n")
    assert sorted(path.name for path in Path().iterdir()) == ["in.jsonl", "link"]


@pytest.mark.parametrize("name", ["x.NDJSON", "x.csv.jsonl", "csv", "run.0.7", "x.txt"])
def test_a_name_that_promises_nothing_else_is_taken(job, name):
    assert job.run("--output", name).status == 0
    assert len(job.rows(name)) == 5


def test_a_job_under_such_a_name_resumes_once_it_is_renamed(stopped):
    before, misnamed = stopped.output.read_bytes(), stopped.output.rename("out.csv")
    assert "If it holds those rows itself, rename it" in stopped.refusal("--output", misnamed)
    misnamed = misnamed.rename("out.json")
    assert "name it out.jsonl. If that file holds a job's rows, rename it" in stopped.refusal("--output", misnamed)
    misnamed.rename("out.jsonl")
    assert "Resuming after 2 of 5 rows" in stopped.run().err
    assert stopped.output.read_bytes().startswith(before)


def test_the_lock_outlasts_a_rewrite(stopped):
    with closing(OutputFile("out.jsonl")) as output:
        output.repair({1})
        assert "another run is writing" in stopped.refusal()
    assert stopped.run().status == 0


def test_a_row_that_is_edited_in_mid_job_is_left_for_the_next_run(job):
    with closing(OutputFile("out.jsonl")) as output:
        running = Job(InputFile("in.jsonl"), output, {}, retry_errors=False)
        job.input.write_text(job.input.read_text().replace('"c"', '"x"'))
        for row in running.pending_rows():
            running.store(Result(row.id, {}))
            running.store(Result(row.id, {}))  # as a cluster might
        with pytest.raises(SpecraceError, match="edited during the job"):
            running.finish()
    assert set(job.rows()) == {0, 1, 3, 4}
