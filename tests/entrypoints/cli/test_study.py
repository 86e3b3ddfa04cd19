"""`specrace analyze` and `specrace audit`, and researchers' own code on the command line."""

import importlib.util
import json
import runpy
import shutil
from html.parser import HTMLParser
from pathlib import Path

import pytest
from support.tiny import write_model

from specrace.entrypoints.cli.app import run

HERE = Path(__file__).parent
EXAMPLE = HERE.parents[2] / "examples" / "own_rule.py"


@pytest.fixture
def prompts(tmp_path):
    (tmp_path / "prompts.txt").write_text("one\r\n\r\ntwo\r\nthree\r\n", encoding="utf-16")
    return tmp_path / "prompts.txt"


@pytest.fixture
def analyze(target, prompts, capsys):
    def analyze(*args):
        options = ["--model", target, "--threads", 1, "--prompts", prompts, "--max-tokens", 40, "--ignore-eos"]
        return run(["analyze", *map(str, [*options, "--max-k", 8, *args])]), *capsys.readouterr()

    return analyze


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self.text += data


def test_one_run_gives_a_summary_a_file_and_a_page(analyze, cli, draft, tmp_path):
    odd = shutil.copytree(draft, tmp_path / "<script>$x$ {{ 1 }} [red]")
    saved, report = tmp_path / "analysis.json", tmp_path / "report.html"
    status, out, err = analyze("--draft", draft, "--draft", odd, "--output", saved, "--report", report)
    assert status == 0 and "[4/4]" in err
    found = json.loads(saved.read_text())
    assert (found["format_version"], found["num_texts"], found["num_tokens"]) == (2, 3, 117)
    assert [each["name"] for each in found["drafts"]] == [str(draft), str(odd)]
    race = found["drafts"][0]["rules"]["race"]
    assert [point["k"] for point in race["shapes"]["optimal"]] == list(range(1, 9))

    page, figure = Page(report.read_text()), "{value:.3f} ± {margin:.3f}".format(**race["first_guess"])
    assert figure in out and figure in page.text
    answer = "".join(found["recommendation"].split()) + "DrafterAcceptedCost"
    assert "".join(out.split()).startswith(answer)
    assert "".join(page.text.split()).index(answer) < "".join(page.text.split()).index("Whatisthelimit?")
    most = max((point for own in race["shapes"].values() for point in own), key=lambda at: at["speed_up"]["value"])
    assert 117 / sum(race["calls_by_text"]) == pytest.approx(most["measured"]["value"])
    assert page.tags.count("svg") == 10 and "script" not in page.tags and str(odd) in page.text
    assert {link[0] for link in page.links} == {"#"}

    flags = "--draft", draft, "--tree", "optimal:6", "--acceptance", saved, "--json", "--trace", "--ignore-eos"
    reply = json.loads(cli("generate", "hello", "--max-tokens", 30, *flags).out)
    assert len(reply["trace"][0]["tokens"]) == 7


def test_any_drafter_is_analyzed_without_the_figures_that_need_probabilities(analyze, cli, draft, tmp_path):
    names, saved = ["lookup", str(draft), f"lookup+{draft}", f"{EXAMPLE}:Echo"], tmp_path / "analysis.json"
    flags = [word for name in names for word in ("--draft", name)]
    status, out, _ = analyze(*flags, "--output", saved, "--report", tmp_path / "report.html")
    found, page = json.loads(saved.read_text(), parse_constant=pytest.fail), (tmp_path / "report.html").read_text()
    assert (status, found["format_version"], [each["name"] for each in found["drafts"]]) == (0, 2, names)
    assert [each["kl_bits"] is None for each in found["drafts"]] == [True, False, True, True]
    assert [len(each["rules"]["race"]["shapes"]) for each in found["drafts"]] == [3, 3, 3, 1]
    assert out.count("Rejection, KL,") == page.count("Rejection, KL,") == 3
    assert "The sample is small" in out and "The sample is small" in page
    for own in ["--draft", f"lookup+{draft}"], ["--draft", draft, "--rule", "rejection"]:
        assert cli("generate", "hi", "--max-tokens", 9, *own, "--tree", "optimal:4", "--acceptance", saved).status == 0


