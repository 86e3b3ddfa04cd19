import dataclasses
import json
import re

import pytest
from support.tiny import write_model

from specrace import Stats
from specrace.engine.core import EngineCore

FLAGS = ["--max-tokens", "8", "--ignore-eos"]
RECORDS = [
    {"id": "a", "category": "[/red]:smile:", "prompt": "hello there", "prediction": "abc"},
    {"id": "b", "category": "long\x1b\n" + "g" * 200, "prompt": "bye"},
]


def only_report(out):
    (report,) = json.loads(out, parse_constant=pytest.fail)["methods"].values()
    return report


@pytest.fixture
def prompts(tmp_path):
    (tmp_path / "prompts.json").write_text(json.dumps(RECORDS))
    return tmp_path / "prompts.json"


@pytest.fixture
def bench(cli, prompts, draft):
    def bench(*args):
        return cli("bench", "--prompts", prompts, *([] if "--draft" in args else ["--draft", draft]), *FLAGS, *args)

    return bench


@pytest.fixture
def wrong_drafts(monkeypatch):
    """Speculative decoding ends the second prompt's reply with another token."""
    stream = EngineCore.stream

    def planted(self, requests):
        (request,) = requests
        is_second = "bye" in "".join(map(self.target.tokenizer.token_text, request.tokens))
        yield from stream(self, requests)
        request.tokens[-1] += self.models.has_drafter and is_second

    monkeypatch.setattr(EngineCore, "stream", planted)


def test_modes_take_turns_over_one_target_and_start_from_nothing(bench, monkeypatch):
    timeline, cleared, targets = [], set(), set()
    stream = EngineCore.stream

    def recording(self, requests):
        letter = self.target.tokenizer.token_text(requests[0].tokens[0])
        timeline.append((letter, "drafted" if self.models.has_drafter else "plain", self in cleared))
        cleared.clear()
        targets.add(id(self.target))
        return stream(self, requests)

    monkeypatch.setattr(EngineCore, "stream", recording)
    monkeypatch.setattr(EngineCore, "clear_cache", lambda self: cleared.add(self))
    assert bench("--raw").status == 0
    assert [mode for _, mode, _ in timeline[:2]] == ["plain", "drafted"]  # the warm-up
    assert [f"{letter} {mode}" for letter, mode, _ in timeline[2:]] == [
        *("h plain", "h drafted", "b drafted", "b plain"),
        *("h drafted", "h plain", "b plain", "b drafted"),
    ]
    assert all(was_cleared for *_, was_cleared in timeline[2:])
    assert len(targets) == 1


def test_min_tokens_may_exceed_the_length_of_the_warm_up(bench):
    status, out, _ = bench("--json", "--min-tokens", 20, "--max-tokens", 20, "--repeats", 1)
    assert status == 0 and {run["stats"]["new_tokens"] for run in only_report(out)["runs"]} == {20}


def test_json_has_the_settings_the_summaries_and_every_run(bench):
    status, out, err = bench("--json", "--repeats", 3, "--logit-bias", "5=-inf")
    report = only_report(out)
    assert (status, json.loads(out)["format_version"], report["machine"]["threads"]) == (0, 2, 1)
    assert [(run["repeat"], run["prompt_id"], run["category"], run["mode"]) for run in report["runs"]] == [
        (repeat, record["id"], record["category"], mode)
        for repeat in range(3)
        for record in RECORDS
        for mode in ("plain", "speculative")
    ]
    assert set(report["runs"][0]["stats"]) == {field.name for field in dataclasses.fields(Stats)}
    assert {(run["stats"]["cached_tokens"], run["stats"]["new_tokens"]) for run in report["runs"]} == {(0, 8)}
    assert list(report["categories"]) == [record["category"] for record in RECORDS]
    assert report["plan"] == report["runs"][-1]["stats"]["plan"]
    memory = report["memory"]
    assert 0 < memory["draft_weight_bytes"] < memory["target_weight_bytes"] < 10**7 < memory["peak_bytes"]
    assert re.findall(r"\[(\d)/6\] prompt", err) == list("123456")


