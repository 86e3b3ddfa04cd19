"""Templates, a row's own fields, several replies, and tables as output."""

import csv
import json
from pathlib import Path

import pytest
import tokenizers
from support.tiny import EOS, LETTERS, write_model, write_tokenizer

from specrace.engine.core import EngineCore
from specrace.entrypoints.batch import decoding, output_table
from specrace.entrypoints.batch import job as job_module
from specrace.entrypoints.batch.prompt_template import PromptTemplate

REVIEWS = 'id,Review Text,label\n7,"Cold, and late.",bad\n3,a {label} film,good\n5,"Grüße\nall",good\n'
TO_TABLE = "--template", "Rate: {review text}", "--output", "out.csv"


def table(name="out.csv", encoding="utf-8", **dialect):
    with Path(name).open(encoding=encoding, newline="") as file:
        return list(csv.DictReader(file, **dialect))


@pytest.fixture
def reviews(job):
    job.save_as("in.csv", REVIEWS)
    job.output = Path("out.csv")
    return job


@pytest.mark.parametrize(
    ("template", "prompt"),
    [
        ("{a} {B  c}{n}{none}", '{a} ["é"]3'),
        ('Like {"x": {"y": {n}}} or {} or {x: 1}', 'Like {"x": {"y": 3}} or {} or {x: 1}'),
        ('{{a}} {{{n}}} {{"x": {{"y": 1}}}} {"x": {"y": 1}}', '{a} {3} {"x": {"y": 1}} {"x": {"y": 1}}'),
        ("{Q1: why?}", "null"),
    ],
)
def test_what_a_template_makes(template, prompt):
    cells = {"a": "{a}", "b c": ["é"], "n": 3, "none": None, "Q1: why?": "null"}
    assert "".join(PromptTemplate(template, cells, "in").pieces(cells)) == prompt


def test_with_a_template_every_column_is_data(job):
    job.write(["0,7 in [x", "b in c"])
    expected = job.replies_of_a_clean_run()
    job.save_as("in.csv", "Visits\n\nid;Temperature;body;seed;n;prompt\n1;0,7;[x;5;3;p\n1;b;c;5;3;\n")
    Path("template").write_text("{temperature} in {body}\n \n", encoding="utf-16")
    status, err = job.run("--template", "template")
    assert status == 0 and "known by their numbers" in err and "only data" in err
    assert job.rows()[1]["input"] == dict(id="1", Temperature="0,7", body="[x", seed="5", n="3", prompt="p")  # noqa: C408
    for number, row in job.replies().items():
        assert row | {"settings": None} == expected[number] | {"settings": None}
    assert "--template was" in job.run("--template", "{body}").err


@pytest.mark.parametrize(
    ("text", "template", "cause"),
    [
        (REVIEWS, "{label} {reviewtext}", "are 'id', 'Review Text', 'label'); write {Review Text}, or {{reviewtext}}"),
        ("Satz;Note\na;b", "{Sats}", "are 'Satz', 'Note'); write {Satz}"),
        ('{"a": 1}\n{"b": 2}', "{c}", "are 'a', 'b')"),
        (REVIEWS, "{{label}}", "names no column"),
        (REVIEWS, "absent.txt", "is no file"),
    ],
)
def test_a_bad_template_is_refused_before_the_model_loads(job, text, template, cause):
    job.save_as("in.csv", text)
    assert cause in job.refusal("--template", template, "--model", "absent")


def test_a_row_without_the_field_fails_alone(job):
    job.write([{"a": "x"}, {"b": "y"}, {"a": " "}])
    assert job.run("--template", "{a}", "--output", "out.tsv").status == 4
    good, bad, empty = table("out.tsv", delimiter="\t")
    assert "nothing to fill in" in empty["error"]
    assert (good["a"], good["error"], bad["b"], bad["reply"]) == ("x", "", "y", "") and "no field 'a'" in bad["error"]


