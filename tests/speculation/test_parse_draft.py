"""The text of `--draft`, and the user's own code with its arguments."""

from pathlib import Path

import pytest

from specrace import Engine, SpecraceError
from specrace.speculation.drafters.registry import Corpus, FirstLayers, Keyword, NamedSource, Pretrained, parse_draft
from specrace.utils.user_code import UserCode

LOOKUP = NamedSource("lookup")


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("c++").mkdir()
    for file in ("own.py", "c++/own.py"):
        Path(file).write_text(
            "class Suffix:\n"
            "    def __init__(self, n=1, text=''):\n"
            "        self.given = n, text\n"
            "def comb(depth):\n"
            "    return [[0] * depth]\n"
            "COMB = [[0], [1]]\n"
        )


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        (" None ", [Keyword.NONE]),
        ("Lookup + layers:8+lookup+MTP+self", [LOOKUP, FirstLayers(8), Keyword.MTP, Keyword.SELF]),
        ("corpus:c+++c++:Q8_0+lookup", [Corpus("c++"), Pretrained("c++:Q8_0"), LOOKUP]),
        ("https://huggingface.co/owner/model", [Pretrained("owner/model")]),
        ("own.py:Suffix+lookup", [UserCode("own.py", "Suffix"), LOOKUP]),
        ("lookup+own.py:Suffix(n=+2)+mtp", [LOOKUP, UserCode("own.py", "Suffix", "(n=+2)"), Keyword.MTP]),
        ("c++/own.py:Suffix(1, ')+a.py:B(')+lookup", [UserCode("c++/own.py", "Suffix", "(1, ')+a.py:B(')"), LOOKUP]),
    ],
)
def test_parts_are_typed_and_their_texts_name_them(text, parts):
    assert parse_draft(text) == parse_draft(parts) == parse_draft("+".join(map(str, parts))) == parts


@pytest.mark.parametrize(
    ("text", "given"),
    [("Suffix", (1, "")), ("Suffix()", (1, "")), ("Suffix(-2, text={'a+b:c': None})", (-2, {"a+b:c": None}))],
)
def test_a_class_gets_its_arguments(text, given):
    (code,) = parse_draft(f"own.py:{text}")
    assert code.load("--draft").given == given


def test_a_function_is_called_only_if_it_has_arguments():
    assert UserCode.parse("own.py:comb(depth=2)").load("--tree") == [[0, 0]]
    assert UserCode.parse("own.py:COMB").load("--tree") == [[0], [1]]
    assert callable(UserCode.parse("own.py:comb").load("--tree"))


@pytest.mark.parametrize(
    "arguments", ["(n=open('ran', 'w'))", "(text=fast)", "(n=1+2)", "(n=2", "(1)(2)", "(n=1, n=2)", "(**{'n': 1})"]
)
def test_arguments_that_are_not_literals_are_refused_and_never_run(arguments):
    (code,) = parse_draft(f"own.py:Suffix{arguments}")
    with pytest.raises(SpecraceError, match="must be Python literals"):
        code.load("--draft")
    assert not Path("ran").exists()


@pytest.mark.parametrize(("text", "cause"), [("Suffix(m=2)", "argument 'm'"), ("COMB(2)", "not a callable")])
def test_arguments_that_do_not_fit_are_refused(text, cause):
    with pytest.raises(SpecraceError, match=f"--rule cannot call .*{cause}"):
        UserCode.parse(f"own.py:{text}").load("--rule")


def test_the_library_runs_no_file_that_a_text_names(folders):
    with pytest.raises(SpecraceError, match="pass the Drafter itself"):
        Engine(folders["target"], "own.py:Suffix")
