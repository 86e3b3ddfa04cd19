"""Records what programs can rely on, through the public interface alone.

To record a release, run this file with that release installed:

    PYTHONPATH=tests python tests/support/surface.py > tests/releases/COMMIT.json
"""

import contextlib
import dataclasses
import hashlib
import inspect
import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from support.serving import serving
from support.tiny import LETTERS, write_model, write_tokenizer

import specrace
from specrace import Drafter, Engine, SamplingParams, TokenTree

COMMANDS = ["generate", "chat", "bench", "analyze", "audit", "batch", "serve"]


def models(root):
    """Return a target and a draft whose tokenizer can also spell JSON."""
    folders = write_model(root / "target"), write_model(root / "draft", blur=0.08)
    for folder in folders:
        write_tokenizer(folder, LETTERS[:-6] + '{}[]"0')
    return folders


def python_names(root):
    """List every public name, member and parameter, with the place and the default of each parameter."""
    found = []
    for name in specrace.__all__:
        value = getattr(specrace, name)
        members = {name: value}
        if inspect.isclass(value) and not issubclass(value, Exception):
            fields = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
            members |= {f"{name}.{key}": getattr(value, key, None) for key in [*dir(value), *fields] if key[0] != "_"}
        for path, member in members.items():
            found.append(path)
            if inspect.isfunction(member) or (member is value and name not in ("Node", "SpecraceError")):
                found += _parameters(path, member)
    return found + [f"TokenTree.{key}" for key in vars(TokenTree(0)) if key[0] != "_"]


def _parameters(path, function):
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.name[0] != "_":
            where = "keyword" if parameter.kind is parameter.KEYWORD_ONLY else place
            default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
            yield f"{path}({where}: {parameter.name}{default})"


def _run(*arguments):
    command, environment = [sys.executable, "-m", "specrace", *map(str, arguments)], os.environ | {"COLUMNS": "400"}
    return subprocess.run(command, capture_output=True, text=True, env=environment, check=True).stdout


def _is_parsed(command, flag):
    with contextlib.suppress(subprocess.CalledProcessError):
        return _run(command, "--help", flag, "1")


def flags(root):
    """List each command's flags: those in the first column of its help, and those that it parses only to refuse."""
    shown = [
        f"{command} {flag}"
        for command in COMMANDS
        for line in _run(command, "--help").splitlines()
        if (match := re.match(r"\W*?((?:--?[a-z-]+[ ,/]*)+)", line))
        for flag in re.findall(r"--?[a-z][a-z-]*", match[1])
    ]
    pairs = itertools.product(COMMANDS, ["--logprobs", "--prompt-logprobs", "--trace", "--prediction"])
    return shown + [" ".join(pair) for pair in pairs if " ".join(pair) not in shown and _is_parsed(*pair)]


def _keys(value, path):
    if isinstance(value, list):
        return [key for item in value for key in _keys(item, path)]
    if isinstance(value, dict):
        return [key for name, item in value.items() for key in [f"{path}.{name}", *_keys(item, f"{path}.{name}")]]
    return []


def output_fields(root):
    """List the fields of the JSON that the commands write."""
    target, draft = models(root)
    prompts = root / "prompts.jsonl"
    prompts.write_text('{"id": 1, "prompt": "ab ab ab"}\n')
    common = ["--model", target, "--draft", draft, "--threads=1", "--max-tokens=12", "--seed=1", "--ignore-eos"]
    study, chain = ["--prompts", prompts, *common], "--tree=chain:3"
    _run("batch", prompts, "--output", root / "replies.jsonl", *common)
    _run("analyze", *study, "--output", root / "analysis.json")
    outputs = {
        "generate": _run("generate", "ab", *common, chain, "--json", "--trace", "--logprobs=1", "--prompt-logprobs"),
        "bench": _run("bench", *study, chain, "--repeats=1", "--json"),
        "audit": _run("audit", *study, chain, "--tokens=24", "--json"),
        "batch": (root / "replies.jsonl").read_text(),
        "analyze": (root / "analysis.json").read_text(),
    }
    return [key for name, text in outputs.items() for key in _keys(json.loads(text), name)]


