"""`specrace bench` with several methods, and with several turns."""

import json
import re

import pytest
from support.head_checkpoints import write_pair

from specrace import SamplingParams
from specrace.engine import loading
from specrace.engine.core import EngineCore

RECORDS = [
    {"question_id": 1, "category": "chat", "turns": ["hello", "and then"]},
    {"question_id": 2, "category": "qa", "turns": ["why"]},
    {"question_id": 3, "category": "qa", "turns": ["how"]},
]
OWN_CODE = """
from specrace import Drafter, Rule, TokenTree

class Credulous(Rule):
    lossy = True

    def verify(self, node):
        while node.guesses:
            yield node.guesses[0]
            node = node.child(node.guesses[0])
        yield node.choose(node.target)

class Unmarked(Credulous):
    lossy = False

class Mute(Rule):
    def verify(self, node):
        return []

class Branching(Drafter):
    def propose(self, requests, budgets):
        trees = [TokenTree(request.tokens[-1]) for request in requests]
        for tree in trees:
            tree.add(0, 1)
            tree.add(0, 2)
        return trees
"""


@pytest.fixture
def bench(cli, tmp_path, monkeypatch, draft):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "prompts.json").write_text(json.dumps(RECORDS))
    (tmp_path / "own.py").write_text(OWN_CODE)
    (tmp_path / "small").symlink_to(draft)
    flags = "--prompts", "prompts.json", "--max-tokens", 8, "--ignore-eos", "--repeats", 1
    return lambda *args: cli("bench", *flags, *args)


def test_all_combinations_share_one_target_and_one_plain_run(bench, monkeypatch):
    loaded, order, load, stream = [], [], loading.PendingModel.load, EngineCore.stream
    monkeypatch.setattr(loading.PendingModel, "load", lambda self, *args: loaded.append(self) or load(self, *args))
    monkeypatch.setattr(EngineCore, "stream", lambda self, group: order.append(self) or stream(self, group))
    flags = "--draft", "small", "--draft", "lookup", "--draft", "none", "--rule", "race", "--rule", "block"
    status, out, err = bench(*flags, "--tree", "chain:2", "--tree", "batch:3", "--turns", 1, "--json")
    found = json.loads(out)
    assert (status, found["format_version"], len(loaded)) == (0, 2, 2)
    endings = "chain:2", "batch:3", "block, chain:2"
    assert list(found["methods"]) == [f"{draft}, {ending}" for draft in ("small", "lookup") for ending in endings]
    assert list(found["skipped"]) == ["small, block, batch:3", "lookup, block, batch:3"]
    assert "Skipping small, block, batch:3: tree batch:3 does not fit rule block" in err

    warm_up, *by_prompt = (order[start : start + 7] for start in range(0, len(order), 7))
    assert [set(each) for each in by_prompt] == [set(warm_up)] * 3 and len(set(warm_up)) == 7
    assert len({each[0] for each in by_prompt}) == 3
    assert len({json.dumps(report["runs"][::2]) for report in found["methods"].values()}) == 1


def test_each_method_has_the_report_that_it_would_have_alone(bench):
    def counts(report):
        return [(run["mode"], run["stats"]["target_calls"], run["stats"]["drafted_tokens"]) for run in report["runs"]]

    methods = json.loads(bench("--draft", "small", "--tree", "chain:3", "--tree", "batch:5", "--json").out)["methods"]
    for tree in "chain:3", "batch:5":
        (alone,) = json.loads(bench("--draft", "small", "--tree", tree, "--json").out)["methods"].values()
        among = methods[f"small, {tree}"]
        assert (set(alone), counts(alone)) == (set(among), counts(among))
        assert alone["settings"] == among["settings"]
    assert counts(methods["small, chain:3"]) != counts(methods["small, batch:5"])


def test_a_list_of_methods_gives_a_table_by_category_and_marks_the_lossy(bench, tmp_path):
    methods = 'name="Prompt lookup" draft=lookup', "name=Bold rule=own.py:Credulous", "draft=own.py:Branching"
    flags = [word for method in methods for word in ("--method", method)]
    status, out, _ = bench(*flags, "--draft", "small", "--output", "saved.json")
    assert status == 0 and max(map(len, out.splitlines())) <= 100
    rows = re.findall(r"^(\S.*?)  .*% +(\S+)$", out, re.MULTILINE)
    assert rows == [("Prompt lookup", "yes"), ("Bold (lossy)", "n/a"), ("own.py:Branching", "yes")]
    saved = json.loads((tmp_path / "saved.json").read_text())["methods"]
    assert [(each["drafter"], each["lossy"]) for each in saved.values()][:2] == [("lookup", False), ("small", True)]
    speed_ups = [f"{each['speed_up']:.2f}x" for each in saved["Bold"]["categories"].values()]
    assert re.search(rf"^Speed-up +chat +qa\n.*\nBold \(lossy\) +{' +'.join(speed_ups)}$", out, re.MULTILINE)


