"""`run` and `chat` have a conversational default, and show the sampling that they use."""

import json
import re

import pytest
from support.tiny import write_model

from specrace import SamplingParams

FLAGS = ["--seed=1", "--max-tokens=20", "--ignore-eos"]
FIELDS = ("temperature", "top_k", "top_p", "min_p")
CHAT = [{"role": "user", "content": "hello"}]


@pytest.mark.parametrize("command", ["run", "chat"])
@pytest.mark.parametrize(
    ("config", "flags", "expected"),
    [
        ({}, [], (0.8, 40, 0.95, 0.05)),
        ({"eos_token_id": 0, "repetition_penalty": 1.2, "presence_penalty": 0.5}, [], (0.8, 40, 0.95, 0.05)),
        ({}, ["--temperature=1.5", "--top-k=0"], (1.5, 0, 0.95, 0.05)),
        ({"temperature": 0.6}, [], (0.6, 0, 1, 0)),
        ({"top_k": 5}, ["--min-p=0.1"], (1, 5, 1, 0.1)),
        ({"do_sample": False}, [], (0, 0, 1, 0)),
    ],
)
def test_what_is_shown_repeats_the_reply(cli, tmp_path, command, config, flags, expected):
    (write_model(tmp_path) / "generation_config.json").write_text(json.dumps(config))
    _, out, err = cli(command, "--model", tmp_path, *flags, *FLAGS, stdin=b"hello")
    [line] = [line for line in err.splitlines() if line.startswith("Sampling: ")]
    shown = dict(re.findall(r"(\w+) ([\d.]+)", line))
    assert tuple(float(shown[name]) for name in FIELDS) == expected
    assert shown.get("presence_penalty") == ("0.5" if "presence_penalty" in config else None)
    as_flags = [f"--{name.replace('_', '-')}={value}" for name, value in shown.items()]
    assert cli("generate", "hello", "--model", tmp_path, *as_flags, "--ignore-eos").out == out


def test_generate_keeps_the_models_own_distribution(cli, engine):
    own = engine.generate(CHAT, SamplingParams(seed=1, max_tokens=20, ignore_eos=True)).text + "\n"
    assert cli("generate", "hello", *FLAGS).out == own != cli("run", "hello", *FLAGS).out