def server_names(root):
    """List the routes, the fields of requests and of replies, and the metrics with their labels."""
    target, draft = models(root)
    chat = {"messages": [{"role": "user", "content": "ab"}], "logprobs": True, "top_logprobs": 1}
    common = {"max_tokens": 12, "seed": 1, "ignore_eos": True, "return_token_ids": True}
    with serving("--model", target, "--draft", draft, "--tree=chain:3", "--threads=1") as server:
        spec, found = json.loads(server.call("/openapi.json")[1]), []
        for path, body in ("/v1/chat/completions", chat), ("/v1/completions", {"prompt": "ab", "logprobs": 0}):
            reply = json.loads(server.call(path, body | common)[1])
            found += [key for key in _keys(reply, f"reply {path}") if ".logprobs.top_logprobs." not in key]
        found += _keys(json.loads(server.call("/v1/models")[1]), "reply /v1/models")
        metrics = server.call("/metrics")[1]
    for path, methods in spec["paths"].items():
        for method, route in methods.items():
            schema = route.get("requestBody", {}).get("content", {}).get("application/json", {}).get("schema", {})
            schema = spec["components"]["schemas"][schema["$ref"].split("/")[-1]] if "$ref" in schema else schema
            found += [f"{method} {path}", *(f"{method} {path} {name}" for name in schema.get("properties", {}))]
    return found + [f"metric {re.sub('=.*', '', name)}" for name in re.findall(r"^specrace_\S+", metrics, re.MULTILINE)]


class _Repeater(Drafter):
    def propose(self, requests, budgets):
        trees = [TokenTree(request.tokens[-1]) for request in requests]
        for request, tree in zip(requests, trees, strict=True):
            tree.add_chain(request.tokens[-3:])
            tree.add_chain(request.tokens[-5:-3])
        return trees


def seeded_texts(root):
    """List a digest of the texts of each rule, drafter and tree. Only a race's texts are free of the last two."""
    target, draft = models(root)
    schema = {"properties": {"name": {"type": "string", "maxLength": 30}, "id": {"const": "abc abc"}}}
    schema |= {"type": "object", "required": ["name", "id"], "additionalProperties": False}
    likely = Engine(target, "none", threads=1).generate("ab", SamplingParams(temperature=0, max_tokens=60)).text
    settings = [
        {"temperature": 0.3},
        {"temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.1},
        {"temperature": 0.5, "response_format": {"type": "json_schema", "json_schema": {"schema": schema}}},
        {"temperature": 0.3, "prediction": likely},
    ]
    trees = {
        "race": ["auto"],
        "rejection": ["auto", "fanout:3x2", "optimal:6"],
        "block": ["chain:3"],
        "spectr": ["fanout:2x2"],
    }
    found = []
    for (name, drafter), rule in itertools.product(
        {"model": draft, "lookup": "lookup", "own": _Repeater()}.items(), trees
    ):
        for tree in trees[rule] if (name, rule) != ("own", "block") else []:
            engine = Engine(target, drafter, rule=rule, tree=tree, threads=1)
            for index, fields in enumerate(settings[: 3 if name == "model" else 4]):
                params = [SamplingParams(seed=seed, max_tokens=60, ignore_eos=True, **fields) for seed in range(3)]
                ids = [done.token_ids for done in engine.generate_many(["ab"] * 3, params)]
                found.append(f"{rule} {name} {tree} {index}: {hashlib.sha256(repr(ids).encode()).hexdigest()[:12]}")
    return found


PARTS = {part.__name__: part for part in (python_names, flags, output_fields, server_names, seeded_texts)}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps({name: sorted(set(part(Path(folder)))) for name, part in PARTS.items()}, indent=0))