def test_a_lossy_rule_that_does_not_say_so_fails_after_the_table(bench):
    status, out, err = bench("--draft", "small", "--rule", "race", "--rule", "own.py:Unmarked")
    assert (status, re.findall(r" (yes|NO)$", out, re.MULTILINE)) == (1, ["yes", "NO"])
    assert "with small, own.py:Unmarked, so its rule should set lossy = True" in err


def test_a_misfit_that_shows_only_in_decoding_is_skipped_too(bench):
    status, out, _ = bench("--draft", "lookup", "--rule", "race", "--rule", "own.py:Mute", "--json")
    found = json.loads(out)
    assert (status, [*found["methods"]], [*found["skipped"]]) == (0, ["lookup"], ["lookup, own.py:Mute"])


def test_an_acceptance_file_goes_only_to_the_optimal_trees(bench, request):
    flags = "--tree", "optimal:4", "--tree", "chain:2", "--acceptance", request.path.with_name("analysis_v1.json")
    assert len(json.loads(bench("--draft", "small", *flags, "--json").out)["methods"]) == 2


def test_heads_layers_and_a_corpus_are_compared_too(bench, tmp_path):
    target, head = write_pair(tmp_path / "pair", "eagle3_specforge")
    flags = "--draft", head, "--draft", "layers:1", "--draft", "corpus:own.py", "--tree", "chain:2"
    status, out, _ = bench("--model", target, *flags, "--json")
    sizes = [report["memory"]["draft_weight_bytes"] for report in json.loads(out)["methods"].values()]
    assert (status, list(map(bool, sizes))) == (0, [True, True, False])


def test_a_second_turn_follows_the_first_reply(bench, requests, engine):
    report = json.loads(bench("--draft", "small", "--per-category", 1, "--json").out)["methods"]["small"]
    assert [(run["prompt_id"], run["turn"]) for run in report["runs"][1::2]] == [(1, 0), (1, 1), (2, 0)]
    assert (report["overall"]["num_prompts"], report["overall"]["identical"]) == (2, True)
    chats = [each["prompt"] for each in requests if len(each["prompt"]) > 1]
    reply = engine.generate(chats[0][:1], SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)).content
    assert [[message["content"] for message in chat] for chat in chats] == [["hello", reply, "and then"]] * 2


@pytest.mark.parametrize(
    ("flags", "notice"), [(["--raw"], "Only the first turns"), (["--max-tokens", 500], "after turn 1")]
)
def test_turns_that_cannot_run_are_left_out_with_a_notice(bench, flags, notice):
    status, out, err = bench("--draft", "lookup", "--limit", 1, "--json", *flags)
    assert (status, len(json.loads(out)["methods"]["lookup"]["runs"]), notice in err) == (0, 2, True)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--rule", "race", "--rule", "rce"], "--rule is 'rce'"),
        (["--tree", "chain:2", "--tree", "chain"], "--tree is 'chain'"),
        (["--method", "lookup"], "write name=, draft=, rule= and tree="),
        (["--method", "draft=lookup draft=self"], "at most once"),
        (["--method", "name='open"], "no closing quotation"),
        (["--method", "name=a draft=lookup", "--method", "name=a draft=self"], "several methods are named a"),
        (["--method", "draft=lookup", "--draft", "self"], "--draft does nothing"),
        (["--rule", "block", "--tree", "batch:2"], "does not fit rule block"),
        (["--output", "prompts.json"], "would overwrite"),
        (["--turns", 0], "--turns is 0"),
        (["--per-category", 0], "--per-category is 0"),
    ],
    ids=str,
)
def test_bad_methods_get_one_line_before_any_model_loads(bench, flags, cause):
    status, out, err = bench(*flags)
    [line] = err.splitlines()
    assert (status, out) == (1, "") and cause in line


@pytest.mark.parametrize("command", [["generate", "hi"], ["chat"], ["audit", "--tokens", 80, "--prompts", "hi.txt"]])
def test_other_commands_say_that_only_the_last_value_counts(cli, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "hi.txt").write_text("abcdefghijklmnopqrstuvwxyz")
    flags = "--draft", "missing", "--draft", "lookup", "--tree", "bad", "--tree", "chain:2"
    status, _, err = cli(*command, *flags, "--rule", "race", "--rule", "race", "--max-tokens", 40)
    assert status == 0
    assert re.findall(r"Only the last (\S+) counts, which is (\S+);", err) == [
        ("--draft", "lookup"),
        ("--tree", "chain:2"),
    ]