def test_auto_stands_for_lookup_where_no_model_is_known(analyze):
    assert [each["name"] for each in json.loads(analyze("--json")[1])["drafts"]] == ["lookup"]


def test_a_version_1_analysis_still_gives_its_tree(cli, draft):
    flags = "--draft", draft, "--tree", "optimal:4", "--acceptance", HERE / "analysis_v1.json", "--json", "--trace"
    reply = json.loads(cli("generate", "hello", "--max-tokens", 30, "--ignore-eos", *flags).out)
    assert reply["trace"][0]["parents"] == [0, 0, 1, 2, 3]


@pytest.mark.parametrize(("rule", "parents"), [("race", [0, 0, 0, 1, 3]), ("rejection", [0, 0, 1, 2, 3])])
def test_a_version_2_analysis_still_gives_its_trees(cli, draft, tmp_path, monkeypatch, rule, parents):
    """Commit dd79b48 wrote the file, for the drafts lookup and small. Never make it again."""
    monkeypatch.chdir(tmp_path)
    Path("small").symlink_to(draft)
    flags = "--draft", "small", "--rule", rule, "--tree", "optimal:4", "--acceptance", HERE / "analysis_v2.json"
    reply = json.loads(cli("generate", "hello", "--max-tokens", 30, "--ignore-eos", "--json", "--trace", *flags).out)
    assert reply["trace"][0]["parents"] == parents


@pytest.mark.parametrize("flags", [["--temperature", 0], ["--top-k", 2], ["--limit", 1], ["--max-k", 1]], ids=str)
@pytest.mark.parametrize("is_perfect", [False, True])
def test_degenerate_cases_give_valid_json_and_a_page(analyze, target, draft, tmp_path, flags, is_perfect):
    pair = "--draft", target if is_perfect else draft, "--draft-weights", "stored"
    status, out, _ = analyze(*pair, *flags, "--json", "--report", tmp_path / "report.html")
    found = json.loads(out, parse_constant=pytest.fail)["drafts"][0]
    assert status == 0 and " nan" not in Page((tmp_path / "report.html").read_text()).text
    assert (found["rules"]["race"]["acceptance"] == [1]) == is_perfect


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["--draft", "self", "--draft", "None"], "nothing to analyze"),
        (["--draft", "missing.py:Mine"], "missing.py, which is not a file"),
        (["--max-k", 0], "--max-k is 0"),
        (["--report", "no/such/folder/report.html"], "--report cannot write"),
        (["--output", "same", "--report", "same"], "would overwrite"),
        (["--output", "prompts.txt"], "which --prompts names"),
        (["--draft", "self", "--max-tokens", 1], "nothing was guessed"),
    ],
    ids=str,
)
def test_analyze_refuses_what_it_cannot_do(analyze, tmp_path, monkeypatch, flags, reason):
    monkeypatch.chdir(tmp_path)
    status, out, err = analyze(*flags)
    assert (status, out) == (1, "") and reason in err.splitlines()[-1]


@pytest.mark.parametrize("command", ["bench", "analyze", "audit"])
@pytest.mark.parametrize("flag", ["--logprobs", "--prompt-logprobs", "--trace", "--prediction"])
def test_a_measurement_has_no_flag_that_suits_only_one_reply(cli, command, flag):
    status, _, err = cli(command, flag, 1)
    assert status == 2 and "No such option" in err and flag in err


@pytest.mark.parametrize("command", ["analyze", "audit"])
def test_a_missing_extra_is_named(cli, monkeypatch, command):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    status, _, err = cli(command)
    assert status == 1
    assert f'{command} needs scipy; add the analysis extra, with pip install "specrace[analysis]"' in err


