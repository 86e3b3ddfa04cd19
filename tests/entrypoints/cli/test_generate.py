import dataclasses
import inspect
import json
import math
import re

import pytest
from support.tiny import write_model

from specrace import Completion, Engine, Logprob, SamplingParams, Stats
from specrace.entrypoints.cli import console
from specrace.entrypoints.cli.commands.generate import generate
from specrace.entrypoints.cli.engine_options import DEFAULT_MODEL

FLAGS = ["--seed", "1", "--max-tokens", "30", "--ignore-eos"]
PARAMS = SamplingParams(seed=1, max_tokens=30, ignore_eos=True)
CHAT = [{"role": "user", "content": "hello"}]


def field_names(cls):
    return {field.name for field in dataclasses.fields(cls)}


def test_stdout_has_the_text_and_stderr_the_rest(cli, engine, target, draft):
    status, out, err = cli("generate", "hello", "--draft", draft, *FLAGS)
    assert (status, out) == (0, engine.generate(CHAT, PARAMS).text + "\n")
    *loading, closing = err.splitlines()
    assert loading == [f"Loading {target}", f"Loading {draft}"]
    assert re.fullmatch(r"30 tokens \(length limit\), [\d.]+ tokens/s, [\d.]+ tokens per target call, seed 1", closing)


@pytest.mark.parametrize("flag", ["--max-model-len", "--ctx-size"])
def test_the_context_can_be_bounded_under_either_name(cli, flag):
    status, _, err = cli("generate", "hello " * 20, flag, 12, *FLAGS)
    assert status and re.search(r"\b12\b", err.splitlines()[-1])


def test_the_reported_seed_repeats_the_text(cli):
    first = cli("generate", "hello", "--max-tokens", 30)
    assert cli("generate", "hello", "--max-tokens", 30, "--seed", first.err.split()[-1]).out == first.out


def test_every_source_gives_the_same_prompt(cli, requests, tmp_path):
    file = tmp_path / "prompt.txt"
    file.write_text("hello\r\n", encoding="utf-16")
    cli("generate", "--prompt-file", file, *FLAGS)
    for source in [], ["-"], ["--prompt-file", "-"]:
        cli("generate", *source, *FLAGS, stdin=b"hello\n")
    assert [request["prompt"] for request in requests] == [CHAT] * 4


def test_raw_text_is_passed_as_it_is(cli, engine):
    assert cli("generate", "--raw", *FLAGS, stdin=b"hello\n").out == engine.generate("hello\n", PARAMS).text + "\n"


def test_each_library_setting_has_a_flag():
    unset = generate.make_context("generate", []).params
    assert field_names(SamplingParams) <= set(unset)
    defaults = {name: each.default for name, each in inspect.signature(Engine).parameters.items() if name != "progress"}
    assert {name: unset[name] for name in defaults} == defaults | {"model": DEFAULT_MODEL}


def test_flags_reach_the_engine(cli, requests, tmp_path):
    (tmp_path / "old.txt").write_bytes("one\r\ntwo\r\n".encode("utf-16"))
    flags = (
        "--temperature 0.5 --top-k 9 --top-p 0.9 --min-p 0.01 --seed -3 --max-tokens 4 --stop a,b --stop c "
        "--stop-token-ids 1,2 --stop-token-ids 3 --ignore-eos --repetition-penalty 1.1 --presence-penalty 0.2 "
        "--frequency-penalty -0.3 --logit-bias 5=2,6=-inf --logprobs 2 --trace --json "
        "--tool-choice none --parallel-tool-calls no --min-tokens 2 --thinking-budget 0 "
        f"--include-stop-str-in-output --skip-special-tokens no --receipt {tmp_path / 'r.json'}"
    )
    assert (
        cli("generate", "hello", *flags.split(), "--draft", "lookup", "--prediction", tmp_path / "old.txt").status == 0
    )
    assert dataclasses.asdict(requests[0]["params"]) == {
        "temperature": 0.5,
        "top_k": 9,
        "top_p": 0.9,
        "min_p": 0.01,
        "seed": -3,
        "max_tokens": 4,
        "min_tokens": 2,
        "thinking_budget": 0,
        "logprobs": 2,
        "stop": ("a,b", "c"),
        "stop_token_ids": (1, 2, 3),
        "ignore_eos": True,
        "logit_bias": {5: 2, 6: -math.inf},
        "repetition_penalty": 1.1,
        "presence_penalty": 0.2,
        "frequency_penalty": -0.3,
        "prediction": "one\ntwo\n",
        "trace": True,
        "receipt": True,
        "include_stop_str_in_output": True,
        "skip_special_tokens": False,
        "prompt_logprobs": False,
        "response_format": None,
        "tools": None,
        "tool_choice": "none",
        "parallel_tool_calls": False,
    }