@pytest.mark.parametrize("flags", [["--raw"], []])
def test_a_cell_is_never_a_control_token(job, monkeypatch, flags):
    model = write_model(Path("model"))
    tokenizer = tokenizers.Tokenizer.from_file("model/tokenizer.json")
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("Z $A", special_tokens=[("Z", 57)])
    tokenizer.save("model/tokenizer.json")
    prompts, add = [], EngineCore.add
    monkeypatch.setattr(EngineCore, "add", lambda *args: prompts.append(list(args[1][0].tokens)) or add(*args))
    job.write([{"a": "x", "b": "y"}, {"a": "<eos>", "b": "y"}, {"a": "<eo", "b": "s>"}])
    assert job.run("--model", model, "--template", "{a}{b}<eos>", *flags).status == 0
    assert [prompt.count(EOS) for prompt in prompts] == [len(flags)] * 3  # Only a raw template writes its own.
    assert len({prompt[0] for prompt in prompts}) == 1 and all(LETTERS.index("s") + 1 in each for each in prompts[1:])


def test_own_fields_come_back_and_n_gives_several_replies(job):
    own = {"text": "mine", "error": {"gold": [1]}, "idx": 0}
    job.write([{"prompt": "hi", "ignore_eos": True} | own, {"prompt": "", "label": "x"}])
    alone = job.replies_of_a_clean_run()[1]
    job.write([{"prompt": "hi", "ignore_eos": True, "n": "4"} | own, {"prompt": "", "label": "x"}])
    assert job.run("--n", 2).status == 4
    good, bad = job.rows()[1], job.rows()[2]
    assert (good["input"], bad["input"]) == (own, {"label": "x"}) and "error" not in good
    texts = [choice["text"] for choice in good["choices"]]
    assert len(set(texts)) == 4 and texts[0] == good["text"] == alone["text"]
    assert "--n was 2" in job.run("--n", 3).err


def test_a_job_that_began_before_n_was_a_setting_resumes(job):
    job.save_as("in.csv", "prompt,notes\na,500\nb,600\n")
    job.run()
    job.forget_last_reply()
    job.save_as("in.csv", "prompt,n\na,500\nb,600\n")
    status, err = job.run()
    assert status == 0 and "Resuming after 1" in err and "with the replies: n" in err
    assert job.run("--output", "new.jsonl").status == 4


def test_a_table_has_the_inputs_order_and_a_row_for_each_reply(reviews):
    assert reviews.run(*TO_TABLE, "--n", 2, "--logprobs", 0).status == 0
    rows, stored = table(), reviews.rows("out.csv.jsonl")
    assert list(rows[0]) == ["id", "Review Text", "label", "choice", "reply", "finish_reason", "logprobs", "error"]
    assert [list(row.values())[:3] for row in rows[1::2]] == [list(row.values()) for row in table("in.csv")]
    for row in rows:
        choice = stored[int(row["id"])]["choices"][int(row["choice"])]
        assert (row["reply"], json.loads(row["logprobs"])) == (choice["content"], choice["logprobs"])


@pytest.mark.parametrize(
    ("text", "encoding", "start"),
    [
        ("\ufefftext;x\r\né;0,5\r\n", "utf-8", "\ufefftext;x;reply;finish_reason;error\r\né;0,5;"),
        (
            '\ufeff"text"\t"x"\n"é"\t"1"\n',
            "utf-16-be",
            '\ufeff"text"\t"x"\t"reply"\t"finish_reason"\t"error"\n"é"\t"1"',
        ),
        ("sep=~\r~text\r0~é\r", "utf-16-le", "sep=~\r~text~reply~finish_reason~error\r0~é~"),
        ("text\né, b\n", "utf-8", 'text,reply,finish_reason,error\n"é, b",'),
        ("text,x\na;=1,b\n", "utf-8", 'text,x,reply,finish_reason,error\n"a;=1",b,'),
        ("text,Reply\na\nb,c,d\n", "utf-8", "text,Reply,reply_reply,finish_reason,error\na,,"),
    ],
)
def test_a_table_has_the_inputs_dialect(job, text, encoding, start):
    job.save_as("in.csv", text, encoding)
    job.run("--template", "Say {text}", "--output", "out.csv")
    assert Path("out.csv").read_bytes().startswith(start.encode(encoding))