def test_audit_passes_our_rules(cli, draft, prompts):
    status, out, _ = cli("audit", "--draft", draft, "--prompts", prompts, "--tokens", 600)
    assert status == 0 and out.endswith("PASSED\n")
    assert "600 tokens" in out and "false-alarm rate of 0.001" in out and "90% against" in out


@pytest.fixture(scope="module")
def far_draft(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("far"), blur=0.5)


def test_audit_fails_a_lossy_rule_of_ones_own(cli, far_draft, prompts):
    flags = "--draft", far_draft, "--prompts", prompts, "--rule", f"{EXAMPLE}:Lenient", "--tree", f"{EXAMPLE}:COMB"
    status, out, _ = cli("audit", *flags, "--tokens", 600)
    assert status == 3 and "DOES NOT FIT" in out and out.endswith("FAILED\n")
    status, out, _ = cli("audit", *flags, "--tokens", 600, "--json")
    assert status == 3 and json.loads(out)["passed"] is False


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["--rule", "missing.py:Mine"], "missing.py, which is not a file"),
        (["--rule", f"{EXAMPLE}:Mine"], "does not define"),
        (["--rule", f"{EXAMPLE}:Echo"], "an instance of Rule"),
        (["--draft", f"{EXAMPLE}:Lenient"], "or a Drafter"),
        (["--limit", 1], "with draft none"),
        (["--tokens", 1], "--tokens is 1"),
        (["--false-alarm-rate", 1], "--false-alarm-rate is 1"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_audit_refuses_what_it_cannot_do(cli, flags, reason):
    status, _, err = cli("audit", *flags)
    assert status == 1 and reason in err


def test_the_example_tells_its_sound_rule_from_its_lossy_one(target, far_draft, capsys):
    runpy.run_path(str(EXAMPLE))["main"](str(target), str(far_draft))
    lines = capsys.readouterr().out.splitlines()
    assert [line.split(":")[0] for line in lines[:3]] == ["passed", "passed", "FAILED"]
    assert lines[3].startswith("at ")


def test_analyze_and_audit_read_tables(analyze, cli, draft, tmp_path):
    table = tmp_path / "table.csv"
    table.write_text('My prompts\n\nID;Prompt\n1;"one\ntwo"\n2;three, four\n')
    status, out, _ = analyze("--draft", draft, "--prompts", table, "--json")
    assert (status, json.loads(out)["num_texts"]) == (0, 2)
    table.write_text("id,prompt\nlong," + "a" * 600)
    assert "prompt long: the prompt has 605 tokens" in cli("audit", "--prompts", table).err


def test_saving_removes_what_a_killed_run_left(analyze, spawn, target, draft, prompts, tmp_path):
    saved = tmp_path / "results" / "analysis.json"
    saved.parent.mkdir()
    saved.write_text("earlier")
    saved.chmod(0o640)
    kill = "import os\nos.replace = lambda *_: os.kill(os.getpid(), 9)\nimport sys\ndel sys.argv[4:6]"  # --draft none
    flags = "--model", target, "--draft", draft, "--prompts", prompts, "--max-tokens", 20, "--max-k", 2
    assert spawn("analyze", *map(str, flags), "--output", saved, prelude=kill).wait(60) == -9
    assert saved.read_text() == "earlier" and len(list(saved.parent.iterdir())) == 2

    assert analyze("--draft", draft, "--output", saved)[0] == 0
    assert list(saved.parent.iterdir()) == [saved] and saved.stat().st_mode & 0o777 == 0o640


def test_a_template_that_prints_the_time_gives_both_sides_of_a_comparison_one_prompt(cli):
    template = "{{ strftime_now('%f') }}{{ messages | length }}"
    flags = "--draft", "self", "--tree=chain:2", "--limit=1", "--max-tokens=8", "--temperature=0", "--ignore-eos"
    status, _, err = cli("bench", "--repeats=1", "--chat-template", template, *flags)
    assert status == 0, err
