"""The documentation's examples give the right results, and its links lead somewhere.

Each example needs a check here, which finds it by a piece of its code. A check gets what the example printed, and the
variables that it left.
"""

import ast
import inspect
import re
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.clock import where_drafting_pays

import specrace
from specrace import Engine, SamplingParams

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = {
    f"{page.name}-{number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL), 1)
}
CHECKS = {}


def checks(piece_of_code):
    return lambda check: CHECKS.setdefault(piece_of_code, check)


@checks("Why is the sky blue?")
def streams_an_answer(printed, example):
    done = example.chunk.completion
    assert printed == done.text and "The sky is blue" in printed and "scatter" in printed
    assert example.engine.draft.endswith("SmolLM2-135M-Instruct") and done.stats.accepted_tokens > 20


@checks("The three primary colours are")
def gives_one_text_in_three_ways(printed, example):
    assert example.done.text == example.streamed == example.first.text != example.second.text
    assert {"red", "green", "blue"} <= set(re.findall(r"\w+", example.done.text.lower()))
    assert len(example.done.token_ids) == len(example.second.token_ids) == 24


@checks("class Echo(Drafter)")
def drafts_without_changing_the_text(printed, example):
    plain = Engine("HuggingFaceTB/SmolLM2-135M-Instruct", "none")
    assert example.done.text == plain.generate(" red green blue" * 4, SamplingParams(temperature=0, max_tokens=24)).text
    assert example.engine.draft == "Echo" and example.done.stats.accepted_tokens > 0


@checks("class Bigrams(Drafter)")
def names_the_sources_of_the_plain_text(printed, example):
    texts, sources = zip(*ast.literal_eval(printed), strict=True)
    plain = Engine("HuggingFaceTB/SmolLM2-135M-Instruct", "none").generate(
        "The cat and the dog and the", example.params
    )
    assert "".join(texts) == plain.text and {None, "bigrams"} <= set(sources)


@checks('Engine(model, draft="distilbert/distilgpt2")')
def prints_the_text_of_plain_decoding(printed, example):
    plain = Engine(example.model, "none").generate("The history of the bicycle", SamplingParams(seed=1, max_tokens=16))
    assert printed == plain.text + "\n" and len(plain.token_ids) == 16
    assert example.engine.draft == "distilbert/distilgpt2"


@checks("custom_generate=speculative")
def streams_the_text_of_generate(printed, example):
    (expected,) = example.model.generate(**example.inputs, max_new_tokens=16)
    assert printed == example.tokenizer.decode(expected) + "\n"
    assert [stats.new_tokens for stats in example.speculative.stats] == [16]


@checks('"in_europe"')
def fills_the_schema(printed, example):
    assert printed == "{'capital': 'Paris', 'in_europe': True}\n"


@checks("class DrawAndCompare(Rule)")
def passes_an_audit_with_the_given_tree(printed, example):
    """The example asserts the audit's verdict itself."""
    params = SamplingParams(temperature=0, max_tokens=8, trace=True)
    done = example.engine.generate("Once upon a time", params)
    assert done.trace[0].parents == [0, 0, 0, 1] and done.stats.accepted_tokens > 0
    assert done.text == Engine("HuggingFaceTB/SmolLM2-135M-Instruct", "none").generate("Once upon a time", params).text


@checks("class Periodic(LookupSource)")
def has_every_guess_accepted(printed, example):
    del example.NAMED_SOURCES["periodic"]
    assert (printed, example.done.text) == ("7.0\n", " one two three" * 2 + " one two")


@pytest.fixture
def steady_engines(monkeypatch):
    """Whether an example's engine drafts must not depend on how busy this machine is."""
    initialise = Engine.__init__

    def on_the_simulated_clock(engine, *args, **kwargs):
        initialise(engine, *args, **kwargs)
        stack.enter_context(where_drafting_pays(engine))

    monkeypatch.setattr(Engine, "__init__", on_the_simulated_clock)
    with ExitStack() as stack:
        yield


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_gives_the_right_result(name, capsys, steady_engines):
    own_checks = [check for piece, check in CHECKS.items() if piece in EXAMPLES[name]]
    assert len(own_checks) == 1, "each example needs exactly one check in this file, of what it should give"
    variables = {}
    exec(EXAMPLES[name], variables)
    own_checks[0](capsys.readouterr().out, SimpleNamespace(**variables))


def test_each_check_has_its_example():
    assert [piece for piece in CHECKS if not any(piece in code for code in EXAMPLES.values())] == []


def test_the_papers_page_names_files_that_exist():
    paths = re.findall(r"`([\w/]+\.py)`", (ROOT / "docs" / "papers.md").read_text())
    folders = ROOT, ROOT / "src" / "specrace", ROOT / "tests"
    assert paths and [path for path in paths if not any((folder / path).exists() for folder in folders)] == []


@pytest.mark.parametrize("page", ["architecture.md", "extending.md"])
def test_the_source_files_that_a_page_names_exist(page):
    folders = ("src", "csrc", "tests")
    files = [path.as_posix() for folder in folders for path in (ROOT / folder).rglob("*.*")]
    named = set(re.findall(r"`([\w/]+\.(?:py|h|cpp))`", (ROOT / "docs" / page).read_text())) - {"models/toy.py"}
    assert len(named) > 5
    assert [name for name in named if not any(file.endswith(f"/{name}") for file in files)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("name", specrace.__all__)
def test_the_api_reference_names_every_public_member(name):
    value = getattr(specrace, name)
    members = [] if name == "SpecraceError" else [*vars(value), *getattr(value, "__dataclass_fields__", ())]
    arguments = inspect.signature(value).parameters if name in ("Engine", "audit") else ()
    documented = set(re.findall(r"\w+", " ".join(re.findall(r"`[^`]+`", (ROOT / "docs/api.md").read_text()))))
    assert [each for each in (name, *members, *arguments) if each[0] != "_" and each not in documented] == []
