"""The documentation's examples give the right results, and whatever it names or links to exists.

Each Python example needs a check here, which finds it by a piece of its code. A check gets what the example printed,
and the variables that it left.
"""

import ast
import inspect
import re
import shlex
import tomllib
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.clock import where_drafting_pays

import specrace
from specrace import Engine, SamplingParams
from specrace.entrypoints.cli import app

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = {
    f"{page.name}-{number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL), 1)
}
CHECKS = {}
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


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


def test_no_other_python_example_escapes_the_tests():
    """A `py` block cannot run alone. test_manual.py runs the server's, and extending.md's are edits to the source."""
    pages = [page.name for page in PAGES for _ in re.findall(r"```py\n", page.read_text())]
    assert [name for name in pages if name != "extending.md"] == ["server.md"]


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def code_spans(text):
    return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", text)]


def shell_lines(page):
    blocks = re.findall(r"```(?:sh|bash)\n(.*?)```", page.read_text(), re.DOTALL)
    return "".join(blocks).replace("\\\n", "").splitlines()


def commands_under(group):
    for command in group.commands.values():
        yield command
        if hasattr(command, "commands"):
            yield from commands_under(command)


def parse(command, arguments):
    """Have the command line's own parser accept the arguments, without running anything."""
    while arguments and hasattr(command, "commands"):
        command, arguments = command.commands[arguments[0]], arguments[1:]
    if arguments:
        command.make_context(command.name, arguments)


def test_the_shell_examples_are_valid_commands():
    lines = [line for page in PAGES for line in shell_lines(page)]
    examples = [match[1] for line in lines if (match := re.search(r"(?:^|\| |-m )specrace (.*)", line))]
    assert len(examples) > 25
    for example in examples:
        parse(app.specrace, shlex.split(example, comments=True))


def test_the_pages_name_every_flag_and_no_other():
    parameters = [parameter for command in commands_under(app.specrace) for parameter in command.params]
    flags = {flag for parameter in parameters for flag in parameter.opts + parameter.secondary_opts}
    # The scripts in benchmarks/ have flags of their own, which the next test checks.
    spans = [span for page in PAGES if page.name != "papers.md" for span in code_spans(prose_of(page))]
    ours = " ".join(span for span in spans if span.startswith(("--", "specrace ")))
    named = set(re.findall(r"--[a-z][a-z-]*", ours)) - {"--help", "--version"}
    assert named == {flag for flag in flags if flag.startswith("--")}


def test_the_scripts_take_the_flags_that_the_pages_give_them():
    lines = [line for page in PAGES for line in [*shell_lines(page), *code_spans(prose_of(page))]]
    calls = [match for line in lines if (match := re.match(r"(?:python )?([\w/]+\.py) (.*)", line))]
    assert len(calls) > 10
    for call in calls:
        (script,) = ROOT.glob(f"benchmarks/**/{Path(call[1]).name}")
        source = script.read_text()
        neighbours = [script.with_name(f"{name}.py") for name in re.findall(r"^from (\w+) import", source, re.M)]
        source += "".join(path.read_text() for path in neighbours if path.exists())
        assert [flag for flag in re.findall(r"--[a-z-]+", call[2]) if f'"{flag}"' not in source] == [], call[0]


def test_the_pages_name_every_extra_and_no_other():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    named = re.findall(r"""`(\w+)`\sextra|pip install "\.\[(\w+)""", "".join(page.read_text() for page in PAGES))
    assert {"".join(groups) for groups in named} == set(extras)


@pytest.fixture(scope="module")
def project_files():
    folders = "src", "csrc", "tests", "benchmarks", "examples"
    return [f"/{path.relative_to(ROOT).as_posix()}" for folder in folders for path in (ROOT / folder).rglob("*")]


@each_page
def test_the_source_files_that_a_page_names_exist(page, project_files):
    code = " ".join([*shell_lines(page), *code_spans(prose_of(page))]).replace("=M/", "=examples/methods/")
    named = set(re.findall(r"(?<![\w/.-])[\w/][\w/.-]*\.(?:py|h|cpp|js|toml)\b", code))
    named |= {folder.rstrip("/") for folder in code.split() if re.fullmatch(r"(\w+/)+", folder)}
    named -= {
        "FILE.py",
        "benchmarks/peers/NAME.toml",
        "models/toy.py",
        "pyproject.toml",
        "/.config/specrace/config.toml",
    }
    named -= {"src", "csrc", "tests", "benchmarks", "examples"}
    assert [name for name in named if not any(file.endswith(f"/{name}") for file in project_files)] == []


def test_the_papers_page_names_code_that_exists():
    places = re.findall(r"`([\w/]+\.py)`: `([\w.]+)`", (ROOT / "docs" / "papers.md").read_text())
    assert len(places) > 10
    for path, name in places:
        source = (ROOT / "src" / "specrace" / path).read_text()
        assert all(re.search(rf"(def|class) {part}\b", source) for part in name.split(".")), (path, name)


def anchors_of(page):
    """GitHub makes an anchor of each heading: in lower case, without punctuation, and with hyphens for spaces."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose_of(page)):
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors_of(target)), f"{name}#{anchor}"


def api_reference():
    """Return the code that docs/api.md shows for each public name, from its own tables or from its row of another."""
    shown = {}
    for table in re.findall(r"(?:^\|.*\n)+", (ROOT / "docs" / "api.md").read_text(), re.MULTILINE):
        header, _, *rows = (line.split("|")[1:3] for line in table.splitlines())
        for first, second in rows:
            if owners := code_spans(header[0]):
                shown.setdefault(owners[0], []).extend(code_spans(first))
            else:
                (title,) = code_spans(first)
                shown[title.partition("(")[0]] = code_spans(second) + [title] * ("(" in title)
    return shown


def public_members(value):
    """Return the names of a class's attributes and fields, and of the arguments that users make it with."""
    if inspect.isfunction(value) or issubclass(value, Exception):
        return set()
    names = {*dir(value), *getattr(value, "__dataclass_fields__", ())}
    names |= set(re.findall(r"self\.(\w+)(?:: [^=]+)? = ", inspect.getsource(value)))
    if value in (Engine, specrace.Speculative):
        names |= set(inspect.signature(value).parameters)
    return {name for name in names if not name.startswith("_")}


def call_of(function):
    """Write a call as the reference does: without `self` and without annotations."""
    parameters = inspect.signature(function).parameters.values()
    bare = [parameter.replace(annotation=parameter.empty) for parameter in parameters if parameter.name != "self"]
    return f"{function.__name__}{inspect.Signature(bare)}"


def test_the_api_reference_shows_the_public_interface_exactly():
    shown = api_reference()
    assert sorted(shown) == sorted(specrace.__all__)
    for name, spans in shown.items():
        value = getattr(specrace, name)
        assert {span.partition("(")[0] for span in spans} - {name} == public_members(value), name
        for call in (span for span in spans if "(" in span):
            called = call.partition("(")[0]
            assert call == call_of(value if called == name else getattr(value, called))