def test_a_schemas_fields_are_columns_and_no_cell_is_a_formula(job):
    pytest.importorskip("llguidance")
    write_tokenizer(write_model(Path("model")), 'abcdefghijklmnopqrstuvwxyz .,:\nABCDEFGHIJKLMNOPQRSTUV{}"=-@+[]3')
    fields = {"label": {"const": "=a"}, "@b": {"const": -3}, "error": {"const": [3]}}
    Path("schema").write_text(
        json.dumps({"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False})
    )
    formulas, others = ["=1+1", " +a", "-1+1", "@a", "\ta", "\r=a", "＝1"], ["-3", "+1.5e3", "-0,5", "a\r=1", "'a"]
    job.write({"prompt": "a", "label": cell, "=x": 1} for cell in formulas + others)
    flags = "--model", "model", "--response-format", "schema", "--max-tokens", 200, "--temperature", 0
    assert job.run(*flags, "--output", "out.csv").status == 0
    rows = table()
    assert [row["label"] for row in rows] == [f"'{cell}" for cell in formulas] + others
    assert {"'=x": "1", "reply_label": "'=a", "'@b": "-3", "reply_error": "[3]", "error": ""}.items() <= rows[0].items()


@pytest.mark.parametrize("moment", ["a row", "the hashes", "the table"])
def test_a_job_that_is_stopped_at_any_moment_gives_the_same_table(reviews, monkeypatch, moment):
    reviews.run(*TO_TABLE, "--output", "clean.csv")
    reviews.save_as("in.csv", REVIEWS[: REVIEWS.index("3,")].replace("bad", "to be corrected"))
    reviews.run(*TO_TABLE)
    reviews.save_as("in.csv", REVIEWS)
    owner, name = (job_module.Job, "store") if moment == "a row" else (output_table, "replace_file")
    original = getattr(owner, name)

    def stopping(first, second):
        result = original(first, second)
        if moment != "the table" or first.name == "out.csv":
            raise KeyboardInterrupt
        return result

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(owner, name, stopping)
        reviews.run(*TO_TABLE)
    for _ in range(2):
        assert reviews.run(*TO_TABLE).status == 0
        assert Path("out.csv").read_bytes() == Path("clean.csv").read_bytes()


def test_only_our_own_table_is_overwritten(reviews, monkeypatch):
    reviews.output.write_text("mine")
    assert "there is no out.csv.jsonl" in reviews.refusal(*TO_TABLE)
    reviews.output.unlink()

    with monkeypatch.context() as patch:
        patch.setattr(job_module.Job, "finish", lambda _: reviews.output.write_text("saved during the job"))
        assert reviews.run(*TO_TABLE).status == 1 and reviews.output.read_text() == "saved during the job"
    reviews.output.unlink()
    assert "Loading" not in reviews.run(*TO_TABLE).err
    ours = reviews.output.read_bytes()
    reviews.output.write_bytes(ours.replace(b"bad", b"sad"))
    assert "may have your edits" in reviews.refusal(*TO_TABLE)

    reviews.output.write_bytes(ours)
    Path("out.csv.jsonl").unlink()
    assert "there is no out.csv.jsonl" in reviews.refusal(*TO_TABLE, seed=2)


def test_a_reply_that_is_cut_short_has_its_error_in_the_table(job):
    pytest.importorskip("llguidance")
    write_tokenizer(write_model(Path("model")), LETTERS[:-3] + '{}"')
    Path("schema").write_text('{"type": "object", "properties": {"name": {}}, "required": ["name"]}')
    flags = "--model", "model", "--response-format", "schema", "--max-tokens", 2, "--n", 2
    assert job.run(*flags, "--output", "out.csv").status == 4
    assert [(row["reply"][0], row["name"], "ran out" in row["error"]) for row in table()] == [("{", "", True)] * 10


def test_finished_rows_do_not_pile_up_in_the_cache(job, monkeypatch):
    job.write(LETTERS[:26])
    expected, sizes, add = job.replies_of_a_clean_run(), [], EngineCore.add
    monkeypatch.setattr(decoding, "_MAX_CACHED_TEXTS", 3)
    monkeypatch.setattr(
        EngineCore,
        "add",
        lambda core, *args: sizes.append(len(core.scheduler.prefix_cache.finished)) or add(core, *args),
    )
    assert job.replies_of_a_clean_run("--max-batch", 2) == expected and max(sizes) <= 3


def test_the_documented_example(job, examples):
    job.save_as("reviews.csv", REVIEWS)
    assert job.run_exactly([*examples[1][1], *job.engine_flags, "--max-tokens", "2"]).status == 0
    assert [row["label"] for row in table("labelled.csv")] == ["bad", "good", "good"]