def test_a_value_may_start_with_a_dash(cli, requests):
    cli("generate", "hello", "--stop", "---", "--presence-penalty", "-1e-3", "--max-tokens", 1)
    assert (requests[0]["params"].stop, requests[0]["params"].presence_penalty) == (("---",), -0.001)


def test_unset_flags_stay_unset(cli, requests):
    cli("generate", "hello")
    assert requests == [{"prompt": CHAT, "params": SamplingParams(), "variables": {}}]


def test_template_options(cli, requests):
    variables = [f"--template-arg={item}" for item in ["a=[1, true]", "b=x=y", "c=NaN", 'd="1"']]
    err = cli("generate", "hello", "--system", "be brief", "--no-think", *variables, *FLAGS).err
    assert requests[0]["prompt"] == [{"role": "system", "content": "be brief"}, *CHAT]
    assert requests[0]["variables"] == {"a": [1, True], "b": "x=y", "c": "NaN", "d": "1", "enable_thinking": False}
    assert "--template-arg a does nothing" in err
    assert "--no-think" not in err


def test_a_template_that_ignores_no_think_is_pointed_out(cli, tmp_path):
    (write_model(tmp_path) / "chat_template.jinja").write_text("{{ messages[0].content }}")
    status, _, err = cli("generate", "hello", "--model", tmp_path, "--no-think", *FLAGS)
    assert status == 0
    assert "--no-think does nothing" in err


def test_a_model_without_a_template_needs_raw(cli, tmp_path):
    (write_model(tmp_path) / "tokenizer_config.json").write_text("{}")
    for command in ["generate", "hello"], ["chat"]:
        status, out, err = cli(*command, "--model", tmp_path)
        assert (status, out) == (1, "")
        assert "--raw" in err.splitlines()[-1]
    assert cli("generate", "hello", "--model", tmp_path, "--raw", *FLAGS).status == 0


def test_json_has_the_fields_of_a_completion(cli, engine):
    result = json.loads(cli("generate", "hello", "--json", "--logprobs", 2, *FLAGS).out)
    expected = engine.generate(CHAT, dataclasses.replace(PARAMS, logprobs=2))
    assert (set(result), set(result["stats"])) == (field_names(Completion), field_names(Stats))
    assert (result["text"], result["token_ids"], result["seed"]) == (expected.text, expected.token_ids, 1)
    assert result["logprobs"][-1]["top"][1]["logprob"] == expected.logprobs[-1].top[1].logprob


def test_json_has_no_infinities(capsys):
    console.write_json({"logprobs": [dataclasses.asdict(Logprob(token_id=1, text="a", logprob=-math.inf))]})
    assert json.loads(capsys.readouterr().out)["logprobs"][0]["logprob"] is None


def test_show_drafts_colours_just_the_guessed_tokens(cli, target, draft):
    chunks = list(Engine(target, draft, tree="dynamic:7", threads=1).stream(CHAT, PARAMS))
    assert {chunk.drafted for chunk in chunks} == {True, False}
    expected = "".join(
        f"\x1b[32m{chunk.text}\x1b[0m" if chunk.drafted and chunk.text else chunk.text for chunk in chunks
    )
    fixed_tree = ["--tree", "dynamic:7"]  # auto would guess by the clock
    assert cli("generate", "hello", "--draft", draft, *fixed_tree, "--show-drafts", *FLAGS).out == expected + "\n"