def test_defaults(cli, tmp_path, requests):
    model = write_model(tmp_path, max_position_embeddings=2048, generation={"temperature": 0.7})
    report = only_report(cli("bench", "--model", model, "--json", "--limit", 1).out)
    params = requests[-1]["params"]
    assert (params.max_tokens, params.seed, params.temperature, len(report["runs"])) == (128, 0, 0, 4)
    assert report["settings"]["sampling"]["max_tokens"] == 128


def test_a_cache_on_disk_is_refused(bench, tmp_path):
    result = bench("--cache-dir", tmp_path)
    assert result.status == 2 and "--cache-dir" in result.err


def test_options_reach_both_modes_and_a_prediction_only_the_speculative(bench, requests):
    bench("--limit", 1, "--repeats", 1, "--temperature", 0.8, "--seed", 5, "--system", "be brief", "--no-think")
    for request, prediction in zip(requests[2:], [None, "abc"], strict=True):
        params = request["params"]
        assert (params.temperature, params.seed, params.prediction) == (0.8, 5, prediction)
        assert [message["content"] for message in request["prompt"]] == ["be brief", "hello there"]
        assert request["variables"] == {"enable_thinking": False}


def test_the_tables_fit_and_show_names_as_they_are(bench):
    status, out, _ = bench()
    assert status == 0
    assert max(map(len, out.splitlines())) <= 100
    assert "[/red]:smile:" in out
    assert "long\\x1b" in out
    assert re.search(r"^Overall +2( +[\d.]+ \([\d.]+-[\d.]+\)){2} .* yes$", out, re.MULTILINE)
    assert not re.search(r"\([\d.]+-", bench("--repeats", 1).out)


@pytest.mark.parametrize("form", [[], ["--json"]])
@pytest.mark.parametrize("args", [["--max-tokens", 1], ["--draft", "none"], ["--draft", "lookup"], ["--draft", "self"]])
def test_corner_cases_run(bench, args, form):
    status, out, err = bench(*args, *form)
    assert (status, "overall" in out.lower()) == (0, True)
    assert ("predictions go unused" in err) == ("none" in args)


@pytest.mark.parametrize("args", [[], ["--temperature", 1], ["--rule", "rejection"]])
def test_a_different_text_fails_after_the_report(bench, wrong_drafts, args):
    status, out, err = bench(*args)
    assert status == 1
    assert re.findall(r" (yes|NO)$", out, re.MULTILINE) == ["yes", "NO", "NO"]
    assert "the texts differ for prompt b," in err.splitlines()[-1]


def test_sampling_by_rejection_may_give_another_text(bench, wrong_drafts):
    status, out, _ = bench("--rule", "rejection", "--temperature", 1)
    assert (status, " NO\n" in out) == (0, False)
    assert "not expected to be the same" in out


def test_every_prompt_is_checked_before_any_runs(bench, prompts, requests):
    prompts.write_text(json.dumps([*RECORDS, {"id": "c", "prompt": "x" * 600}]))
    status, out, err = bench()
    assert (status, out, requests) == (1, "", [])
    assert "prompt c: the prompt has 605 tokens" in err


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["--repeats", 0], "--repeats is 0"),
        (["--limit", -1], "--limit is -1"),
        (["--threads", 0], "--threads is 0"),
        (["--prompts", "missing.txt"], "cannot read missing.txt"),
        (["--raw", "--system", "a"], "--system"),
    ],
)
def test_bad_input_gets_one_line_before_any_model_loads(bench, args, cause):
    status, out, err = bench(*args)
    [line] = err.splitlines()
    assert (status, out, cause in line) == (1, "", True)


def test_a_terminal_gets_a_bar(spawn, terminal, prompts):
    process = spawn("bench", "--prompts", str(prompts), *FLAGS, stderr=terminal.theirs)
    screen = terminal.read_through(b"4/4")
    assert b"[/red]:smile:" in screen
    assert b"[1/4]" not in screen
    assert process.wait(60) == 0