@pytest.mark.parametrize(("token", "text"), [(1, "\x1b"), (2, "é"), (3, "[/red]")])
def test_a_pipe_gets_the_text_exactly(cli, odd_model, token, text):
    assert cli("generate", "hi", "--model", odd_model, "--logit-bias", f"{token}=99", *FLAGS).out == text * 30 + "\n"


@pytest.mark.parametrize("name", ["auto", "lookup", "self", "lookup+self"])
def test_drafters_that_need_no_other_model(cli, engine, name):
    assert cli("generate", "hello", "--draft", name, *FLAGS).out == engine.generate(CHAT, PARAMS).text + "\n"


def test_a_prediction_is_guessed_from(cli, engine, tmp_path):
    text = engine.generate(CHAT, PARAMS).text
    (tmp_path / "expected.txt").write_text(text)
    flags = ["generate", "hello", "--draft", "lookup", "--tree", "chain:4", "--json", *FLAGS]
    unaided, aided = (json.loads(cli(*flags, *more).out) for more in ([], ["--prediction", tmp_path / "expected.txt"]))
    assert aided["text"] == text
    assert aided["stats"]["target_calls"] < unaided["stats"]["target_calls"] / 2


def test_the_librarys_remarks_are_shown(cli):
    assert "has a context of only" in cli("generate", "hello", "--max-model-len", "1000000", *FLAGS).err


@pytest.mark.parametrize(
    ("args", "status", "cause"),
    [
        (["hi", "--tempreature", "1"], 2, "--temperature"),
        (["hi", "--top-k", "many"], 2, "--top-k"),
        (["hi", "there"], 2, "there"),
        (["hi", "--top-p", "2"], 1, "--top-p is 2"),
        (["hi", "--temperature", "nan"], 1, "--temperature is nan"),
        (["hi", "--stop", ""], 1, "--stop is"),
        (["hi", "--stop-token-ids", "1,x"], 1, "'x'"),
        (["hi", "--logit-bias", "5"], 1, "id=bias"),
        (["hi", "--draft-weights", "q3"], 1, "--draft-weights is 'q3'"),
        (["hi", "--tree", "bush:3"], 1, "--tree is"),
        (["hi", "--max-batch", "0"], 1, "--max-batch is 0"),
        (["hi", "--draft", "lookup+"], 1, "--draft is 'lookup+'"),
        (["hi", "--parallel-tool-calls", "true"], 1, "--parallel-tool-calls is 'true'"),
        (["hi", "--template-arg", "x"], 1, "KEY=VALUE"),
        (["hi", "--no-think", "--template-arg", "enable_thinking=true"], 1, "contradicts"),
        (["hi", "--raw", "--system", ""], 1, "--system"),
        (["hi", "--raw", "--no-think"], 1, "--no-think"),
        (["hi", "--raw", "--template-arg", "a=1"], 1, "--template-arg"),
        (["hi", "--logprobs", "0"], 1, "--json"),
        (["hi", "--json", "--show-drafts"], 1, "--show-drafts"),
        (["hi", "--prediction", "missing.txt"], 1, "cannot read missing.txt"),
        (["hi", "--prompt-file", "other.txt"], 1, "both"),
        (["--prompt-file", "no\x1bsuch\nfile"], 1, "no\\x1bsuch file"),
        (["caf\udce9"], 1, "0xe9"),
        ([" \n"], 1, "empty"),
        ([], 1, "empty"),
    ],
)
def test_bad_input_gets_one_line_before_any_model_loads(cli, args, status, cause):
    result = cli("generate", *args)
    assert (result.status, result.out) == (status, "")
    [line] = result.err.splitlines()
    assert cause in line
